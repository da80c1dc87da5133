"""Watching the workers. A failure anywhere stops them all, and reaches the chief as one TowerError."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.cluster.remote_workers import RemoteWorker, World
from towerflow.comm.base import Communicator
from towerflow.device.service import serve
from towerflow.errors import Interrupted, TowerError
from towerflow.placement import Placement
from towerflow.processes import debugger, process
from towerflow.processes.channel import PeerLost
from towerflow.utils import logger
from towerflow.utils.concurrency import join_briefly


class Supervisor:
    """Watches the workers of `placement`. It starts them as children, unless a launcher has started a `world`.

    Enter it around the chief's part of any work that the devices share, which may stall for `timeout` seconds at most.
    `on_signal` gets the workers' stop signals, and `on_nudge` runs in the chief's thread when `nudge` interrupts it.
    """

    def __init__(
        self,
        placement: Placement,
        world: World | None,
        timeout: float | None,
        on_signal: Callable[[int], None],
        on_nudge: Callable[[], None],
    ) -> None:
        self._placement, self._world, self._timeout = placement, world, timeout
        self._on_signal, self._on_nudge = on_signal, on_nudge
        self.workers: list[process.Child | RemoteWorker] = []
        self.failure: str | None = None
        self.abandoned = False  # whether the chief has left in mid-work, as after a StopTraining
        self.on_share: Callable[[Any], None] = lambda detail: None  # hears that a device has written part of a save
        self.before_stopping: Callable[[], None] = lambda: None  # runs if a failure leaves every process alive
        self._comm: Communicator | None = None  # until the devices are connected
        self._chief = threading.current_thread()
        self._tower_thread: threading.Thread | None = None
        self._watchdog = threading.Thread(target=self._watch_for_stalls, name="towerflow-watchdog", daemon=True)
        self._working_since: float | None = None
        self._progress_count = 0
        self._failing = threading.RLock()
        self._over = threading.Event()  # failed, or closed
        self._nudge_signal = process.NUDGE_SIGNAL if self._chief is threading.main_thread() else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside the block, the `workers` run and are watched. Afterwards they are stopped."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(process.listening(self._hear))
            if self._nudge_signal:
                previous = signal.signal(self._nudge_signal, self._handle_nudge)
                stack.callback(signal.signal, self._nudge_signal, previous or signal.SIG_DFL)
            stack.callback(self.close)
            for rank in range(1, len(self._placement.devices)):
                if self._world:
                    self.workers.append(self._world.workers[rank - 1])
                    self.workers[-1].start_watching(self._placement.name_of(rank))
                else:
                    self.workers.append(process.Child(self._placement.name_of(rank), serve))
            if self._timeout is not None:
                self._watchdog.start()
            yield

    def watch_collectives(self, comm: Communicator) -> None:
        """From now on, a failure aborts the collectives of `comm`, and the timeout is that of a step."""
        self._comm = comm

    def watch_thread(self, thread: threading.Thread) -> None:
        """Show the stack of `thread` if the chief stalls, as its towers run there."""
        self._tower_thread = thread

    def close(self) -> None:
        """Stop the workers and the watchdog. It may be called again."""
        self._over.set()
        for worker in self.workers:
            worker.kill()
        for worker in self.workers:
            if isinstance(worker, process.Child):  # a remote worker lives on until it is told the run's status
                worker.stop()
        join_briefly([self._watchdog] if self._watchdog.ident else [])

    @property
    def is_at_work(self) -> bool:
        """Whether the chief is in the middle of work that the devices share."""
        return self._working_since is not None

    @property
    def is_chiefs_thread(self) -> bool:
        """Whether this is the thread that has launched the run."""
        return threading.current_thread() is self._chief

    @property
    def is_over(self) -> bool:
        """Whether the workers have been stopped."""
        return self._over.is_set()

    def check(self) -> None:
        """Raise a TowerError if the run has failed."""
        if self.failure is not None:
            raise TowerError(self.failure)

    def __enter__(self) -> None:
        self.check()
        self._working_since = time.monotonic()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """An exception fails the run, as it leaves the devices out of step."""
        self._working_since = None
        if error is None or isinstance(error, Interrupted):
            return
        if isinstance(error, PeerLost):
            self._over.wait(5)  # for the lost process's watcher to give the cause
            self.fail(f"The link between the devices failed: {error}")
            raise TowerError(self.failure) from None
        if self.failure is None:
            self.before_stopping()
        if isinstance(error, TowerError):
            self.fail(str(error))
            if self.failure != str(error):
                raise TowerError(self.failure) from None
        else:
            self.abandoned = self.failure is None
            self.fail(f"The devices were stopped by {error!r}.", log=False)

    def fail(self, message: str, log: bool = True) -> None:
        """Stop all devices because of `message`, and `log` it. Only the first failure counts, as it causes the rest."""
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
        """From another thread, interrupt a chief that waits in a tower or for data. A callback is left to finish."""
        if self._nudge_signal and not self.is_chiefs_thread:
            signal.pthread_kill(self._chief.ident or 0, self._nudge_signal)

    def _handle_nudge(self, number: int, frame: object) -> None:
        if self._working_since is not None:
            self.check()
            self._on_nudge()

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "signal":
            self._on_signal(detail)
        elif kind == "progress":
            self._progress_count += 1
        elif kind == "share":
            self.on_share(detail)
        else:
            if kind == "failed":
                self.before_stopping()
            self.fail(detail)

    def _watch_for_stalls(self) -> None:
        assert self._timeout is not None
        tick = min(self._timeout / 4, 1)
        watched, waited = None, 0.0
        # Ticks are counted, so that time for which the whole job was suspended is not.
        while not self._over.wait(tick):
            # A callback may be waiting for a collective that an earlier step has left in the GPU's queue.
            now = self._working_since or (self._comm and self._comm.queued_work()), self._progress_count
            is_stalled = now[0] is not None and now == watched and not debugger.is_stopped(self._chief)
            watched, waited = now, waited + tick if is_stalled else 0
            if waited >= (self._timeout if self._comm else max(self._timeout, process.START_SECONDS)):
                self.fail(self._describe_stall())

    def _describe_stall(self) -> str:
        devices = [process.own_whereabouts(self._chief, self._tower_thread)]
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
