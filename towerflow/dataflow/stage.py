"""The base of the built-in flows, and the two ways to read a flow.

A flow is *indexed* if datapoint k of pass p can be computed from (seed, p, k) alone: any process can then
compute any part of it, and resuming is a seek. Every other flow is *streamed*, and is read in order.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, ProxyDataFlow, RNGDataFlow, place_of, set_seed, stages
from towerflow.dataflow.pool import ReaderPool
from towerflow.utils import linux, seeding

# Pass, index and, for a batch that is split, which parts of how many.
Request = tuple[int, int] | tuple[int, int, range, int]


class Stage(RNGDataFlow):
    """A built-in flow defines `_read` if it can be indexed, `_stream` if it can be streamed, or both."""

    _runs_user_code = False  # which may draw from the global generators
    _seeks = True  # its Place says all about where it stands
    _may_keep_state = False  # in a user's function, where no position can see it
    _rewinds = True  # False for a live source

    def _can_index(self) -> bool:
        return True

    def _read(self, lap: int, index: int) -> Any:
        raise NotImplementedError

    def _read_batch(self, lap: int, rows: range) -> Any:
        return datapoints.stack([self._read(lap, index) for index in rows])

    def _read_parts(self, lap: int, index: int, wanted: range, parts: int) -> list[Any]:
        return datapoints.split(self._read(lap, index), wanted, parts)

    def _stream(self) -> Iterator[Any]:
        raise NotImplementedError

    def _read_ahead(self) -> tuple[int, int]:
        """How many processes should compute this flow, and how many datapoints ahead."""
        return 0, 0

    def _is_copied(self) -> bool:
        """Whether data processes compute this flow."""
        return self._can_index() and self._read_ahead()[0] > 0

    def _answer(self, request: Request) -> Any:
        return self._read(*request) if len(request) == 2 else self._read_parts(*request)

    def __iter__(self) -> Iterator[Any]:
        place_of(self)  # a seed drawn now must advance the caller's generator
        if any(not is_builtin(stage) or stage._runs_user_code for stage in stages(self)):  # type: ignore[attr-defined]
            return _sparing_globals(self._one_pass())
        return self._one_pass()

    def _one_pass(self) -> Iterator[Any]:
        place = place_of(self)
        if not place.resuming:
            place.lap, place.index = place.lap + 1, 0
        place.resuming = False
        if self._can_index():
            source = read(self, zip(itertools.repeat(place.lap), range(place.index, len(self))))
        else:
            source = self._stream()
        for place.index, datapoint in enumerate(source, place.index + 1):  # noqa: B020
            yield datapoint

    def _release(self) -> None:
        """Stop any process or thread that works for this stage."""
        cache = self._place.cache if "_place" in vars(self) else {}
        cache.pop("parcel", None)
        if helper := cache.pop("helper", None):
            helper.close()

    def seed(self, seed: int) -> None:
        self._release()
        super().seed(seed)


class Wrapper(Stage, ProxyDataFlow):
    """A built-in flow that reads one other."""

    def __init__(self, ds: Any) -> None:
        self.ds: Any = as_dataflow(ds)

    def _can_index(self) -> bool:
        return is_indexed(self.ds)

    def _read_ahead(self) -> tuple[int, int]:
        return self.ds._read_ahead()


class DataFromIterable(Stage):
    """Adapts a DataLoader, a list of batches, or any other iterable."""

    _runs_user_code = True
    _seeks = False

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self._rewinds = not isinstance(source, Iterator)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def _can_index(self) -> bool:
        return False

    def _stream(self) -> Iterator[Any]:
        return _seeded(self, self._pass)

    def _pass(self) -> Iterator[Any]:
        iterator = iter(self.source)
        try:
            for datapoint in iterator:  # noqa: UP028  (`yield from` would close a generator that is the user's)
                yield datapoint
        finally:  # a traceback can keep a DataLoader's iterator alive, and its workers with it
            if hasattr(iterator, "_shutdown_workers") and not getattr(self.source, "persistent_workers", False):
                iterator._shutdown_workers()


def as_dataflow(source: Any) -> DataFlow:
    if isinstance(source, DataFlow):
        return source
    if isinstance(source, (str, bytes, type)) or not isinstance(source, Iterable):
        raise TypeError(
            f"Expected a DataFlow, a DataLoader or another iterable of datapoints, not {source!r:.80}. "
            "For a torch Dataset use DataFromDataset, and for a folder of images dataset.ImageFolder."
        )
    return DataFromIterable(source)


def is_builtin(flow: DataFlow) -> bool:
    return type(flow).__iter__ is Stage.__iter__


def is_indexed(flow: Any) -> bool:
    # A subclass with its own `reset_state` expects that call in the process that reads it.
    return is_builtin(flow) and type(flow).reset_state.__module__.startswith("towerflow.") and flow._can_index()


def can_rewind(flow: DataFlow) -> bool:
    return all(stage._rewinds for stage in stages(flow) if isinstance(stage, Stage))


def one_pass(flow: Any) -> Iterator[Any]:
    """Plain iteration, but free to leave the global generators changed."""
    return flow._one_pass() if is_builtin(flow) else _seeded(flow, flow.__iter__)


def read(flow: Stage, requests: Iterable[Request], sharers: int = 1) -> Iterator[Any]:
    """Answer requests of an indexed flow, in order. `sharers` devices divide its processes among them."""
    processes, ahead = flow._read_ahead()
    if not processes or not linux.is_linux():
        return map(flow._answer, requests)
    cache = place_of(flow).cache
    if "helper" not in cache:
        cache["helper"] = ReaderPool(cache.get("parcel", flow), -(-processes // sharers), ahead)
    return cache["helper"].answer(requests)


def rewind(flow: DataFlow, seed: int) -> None:
    """Like `flow.seed`, but an indexed flow that has this seed keeps its processes."""
    if not (is_indexed(flow) and place_of(flow).given_seed == seed):
        set_seed(flow, seed)


def release(flow: DataFlow) -> None:
    for stage in stages(flow):
        if isinstance(stage, Stage):
            stage._release()


def _seeded(flow: DataFlow, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Run a user's iterator with the global generators seeded anew for each datapoint."""
    place = place_of(flow)
    seeding.seed_globals(seeding.derive(place.seed, "next", place.served))
    for datapoint in start():
        place.served += 1
        yield datapoint
        seeding.seed_globals(seeding.derive(place.seed, "next", place.served))


def _sparing_globals(source: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while True:
        with seeding.preserved_globals():
            datapoint = next(source, end)
        if datapoint is end:
            return
        yield datapoint
