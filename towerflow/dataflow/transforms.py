"""Flows that batch or change another flow's datapoints."""

import copy as copying
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints, imgaug
from towerflow.dataflow.base import place_of
from towerflow.dataflow.stage import Wrapper, one_pass
from towerflow.utils import checks, logger, seeding


class BatchData(Wrapper):
    """Stacks `batch_size` datapoints. A short last batch is dropped unless `remainder` is set."""

    def __init__(self, ds: Any, batch_size: int, remainder: bool = False, use_list: bool = False) -> None:
        super().__init__(ds)
        self.batch_size = checks.whole_number("batch_size", batch_size)
        self.remainder = remainder
        self.use_list = use_list

    def __len__(self) -> int:
        full, rest = divmod(len(self.ds), self.batch_size)
        return full + bool(rest and self.remainder)

    def _read(self, lap: int, index: int) -> Any:
        return self._read_parts(lap, index, range(1), 1)[0]

    def _read_parts(self, lap: int, index: int, wanted: range, parts: int) -> list[Any]:
        start = index * self.batch_size
        size = min(self.batch_size, len(self.ds) - start)
        spans = (datapoints.part_range(size, part, parts) for part in wanted)
        return [self._stack(lap, range(start + s.start, start + s.stop)) if s else None for s in spans]

    def _stack(self, lap: int, rows: range) -> Any:
        if self.use_list:
            return datapoints.stack([self.ds._read(lap, row) for row in rows], use_list=True)
        return self.ds._read_batch(lap, rows)

    def _stream(self) -> Iterator[Any]:
        source = one_pass(self.ds)
        while samples := list(itertools.islice(source, self.batch_size)):
            if len(samples) == self.batch_size or self.remainder:
                yield datapoints.stack(samples, self.use_list)

    def _read_ahead(self) -> tuple[int, int]:
        processes, ahead = super()._read_ahead()
        return processes, ahead // self.batch_size


class MapData(Wrapper):
    """Yields `func(datapoint)`, and drops the datapoint if that is None.

    `one_to_one=True` promises that nothing is dropped and that `func` keeps no state,
    which lets the flow stay indexed.
    """

    _runs_user_code = True

    def __init__(self, ds: Any, func: Callable[[Any], Any], one_to_one: bool = False) -> None:
        super().__init__(ds)
        if not callable(func):
            raise TypeError(f"func must be a function of a datapoint, not {func!r}.")
        self.func = func
        self.one_to_one = one_to_one
        self._may_keep_state = not one_to_one

    def _can_index(self) -> bool:
        return self.one_to_one and super()._can_index()

    def _apply(self, datapoint: Any, seed: int) -> Any:
        seeding.seed_globals(seed)
        return self.func(copying.copy(datapoint))

    def _map(self, datapoint: Any, number: int) -> Any:
        result = self._apply(datapoint, seeding.derive(place_of(self).seed, "map", number))
        if result is None and self.one_to_one:
            raise ValueError("A map with one_to_one=True returned None. Return a datapoint, or drop one_to_one.")
        return result

    def _read(self, lap: int, index: int) -> Any:
        return self._map(self.ds._read(lap, index), lap * len(self) + index)

    def _stream(self) -> Iterator[Any]:
        place = place_of(self)
        for datapoint in one_pass(self.ds):
            result = self._map(datapoint, place.count)
            place.count += 1
            if result is not None:
                yield result


class MapDataComponent(MapData):
    """Like MapData, for the one component at `index`, a position or a key."""

    def __init__(self, ds: Any, func: Callable[[Any], Any], index: Any = 0, one_to_one: bool = False) -> None:
        super().__init__(ds, func, one_to_one)
        self.index = index

    def _apply(self, datapoint: Any, seed: int) -> Any:
        seeding.seed_globals(seed)
        value = self.func(datapoint[self.index])
        return None if value is None else datapoints.replace_component(datapoint, self.index, value)


class AugmentImageComponent(MapDataComponent):
    """Applies `imgaug` steps to the image at `index`.

    `copy` protects the source from steps that work in place. With `catch_exceptions`,
    a datapoint whose augmentation fails is logged and dropped, so the flow is streamed.
    """

    def __init__(
        self, ds: Any, augmentors: Any, index: Any = 0, copy: bool = True, catch_exceptions: bool = False
    ) -> None:
        self.augs = imgaug.AugmentorList(augmentors if isinstance(augmentors, (list, tuple)) else [augmentors])
        super().__init__(ds, self._augment, index, one_to_one=not catch_exceptions)
        self._copy = copy

    def _apply(self, datapoint: Any, seed: int) -> Any:
        self.augs.seed(seeding.derive(seed, "augment"))
        return super()._apply(datapoint, seed)

    def _augment(self, image: Any) -> Any:
        try:
            return self.augs.augment(np.array(image) if self._copy else image)
        except Exception as error:
            if self.one_to_one:
                raise
            logger.warning("Dropped a datapoint whose augmentation failed: %r", error)
            return None
