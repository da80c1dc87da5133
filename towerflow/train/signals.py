"""SIGTERM, SIGUSR1 and Ctrl-C: noted when they arrive, and acted on where the run can be resumed."""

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
    def __init__(self) -> None:
        self.received: int | None = None
        self.urgent = False  # after a second Ctrl-C
        self.interrupt_at_once = False  # set while waiting for data that may never come
        self._ctrl_c = False
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}

    @property
    def name(self) -> str:
        return signal.Signals(self.received or 0).name

    def note(self, number: int) -> None:
        self.received = self.received or number

    def check(self) -> None:
        if self.received:
            raise Interrupted

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        """If a signal came, leaving the block raises KeyboardInterrupt or SystemExit."""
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
        if self.interrupt_at_once:
            self.interrupt_at_once = False
            raise Interrupted
