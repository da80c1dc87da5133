"""Flows that change how long a pass is, or carry datapoints from one pass to the next."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, Transient, UnknownLength, state_of
from towerflow.dataflow.stage import Router, Wrapper, indexed_length, is_indexed, one_pass, passes_to_try
from towerflow.utils import checks, seeding


def forever(flow: DataFlow) -> Iterator[Any]:
    """Yield pass after pass of `flow`."""
    while True:
        for _ in passes_to_try(flow):
            is_empty = True
            for datapoint in one_pass(flow):
                is_empty = False
                yield datapoint
            if not is_empty:
                break
        else:
            raise _cannot_repeat(flow)


def wrap_round(flow: DataFlow, first_pass: int, number: int) -> tuple[Any, int, int]:
    """Return the flow, pass and index of datapoint `number`, counting on through the passes from `first_pass`."""
    if not (length := indexed_length(flow)):
        raise _cannot_repeat(flow)
    return flow, first_pass + number // length, number % length


def _cannot_repeat(flow: DataFlow) -> ValueError:
    return ValueError(
        f"{type(flow).__name__} cannot be repeated, as a whole pass gave no datapoint. Check its source and its "
        "filters. An iterator gives only one pass, so pass a list or a function instead."
    )


class FixedSizeData(Wrapper, Router):
    """Makes passes of `size` datapoints by repeating `ds`. With `keep_state`, each starts where the last ended."""

    affects_seeds = keeps_passes = False

    def __init__(self, ds: Any, size: int, keep_state: bool = True) -> None:
        super().__init__(ds)
        self._size = checks.whole_number("size", size, minimum=0)
        self.spans_passes = keep_state

    def __len__(self) -> int:
        return self._size

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        if self.spans_passes:
            return wrap_round(self.ds, 0, pass_num * self._size + index)
        return wrap_round(self.ds, pass_num * -(-self._size // (indexed_length(self.ds) or 1)), index)

    def _stream(self) -> Iterator[Any]:
        source = self._continue_pass(forever(self.ds)) if self.spans_passes else forever(self.ds)
        return itertools.islice(source, self._size - state_of(self).index)


class RepeatedData(Wrapper, Router):
    """Yields `num` passes of `ds` as one pass. With -1 it is endless and has no length."""

    affects_seeds = keeps_passes = False

    def __init__(self, ds: Any, num: int) -> None:
        super().__init__(ds)
        self.num = checks.whole_number("num", num, minimum=-1)

    def __len__(self) -> int:
        if self.num == -1:
            raise UnknownLength("RepeatedData is endless.")
        return len(self.ds) * self.num if self.num else 0

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        return wrap_round(self.ds, pass_num * (2**32 if self.num == -1 else self.num), index)

    def _stream(self) -> Iterator[Any]:
        state = state_of(self)
        if self.num == -1:
            yield from forever(self.ds)
        while state.cursor < self.num:
            yield from one_pass(self.ds)
            state.cursor += 1


class LocallyShuffleData(Wrapper):
    """Yields `ds` without end, through a buffer that is shuffled every `shuffle_interval` datapoints.

    Each datapoint enters the buffer `num_reuse` times. The input is read in its own order, which suits slow disks.
    """

    spans_passes = _always_streams = True
    keeps_passes = False

    def __init__(self, ds: Any, buffer_size: int, num_reuse: int = 1, shuffle_interval: int | None = None) -> None:
        super().__init__(ds)
        self.buffer_size = checks.whole_number("buffer_size", buffer_size)
        self.num_reuse = checks.whole_number("num_reuse", num_reuse)
        interval = max(self.buffer_size // 3, 1) if shuffle_interval is None else shuffle_interval
        self.shuffle_interval = checks.whole_number("shuffle_interval", interval)
        self.is_seekable = is_indexed(self.ds)  # the buffer's datapoints can then be read again

    def __len__(self) -> int:
        return len(self.ds) * self.num_reuse

    def _stream(self) -> Iterator[Any]:
        return self._continue_pass(self._shuffled())

    def _entries(self, skip: int) -> Iterator[int]:
        """Yield the numbers of the buffer's entries in the order in which they leave it, after the first `skip`."""
        rng = seeding.generator(state_of(self).seed)
        size, step = self.buffer_size, self.shuffle_interval
        waiting = np.arange(size)
        for start in itertools.count(0, step):
            rng.shuffle(waiting)
            waiting = np.concatenate([waiting, np.arange(start + size, start + size + step)])
            yield from waiting[max(skip - start, 0) : step].tolist()
            waiting = waiting[step:]

    def _shuffled(self) -> Iterator[Any]:
        state, reuse, source = state_of(self), self.num_reuse, forever(self.ds)
        buffer: dict[int, Any] = {}
        entered = -(-(state.count - 1 + self.buffer_size) // reuse) * reuse if state.count else 0
        for entry in self._entries(state.count):
            while entered < state.count + self.buffer_size:
                datapoint = next(source)
                buffer.update((entered + use, datapoints.copy_arrays(datapoint)) for use in range(reuse))
                entered += reuse
            state.count += 1
            if entry in buffer:
                yield buffer.pop(entry)
            elif self.is_seekable:  # it entered before the run was resumed
                yield self.ds.read_at(*wrap_round(self.ds, 0, entry // reuse)[1:])


class CacheData(Wrapper):
    """Reads one pass of `ds`, and serves later passes from memory: in a new order each time, with `shuffle`."""

    tracks_input = True  # a resumed run reads the input's first pass again
    _always_streams = True
    _filling = Transient[tuple[list[Any], Iterator[Any]]]()  # the datapoints so far, and the rest of the pass

    def __init__(self, ds: Any, shuffle: bool = False) -> None:
        super().__init__(ds)
        self.shuffle = shuffle
        self._whole: tuple[int, list[Any]] | None = None  # outlives the reseeding before each validation

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_whole": None}

    def _fill(self, count: float) -> list[Any]:
        """Return the cached datapoints, after reading until there are `count` or the input has ended."""
        state = state_of(self)
        if self._whole and self._whole[0] == state.seed:
            return self._whole[1]
        kept, rest = self._filling or ([], one_pass(self.ds))
        self._filling = None  # after an error, `rest` would look finished
        while len(kept) < count:
            if (datapoint := next(rest, None)) is None:
                self._whole = state.seed, kept
                break
            kept.append(datapoints.copy_arrays(datapoint))
        self._filling = kept, rest
        return kept

    def _stream(self) -> Iterator[Any]:
        state = state_of(self)
        numbers: Any = itertools.count(state.index)
        if self.shuffle and state.pass_num:
            rng = seeding.generator(seeding.derive(state.seed, "order", state.pass_num))
            numbers = rng.permutation(len(self._fill(float("inf"))))[state.index :]
        for number in numbers:
            if number >= len(kept := self._fill(number + 1)):
                return
            yield datapoints.copy_arrays(kept[number])
