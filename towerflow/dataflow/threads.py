"""Doing work in threads, with the results in order. The threads are daemons, so stuck code cannot block exit."""

import collections
import contextlib
import functools
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from towerflow.utils.concurrency import GRACE_SECONDS, join_briefly


def in_order(
    submit: Callable[[Any], Callable[[], Any]], requests: Iterable[Any], ahead: int, is_ready: Callable[[], bool]
) -> Iterator[Any]:
    """Yield the result of each of `requests`, with up to `ahead` more in progress.

    `submit(request)` starts the work and returns a function that waits for its result. While a result is due, a
    request is taken only if `is_ready()`, so that a live source holds nothing up.
    """
    waiting: collections.deque[Callable[[], Any]] = collections.deque()
    source, ending = iter(requests), None
    while True:
        while ending is None and len(waiting) <= ahead and (not waiting or is_ready()):
            try:
                request = next(source)
            except Exception as error:  # raised at its turn
                ending = error
            else:
                waiting.append(submit(request))
        if waiting:
            yield waiting.popleft()()
        elif ending is None or isinstance(ending, StopIteration):
            return
        else:
            raise ending


class Threads:
    """A pool of `count` threads, started on first use, that call functions in the order in which they are submitted."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._started: list[threading.Thread] = []
        self.close = weakref.finalize(self, _end_threads, self._tasks, self._started)

    def submit(self, function: Callable[[], Any]) -> "Future[Any]":
        """Queue a call of `function`, and return the future of its result."""
        while len(self._started) < self.count:
            self._started.append(threading.Thread(target=_work, args=[self._tasks], name="towerflow-data", daemon=True))
            self._started[-1].start()
        result: Future[Any] = Future()
        self._tasks.put((function, result))
        return result


def _work(tasks: Any) -> None:
    while task := tasks.get():
        if task[1].set_running_or_notify_cancel():
            try:
                task[1].set_result(task[0]())
            except BaseException as error:
                task[1].set_exception(error)
        del task  # an idle thread must not keep its flow alive


def _end_threads(tasks: Any, threads: list[threading.Thread]) -> None:
    with contextlib.suppress(queue.Empty):
        while task := tasks.get_nowait():
            task[1].cancel()
    for _ in threads:
        tasks.put(None)
    join_briefly(threads)


def _abandon(results: "Iterable[Future[Any]]") -> None:
    """Cancel the work that has not begun, and give the rest a moment to end."""
    running = [result for result in list(results) if not result.cancel()]
    if not sys.is_finalizing():
        wait(running, GRACE_SECONDS)


def map_in_threads(
    function: Callable[[Any], Any],
    threads: Threads,
    ahead: int,
    requests: Iterable[Any],
    is_ready: Callable[[], bool] = lambda: True,
) -> Iterator[Any]:
    """Yield `function(request)` for each of `requests`, computed in `threads`. `in_order` explains the rest."""
    owed: collections.deque[Future[Any]] = collections.deque()

    def submit(request: Any) -> Callable[[], Any]:
        owed.append(threads.submit(functools.partial(function, request)))
        return lambda: owed.popleft().result()

    try:
        yield from in_order(submit, requests, max(ahead, threads.count), is_ready)
    finally:
        _abandon(owed)


class ReadAhead:
    """An iterator over `source`, which is read up to `ahead` items ahead in one of `threads`, or in a new thread."""

    def __init__(self, source: Iterator[Any], ahead: int, threads: Threads | None = None) -> None:
        self._items: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room = threading.Semaphore(ahead)
        items, room, closed, runner = self._items, self._room, threading.Event(), threads or Threads(1)

        def fill() -> None:
            try:
                while room.acquire() and not closed.is_set():
                    items.put((next(source), None))
            except BaseException as error:
                items.put((None, error))

        def close() -> None:
            closed.set()
            room.release()
            _abandon([filling]) if threads else runner.close()

        filling = runner.submit(fill)
        self.close = weakref.finalize(self, close)

    def is_ready(self) -> bool:
        """Return whether `next` would not have to wait."""
        return not self._items.empty()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        item, error = self._items.get()
        if error is not None:
            self._items.put((None, error))  # a later call must not wait for a thread that has ended
            raise error
        self._room.release()
        return item
