"""The driver of a run on Ray or Spark. It is the caller's process, which starts the ranks and awaits the result."""

import contextlib
import functools
import os
import queue
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from towerflow.cluster.base import Cluster, EngineFailure, Offer
from towerflow.cluster.rank_process import RankSetup, run_task
from towerflow.errors import Interrupted, TowerError
from towerflow.processes import network
from towerflow.processes.process import WatchedProcess
from towerflow.processes.serialization import Serialized

_ARRIVAL_SECONDS = 600  # once there is room; the engine may still have an environment to install
_WIND_DOWN_SECONDS = 10  # for the chief to finish a checkpoint, after a worker is lost
_CAUSE_SECONDS = 1  # for a better account of a loss than the first


class WorkerLost(TowerError):
    """A process or a machine of the cluster is gone, through no fault of the user's code."""


class Driver:
    """Runs `job(world, channel)` in rank 0, once. A stop signal reaches the job as a number on that channel.

    `own_signal()` gives the stop signal that the driver has had, if any. `on_stat(step, name, value)` gets the stats.
    """

    def __init__(
        self, job: Serialized, own_signal: Callable[[], int | None], on_stat: Callable[[int, str, float], None]
    ) -> None:
        self._job, self._own_signal, self._on_stat = job, own_signal, on_stat
        self._tasks: list[WatchedProcess] = []
        self._events: queue.SimpleQueue[tuple[int, str, Any]] = queue.SimpleQueue()
        self._started = self._told_to_stop = False
        self._loss = ""  # the best account so far of a process that was lost
        self._knows_cause = False  # whether that account is from the parent of the process
        self._give_up_at = float("inf")
        self.outside_signal: str | None = None  # says which rank was told to stop, if one was

    def run(self, cluster: Cluster, offer: Offer) -> Any:
        """Start the ranks that `cluster` has offered. Return the job's result, or raise its error or WorkerLost."""
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(contextlib.closing(network.Listener(offer.listen_on, offer.reach_at)))
            engine_failure = stack.enter_context(cluster.running(offer, functools.partial(run_task, listener.endpoint)))
            check = functools.partial(self._check_start, offer, engine_failure)
            for rank, (channel,) in stack.enter_context(listener.rendezvous(range(offer.count), 1, check)).items():
                self._start_rank(rank, channel, cluster.name, offer.count)
            return self._await_result(engine_failure)

    def _check_start(self, offer: Offer, engine_failure: EngineFailure, missing: str, seconds: float) -> None:
        if self._own_signal():
            raise Interrupted
        if (problem := engine_failure()) or seconds > _ARRIVAL_SECONDS:
            raise TowerError(
                f"Rank {missing} did not start. Every machine needs towerflow, and must be able to connect to "
                f"this one at {offer.reach_at}.\n{problem or ''}".strip()
            )

    def _start_rank(self, rank: int, channel: network.NetworkChannel, launcher: str, world_size: int) -> None:
        name, path = f"Rank {rank}, at {channel.peer_address},", [os.path.abspath(entry) for entry in sys.path]
        channel.keep_alive(network.link_timeout())
        events = self._events  # a reference to `self` would be a cycle that keeps the job's shared memory
        task = WatchedProcess(channel, channel, lambda kind, detail: events.put((rank, kind, detail)))
        self._tasks.append(task)
        task.start_watching(name)
        task.send(
            RankSetup(launcher, world_size, os.getcwd(), path, network.link_timeout(), None if rank else self._job)
        )

    def _await_result(self, engine_failure: EngineFailure) -> Any:
        while time.monotonic() < self._give_up_at or not self._events.empty():
            if number := self._own_signal():
                if not self._started:
                    raise Interrupted
                self._stop_chief(number)
            with contextlib.suppress(queue.Empty):
                rank, kind, detail = self._events.get(timeout=0.1)
                if kind == "result":
                    return detail.open()
                self._hear(rank, kind, detail)
        raise WorkerLost(self._loss if self._knows_cause else f"{self._loss}\n{engine_failure() or ''}".strip())

    def _hear(self, rank: int, kind: str, detail: Any) -> None:
        if kind == "stat":
            self._on_stat(*detail)
        elif kind == "endpoint":
            for task in self._tasks[1:]:
                task.send(detail)
        elif kind == "started":
            self._started = True
        elif kind == "signal":
            self.outside_signal = self.outside_signal or f"Rank {rank} was sent {signal.Signals(detail).name}."
            self._stop_chief(detail)
        elif kind in ("lost", "disconnected"):
            account = detail if kind == "lost" else f"{self._tasks[rank].name} was lost."
            self._note_loss(account, kind == "lost", _WIND_DOWN_SECONDS if rank and self._started else _CAUSE_SECONDS)
        elif kind == "error":
            packed, trace, lost_worker = detail
            if not lost_worker and not self._loss:
                raise _unpack_error(packed, trace)
            self._note_loss(str(_unpack_error(packed, trace)), False, _CAUSE_SECONDS)
        elif kind == "failed" and not self._loss:
            raise TowerError(detail)

    def _note_loss(self, account: str, knows_cause: bool, seconds: float) -> None:
        if not self._loss or (knows_cause and not self._knows_cause):
            self._loss, self._knows_cause = account, knows_cause
        self._give_up_at = min(self._give_up_at, time.monotonic() + seconds)

    def _stop_chief(self, number: int) -> None:
        if not self._told_to_stop:
            self._told_to_stop = True
            self._tasks[0].send(number)


def _unpack_error(packed: Serialized | None, trace: str) -> BaseException:
    """Return the chief's own exception if it can be unpickled, with the chief's traceback as its cause."""
    remote = TowerError(f"In the chief:\n{trace}")
    with contextlib.suppress(Exception):
        if packed and isinstance(error := packed.open(), BaseException):
            error.__cause__ = None if isinstance(error, TowerError) else remote
            return error
    return remote
