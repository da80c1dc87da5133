"""Runners, which compute a whole flow ahead of its reader. They change the speed, never the datapoints."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, inputs_of, length_of, place_of, restart, separate_copy, set_seed
from towerflow.dataflow.combine import Interleaved
from towerflow.dataflow.passes import FixedSizeData
from towerflow.dataflow.position import can_seek
from towerflow.dataflow.producers import InlineProducer, ProcessProducer, ThreadProducer, slow_parts
from towerflow.dataflow.routing import PassThrough
from towerflow.dataflow.stage import (
    Staging,
    can_rewind,
    is_addressable,
    pack_for_processes,
    skip_records,
    stage_runs_user_code,
    threads_of,
)
from towerflow.dataflow.threads import map_in_threads
from towerflow.utils import checks, linux, logger, seeding


class Prefetch(PassThrough):
    """An addressable input stays so, and is computed by `_processes` processes.

    A streamed one is read by a single producer, as copies of it would repeat each other's samples.
    """

    _places_input = True
    _processes = 1
    _ahead = 50
    _staging: Staging | None = None  # a trainer sets it on the stage that it reads

    def _producer(self) -> Any:
        raise NotImplementedError

    def _in_thread(self, ahead: int, keep: Callable[[Any], Any] = datapoints.copy_arrays) -> ThreadProducer:
        """`keep` copies a datapoint, as the flow may reuse its buffers."""
        if _runs_user_code_here(self.ds):
            say_threads_are_inexact(self)
        return ThreadProducer(InlineProducer(self.ds, keep), ahead, threads_of(self))

    def _read_ahead(self) -> tuple[int, int]:
        return max(super()._read_ahead(), (self._processes, self._ahead))

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._place.cache["input positions"] = [None]  # in a data process, the input may not look as it does here

    def _start(self, mid_pass: bool) -> dict[str, Any]:
        """Set the producer going on a pass, unless it is at the start of one already."""
        cache = place_of(self).cache
        if "helper" not in cache:
            cache["helper"] = self._producer()
        if cache.get("running") != "in a pass":
            start = cache.get("input positions", [None])[0], mid_pass
            cache["helper"].begin(None if cache.get("running") == "between passes" else start)
            cache["running"] = "in a pass"
        return cache

    def _stream(self) -> Iterator[Any]:
        if place_of(self).cache.get("running") == "being read":
            warn_of_abandoning(self)
        cache = self._start(mid_pass=place_of(self).index > 0)
        if can_rewind(self.ds):  # or else the next pass takes over what has been read ahead
            cache["running"] = "being read"
        while True:
            ended, datapoint, position = cache["helper"].take()
            cache["input positions"] = [position]
            if ended:
                break
            yield datapoint
        cache["running"] = "between passes"
        for ours, theirs in zip(skip_records(self.ds), datapoint, strict=False):
            ours.update(theirs)

    def _use_copies(self, runner: Callable[[], Any], count: int) -> bool:
        """Read `count` runners in turn, unless the input can be shared out exactly."""
        if is_addressable(self.ds):
            logger.info("independent=True is not needed: the workers share out %s exactly.", type(self.ds).__name__)
            return False
        if not can_rewind(self.ds):
            raise ValueError("independent=True needs copies of the flow, but a queue or an iterator has none.")
        length = length_of(self.ds)
        self.ds = Interleaved([runner() for _ in range(count)])
        if length:
            self.ds = FixedSizeData(self.ds, length)
        self._processes = 0
        return True


class MultiProcessRunner(Prefetch):
    """Computes `ds` in `num_proc` data processes, about `num_prefetch` datapoints ahead.

    With `independent=True`, each process runs its own copy of a streamed flow under its own seed, and their
    datapoints are taken in turn. That suits a flow of random samples; any other would repeat itself.
    """

    def __init__(self, ds: Any, num_prefetch: int, num_proc: int, *, independent: bool = False) -> None:
        super().__init__(ds)
        self._ahead = checks.whole_number("num_prefetch", num_prefetch)
        self._processes = checks.whole_number("num_proc", num_proc, minimum=0)
        if independent and num_proc:
            ahead = -(-num_prefetch // num_proc)
            self._use_copies(lambda: MultiProcessRunner(separate_copy(self.ds), ahead, 1), num_proc)
        self._processes = usable_processes(self._processes)
        if self._processes > 1 and not is_addressable(self.ds) and not slow_parts(self.ds):
            logger.warning(
                "%s is streamed, so one process reads it, not %d. To use them all, build it from indexed "
                "stages such as DataFromDataset and MapData(..., one_to_one=True), move the work into "
                "MultiProcessMapData, or pass independent=True if copies of it give different samples.",
                type(self.ds).__name__,
                self._processes,
            )

    def _is_copied(self) -> bool:
        return self._processes > 0

    def reset_state(self) -> None:
        if self._processes:  # the input is reset in the process that reads it
            set_seed(self, seeding.draw_seed())
        else:
            super().reset_state()

    def _producer(self) -> Any:
        if not self._processes:
            return InlineProducer(self.ds)
        seed = place_of(self.ds).given_seed
        parcel = pack_for_processes(self, self.ds)
        self._gives_copies = parcel is not None
        if parcel:
            staging, helpers = self._staging, self._processes if self._processes > 1 else 0
            producer = ProcessProducer(parcel, seed, self._ahead, helpers, staging.allocate if staging else None)
            return ThreadProducer(producer, staging.ahead, threads_of(self)) if staging else producer
        restart(self.ds, seed)  # as the data process would have
        return InlineProducer(self.ds)


class MultiProcessRunnerZMQ(MultiProcessRunner):
    """MultiProcessRunner with Tensorpack's other signature: `hwm` datapoints ahead. It needs no ZeroMQ."""

    def __init__(self, ds: Any, num_proc: int = 1, hwm: int = 50, *, independent: bool = False) -> None:
        super().__init__(ds, checks.whole_number("hwm", hwm), num_proc, independent=independent)


class MultiThreadRunner(Prefetch):
    """Like MultiProcessRunner, in threads that share the flow which `get_df()` builds. It is streamed.

    With `independent=True`, each thread has a flow of its own.
    """

    _has_threads = True

    def __init__(
        self, get_df: Callable[[], Any], num_prefetch: int, num_thread: int, *, independent: bool = False
    ) -> None:
        if not callable(get_df):
            raise TypeError("get_df must be a function that builds the flow, such as `lambda: flow`.")
        super().__init__(get_df())
        self._ahead = checks.whole_number("num_prefetch", num_prefetch)
        self._threads = checks.whole_number("num_thread", num_thread)
        if independent:
            ahead = -(-num_prefetch // num_thread)
            if self._use_copies(lambda: MultiThreadRunner(lambda: separate_copy(get_df()), ahead, 1), num_thread):
                self._threads = 0
        elif num_thread > 1 and not is_addressable(self.ds):
            logger.warning(
                "%s is streamed, so one thread reads it, not %d. Use MultiThreadMapData, or pass "
                "independent=True if copies of it give different samples.",
                type(self.ds).__name__,
                num_thread,
            )

    def _can_address(self) -> bool:
        return False

    def _producer(self) -> Any:
        if is_addressable(self.ds):
            if _runs_user_code_here(self.ds):
                say_threads_are_inexact(self)
            reader = functools.partial(map_in_threads, self.ds._answer, threads_of(self), self._ahead)
            place_of(self.ds).cache["reader"] = reader
        elif self._threads:
            return self._in_thread(self._ahead)
        return InlineProducer(self.ds)


def usable_processes(wanted: int) -> int:
    if wanted and not linux.is_linux():
        logger.warning("Data processes need Linux, so this flow is read between steps.")
        return 0
    return wanted


def _is_first_time(stage: DataFlow, flag: str) -> bool:
    first, vars(stage)[flag] = flag not in vars(stage), True
    return first


def say_threads_are_inexact(stage: DataFlow) -> None:
    if _is_first_time(stage, "_said_inexact"):
        logger.info(
            "%s runs your code in a thread. The run repeats exactly only if that code draws its random numbers "
            "from self.rng or through imgaug; data processes have no such limit.",
            type(stage).__name__,
        )


def warn_of_abandoning(stage: Any) -> None:
    if not can_seek(stage.ds) and _is_first_time(stage, "_said_abandoned"):
        logger.warning(
            "A pass of %s was left unfinished. If its input carries on from pass to pass, what was read ahead is "
            "lost: give the input state_dict() and load_state_dict(), or wrap this stage in FixedSizeData.",
            type(stage).__name__,
        )


def _runs_user_code_here(flow: Any) -> bool:
    if isinstance(flow, Prefetch):
        return False
    return stage_runs_user_code(flow) or any(map(_runs_user_code_here, inputs_of(flow)))


PrefetchData = MultiProcessRunner
PrefetchDataZMQ = MultiProcessRunnerZMQ
MultiThreadPrefetchData = MultiThreadRunner
