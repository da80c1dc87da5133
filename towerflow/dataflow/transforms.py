"""Flows that batch or change another flow's datapoints."""

import contextlib
import copy as copying
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import Transient, length_of, state_of
from towerflow.dataflow.packing import Regrouping
from towerflow.dataflow.rows import as_collated_by, part_range
from towerflow.dataflow.stage import (
    Dropped,
    Wrapper,
    indexed_length,
    is_addressable,
    library_stages,
    note_origin,
    note_skipped,
    one_pass,
    origin_of,
    runs_user_code,
    trace,
    trace_last,
)
from towerflow.processes.serialization import objects_in
from towerflow.utils import checks, nested, seeding


def _refuse_own_generator(collate_fn: Any) -> None:
    held: list[Any] = []
    with contextlib.suppress(Exception):  # what cannot be pickled is never copied
        held = objects_in(collate_fn)
    if any(map(seeding.is_private_generator, held)):
        raise ValueError(
            "collate_fn has a random generator of its own, so every device and every resumed run would repeat its "
            "draws. Draw from the global generators, which are seeded for each batch. A Hugging Face collator does "
            "that if it is given no seed."
        )


class BatchData(Regrouping):
    """Stacks `batch_size` datapoints. A short last batch is dropped unless `remainder` is set.

    `collate_fn` gets the list of datapoints and returns the batch, as a DataLoader's does. It must keep no state.
    Over PackedData, the datapoints of a short last batch open the next pass.
    """

    collate_fn: Callable[[list[Any]], Any] | None = None
    _has_checked_collate_fn = Transient[bool]()
    announces_rows = False  # whether the sources hear which rows are next, through `expect`

    def __init__(
        self,
        ds: Any,
        batch_size: int,
        remainder: bool = False,
        use_list: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(ds)
        self.batch_size = checks.whole_number("batch_size", batch_size)
        self.remainder = remainder
        self.use_list = use_list
        if collate_fn is not None:
            if use_list:
                raise ValueError("collate_fn makes the batch, so use_list would have no effect. Leave one out.")
            self.collate_fn, self.calls_user_code = checks.function("collate_fn", collate_fn), True
        if not remainder and any(s.loses_nothing for s in library_stages(self.ds)) and length_of(self.ds) is None:
            self._lose_nothing()

    def __len__(self) -> int:
        full, rest = divmod(len(self.ds), self.batch_size)
        return full + bool(rest and self.remainder)

    def read_at(self, pass_num: int, index: int) -> Any:
        self._announce(pass_num, rows := self._rows(index))
        if self.collate_fn:
            return self._collate([self.ds.read_at(pass_num, row) for row in rows], pass_num, index)
        return self._stack(pass_num, rows)

    def read_parts_at(self, pass_num: int, index: int, wanted: range, parts: int) -> list[Any]:
        if self.collate_fn:  # it may pad or mix the rows, and so must see them all
            return super().read_parts_at(pass_num, index, wanted, parts)
        rows = self._rows(index)
        spans = [part_range(len(rows), part, parts) for part in wanted]
        self._announce(pass_num, [rows[place] for span in spans for place in span] if self.announces_rows else ())
        return [self._stack(pass_num, rows[span.start : span.stop]) if span else None for span in spans]

    def _rows(self, index: int) -> range:
        start, stop = index * self.batch_size, (index + 1) * self.batch_size
        return range(start, min(stop, indexed_length(self.ds)) if self.remainder else stop)

    def _announce(self, pass_num: int, rows: Sequence[int]) -> None:
        if self.announces_rows:
            origins = [origin_of(self.ds, pass_num, row) for row in rows]
            for source in {id(origin[0]): origin[0] for origin in origins}.values():
                source.expect([origin[1:] for origin in origins if origin[0] is source])

    def _stack(self, pass_num: int, rows: range) -> Any:
        if self.use_list:
            return datapoints.stack([self.ds.read_at(pass_num, row) for row in rows], use_list=True)
        return self.ds.read_batch_at(pass_num, rows)

    def _collate(self, samples: list[Any], pass_num: int, index: int) -> Any:
        if not self.collate_fn:
            return datapoints.stack(samples, self.use_list)
        seeding.seed_globals(seeding.derive(state_of(self).seed, "collate", pass_num, index))
        if (batch := self.collate_fn(samples)) is None:
            raise ValueError(
                "collate_fn returned None. Return the batch, and drop datapoints with a MapData before it."
            )
        if not self._has_checked_collate_fn:  # only now, as some make their generator at the first call
            _refuse_own_generator(self.collate_fn)
            self._has_checked_collate_fn = True
        return as_collated_by(self.collate_fn, batch)

    def _stream(self) -> Iterator[Any]:
        state, keep = state_of(self), datapoints.copy_arrays if self.collate_fn else datapoints.copy_components
        if self.loses_nothing:
            groups = self._regrouped_pass(self.batch_size, lambda sample: [keep(sample)])
            batches: Iterator[list[Any]] = ([sample for (sample,) in group] for group in groups)
        else:
            # A user's code may reuse its buffers.
            source = map(keep, one_pass(self.ds)) if runs_user_code(self.ds) else one_pass(self.ds)
            batches = iter(lambda: list(itertools.islice(source, self.batch_size)), [])
        for samples in batches:
            if len(samples) == self.batch_size or self.remainder:
                yield self._collate(samples, state.pass_num, state.index)

    def _read_ahead(self) -> tuple[int, int]:
        processes, ahead = super()._read_ahead()
        return processes, ahead // self.batch_size


class MapData(Wrapper):
    """Yields `func(datapoint)`, and drops the datapoint if that is None.

    `one_to_one=True` promises that nothing is dropped and that `func` keeps no state,
    which lets the flow stay indexed.
    """

    calls_user_code = keeps_indices = True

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

    def _trace(self, number: int) -> tuple[str | None, Any]:
        """Return the file and the place of the datapoint in hand, and its source, if those can be told."""
        if self.ds is not None and is_addressable(self):
            return trace(self.ds, *divmod(number, indexed_length(self)))
        return (None, None) if self.ds is None or self.tracks_input else trace_last(self.ds)

    def map_datapoint(self, datapoint: Any, number: int) -> Any:
        """Return the result for `datapoint`, or `Dropped`. Its `number` seeds the random draws."""
        if isinstance(datapoint, Dropped):
            return datapoint
        self._seed_for(number)
        try:
            result = self._apply(datapoint)
        except Exception as error:
            note_origin(error, self._trace(number)[0])
            raise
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
            elif result.bad_file:
                note_skipped(self, result)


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

    affects_seeds, keeps_indices = False, True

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
