"""Starting and ending users' own threads and processes."""

import atexit
import contextlib
import functools
import multiprocessing.process
import multiprocessing.util  # its exit handler waits for every child, so ours must be registered later, to run first
import os
import queue
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

JOIN_SECONDS = 5
GRACE_SECONDS = 1
_POLL_SECONDS = 0.1


class StoppableThread(threading.Thread):
    """A thread that can be asked to stop. A subclass's `run` should return once `stopped()` is true."""

    def __init__(self, evt: threading.Event | None = None) -> None:
        super().__init__()
        self._stop_requested = evt or threading.Event()

    def stop(self) -> None:
        """Ask the thread to stop, without waiting for it."""
        self._stop_requested.set()

    def stopped(self) -> bool:
        """Return whether the thread has been asked to stop."""
        return self._stop_requested.is_set()

    def queue_put_stoppable(self, q: Any, obj: Any) -> None:
        """Put `obj` on the queue `q`, waiting for room until the thread is stopped."""
        while not self.stopped():
            with contextlib.suppress(queue.Full):
                return q.put(obj, timeout=_POLL_SECONDS)

    def queue_get_stoppable(self, q: Any) -> Any:
        """Wait for an item from the queue `q` and return it, or return None once the thread is stopped."""
        while not self.stopped():
            with contextlib.suppress(queue.Empty):
                return q.get(timeout=_POLL_SECONDS)


def as_list(one_or_more: Any) -> list[Any]:
    """Return a list of the items of a list or a tuple, or of any other value alone."""
    return list(one_or_more) if isinstance(one_or_more, (list, tuple)) else [one_or_more]


def end_process(process: multiprocessing.process.BaseProcess) -> None:
    """Terminate `process` and wait for it. It is killed if it still runs after JOIN_SECONDS."""
    with contextlib.suppress(ValueError):  # its owner has closed it
        if process.is_alive():
            process.terminate()
            process.join(JOIN_SECONDS)
            process.kill()
            process.join()


def ensure_proc_terminate(proc: Any) -> None:
    """End a multiprocessing.Process, or a list of them, when this interpreter exits."""
    for process in as_list(proc):
        if not isinstance(process, multiprocessing.process.BaseProcess):
            raise TypeError(f"ensure_proc_terminate takes multiprocessing.Process objects, not {process!r}.")
        atexit.register(_end_at_exit, weakref.ref(process), os.getpid())


def _end_at_exit(reference: "weakref.ref[multiprocessing.process.BaseProcess]", parent: int) -> None:
    if os.getpid() == parent and (process := reference()) is not None:
        end_process(process)


def start_proc_mask_signal(proc: Any) -> None:
    """Start a process or thread, or a list of them. The processes ignore Ctrl-C, and exit if this one is killed."""
    for startable in as_list(proc):
        with contextlib.ExitStack() as stack:
            if isinstance(startable, multiprocessing.process.BaseProcess):
                vars(startable)["run"] = functools.partial(_run_while_parent_lives, startable)
                stack.callback(vars(startable).pop, "run")
                if threading.current_thread() is threading.main_thread():
                    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
                    stack.callback(signal.signal, signal.SIGINT, signal.SIG_DFL if previous is None else previous)
            startable.start()


def _run_while_parent_lives(process: multiprocessing.process.BaseProcess) -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    type(process).run(process)


def join_briefly(threads: Iterable[threading.Thread]) -> None:
    """Join `threads` for at most GRACE_SECONDS, as one may be stuck in a user's code. A finaliser may call this."""
    deadline = time.monotonic() + GRACE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(max(deadline - time.monotonic(), 0))
