"""The base classes of the built-in flows, and the functions that classify and read a flow.

- A flow is *indexed* if datapoint k of pass p can be computed from (seed, p, k) alone. Any process can then compute
  any part of it, and resuming needs only the number of steps.
- Every other flow is *streamed*, which means that it is read in order.
- A flow is *addressable* if it is indexed, or would be but may drop datapoints. Processes can share its work.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from towerflow.dataflow import base
from towerflow.dataflow.base import DataFlow, Transient, inputs_of, length_of, stages, state_of
from towerflow.dataflow.datapoints import UnevenSamples, stack
from towerflow.dataflow.pools import ReadAhead, ReaderPool, Threads, pack_flow
from towerflow.dataflow.position import StagePosition
from towerflow.dataflow.rows import as_collated_by, split
from towerflow.processes.serialization import Allocate, Serialized
from towerflow.utils import linux, logger, seeding

# A request is a pass and an index. For a batch that is split, it also says which parts of how many are wanted.
Request = tuple[int, int] | tuple[int, int, range, int]
Start = tuple[StagePosition | None, bool]  # a position, and whether to continue its pass
# Whether the pass has ended, the next datapoint or else the skipped files, and the new position.
Item = tuple[bool, Any, StagePosition]
ENDLESS = 2**62
# A flow is empty only after this many passes in a row: a resumed one may have nothing left, and a filter be unlucky.
_MOST_EMPTY_PASSES = 3
OPEN_LATER = "That is slower. Open files and connections on first use, and leave them out in __getstate__."


@dataclass
class Dropped:
    """What `read_at` returns for a datapoint that is left out, with the name of the file if that was the cause."""

    bad_file: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Staging:
    """Asks for a thread that keeps `ahead` datapoints ready, in memory from `allocate` and passed through `prepare`."""

    ahead: int
    allocate: Allocate | None = None
    prepare: Callable[[Any], Any] = lambda datapoint: datapoint


class Producer(Protocol):
    """Reads a streamed flow for a prefetching stage, one pass at a time. `prefetch.py` has the three kinds."""

    def begin(self, start: Start | None) -> None:
        """Drop what was read ahead, and read the next pass, or read on from `start`."""

    def take(self) -> Item:
        """Return the next item of the pass."""

    def close(self) -> None:
        """Stop any thread or process that it started."""


@dataclass
class Workers:
    """The threads and data processes of one stage. They last from pass to pass."""

    threads: Threads | None = None  # a connection may work only in the thread that opened it
    pool: ReaderPool | None = None
    producer: Producer | None = None
    is_unpicklable: bool = False  # whether sending the stage to data processes has failed


class Stage(base.RNGDataFlow):
    """The base of the built-in flows. A subclass defines `read_at` to be addressed, `_stream` to be streamed, or both.

    The flags tell the trainer, and the other stages, how this stage may be read.
    """

    calls_user_code = False  # which may draw from the global generators
    is_expensive = False  # a datapoint costs much more to compute than to send between processes
    may_drop = False  # `read_at` may return `Dropped`
    yields_copies = False  # a datapoint stays valid even if the source reuses its buffers
    is_seekable = True  # its `FlowState` is enough to continue a pass
    may_keep_state = False  # a user's function may remember something that no position records
    is_rewindable = True  # False for a live source, such as a queue
    repeats_in_training = True  # False if training ends with the first pass
    spans_passes = False  # a new pass carries on with the current pass of the input
    tracks_input = False  # it reads ahead, so `input_positions` says where its input logically is
    keeps_passes = True  # each of its passes is one pass of its inputs
    keeps_indices = False  # its datapoint k is made from datapoint k of its one input
    loses_nothing = False  # what is left at the end of a pass opens the next, in it and in a BatchData over it
    skips_bad_records = False  # a source that was told to, which goes for the images in its records too
    replays_cheaply = False  # no pass depends on those before it, and reading one again loads no data
    uses_threads = False  # it runs its input or its function in threads, unless it is addressable
    skipped: dict[str, str] | None = None  # the reason for each bad file, if it is a source that can skip files
    input_positions = Transient[list[StagePosition | None]]()
    left_over = Transient[int]()  # how much the last pass has left for the next, if it `loses_nothing`

    _always_streams = False
    _thread_count, _process_count, _ahead = 1, 0, 0
    _stored_workers = Transient[Workers]()
    _staging_thread = Transient[ReadAhead]()
    _lent_reader = Transient[Callable[[Iterable[Request]], Iterator[Any]]]()
    _open_pass = Transient[Iterator[Any]](is_positional=True)  # an iterator that the next pass takes over

    def _can_address(self) -> bool:
        return True

    def _is_addressed(self) -> bool:
        return not self._always_streams and self._can_address()

    def read_at(self, pass_num: int, index: int) -> Any:
        """Return datapoint `index` of pass `pass_num`, or `Dropped`."""
        raise NotImplementedError

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        """Return the datapoints of pass `pass_num` whose indices are `rows`, stacked into a batch."""
        samples = [self.read_at(pass_num, index) for index in rows]
        try:
            return stack(samples)
        except UnevenSamples as error:
            note_origin(error, trace(self, pass_num, rows[error.odd_one])[0])
            raise

    def read_parts_at(self, pass_num: int, index: int, wanted: range, parts: int) -> list[Any]:
        """Return the `wanted` parts of a datapoint that is cut into `parts` along its rows."""
        return split(self.read_at(pass_num, index), wanted, parts)

    def expect(self, wanted: Sequence[tuple[int, int]]) -> None:
        """Hear the passes and indices that this process reads next, in a run that spans several machines."""

    def name_at(self, pass_num: int, index: int) -> str | None:
        """Return the file and the place that a datapoint comes from, if this is a source that can tell."""
        return None

    def has_record(self, name: str) -> bool:
        """Return whether `name_at` may have given this `name`."""
        return False

    def describe_order(self) -> dict[str, Any]:
        """Return, by name, the settings that decide its datapoints but show in neither a length nor a batch size."""
        return {}

    def answer_request(self, request: Request) -> Any:
        """Return the datapoint, or the parts of it, that `request` names."""
        return self.read_at(*request) if len(request) == 2 else self.read_parts_at(*request)

    def _stream(self) -> Iterator[Any]:
        raise NotImplementedError

    def _read_ahead(self) -> tuple[int, int]:
        """Return how many processes should compute this flow, and how many datapoints ahead."""
        below = [flow._read_ahead() for flow in inputs_of(self) if isinstance(flow, Stage)]
        return max([(self._process_count, self._ahead), *below])

    def _is_copied(self) -> bool:
        """Return whether data processes compute this flow."""
        return self._is_addressed() and self._read_ahead()[0] > 0

    def __iter__(self) -> Iterator[Any]:
        state_of(self)  # a seed drawn now must advance the caller's generator
        return _sparing_globals(self._one_pass()) if runs_user_code(self) else self._one_pass()

    def _one_pass(self) -> Iterator[Any]:
        state = state_of(self)
        if state.begin_pass() and not self.spans_passes and not self.tracks_input:
            for flow in inputs_of(self):
                state_of(flow).leave_pass()
        source = self._addressed_pass() if self._is_addressed() else self._stream()
        for state.index, datapoint in enumerate(source, state.index + 1):  # noqa: B020
            yield datapoint

    def _addressed_pass(self) -> Iterator[Any]:
        state, bad_files = state_of(self), 0
        for answer in read(self, zip(itertools.repeat(state.pass_num), range(state.cursor, indexed_length(self)))):
            state.cursor += 1
            if not isinstance(answer, Dropped):
                yield answer
            elif answer.bad_file:
                bad_files += 1
                note_skipped(self, answer)
        if bad_files:
            logger.warning("Skipped %d of %d images in this pass.", bad_files, state.cursor)

    def _continue_pass(self, new: Iterator[Any]) -> Iterator[Any]:
        """Return the iterator that an earlier pass left open, or else keep `new` open for later passes."""
        self._open_pass = source = self._open_pass or new
        return source

    def seek_inputs_later(self, positions: list[StagePosition | None]) -> None:
        """Keep the inputs' `positions`, to which a stage with `tracks_input` moves them when it next reads."""
        self.input_positions = positions

    def lend_reader(self, reader: Callable[[Iterable[Request]], Iterator[Any]]) -> None:
        """Have this stage's requests answered by `reader`, which runs on the workers of a streamed stage above it."""
        self._lent_reader = reader

    @property
    def _worker_set(self) -> Workers:
        self._stored_workers = workers = self._stored_workers or Workers()
        return workers

    def worker_threads(self) -> Threads:
        """Return this stage's threads."""
        self._worker_set.threads = threads = self._worker_set.threads or Threads(self._thread_count)
        return threads

    def borrow_threads(self, threads: Threads | None) -> None:
        """Use another stage's `threads`. None gives them back, so that `release_workers` does not end them."""
        self._worker_set.threads = threads

    @contextlib.contextmanager
    def keeping_workers(self) -> Iterator[None]:
        """Return a context in which this stage can be seeded without losing its threads and data processes."""
        kept = self._worker_set
        if self._is_copied():
            self._stored_workers = None
        else:
            kept = Workers(kept.threads)
            self._worker_set.threads = None
        yield
        self._stored_workers = kept

    def release_workers(self) -> None:
        """Stop every process and thread that works for this stage."""
        if self._flow_state is None:
            return
        self._flow_state.keep_packed(None)
        self._flow_state.forget_iterators()
        workers = self._worker_set
        running: list[Any] = [self._staging_thread, workers.pool, workers.producer, workers.threads]
        self._staging_thread = workers.pool = workers.producer = workers.threads = None
        for worker in filter(None, running):
            worker.close()

    def seed(self, seed: int) -> None:
        self.release_workers()
        super().seed(seed)


class Wrapper(Stage, base.ProxyDataFlow):
    """The base class of the built-in flows that read one other flow, `self.ds`."""

    def __init__(self, ds: Any) -> None:
        self.ds: Any = as_dataflow(ds)

    def _can_address(self) -> bool:
        return is_indexed(self.ds)


class Router(Stage):
    """The base class of stages that yield other flows' datapoints unchanged, so that fast paths reach through them."""

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        """Return the flow, the pass and the index that datapoint `index` of pass `pass_num` comes from."""
        raise NotImplementedError

    def read_at(self, pass_num: int, index: int) -> Any:
        flow, pass_num, index = self.route_at(pass_num, index)
        return flow.read_at(pass_num, index)

    def read_parts_at(self, pass_num: int, index: int, wanted: range, parts: int) -> list[Any]:
        flow, pass_num, index = self.route_at(pass_num, index)
        return flow.read_parts_at(pass_num, index, wanted, parts)


class PassThrough(Wrapper, Router):
    """A stage that yields the datapoints of its input, and does not affect the seeds."""

    affects_seeds = False

    def _can_address(self) -> bool:
        return is_addressable(self.ds)

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        return self.ds, pass_num, index

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        return self.ds.read_batch_at(pass_num, rows)

    def _stream(self) -> Iterator[Any]:
        return one_pass(self.ds)


class DataFromIterable(Stage):
    """Turns a DataLoader, a list of batches, or any other iterable into a streamed flow."""

    calls_user_code = _always_streams = True
    is_seekable = False

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self.is_rewindable = not isinstance(source, Iterator)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def _stream(self) -> Iterator[Any]:
        return _seeded(self, self._pass)

    def _pass(self) -> Iterator[Any]:
        iterator, collate_fn = iter(self.source), getattr(self.source, "collate_fn", None)
        try:
            for datapoint in iterator:
                yield as_collated_by(collate_fn, datapoint)
        finally:  # a traceback can keep a DataLoader's iterator alive, and its workers with it
            if hasattr(iterator, "_shutdown_workers") and not getattr(self.source, "persistent_workers", False):
                iterator._shutdown_workers()


def as_dataflow(source: Any) -> DataFlow:
    """Return `source` if it is a DataFlow, or else a flow over that iterable."""
    if isinstance(source, DataFlow):
        return source
    if isinstance(source, (str, bytes, type)) or not isinstance(source, Iterable):
        raise TypeError(
            f"Expected a DataFlow, a DataLoader or another iterable of datapoints, not {source!r:.80}. "
            "For a torch Dataset use DataFromDataset, and for a folder of images dataset.ImageFolder."
        )
    return DataFromIterable(source)


def library_stages(flow: DataFlow) -> list[Stage]:
    """Return the stages of `flow` that derive from `Stage`, and so have its flags."""
    return [stage for stage in stages(flow) if isinstance(stage, Stage)]


def is_builtin(flow: DataFlow) -> bool:
    """Return whether the stage `flow` is iterated by `Stage`, rather than by a user's `__iter__`."""
    return type(flow).__iter__ is Stage.__iter__


def stage_runs_user_code(stage: Any) -> bool:
    """Return whether `stage` itself calls the user's code, whatever its inputs do."""
    return not is_builtin(stage) or stage.calls_user_code


def runs_user_code(flow: DataFlow) -> bool:
    """Return whether any stage of `flow` calls the user's code."""
    return any(map(stage_runs_user_code, stages(flow)))


def is_addressable(flow: Any) -> bool:
    """Return whether `read_at` can compute any datapoint of `flow`, or say that it is dropped."""
    # A subclass with its own `reset_state` expects that call in the process that reads it.
    return is_builtin(flow) and type(flow).reset_state.__module__.startswith("towerflow.") and flow._is_addressed()


def is_indexed(flow: Any) -> bool:
    """Return whether `flow` is addressable and never drops a datapoint."""
    return is_addressable(flow) and not any(stage.may_drop for stage in library_stages(flow))


def in_data_processes(flow: DataFlow) -> list[DataFlow]:
    """Return the stages of `flow` that data processes compute."""
    return [stage for stage in library_stages(flow) if stage._is_copied()]


def background_stages(flow: DataFlow) -> list[DataFlow]:
    """Return the stages of `flow` that data processes or threads compute, together with their inputs."""
    threaded = (stage for stage in library_stages(flow) if stage.uses_threads and not is_addressable(stage))
    return [inner for stage in (*in_data_processes(flow), *threaded) for inner in stages(stage)]


def indexed_length(flow: DataFlow) -> int:
    """Return the length of the addressable `flow`, or `ENDLESS` if it has none."""
    length = length_of(flow)
    return ENDLESS if length is None else length


def skip_records(flow: DataFlow) -> list[dict[str, str]]:
    """Return the dicts in which the sources of `flow` list the bad files that they have skipped."""
    return [stage.skipped for stage in library_stages(flow) if stage.skipped is not None]


def note_skipped(flow: DataFlow, dropped: Dropped) -> None:
    """Record a bad image that `flow` has left out, and log it the first time."""
    holders = (stage.skipped for stage in library_stages(flow) if stage.has_record(str(dropped.bad_file)))
    record = next((record for record in holders if record is not None), skip_records(flow)[0])
    if dropped.bad_file not in record:
        logger.warning("Skipping an image. %s", dropped.reason)
    record[str(dropped.bad_file)] = dropped.reason


def origin_of(flow: Any, pass_num: int, index: int) -> tuple[Any, int, int]:
    """Return the lowest stage, its pass and its index that a datapoint of the addressable `flow` can be traced to."""
    while isinstance(flow, Router) or flow.keeps_indices:
        flow, pass_num, index = (
            flow.route_at(pass_num, index) if isinstance(flow, Router) else (flow.ds, pass_num, index)
        )
    return flow, pass_num, index


def trace(flow: Any, pass_num: int, index: int) -> tuple[str | None, Any]:
    """Return the file and the place of a datapoint of the addressable `flow`, if they are known, and its source."""
    source, pass_num, index = origin_of(flow, pass_num, index)
    return source.name_at(pass_num, index), source


def trace_last(flow: Any) -> tuple[str | None, Any]:
    """Do as `trace` does for the datapoint that any `flow` has just given. Both may be None."""
    while is_builtin(flow) and flow.keeps_indices and not flow.tracks_input and not is_addressable(flow):
        flow = flow.ds
    if not is_addressable(flow):
        return None, None
    return trace(flow, state_of(flow).pass_num, state_of(flow).cursor - 1)


def note_origin(error: Exception, name: str | None) -> None:
    """Add to `error` the `name` of the record that has caused it, where exceptions have notes."""
    if name and hasattr(error, "add_note"):  # from Python 3.11
        error.add_note(f"The datapoint is from {name}.")


def passes_to_try(flow: DataFlow) -> Iterator[None]:
    """Yield before each pass that may still give a datapoint, while none does. Filling up a packed row is progress."""
    tries = _MOST_EMPTY_PASSES
    while tries:
        before = [stage.left_over or 0 for stage in library_stages(flow)]
        yield
        tries -= [stage.left_over or 0 for stage in library_stages(flow)] <= before


def can_rewind(flow: DataFlow) -> bool:
    """Return whether `flow` can start again, which a flow over a queue or an iterator cannot."""
    return all(stage.is_rewindable for stage in library_stages(flow))


def one_pass(flow: Any) -> Iterator[Any]:
    """Return an iterator over the next pass of `flow`. Unlike `iter`, it may leave the global generators changed."""
    return flow._one_pass() if is_builtin(flow) else _users_pass(flow)


def _users_pass(flow: DataFlow) -> Iterator[Any]:
    state_of(flow).begin_pass()
    yield from _seeded(flow, flow.__iter__)


def read(flow: Stage, requests: Iterable[Request], sharers: int = 1, staging: Staging | None = None) -> Iterator[Any]:
    """Return the answers to `requests` of the addressable `flow`, in order, from its data processes if it has any.

    The `sharers` devices of a machine divide the processes among them. `staging` applies only to what data processes
    compute, as otherwise the flow's own code would run in the staging thread.
    """
    workers = flow._worker_set
    if flow._staging_thread:
        flow._staging_thread.close()
        flow._staging_thread = None
    if flow._lent_reader:
        return flow._lent_reader(requests)
    processes, ahead = flow._read_ahead()
    if processes and linux.is_linux() and not workers.pool:
        packed = state_of(flow).packed or pack_for_processes(flow, flow)
        if packed:
            workers.pool = ReaderPool(packed, processes, ahead, sharers, staging.allocate if staging else None)
    if not workers.pool:  # `map` would end quietly at a user's StopIteration
        return (flow.answer_request(request) for request in requests)
    answers = workers.pool.answer(requests)
    if staging:  # in the thread, this pass follows the last one
        answers = flow._staging_thread = ReadAhead(map(staging.prepare, answers), staging.ahead, flow.worker_threads())
    return answers


def pack_for_processes(stage: Any, work: Any) -> Serialized | None:
    """Return `work` packed for the data processes of `stage`, or None, with one warning, if it cannot be pickled."""
    if not stage._worker_set.is_unpicklable:
        try:
            return pack_flow(work)
        except Exception as error:
            stage._worker_set.is_unpicklable = True
            logger.warning(
                "The dataflow cannot be sent to data processes (%s), so it is read here. %s", error, OPEN_LATER
            )
    return None


def _seeded(flow: DataFlow, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Run a user's iterator with the global generators seeded anew for each datapoint."""
    state = state_of(flow)
    if state.cursor:  # a resumed pass that had ended, which the flow's own state would take for a new one
        return
    if listener := base.pass_listener_of(flow):
        listener(state.pass_num)
    seeding.seed_globals(seeding.derive(state.seed, "next", state.served))
    for datapoint in start():
        state.served += 1
        yield datapoint
        seeding.seed_globals(seeding.derive(state.seed, "next", state.served))
    state.cursor = 1


def _sparing_globals(source: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while True:
        with seeding.preserved_globals():
            datapoint = next(source, end)
        if datapoint is end:
            return
        yield datapoint
