"""Child processes: fresh interpreters that are watched, can show their stack, and die with their parent."""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from towerflow.errors import TowerError
from towerflow.processes.channel import Channel, PeerLost
from towerflow.utils import linux, logger

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# Ignored by default, so it is harmless to a process that has no handler for it yet.
NUDGE_SIGNAL = getattr(signal, "SIGURG", None)

START_SECONDS = 120  # importing torch can be slow, however short the timeout for steps

_BOOTSTRAP = (
    "import json, sys; start = json.loads(sys.argv[1]); sys.path[:] = start.pop('path'); "
    "from towerflow.processes.process import _run_child; _run_child(**start)"
)
# A child's notes are a small file: what it is doing, then any stack that faulthandler wrote.
_ACTIVITY_BYTES = 160

Listener = Callable[[str, Any], None]
_listeners: list[Listener] = []
_own_notes: int | None = None
_own_activity = ""
_awaited: "Child | None" = None


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hear ("failed" or "lost", message), ("signal", number) and ("progress", None) from the processes below."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report(kind: str, detail: Any) -> None:
    for listener in _listeners[-1:]:
        listener(kind, detail)


def tell_parent(kind: str, detail: Any) -> None:
    """In a child: past whoever else is listening, and in order with its log."""
    _listeners[0](kind, detail)


def describe_failure(name: str, error: BaseException) -> str:
    if isinstance(error, TowerError):
        return str(error)
    return f"{name} failed:\n{''.join(traceback.format_exception(error))}"


def set_activity(activity: str) -> str:
    """Say what this process is doing, for the message if it dies or hangs. Empty means waiting. Returns the last."""
    global _own_activity
    previous, _own_activity = _own_activity, activity
    if _own_notes is not None:
        os.pwrite(_own_notes, activity.encode()[:_ACTIVITY_BYTES].ljust(_ACTIVITY_BYTES), 0)
    return previous


def own_activity() -> str:
    return _own_activity


def note_progress() -> None:
    """Tell the watchdog that long work is moving."""
    report("progress", None)


def describe_awaited() -> str:
    """The child whose message this process is waiting for, with its stack."""
    child = _awaited
    return "" if child is None else f"It waits for: {child.name}, which is at:\n{child.stack()}\n"


class Child:
    """Runs the importable function `main(channel)` in a new interpreter, which dies with this process.

    `main` talks to this object through `channel.send(message)` and `channel.receive()`. If the child dies before
    `kill` or `stop`, the run ends with a TowerError that gives its `name` and its `activity`, such as "playing Pong".
    """

    def __init__(self, name: str, main: Callable[[Channel], None], activity: str = "starting") -> None:
        self.name = name
        self.failure: str | None = None
        self._parent = os.getpid()
        self._stopping = False
        self._started_by = time.monotonic() + START_SECONDS
        self._notes = linux.SharedBlock.empty()
        os.write(self._notes.fd, b"starting".ljust(_ACTIVITY_BYTES))
        (ours, theirs), (our_events, their_events) = socket.socketpair(), socket.socketpair()
        self.channel, self._events = Channel(ours), Channel(our_events)
        start = {
            "path": [str(entry) for entry in sys.path],
            "argv": sys.argv,
            "name": name,
            "main": [main.__module__, main.__name__],
            "activity": activity,
            "parent": self._parent,
            "fds": [theirs.fileno(), their_events.fileno(), self._notes.fd],
        }
        started: Future[subprocess.Popen[bytes]] = Future()
        # The kernel ties a child's life to the thread that started it, so that is its watcher.
        self._watcher = threading.Thread(target=self._start_and_watch, args=(start, started), daemon=True)
        with theirs, their_events:
            self._watcher.start()
            self._process = started.result()

    def _start_and_watch(self, start: dict[str, Any], started: "Future[subprocess.Popen[bytes]]") -> None:
        # The child inherits the mask, so a stop signal waits until it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGRTMIN])
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [sys.executable, *flags, "-u", "-c", _BOOTSTRAP, json.dumps(start)]
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=start["fds"])
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with contextlib.suppress(PeerLost):
            while (ready := self._events.ready(0.5)) or process.poll() is None:
                if ready:
                    self._hear(*self._events.receive())
        code = process.wait()
        if not self._stopping and self.failure is None:
            self._hear("lost", self._describe_death(code))
        self.channel.hang_up()
        self._events.close()

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "log":
            logger.log(detail[0], "%s", detail[1])
        elif not self._stopping:
            if kind in ("failed", "lost"):
                self.failure = detail
                self.channel.hang_up()
            report(kind, detail)

    def _describe_death(self, code: int) -> str:
        names = {number.value: number.name for number in signal.Signals}
        cause = f"was killed by {names.get(-code, -code)}" if code < 0 else f"exited with status {code}"
        message = f"{self.name} {cause}" + (f" while {self.activity}." if self.activity else ".")
        if code == -signal.SIGKILL:
            message += " If the kernel ran out of memory, use more towers with less data each, or fewer devices."
        return f"{message}\n{self._read_notes(_ACTIVITY_BYTES)}".strip()

    def _read_notes(self, start: int, size: int = 1 << 16) -> str:
        with contextlib.suppress(OSError):  # it was stopped meanwhile
            return os.pread(self._notes.fd, size, start).decode(errors="replace").strip()
        return ""

    @property
    def activity(self) -> str:
        return self._read_notes(0, _ACTIVITY_BYTES)

    def stack(self, follow: bool = False) -> str:
        """Its threads' stacks, even if it holds the GIL; empty if it does not answer."""
        assert NUDGE_SIGNAL is not None
        start = os.fstat(self._notes.fd).st_size
        self._process.send_signal(NUDGE_SIGNAL)
        time.sleep(0.5)
        if follow and self.activity.startswith("reading"):
            self._process.send_signal(signal.SIGRTMIN)  # asks for `describe_awaited`
            time.sleep(1)
        return self._read_notes(start)

    def whereabouts(self) -> tuple[str, str]:
        return self.activity, self.stack(follow=True)

    def send(self, message: Any) -> None:
        """Send a picklable message. If the child is gone, the next `receive` says why."""
        with contextlib.suppress(PeerLost):
            self.channel.send(message)

    def receive(self) -> Any:
        """Return the child's next message, or raise a RuntimeError that says why none will come."""
        global _awaited
        try:
            _awaited = self
            while time.monotonic() < self._started_by and not self.channel.ready(0.2) and self.activity == "starting":
                note_progress()
            return self.channel.receive()
        except PeerLost:
            if self.failure is None:
                self._watcher.join(5)
            raise RuntimeError(self.failure or f"{self.name} was stopped.") from None
        finally:
            _awaited = None

    def kill(self, cause: str | None = None) -> None:
        """Safe from any thread."""
        self._stopping = True
        self._process.kill()

    def stop(self, grace_seconds: float = 0) -> None:
        if os.getpid() != self._parent:  # a forked copy of the parent is finalising its objects
            return
        self._stopping = True
        self.channel.hang_up()
        if threading.current_thread() is not self._watcher:
            self._watcher.join(grace_seconds)
            self._process.kill()
            self._watcher.join(10)
        self.channel.close()
        self._notes.close()


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """For a child's start. Importing torch makes objects that all stay, and the collector need never walk them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run_child(argv: list[str], name: str, main: list[str], activity: str, parent: int, fds: list[int]) -> None:
    global _own_notes
    linux.die_with_parent(parent)
    sys.argv = argv
    for fd in fds:
        os.set_inheritable(fd, False)
    channel, events = (Channel(socket.socket(fileno=fd)) for fd in fds[:2])
    _own_notes = fds[2]
    assert NUDGE_SIGNAL is not None
    faulthandler.enable(_own_notes)
    faulthandler.register(NUDGE_SIGNAL, _own_notes)

    def pass_signals_on() -> None:
        while True:
            number = signal.sigwait([*STOP_SIGNALS, signal.SIGRTMIN])
            if number == signal.SIGRTMIN:
                os.write(fds[2], describe_awaited().encode())
            else:
                events.post("signal", int(number))

    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    _listeners.append(events.post)
    os.register_at_fork(after_in_child=unblock_signals)
    threading.Thread(target=pass_signals_on, daemon=True).start()
    try:
        with logger.redirected(lambda *line: events.post("log", line)):
            with importing_quickly():
                function = getattr(importlib.import_module(main[0]), main[1])
            set_activity(activity)
            function(channel)
    except BaseException as error:
        if isinstance(error, PeerLost):
            time.sleep(3)  # let the watcher of the lost process give the cause first
        events.post("failed", describe_failure(name, error))
        time.sleep(10)  # leaving now would make peers report lost connections instead
    os._exit(0)
