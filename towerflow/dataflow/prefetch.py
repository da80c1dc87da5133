"""Stages that compute a whole flow ahead of its reader. They change the speed, and never the datapoints.

Such a stage reads a streamed flow through a producer, which works in the calling thread, a thread or a process.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

from towerflow.dataflow import base, datapoints, pools, stage
from towerflow.dataflow.base import Transient, inputs_of, length_of, restart, separate_copy, set_seed, state_of
from towerflow.dataflow.combine import Interleaved
from towerflow.dataflow.passes import FixedSizeData
from towerflow.dataflow.position import StagePosition
from towerflow.dataflow.stage import Item, PassThrough, Producer, Staging, Start, Wrapper, can_rewind, is_addressable
from towerflow.dataflow.stream import can_seek, position_of, same_stages, seek
from towerflow.processes import process
from towerflow.processes.channel import Channel
from towerflow.processes.serialization import Allocate, Serialized
from towerflow.utils import checks, linux, logger, seeding

_MORE, _BEGUN = "more", "begun"


class InlineProducer(Producer):
    """Reads in the calling thread. It stops at the end of a pass, as the next one may never be wanted."""

    def __init__(self, flow: base.DataFlow, keep: Callable[[Any], Any] = lambda datapoint: datapoint) -> None:
        self._flow, self._keep = flow, keep
        self._first: StagePosition | None = None

    def begin(self, start: Start | None) -> None:
        self._items = self.produce(start)

    def produce(self, start: Start | None) -> Iterator[Item]:
        """Yield the items of the pass that `start` names, as `begin` and `take` would give them."""
        flow, (position, mid_pass) = self._flow, start or (None, False)
        position = (position or self._first) if start else None
        self._first = self._first or position_of(flow)
        if position and not same_stages(position, position_of(flow)):
            logger.warning("The dataflow's stages have changed, so it does not continue where it stopped.")
        elif position:
            seek(flow, position, mid_pass)
        for datapoint in stage.one_pass(flow):
            yield False, self._keep(datapoint), position_of(flow)
        yield True, [dict(record) for record in stage.skip_records(flow)], position_of(flow)

    def take(self) -> Item:
        return next(self._items)

    def close(self) -> None:
        self._items = iter(())  # the pass refers back to this object, so its threads would last until a collection


class ThreadProducer(Producer):
    """Runs another producer in a thread, up to `ahead` datapoints ahead."""

    def __init__(self, reader: "InlineProducer | ProcessProducer", ahead: int, threads: pools.Threads) -> None:
        self._reader, self._ahead, self._threads = reader, ahead, threads
        self._thread: pools.ReadAhead | None = None

    def begin(self, start: Start | None) -> None:
        if self._thread:
            self._thread.close()
        self._thread = pools.ReadAhead(self._reader.produce(start), self._ahead, self._threads)

    def take(self) -> Item:
        assert self._thread is not None
        return next(self._thread)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        self._reader.close()


class ProcessProducer(Producer):
    """Reads in a data process. With `helpers`, that many more processes compute each of the flow's `_slow_parts`."""

    def __init__(
        self, packed: Serialized, seed: int, ahead: int, helpers: int, allocate: Allocate | None = None
    ) -> None:
        self._child = process.Child("The data process", _serve, allocate=allocate)
        self._stop = weakref.finalize(self, self._child.stop)
        self._ahead, self._unconfirmed = min(ahead, pools.MOST_AHEAD_PER_PROCESS), 0
        self._child.send((packed, seed, helpers))

    def begin(self, start: Start | None) -> None:
        for message in (start, *itertools.repeat(_MORE, self._ahead)):
            self._child.send(message)
        self._unconfirmed += 1

    def take(self) -> Item:
        while self._unconfirmed:  # what comes before belongs to a pass that was abandoned
            self._unconfirmed -= self._child.receive() == _BEGUN
        self._child.send(_MORE)
        return pools.receive_datapoint(self._child)

    def produce(self, start: Start | None) -> Iterator[Item]:
        """Yield the items of the pass that `start` names, as `begin` and `take` would give them."""
        self.begin(start)
        while not (item := self.take())[0]:
            yield item
        yield item

    def close(self) -> None:
        self._stop()


def _slow_parts(flow: Any) -> list[Any]:
    """Return the largest parts of the streamed `flow` that several processes can compute, and that are worth it."""
    if is_addressable(flow):
        return [flow] if any(inner.is_expensive for inner in stage.library_stages(flow)) else []
    return [part for source in inputs_of(flow) for part in _slow_parts(source)]


def _serve(channel: Channel) -> None:
    packed, seed, helpers = channel.receive()
    flow = pools.open_flow(packed)
    restart(flow, seed)
    for part in _slow_parts(flow) if helpers else ():
        if packed := stage.pack_for_processes(part, part):
            part.lend_reader(pools.ReaderPool(packed, helpers, 4 * helpers).answer)
    producer, failure = InlineProducer(flow), None
    for message in pools.incoming(channel):
        if message != _MORE:
            producer.begin(message)
            failure = None
            channel.send(_BEGUN)
            continue
        try:
            reply = failure or Serialized.pack(producer.take())
        except StopIteration:
            continue
        except Exception:
            reply = failure = Serialized.pack(pools.Failure.current())
        channel.send_parcel(reply)


class ReadsAhead(Wrapper):
    """The base of the stages that read their input ahead of what they yield, in threads or in processes."""

    tracks_input = True
    _has_noted_threads = _has_warned_of_abandoning = False

    def _note_inexact_threads(self) -> None:
        if not self._has_noted_threads:
            self._has_noted_threads = True
            logger.info(
                "%s runs your code in a thread. The run repeats exactly only if that code draws its random numbers "
                "from self.rng or through imgaug; data processes have no such limit.",
                type(self).__name__,
            )

    def _warn_of_abandoning(self) -> None:
        if not can_seek(self.ds) and not self._has_warned_of_abandoning:
            self._has_warned_of_abandoning = True
            logger.warning(
                "A pass of %s was left unfinished. If its input carries on from pass to pass, what was read ahead is "
                "lost: give the input state_dict() and load_state_dict(), or wrap this stage in FixedSizeData.",
                type(self).__name__,
            )


class Prefetch(PassThrough, ReadsAhead):
    """The base class of the prefetching stages. An addressable input stays so, and data processes share its work.

    A streamed input is read by a single producer, as copies of it would repeat each other's samples.
    """

    _process_count, _ahead = 1, 50
    _pass_phase = Transient[Literal["in a pass", "being read", "between passes"]](is_positional=True)
    _staging: Staging | None = None

    def set_staging(self, staging: Staging | None) -> None:
        """Have the producer keep datapoints ready for a device as `staging` says. None ends that."""
        self._staging = staging

    def _new_producer(self) -> Producer:
        raise NotImplementedError

    def _in_thread(self, ahead: int, keep: Callable[[Any], Any] = datapoints.copy_arrays) -> ThreadProducer:
        """Return a producer that reads in a thread. `keep` copies a datapoint, as the flow may reuse its buffers."""
        if _runs_user_code_here(self.ds):
            self._note_inexact_threads()
        return ThreadProducer(InlineProducer(self.ds, keep), ahead, self.worker_threads())

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.input_positions = [None]  # in a data process, the input may not look as it does here

    def start_producer(self, mid_pass: bool) -> Producer:
        """Return the producer, after starting it on a pass if it is not in one. `mid_pass` continues a resumed pass."""
        self._worker_set.producer = producer = self._worker_set.producer or self._new_producer()
        if self._pass_phase != "in a pass":
            start = (self.input_positions or [None])[0], mid_pass
            producer.begin(None if self._pass_phase == "between passes" else start)
            self._pass_phase = "in a pass"
        return producer

    def _stream(self) -> Iterator[Any]:
        if self._pass_phase == "being read":
            self._warn_of_abandoning()
        producer = self.start_producer(mid_pass=state_of(self).index > 0)
        if can_rewind(self.ds):  # or else the next pass takes over what has been read ahead
            self._pass_phase = "being read"
        while True:
            ended, datapoint, position = producer.take()
            self.input_positions = [position]
            if ended:
                break
            yield datapoint
        self._pass_phase = "between passes"
        for ours, theirs in zip(stage.skip_records(self.ds), datapoint, strict=False):
            ours.update(theirs)

    def _use_copies(self, runner: Callable[[], Any], count: int) -> bool:
        """Read `count` runners in turn, unless the input can be shared out exactly. Return whether they are used."""
        if is_addressable(self.ds):
            logger.info("independent=True is not needed: the workers share out %s exactly.", type(self.ds).__name__)
            return False
        if not can_rewind(self.ds):
            raise ValueError("independent=True needs copies of the flow, but a queue or an iterator has none.")
        length = length_of(self.ds)
        self.ds = Interleaved([runner() for _ in range(count)])
        if length:
            self.ds = FixedSizeData(self.ds, length)
        self._process_count = 0
        return True


class MultiProcessRunner(Prefetch):
    """Computes `ds` in `num_proc` data processes, about `num_prefetch` datapoints ahead.

    With `independent=True`, each process runs its own copy of a streamed flow under its own seed, and their
    datapoints are taken in turn. That suits a flow of random samples; any other would repeat itself.
    """

    def __init__(self, ds: Any, num_prefetch: int, num_proc: int, *, independent: bool = False) -> None:
        super().__init__(ds)
        self._ahead = checks.whole_number("num_prefetch", num_prefetch)
        self._process_count = checks.whole_number("num_proc", num_proc, minimum=0)
        if independent and num_proc:
            ahead = -(-num_prefetch // num_proc)
            self._use_copies(lambda: MultiProcessRunner(separate_copy(self.ds), ahead, 1), num_proc)
        self._process_count = usable_processes(self._process_count)
        if self._process_count > 1 and not is_addressable(self.ds) and not _slow_parts(self.ds):
            logger.warning(
                "%s is streamed, so one process reads it, not %d. To use them all, build it from indexed "
                "stages such as DataFromDataset and MapData(..., one_to_one=True), move the work into "
                "MultiProcessMapData, or pass independent=True if copies of it give different samples.",
                type(self.ds).__name__,
                self._process_count,
            )

    def _is_copied(self) -> bool:
        return self._process_count > 0

    def reset_state(self) -> None:
        if self._process_count:  # the input is reset in the process that reads it
            set_seed(self, seeding.draw_seed())
        else:
            super().reset_state()

    def _new_producer(self) -> Producer:
        if not self._process_count:
            return InlineProducer(self.ds)
        seed = state_of(self.ds).given_seed
        packed = stage.pack_for_processes(self, self.ds)
        self.yields_copies = packed is not None
        if packed:
            staging, helpers = self._staging, self._process_count if self._process_count > 1 else 0
            producer = ProcessProducer(packed, seed, self._ahead, helpers, staging.allocate if staging else None)
            return ThreadProducer(producer, staging.ahead, self.worker_threads()) if staging else producer
        restart(self.ds, seed)  # as the data process would have
        return InlineProducer(self.ds)


class MultiProcessRunnerZMQ(MultiProcessRunner):
    """A MultiProcessRunner with Tensorpack's other signature, `hwm` datapoints ahead. It needs no ZeroMQ."""

    def __init__(self, ds: Any, num_proc: int = 1, hwm: int = 50, *, independent: bool = False) -> None:
        super().__init__(ds, checks.whole_number("hwm", hwm), num_proc, independent=independent)


class MultiThreadRunner(Prefetch):
    """Computes the flow that `get_df()` builds in `num_thread` threads, about `num_prefetch` datapoints ahead.

    The result is streamed. With `independent=True`, each thread has a flow of its own.
    """

    uses_threads = _always_streams = True

    def __init__(
        self, get_df: Callable[[], Any], num_prefetch: int, num_thread: int, *, independent: bool = False
    ) -> None:
        if not callable(get_df):
            raise TypeError("get_df must be a function that builds the flow, such as `lambda: flow`.")
        super().__init__(get_df())
        self._ahead = checks.whole_number("num_prefetch", num_prefetch)
        self._thread_count = checks.whole_number("num_thread", num_thread)
        if independent:
            ahead = -(-num_prefetch // num_thread)
            if self._use_copies(lambda: MultiThreadRunner(lambda: separate_copy(get_df()), ahead, 1), num_thread):
                self._thread_count = 0
        elif num_thread > 1 and not is_addressable(self.ds):
            logger.warning(
                "%s is streamed, so one thread reads it, not %d. Use MultiThreadMapData, or pass "
                "independent=True if copies of it give different samples.",
                type(self.ds).__name__,
                num_thread,
            )

    def _new_producer(self) -> Producer:
        if is_addressable(self.ds):
            if _runs_user_code_here(self.ds):
                self._note_inexact_threads()
            reader = functools.partial(pools.map_in_threads, self.ds.answer_request, self.worker_threads(), self._ahead)
            self.ds.lend_reader(reader)
        elif self._thread_count:
            return self._in_thread(self._ahead)
        return InlineProducer(self.ds)


def usable_processes(wanted: int) -> int:
    """Return the `wanted` number of data processes on Linux, and elsewhere 0 with a warning."""
    if wanted and not linux.is_linux():
        logger.warning("Data processes need Linux, so this flow is read between steps.")
        return 0
    return wanted


def _runs_user_code_here(flow: Any) -> bool:
    if isinstance(flow, Prefetch):
        return False
    return stage.stage_runs_user_code(flow) or any(map(_runs_user_code_here, inputs_of(flow)))


PrefetchData = MultiProcessRunner
PrefetchDataZMQ = MultiProcessRunnerZMQ
MultiThreadPrefetchData = MultiThreadRunner
