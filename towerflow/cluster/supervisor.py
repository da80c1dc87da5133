"""Watching the workers. A failure anywhere stops them all, and reaches the chief as one TowerError."""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.cluster.team import Member, Team
from towerflow.comm.base import Communicator
from towerflow.device.service import serve
from towerflow.errors import Interrupted, TowerError
from towerflow.placement import Placement
from towerflow.processes import process
from towerflow.processes.channel import PeerLost
from towerflow.utils import logger
from towerflow.utils.concurrency import join_briefly


class Supervisor:
    """It starts them as child processes, unless a `team` has them already."""

    def __init__(
        self,
        placement: Placement,
        team: Team | None,
        timeout: float | None,
        on_signal: Callable[[int], None],
        on_nudge: Callable[[], None],
    ) -> None:
        self.workers: list[process.Child | Member] = []
        self._team = team
        self.failure: str | None = None
        self.abandoned = False
        self._comm: Communicator | None = None  # until the devices are connected
        self._on_wake = on_nudge
        self._tower_thread: threading.Thread | None = None
        self._placement = placement
        self._timeout = timeout
        self._on_signal = on_signal
        self._chief = threading.current_thread()
        self._threads: list[threading.Thread] = []
        self._working_since: float | None = None
        self._progress_count = 0
        self._failing = threading.RLock()
        self._over = threading.Event()  # failed, or closed
        self._can_nudge = process.NUDGE_SIGNAL is not None and self._chief is threading.main_thread()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(process.listening(self._hear))
            if self._can_nudge and process.NUDGE_SIGNAL:
                previous = signal.signal(process.NUDGE_SIGNAL, self._on_nudge)
                stack.callback(signal.signal, process.NUDGE_SIGNAL, previous or signal.SIG_DFL)
            stack.callback(self.close)
            if self._team:
                self.workers += self._team.enlist(self._placement)
            for rank in range(len(self.workers) + 1, len(self._placement.devices)):
                self.workers.append(process.Child(self._placement.name_of(rank), serve))
            if self._timeout is not None:
                watchdog = threading.Thread(target=self._watch_the_clock, name="towerflow-watchdog", daemon=True)
                watchdog.start()
                self._threads.append(watchdog)
            yield

    def watch_collectives(self, comm: Communicator) -> None:
        """From now on, a failure aborts the chief's collectives, and the time-out is that of a step."""
        self._comm = comm

    def watch_thread(self, thread: threading.Thread) -> None:
        """The chief's towers run in `thread`, so a stall shows that thread's stack."""
        self._tower_thread = thread

    def close(self) -> None:
        self._over.set()
        for worker in self.workers:
            worker.kill()
        for worker in self.workers:
            worker.stop()
        join_briefly(self._threads)

    def check(self) -> None:
        if self.failure is not None:
            raise TowerError(self.failure)

    def __enter__(self) -> None:
        """Around the chief's part of any work that the devices share. If it raises, they are out of step."""
        self.check()
        self._working_since = time.monotonic()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._working_since = None
        if error is None or isinstance(error, Interrupted):
            return
        if isinstance(error, PeerLost):
            self._over.wait(5)  # for the lost process's watcher to give the cause
            self.fail(f"The link between the devices failed: {error}")
            raise TowerError(self.failure) from None
        if isinstance(error, TowerError):
            self.fail(str(error))
            if self.failure != str(error):
                raise TowerError(self.failure) from None
        else:
            self.abandoned = self.failure is None
            self.fail(f"The devices were stopped by {error!r}.", log=False)

    def fail(self, message: str, log: bool = True) -> None:
        """Only the first cause counts; what follows is its effect."""
        with self._failing:
            if self.failure is not None:
                return
            self.failure = message
            if log:
                logger.error("%s", message)
            for worker in self.workers:
                worker.kill(message if log else None)
            self._over.set()
        if self._comm:
            self._comm.abort()
        self.nudge()

    def nudge(self) -> None:
        if self._can_nudge and process.NUDGE_SIGNAL and threading.current_thread() is not self._chief:
            signal.pthread_kill(self._chief.ident or 0, process.NUDGE_SIGNAL)

    def _on_nudge(self, number: int, frame: object) -> None:
        """Frees a chief that waits in a tower or for data. A callback is left to finish."""
        if self._working_since is not None:
            self.check()
            self._on_wake()

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "signal":
            self._on_signal(detail)
        elif kind == "progress":
            self._progress_count += 1
        else:
            self.fail(detail)

    def _watch_the_clock(self) -> None:
        assert self._timeout is not None
        tick = min(self._timeout / 4, 1)
        watched, waited = None, 0.0
        # Ticks are counted, so that time for which the whole job was suspended is not.
        while not self._over.wait(tick):
            # A callback may be waiting for a collective that an earlier step has left in the GPU's queue.
            now = self._working_since or (self._comm and self._comm.queued_work()), self._progress_count
            watched, waited = now, waited + tick if now[0] is not None and now == watched else 0
            if waited >= (self._timeout if self._comm else max(self._timeout, process.START_SECONDS)):
                self.fail(self._describe_stall())

    def _describe_stall(self) -> str:
        frame = sys._current_frames().get(((process.own_activity() and self._tower_thread) or self._chief).ident or 0)
        devices = [(process.own_activity(), "".join(traceback.format_stack(frame)) + process.describe_awaited())]
        devices += [worker.whereabouts() for worker in self.workers]
        # A device that waits for the others has no activity.
        stuck = [rank for rank, (activity, stack) in enumerate(devices) if activity or not stack]
        lines = [
            f"No progress for {self._timeout:g} seconds. If a step can take that long, raise the trainer's timeout."
        ]
        for rank in stuck or range(len(devices)):
            activity, stack = devices[rank]
            lines.append(f"{self._placement.name_of(rank)} is stuck{f' while {activity}' if activity else ''}:")
            lines.append(stack or "It does not answer; it may be suspended.")
        return "\n".join(lines)
