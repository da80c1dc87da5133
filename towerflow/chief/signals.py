"""Requests to stop: SIGTERM, SIGUSR1, Ctrl-C and `trainer.stop`. They take effect where the run can be resumed."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from towerflow.errors import Interrupted
from towerflow.processes import process


class StopSignals:
    """Notes the first signal as `received`, and a call of `stop` as `reason`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.reason: str | None = None
        self.urgent = False  # after a second Ctrl-C
        self._at_once = False
        self._ctrl_c = False
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}

    @property
    def name(self) -> str:
        """The name of the signal that was received."""
        return signal.Signals(self.received or 0).name

    def note(self, number: int) -> None:
        """Note a signal, which may have reached another process of the run."""
        self.received = self.received or number

    def stop(self, reason: str) -> None:
        """Ask for a normal end."""
        self.reason = reason

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self.received:
            raise Interrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal or `stop` interrupt the block at once, as it waits for something that may never come."""
        try:
            self._at_once = True
            self.check()
            self.leave_wait_if_stopped()
            yield
        finally:
            self._at_once = False

    def leave_wait_if_stopped(self) -> None:
        """Interrupt such a wait after `stop`, as the thread that stopped the run may be the one that fed it."""
        if self.reason and self._at_once:
            self._at_once = False
            raise Interrupted

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        """Handle the signals in the block. If one came, leaving the block raises KeyboardInterrupt or SystemExit."""
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in process.STOP_SIGNALS}
        try:
            yield
        finally:
            self._restore()
        if self.received:
            previous = self._previous.get(self.received)
            if callable(previous):  # a scheduler's library may requeue the job from its own handler
                previous(self.received, None)
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child inherited this handler
            self._restore()
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._ctrl_c:
                self.urgent = True
                raise KeyboardInterrupt
            self._ctrl_c = True
            with contextlib.suppress(OSError):  # print is not safe in a handler
                os.write(2, b"\nFinishing the step. Press Ctrl-C again to leave at once.\n")
        self.note(number)
        if hasattr(signal, "SIGCHLD") and signal.SIGCHLD not in self._previous:
            # The signal may have ended a DataLoader's workers too, and torch would raise for that in mid-step.
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._at_once:
            self._at_once = False
            raise Interrupted
