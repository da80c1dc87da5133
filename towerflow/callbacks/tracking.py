"""What the monitors for MLflow and W&B share: one tracked run across resumes, and a thread that does the waiting."""

import collections
import functools
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from towerflow.callbacks.events import named_pictures
from towerflow.callbacks.monitors import MonitorBase
from towerflow.utils import checks, logger

Outcome = Literal["finished", "failed", "killed"]


class Stat(NamedTuple):
    """A scalar or an image for a tracker, with the step and the time at which it was put."""

    name: str
    value: Any  # a number, or a Pillow image
    step: int
    time: float


class TrackedRun(Protocol):
    """A run at an experiment tracker. Each method may block or raise."""

    def add_scalars(self, stats: list[Stat]) -> None:
        """Send a batch of scalars."""

    def add_image(self, stat: Stat) -> None:
        """Send one image."""

    def end(self, outcome: Outcome) -> None:
        """Mark the run as ended with `outcome`."""


class _Courier:
    """Delivers one launch's stats from a thread, and keeps them while the tracker is away."""

    PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5, 300
    BATCH = 1000  # the most that MLflow takes at once
    MOST_IMAGES = 256

    def __init__(self, owner: str) -> None:
        self.scalars: list[Stat] = []  # other threads only append
        self.images: collections.deque[Stat] = collections.deque()
        self.thread: threading.Thread | None = None
        self._owner = owner
        self._wake = threading.Event()
        self._outcome: Outcome | None = None
        self._is_over = False
        self._warnings: set[str] = set()

    def start(self, open_run: Callable[[], TrackedRun]) -> None:
        """Start the thread, which calls `open_run` until that succeeds and then delivers the stats."""
        # A daemon, as it may be stuck on a server when the program ends.
        self.thread = threading.Thread(target=self._work, args=(open_run,), name="towerflow-tracking", daemon=True)
        self.thread.start()

    def warn_once(self, kind: str, details: str) -> None:
        """Log a warning with `details`, unless one of this `kind` was logged before."""
        if kind not in self._warnings:
            self._warnings.add(kind)
            logger.warning("%s %s: %s", self._owner, kind, details)

    def _work(self, open_run: Callable[[], TrackedRun]) -> None:
        run, pause = None, self.PAUSE_SECONDS
        while not self._is_over:
            outcome = self._outcome  # read first, so that the last round has every stat
            try:
                run = run or open_run()
                self._deliver(run)
                if outcome and not self._is_over:  # or a later launch may have reopened the run
                    run.end(outcome)
                    self._is_over = True
                pause = self.PAUSE_SECONDS
            except Exception as error:
                pause = min(2 * pause, self.LONGEST_PAUSE_SECONDS)
                self.warn_once("cannot deliver", f"{error}\nTraining goes on, and the stats wait for another try.")
            if outcome:
                return
            self._wake.wait(pause)
            self._wake.clear()

    def _deliver(self, run: TrackedRun) -> None:
        while batch := self.scalars[: self.BATCH]:
            run.add_scalars(batch)
            del self.scalars[: len(batch)]
        while self.images:
            try:
                run.add_image(self.images.popleft())
            except Exception as error:  # images have a store of their own, whose fault must not hold up the rest
                self.warn_once("lost an image", str(error))

    def close(self, outcome: Outcome, seconds: float) -> None:
        """Deliver the remaining stats and end the run with `outcome`, waiting at most `seconds`."""
        assert self.thread is not None
        self._outcome = outcome
        self._wake.set()
        self.thread.join(seconds)
        if not self._is_over:
            self._is_over = True
            self.warn_once("could not end its tracked run", "some stats may be missing there. stats.json has them.")


class TrackingMonitor(MonitorBase):
    """The base class of trackers' monitors. Until the launch they hold only their arguments, and so can be pickled."""

    _courier: _Courier | None = None
    _running = False
    _growing_state = ("unsent",)  # while the tracker is away

    def __init__(self, timeout: float) -> None:
        self._timeout = checks.positive_number("timeout", timeout)

    def _import_client(self) -> Any:
        raise NotImplementedError

    def _open(self, key: str, name: str) -> TrackedRun:
        """Return the run that `key` stands for, creating it if need be. `name` is used unless the user gave one."""
        raise NotImplementedError

    def _outbox(self) -> _Courier:
        self._courier = self._courier or _Courier(str(self))  # stats may be put before this monitor is set up
        return self._courier

    def _stat(self, name: str, value: Any) -> Stat:
        return Stat(name, value, self.global_step if self._running else 0, time.time())

    def _is_repeat(self) -> bool:
        return self._running and self.trainer.resuming

    def process_scalar(self, name: str, val: float) -> None:
        """Queue the scalar for the tracker, unless a resumed run is only repeating it."""
        if not self._is_repeat():
            self._outbox().scalars.append(self._stat(name, val))

    def process_image(self, name: str, val: Any) -> None:
        """Queue each image in `val` for the tracker, or drop it with a warning if too many are waiting."""
        courier = self._outbox()
        for own_name, picture in () if self._is_repeat() else named_pictures(name, val):
            if len(courier.images) >= courier.MOST_IMAGES:
                courier.warn_once("drops images", f"{courier.MOST_IMAGES} are waiting already.")
                return
            courier.images.append(self._stat(own_name, picture))

    def _setup_graph(self) -> None:
        self._import_client()  # a cluster's chief may lack it
        self._key = secrets.token_hex(8)

    def _before_train(self) -> None:
        self._running = True
        if self.trainer.resuming:
            self._courier = None  # the stats of the set-up were sent the first time round

    def _before_epoch(self) -> None:
        """Start delivering. Only by now has a resumed run loaded its key."""
        if (courier := self._outbox()).thread is None:
            name = Path(logger.get_logger_dir() or self._key).name
            courier.start(functools.partial(self._open, self._key, name))

    def _outcome(self) -> Outcome:
        signal, failure, _ = self.trainer.train_loop.ending
        return "killed" if signal or failure is KeyboardInterrupt else "failed" if failure else "finished"

    def _after_train(self) -> None:
        try:
            if self._running and not self.trainer.resuming:  # or the launch failed before the key was known
                self._before_epoch()
            if self._courier and self._courier.thread:
                self._courier.close(self._outcome(), 0 if self.trainer.stop_signals.urgent else self._timeout)
        finally:
            self._courier, self._running = None, False

    def state_dict(self) -> Any:
        """Return the tracked run's key, and the scalars that are not yet delivered."""
        return {"key": self._key, "unsent": list(self._outbox().scalars)}

    def load_state_dict(self, state: Any) -> None:
        """Restore the key and the undelivered scalars, so that the same tracked run continues."""
        if (courier := self._outbox()).thread is None:  # the state may be loaded twice
            self._key, courier.scalars = state["key"], [Stat(*stat) for stat in state["unsent"]]
