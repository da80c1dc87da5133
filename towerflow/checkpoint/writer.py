"""Writing files in the background while training goes on."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from towerflow.utils.concurrency import join_briefly


class _Write(NamedTuple):
    """A job in the queue. Setting `go` ends its delay."""

    done: "Future[None]"
    go: threading.Event
    key: Hashable


class BackgroundWriter:
    """Runs jobs in order, each in a thread of its own. After one fails, the rest are dropped."""

    MOST_PENDING = 2  # each holds a copy of the weights

    def __init__(self) -> None:
        self._pending: collections.deque[_Write] = collections.deque()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Callable[[], None], key: Hashable = None, delay: float = 0) -> None:
        """Queue `job`, which starts no sooner than in `delay` seconds unless something waits for it.

        A job with a `key` replaces those with that key that have not started.
        """
        for earlier in list(self._pending):
            if key is not None and earlier.key == key and not earlier.go.is_set() and earlier.done.cancel():
                earlier.go.set()
                self._pending.remove(earlier)
        while len(self._pending) >= self.MOST_PENDING:
            self._finish_oldest()
        write, before = _Write(Future(), threading.Event(), key), [earlier.done for earlier in self._pending]
        if not delay:
            write.go.set()

        def run() -> None:
            write.go.wait(delay)
            if write.done.set_running_or_notify_cancel():
                try:
                    for result in before:
                        with contextlib.suppress(CancelledError):
                            result.result()
                    job()
                except BaseException as error:
                    write.done.set_exception(error)
                else:
                    write.done.set_result(None)

        self._pending.append(write)
        # A daemon, unlike an executor's thread, lets a second Ctrl-C leave at once.
        thread = threading.Thread(target=run, name="towerflow-writer", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def is_pending(self, key: Hashable) -> bool:
        """Return whether a job with that `key` is waiting or running."""
        return any(write.key == key and not write.done.done() for write in self._pending)

    def _finish_oldest(self) -> None:
        write = self._pending.popleft()
        write.go.set()
        write.done.result()

    def check(self) -> None:
        """Raise the error of a job that has failed."""
        while self._pending and self._pending[0].done.done():
            self._finish_oldest()

    def wait(self) -> None:
        """Return when all jobs have finished, or raise the error of the first that failed."""
        for write in self._pending:
            write.go.set()
        try:
            while self._pending:
                self._finish_oldest()
        except Exception:
            join_briefly(self._threads)
            raise
        join_briefly(self._threads)
