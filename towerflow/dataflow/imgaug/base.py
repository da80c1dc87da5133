"""The augmentor protocol, and ways to combine augmentors."""

from collections.abc import Callable, Sequence

import numpy as np

from towerflow.utils import seeding


class ImageAugmentor:
    """Override `augment`, and draw random numbers from `self.rng`."""

    _rng: np.random.RandomState | None = None

    @property
    def rng(self) -> np.random.RandomState:
        if self._rng is None:
            self._rng = np.random.RandomState(seeding.draw_seed())
        return self._rng

    def reset_state(self) -> None:
        self.seed(seeding.draw_seed())

    def seed(self, seed: int) -> None:
        if self._rng is None:
            self._rng = np.random.RandomState(0)
        self._rng.seed(seed % 2**32)

    def augment(self, img: np.ndarray) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} must define augment(img).")


class AugmentorList(ImageAugmentor):
    """Applies the augmentors in turn. They all draw from the list's generator."""

    def __init__(self, augmentors: Sequence[ImageAugmentor]) -> None:
        self.augmentors = list(augmentors)
        for step in self.augmentors:
            if not isinstance(step, ImageAugmentor):
                raise TypeError(f"{step!r} is not an augmentor. Wrap a function in imgaug.MapImage.")

    def _order(self) -> Sequence[ImageAugmentor]:
        return self.augmentors

    def augment(self, img: np.ndarray) -> np.ndarray:
        for step in self._order():
            step._rng = self.rng
            img = step.augment(img)
        return img


class RandomOrderAug(AugmentorList):
    """Applies the augmentors in a new order each time."""

    def __init__(self, aug_lists: Sequence[ImageAugmentor]) -> None:
        super().__init__(aug_lists)

    def _order(self) -> Sequence[ImageAugmentor]:
        return [self.augmentors[index] for index in self.rng.permutation(len(self.augmentors))]


class MapImage(ImageAugmentor):
    def __init__(self, func: Callable[[np.ndarray], np.ndarray]) -> None:
        self.func = func

    def augment(self, img: np.ndarray) -> np.ndarray:
        return self.func(img)
