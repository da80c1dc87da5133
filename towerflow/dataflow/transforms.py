"""Flows that batch or change another flow's datapoints."""

import copy as copying
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import state_of
from towerflow.dataflow.rows import part_range
from towerflow.dataflow.stage import Dropped, Wrapper, indexed_length, is_addressable, one_pass, runs_user_code
from towerflow.utils import checks, nested, seeding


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

    def read_at(self, pass_num: int, index: int) -> Any:
        return self._stack(pass_num, self._rows(index))

    def read_parts_at(self, pass_num: int, index: int, wanted: range, parts: int) -> list[Any]:
        rows = self._rows(index)
        spans = (part_range(len(rows), part, parts) for part in wanted)
        return [self._stack(pass_num, rows[span.start : span.stop]) if span else None for span in spans]

    def _rows(self, index: int) -> range:
        start, stop = index * self.batch_size, (index + 1) * self.batch_size
        return range(start, min(stop, indexed_length(self.ds)) if self.remainder else stop)

    def _stack(self, pass_num: int, rows: range) -> Any:
        if self.use_list:
            return datapoints.stack([self.ds.read_at(pass_num, row) for row in rows], use_list=True)
        return self.ds.read_batch_at(pass_num, rows)

    def _stream(self) -> Iterator[Any]:
        source = one_pass(self.ds)
        if runs_user_code(self.ds):  # which may reuse its buffers
            source = map(datapoints.copy_components, source)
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

    calls_user_code = True

    def __init__(self, ds: Any, func: Callable[[Any], Any], one_to_one: bool = False) -> None:
        super().__init__(ds)
        if not callable(func):
            raise TypeError(f"func must be a function of a datapoint, not {func!r}.")
        self.func = func
        self.one_to_one = one_to_one
        self.may_keep_state = not one_to_one

    def _can_address(self) -> bool:
        return not self.may_keep_state and is_addressable(self.ds)

    def _apply(self, datapoint: Any) -> Any:
        return self.func(copying.copy(datapoint))

    def _seed_for(self, number: int) -> None:
        seed = seeding.seed_globals if self.calls_user_code else seeding.seed_ambient
        seed(seeding.derive(state_of(self).seed, "map", number))

    def map_datapoint(self, datapoint: Any, number: int) -> Any:
        """Return the result for `datapoint`, or `Dropped`. Its `number` seeds the random draws."""
        if isinstance(datapoint, Dropped):
            return datapoint
        self._seed_for(number)
        result = self._apply(datapoint)
        if result is None and self.one_to_one:
            raise ValueError(
                "The map function returned None, which one_to_one=True and strict=True forbid. "
                "Return a datapoint, or leave that argument out."
            )
        return Dropped() if result is None else result

    def read_at(self, pass_num: int, index: int) -> Any:
        return self.map_datapoint(self.ds.read_at(pass_num, index), pass_num * indexed_length(self) + index)

    def _stream(self) -> Iterator[Any]:
        state = state_of(self)
        for datapoint in one_pass(self.ds):
            result = self.map_datapoint(datapoint, state.count)
            state.count += 1
            if not isinstance(result, Dropped):
                yield result


class MapDataComponent(MapData):
    """A MapData that replaces only the component at `index`, which is a position or a key."""

    def __init__(self, ds: Any, func: Callable[[Any], Any], index: Any = 0, one_to_one: bool = False) -> None:
        super().__init__(ds, func, one_to_one)
        self.index = index

    def _apply(self, datapoint: Any) -> Any:
        if (value := self.func(datapoints.component(datapoint, self.index))) is None:
            return None
        if isinstance(datapoint, Mapping):
            return {**datapoint, self.index: value}
        items = list(datapoint)
        items[self.index] = value
        return nested.rebuild(datapoint, items)


class SelectComponent(Wrapper):
    """Keeps the components at `idxs`, which are positions or keys, as a list in that order."""

    affects_seeds = False

    def __init__(self, ds: Any, idxs: Sequence[Any]) -> None:
        super().__init__(ds)
        if isinstance(idxs, (int, str)):
            raise TypeError(f"idxs must be a list, such as [{idxs!r}].")
        self.idxs = list(idxs)

    def _select(self, datapoint: Any) -> list[Any]:
        return [datapoints.component(datapoint, index) for index in self.idxs]

    def read_at(self, pass_num: int, index: int) -> Any:
        return self._select(self.ds.read_at(pass_num, index))

    def _stream(self) -> Iterator[Any]:
        return map(self._select, one_pass(self.ds))
