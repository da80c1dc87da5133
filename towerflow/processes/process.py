"""Watching other processes, and starting children: fresh interpreters that can show their stack and die with us."""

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
from towerflow.processes import debugger, memory_advice
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.serialization import Allocate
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

EventHandler = Callable[[str, Any], None]  # takes an event's kind and its detail
_handlers: list[EventHandler] = []
_stand_in: threading.Thread | None = None
_own_notes: int | None = None
_own_activity = ""
_side_activities: dict[int, str] = {}  # of the threads that are `working_aside`, by their ident
_awaited: "Child | None" = None


@contextlib.contextmanager
def listening(handler: EventHandler) -> Iterator[None]:
    """Inside the block, `handler` gets the events that are reported in this process, as `WatchedProcess` lists them."""
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


def report(kind: str, detail: Any) -> None:
    """Give the event (`kind`, `detail`) to the innermost handler that is `listening`, if there is one."""
    for handler in _handlers[-1:]:
        handler(kind, detail)


def tell_parent(kind: str, detail: Any) -> None:
    """Send the event (`kind`, `detail`) from a child to its parent, past other handlers and in order with its log."""
    _handlers[0](kind, detail)


def describe_failure(name: str, error: BaseException) -> str:
    """Return the message for an `error` that has ended the process called `name`."""
    if isinstance(error, TowerError):
        return str(error)
    advice = memory_advice.advice_on(error, _own_activity) if _own_activity == "working" else ""  # in a worker
    return f"{name} failed:{advice or debugger.advice_on(error)}\n{''.join(traceback.format_exception(error))}"


def set_activity(activity: str) -> str:
    """Record this process's `activity`, in case it dies or hangs, and return the previous one. Empty means waiting."""
    global _own_activity
    if _side_activities and (ident := threading.get_ident()) in _side_activities:
        previous, _side_activities[ident] = _side_activities[ident], activity
        return previous
    previous, _own_activity = _own_activity, activity
    if _own_notes is not None:
        os.pwrite(_own_notes, activity.encode()[:_ACTIVITY_BYTES].ljust(_ACTIVITY_BYTES), 0)
    return previous


@contextlib.contextmanager
def working_aside() -> Iterator[None]:
    """Within the block, this thread has an activity of its own, as the process's other work goes on beside it."""
    _side_activities[threading.get_ident()] = ""
    try:
        yield
    finally:
        del _side_activities[threading.get_ident()]


def note_progress() -> None:
    """Tell the watchdog that long work is moving."""
    report("progress", None)


@contextlib.contextmanager
def waiting_for(thread: threading.Thread) -> Iterator[None]:
    """Within the block, this process's work goes on in `thread`, so that is the stack to show if it stalls."""
    global _stand_in
    _stand_in = thread
    try:
        yield
    finally:
        _stand_in = None


def own_whereabouts(thread: threading.Thread, busy_thread: threading.Thread | None = None) -> tuple[str, str]:
    """Return the activity and the stack of `thread`, or of a `busy_thread` that works aside, while it has one."""
    aside = _side_activities.get(busy_thread.ident or 0) if busy_thread else ""
    frame = sys._current_frames().get((_stand_in or (aside and busy_thread) or thread).ident or 0)
    return aside or _own_activity, "".join(traceback.format_stack(frame)) + _describe_awaited()


def _describe_awaited() -> str:
    child = _awaited
    return "" if child is None else f"It waits for: {child.name}, which is at:\n{child._read_stack()}\n"


class WatchedProcess:
    """Another process, with a `channel` for its work and a thread that reads its `events` until it is gone.

    Every process is supervised through one, whether towerflow, torchrun, Ray or Spark has started it. Its log lines
    join this process's log. `on_event` gets the rest, such as ("failed" or "lost", message), ("signal", number) and
    ("progress", None), and at last ("disconnected", error). It gets nothing once the process has been told to stop.
    """

    def __init__(self, channel: Channel, events: Channel, on_event: EventHandler = report) -> None:
        self.name, self.channel = "", channel
        self._events, self._on_event = events, on_event
        self._stopping = False
        self._watcher = threading.Thread(target=self._watch, name="towerflow-watcher", daemon=True)

    def start_watching(self, name: str) -> None:
        """Start reading the events. Messages call the process `name`."""
        self.name = name
        self._watcher.start()

    def send(self, message: Any) -> None:
        """Send a picklable `message`. This does not raise if the process is gone, as its watcher reports why."""
        with contextlib.suppress(PeerLost):
            self.channel.send(message)

    def _watch(self) -> None:
        try:
            while True:
                self._hear(*self._next_event())
        except PeerLost as error:
            self._on_disconnect(error)
        except Exception as error:
            self._hear("failed", f"{self.name} sent a message that could not be read: {error!r}")

    def _next_event(self) -> tuple[str, Any]:
        return self._events.receive()

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "log":
            logger.log(detail[0], "%s", detail[1])
        elif not self._stopping:
            self._on_event(kind, detail)

    def _on_disconnect(self, error: PeerLost) -> None:
        self._hear("disconnected", error)


class Child(WatchedProcess):
    """Runs the importable function `main(channel)` in a new interpreter, which dies with this process.

    `main` talks to this object through `channel.send(message)` and `channel.receive()`. If the child dies before
    `kill` or `stop`, the run ends with a TowerError that gives its `name` and its `activity`, such as "playing Pong".
    Large arrays from the child arrive in memory from `allocate(size)`, if that is given.
    """

    def __init__(
        self,
        name: str,
        main: Callable[[Channel], None],
        activity: str = "starting",
        *,
        allocate: Allocate | None = None,
    ) -> None:
        self.failure: str | None = None
        self._parent = os.getpid()
        self._started_by = time.monotonic() + START_SECONDS
        self._notes = linux.SharedBlock.empty()
        os.write(self._notes.fd, b"starting".ljust(_ACTIVITY_BYTES))
        (ours, theirs), (our_events, their_events) = socket.socketpair(), socket.socketpair()
        super().__init__(Channel(ours, allocate), Channel(our_events))
        self._fds = [theirs.fileno(), their_events.fileno(), self._notes.fd]
        start = {
            "path": [str(entry) for entry in sys.path],
            "argv": sys.argv,
            "name": name,
            "main": [main.__module__, main.__name__],
            "activity": activity,
            "parent": self._parent,
            "fds": self._fds,
        }
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self._command = [sys.executable, *flags, "-u", "-c", _BOOTSTRAP, json.dumps(start)]
        self._started: Future[None] = Future()
        with theirs, their_events:
            self.start_watching(name)
            self._started.result()

    def _watch(self) -> None:
        """Start the child first, as the kernel ties a child's life to the thread that has started it."""
        # The child inherits the mask, so a stop signal waits until it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGRTMIN])
        try:
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, pass_fds=self._fds)
        except Exception as error:
            self._started.set_exception(error)
        else:
            self._started.set_result(None)
            super()._watch()

    def _next_event(self) -> tuple[str, Any]:
        while not self._events.ready(0.5):
            if self._process.poll() is not None:  # a process that it has forked keeps the socket open
                raise PeerLost
        return self._events.receive()

    def _on_disconnect(self, error: PeerLost) -> None:
        code = self._process.wait()
        if not self._stopping and self.failure is None:
            self._hear("lost", self._describe_death(code))
        self.channel.hang_up()
        self._events.close()

    def _hear(self, kind: str, detail: Any) -> None:
        if kind in ("failed", "lost") and not self._stopping:
            self.failure = detail
            self.channel.hang_up()
        super()._hear(kind, detail)

    def _describe_death(self, code: int) -> str:
        names = {number.value: number.name for number in signal.Signals}
        cause = f"was killed by {names.get(-code, -code)}" if code < 0 else f"exited with status {code}"
        message = f"{self.name} {cause}" + (f" while {self.activity}." if self.activity else ".")
        if code == -signal.SIGKILL:
            # What the child held is gone, and this process's own peak stands in for it.
            advice = memory_advice.remedy(self.activity, linux.peak_memory())
            message += f" The machine may have run out of memory. {advice} Fewer processes need less, too."
        return f"{message}\n{self._read_notes(_ACTIVITY_BYTES)}".strip()

    def _read_notes(self, start: int, size: int = 1 << 16) -> str:
        with contextlib.suppress(OSError):  # it was stopped meanwhile
            return os.pread(self._notes.fd, size, start).decode(errors="replace").strip()
        return ""

    @property
    def activity(self) -> str:
        """What the child has last passed to `set_activity`."""
        return self._read_notes(0, _ACTIVITY_BYTES)

    def _read_stack(self, follow: bool = False) -> str:
        assert NUDGE_SIGNAL is not None
        start = os.fstat(self._notes.fd).st_size
        self._process.send_signal(NUDGE_SIGNAL)  # faulthandler answers even while the child holds the GIL
        time.sleep(0.5)
        if follow and self.activity.startswith("reading"):
            self._process.send_signal(signal.SIGRTMIN)  # asks for the stack of the data process that it waits for
            time.sleep(1)
        return self._read_notes(start)

    def whereabouts(self) -> tuple[str, str]:
        """Return the child's activity and its threads' stacks, which are empty if it does not answer."""
        return self.activity, self._read_stack(follow=True)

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
        """Kill the child, from any thread. Unlike a worker on another machine, it is not told the `cause`."""
        self._stopping = True
        self._process.kill()

    def stop(self) -> None:
        """Kill the child, wait until it is gone, and free what this object holds."""
        if os.getpid() != self._parent:  # a forked copy of the parent is finalising its objects
            return
        self._stopping = True
        self.channel.hang_up()
        if threading.current_thread() is not self._watcher:
            self._process.kill()
            self._watcher.join(10)
        self.channel.close()
        self._notes.close()


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Hide the objects that the block makes from the garbage collector. Those of importing torch all stay anyway."""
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
    debugger.refuse_breakpoints(debugger.IN_CHILD)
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
                os.write(fds[2], _describe_awaited().encode())
            else:
                events.post("signal", int(number))

    _handlers.append(events.post)
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS))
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
