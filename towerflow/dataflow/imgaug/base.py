"""The augmentor protocol, and ways to combine augmentors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from towerflow.dataflow.images import pixels_of
from towerflow.utils import checks, seeding

_Method = TypeVar("_Method")


def takes_undecoded(augment: _Method) -> _Method:
    """Mark and return an `augment` method that accepts an undecoded image, and may return one."""
    augment.takes_undecoded = True  # type: ignore[attr-defined]
    return augment


class ImageAugmentor:
    """The base class of augmentors. Override `augment`, and draw random numbers from `self.rng`.

    Inside any dataflow, thread or data process, `rng` is seeded anew for each datapoint.
    """

    _rng: np.random.RandomState | None = None

    @property
    def rng(self) -> np.random.RandomState:
        """The NumPy RandomState to draw from."""
        return self._rng or seeding.ambient_rng()

    @rng.setter
    def rng(self, rng: np.random.RandomState) -> None:
        self._rng = rng

    def reset_state(self) -> None:
        """Go back to the generator that the dataflow seeds."""
        self._rng = None

    def seed(self, seed: int) -> None:
        """Draw from a generator of its own, with this `seed`, until `reset_state`."""
        self._rng = np.random.RandomState(seed % 2**32)

    def augment(self, img: np.ndarray) -> np.ndarray:
        """Return the augmented form of the HWC image `img`."""
        raise NotImplementedError(f"{type(self).__name__} must define augment(img).")


class AugmentorList(ImageAugmentor):
    """Applies the augmentors in turn. If the list has been seeded, they all draw from its generator."""

    def __init__(self, augmentors: Sequence[ImageAugmentor]) -> None:
        self.augmentors = list(augmentors)
        for step in self.augmentors:
            if not isinstance(step, ImageAugmentor):
                raise TypeError(f"{checks.quote(step)} is not an augmentor. Wrap a function in imgaug.MapImage.")

    def reset_state(self) -> None:
        super().reset_state()
        for step in self.augmentors:
            step.reset_state()
            step._rng = None

    def _order(self) -> Sequence[ImageAugmentor]:
        return self.augmentors

    @takes_undecoded
    def augment(self, img: Any) -> np.ndarray:
        for step in self._order():
            step._rng = self._rng or step._rng
            img = step.augment(img if hasattr(step.augment, "takes_undecoded") else pixels_of(img))
        return img


class RandomOrderAug(AugmentorList):
    """Applies the augmentors in a new order each time."""

    def __init__(self, aug_lists: Sequence[ImageAugmentor]) -> None:
        super().__init__(aug_lists)

    def _order(self) -> Sequence[ImageAugmentor]:
        return [self.augmentors[index] for index in self.rng.permutation(len(self.augmentors))]


class MapImage(ImageAugmentor):
    """Applies `func`, which takes an image and returns one."""

    def __init__(self, func: Callable[[np.ndarray], np.ndarray]) -> None:
        self.func = func

    def augment(self, img: np.ndarray) -> np.ndarray:
        if (result := self.func(img)) is None:
            raise TypeError("MapImage's function returned None. Return the image.")
        return result
