"""The base of the built-in flows, and the ways to read a flow.

A flow is *indexed* if datapoint k of pass p can be computed from (seed, p, k) alone: any process can then
compute any part of it, and resuming is a seek. Every other flow is *streamed*, and is read in order.
One that would be indexed but may drop datapoints is *addressable*: it is streamed, yet helpers can share its work.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import (
    DataFlow,
    ProxyDataFlow,
    RNGDataFlow,
    inputs_of,
    length_of,
    place_of,
    stages,
)
from towerflow.dataflow.pool import ReaderPool, pack_flow
from towerflow.dataflow.rows import mark_collated
from towerflow.dataflow.threads import ReadAhead, Threads
from towerflow.processes.serialization import Allocate, Serialized
from towerflow.utils import linux, logger, seeding

# Pass, index and, for a batch that is split, which parts of how many.
Request = tuple[int, int] | tuple[int, int, range, int]
ENDLESS = 2**62
# A flow is empty only after this many passes in a row: a resumed one may have nothing left, and a filter be unlucky.
MOST_EMPTY_PASSES = 3
OPEN_LATER = "That is slower. Open files and connections on first use, and leave them out in __getstate__."


@dataclass
class Dropped:
    """What `_read` gives for a datapoint that is left out."""

    bad_file: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Staging:
    """How a thread keeps `ahead` datapoints ready for a device: in memory from `allocate`, and after `prepare`."""

    ahead: int
    allocate: Allocate | None = None
    prepare: Callable[[Any], Any] = lambda datapoint: datapoint


class Stage(RNGDataFlow):
    """A built-in flow defines `_read` if it can be addressed, `_stream` if it can be streamed, or both."""

    _runs_user_code = False  # which may draw from the global generators
    _is_slow = False  # a datapoint costs much more than sending it between processes
    _drops = False  # `_read` may give `Dropped`
    _gives_copies = False  # so a datapoint outlasts the next, whatever its source does with its buffers
    _seeks = True  # its Place says all about where it stands
    _may_keep_state = False  # in a user's function, where no position can see it
    _rewinds = True  # False for a live source
    _repeats = True  # False if training ends with the first pass
    _spans_passes = False  # a new pass carries on with the input's pass
    _places_input = False  # its input has been read further, so it keeps that position itself
    _keeps_passes = True
    _has_threads = False  # in which it runs its input or its function, unless it is addressable

    def _can_address(self) -> bool:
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
        return max((flow._read_ahead() for flow in inputs_of(self) if isinstance(flow, Stage)), default=(0, 0))

    def _is_copied(self) -> bool:
        """Whether data processes compute this flow."""
        return self._can_address() and self._read_ahead()[0] > 0

    def _answer(self, request: Request) -> Any:
        return self._read(*request) if len(request) == 2 else self._read_parts(*request)

    def __iter__(self) -> Iterator[Any]:
        place_of(self)  # a seed drawn now must advance the caller's generator
        return _sparing_globals(self._one_pass()) if runs_user_code(self) else self._one_pass()

    def _one_pass(self) -> Iterator[Any]:
        place = place_of(self)
        if not place.resuming:
            place.lap, place.index, place.cursor = place.lap + 1, 0, 0
            for flow in () if self._spans_passes or self._places_input else inputs_of(self):
                place_of(flow).started = place_of(flow).resuming = False
        place.resuming, place.started = False, True
        source = self._addressed_pass() if self._can_address() else self._stream()
        for place.index, datapoint in enumerate(source, place.index + 1):  # noqa: B020
            yield datapoint

    def _addressed_pass(self) -> Iterator[Any]:
        place, bad_files = place_of(self), 0
        for answer in read(self, zip(itertools.repeat(place.lap), range(place.cursor, extent(self)))):
            place.cursor += 1
            if not isinstance(answer, Dropped):
                yield answer
            elif answer.bad_file:
                bad_files += 1
                (record,) = skip_records(self)
                if answer.bad_file not in record:
                    logger.warning("Skipping an image. %s", answer.reason)
                record[answer.bad_file] = answer.reason
        if bad_files:
            logger.warning("Skipped %d of %d images in this pass.", bad_files, place.cursor)

    def _release(self) -> None:
        """Stop any process or thread that works for this stage."""
        cache = self._place.cache if "_place" in vars(self) else {}
        for key in ("parcel", "running"):
            cache.pop(key, None)
        for key in ("stager", "helper", "threads"):
            if helper := cache.pop(key, None):
                helper.close()

    def seed(self, seed: int) -> None:
        self._release()
        super().seed(seed)


class Wrapper(Stage, ProxyDataFlow):
    """A built-in flow that reads one other."""

    def __init__(self, ds: Any) -> None:
        self.ds: Any = as_dataflow(ds)

    def _can_address(self) -> bool:
        return is_indexed(self.ds)


class DataFromIterable(Stage):
    """Adapts a DataLoader, a list of batches, or any other iterable."""

    _runs_user_code = True
    _seeks = False

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self._rewinds = not isinstance(source, Iterator)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def _can_address(self) -> bool:
        return False

    def _stream(self) -> Iterator[Any]:
        return _seeded(self, self._pass)

    def _pass(self) -> Iterator[Any]:
        iterator, is_collated = iter(self.source), _has_default_collation(self.source)
        try:
            for datapoint in iterator:
                yield mark_collated(datapoint) if is_collated else datapoint
        finally:  # a traceback can keep a DataLoader's iterator alive, and its workers with it
            if hasattr(iterator, "_shutdown_workers") and not getattr(self.source, "persistent_workers", False):
                iterator._shutdown_workers()


def _has_default_collation(loader: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and getattr(loader, "collate_fn", None) is data.default_collate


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


def stage_runs_user_code(stage: Any) -> bool:
    """Of this stage alone, whatever its inputs do."""
    return not is_builtin(stage) or stage._runs_user_code


def runs_user_code(flow: DataFlow) -> bool:
    return any(map(stage_runs_user_code, stages(flow)))


def is_addressable(flow: Any) -> bool:
    # A subclass with its own `reset_state` expects that call in the process that reads it.
    return is_builtin(flow) and type(flow).reset_state.__module__.startswith("towerflow.") and flow._can_address()


def is_indexed(flow: Any) -> bool:
    return is_addressable(flow) and not any(getattr(stage, "_drops", False) for stage in stages(flow))


def in_data_processes(flow: DataFlow) -> list[DataFlow]:
    """The stages that data processes compute."""
    return [stage for stage in stages(flow) if isinstance(stage, Stage) and stage._is_copied()]


def reads_elsewhere(flow: DataFlow) -> list[DataFlow]:
    """The stages that data processes or threads compute."""
    threaded = (stage for stage in stages(flow) if getattr(stage, "_has_threads", False) and not is_addressable(stage))
    return [inner for stage in (*in_data_processes(flow), *threaded) for inner in stages(stage)]


def extent(flow: DataFlow) -> int:
    """The length of an addressable flow, which has none only if it is endless."""
    length = length_of(flow)
    return ENDLESS if length is None else length


def skip_records(flow: DataFlow) -> list[dict[str, str]]:
    """Where the pipeline's sources list the bad files that they skip."""
    return [vars(stage)["skipped"] for stage in stages(flow) if isinstance(stage, Stage) and "skipped" in vars(stage)]


def can_rewind(flow: DataFlow) -> bool:
    return all(stage._rewinds for stage in stages(flow) if isinstance(stage, Stage))


def one_pass(flow: Any) -> Iterator[Any]:
    """Plain iteration, but free to leave the global generators changed."""
    return flow._one_pass() if is_builtin(flow) else _users_pass(flow)


def _users_pass(flow: DataFlow) -> Iterator[Any]:
    place = place_of(flow)
    if not place.resuming:
        place.lap, place.cursor = place.lap + 1, 0
    place.resuming, place.started = False, True
    yield from _seeded(flow, flow.__iter__)


def read(flow: Stage, requests: Iterable[Request], sharers: int = 1, staging: Staging | None = None) -> Iterator[Any]:
    """Answer requests of an addressable flow, in order. The `sharers` devices of a machine divide its processes.

    `staging` applies only to what data processes compute, as otherwise the flow's own code would run in its thread.
    """
    cache = place_of(flow).cache
    if "stager" in cache:
        cache.pop("stager").close()
    if "reader" in cache:  # lent by a streamed stage above it
        return cache["reader"](requests)
    processes, ahead = flow._read_ahead()
    if processes and linux.is_linux() and "helper" not in cache:
        parcel = cache.get("parcel") or pack_for_processes(flow, flow)
        if parcel:
            cache["helper"] = ReaderPool(parcel, processes, ahead, sharers, staging.allocate if staging else None)
    if "helper" in cache and staging:
        answers = map(staging.prepare, cache["helper"].answer(requests))
        cache["stager"] = ReadAhead(answers, staging.ahead, threads_of(flow))  # it follows the last pass's in turn
        return cache["stager"]
    if "helper" in cache:
        return cache["helper"].answer(requests)
    return (flow._answer(request) for request in requests)  # `map` would end quietly at a user's StopIteration


def pack_for_processes(stage: DataFlow, work: Any) -> Serialized | None:
    """What the stage's data processes need, or None if the stage must do that work itself."""
    cache = place_of(stage).cache
    if "stays here" not in cache:
        try:
            return pack_flow(work)
        except Exception as error:
            cache["stays here"] = True
            logger.warning(
                "The dataflow cannot be sent to data processes (%s), so it is read here. %s", error, OPEN_LATER
            )
    return None


def threads_of(stage: DataFlow) -> Threads:
    """They last from pass to pass, as a connection may work only in the thread that opened it."""
    cache = place_of(stage).cache
    if "threads" not in cache:
        cache["threads"] = Threads(getattr(stage, "_threads", 1))
    return cache["threads"]


def _seeded(flow: DataFlow, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Run a user's iterator with the global generators seeded anew for each datapoint."""
    place = place_of(flow)
    if place.cursor:  # a resumed pass that had ended, which the flow's own state would take for a new one
        return
    if flow._epochs:
        flow._epochs.announce(place.lap)
    seeding.seed_globals(seeding.derive(place.seed, "next", place.served))
    for datapoint in start():
        place.served += 1
        yield datapoint
        seeding.seed_globals(seeding.derive(place.seed, "next", place.served))
    place.cursor = 1


def _sparing_globals(source: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while True:
        with seeding.preserved_globals():
            datapoint = next(source, end)
        if datapoint is end:
            return
        yield datapoint
