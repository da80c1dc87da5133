"""Doing work ahead of its reader, with the results in order. Threads are daemons, so stuck code cannot block exit."""

import collections
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from towerflow.utils.joining import join_briefly


def in_order(
    submit: Callable[[Any], Callable[[], Any]], requests: Iterable[Any], ahead: int, is_ready: Callable[[], bool]
) -> Iterator[Any]:
    """`submit(request)` starts the work and returns a function that waits for its result.

    While a result is due, a request is taken only if `is_ready()`, so that a live source holds nothing up.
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


def map_in_threads(
    function: Callable[[Any], Any],
    threads: int,
    ahead: int,
    requests: Iterable[Any],
    is_ready: Callable[[], bool] = lambda: True,
) -> Iterator[Any]:
    tasks: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()
    closed = threading.Event()

    def work() -> None:
        while (task := tasks.get()) and not closed.is_set():
            try:
                task[1].set_result(function(task[0]))
            except BaseException as error:
                task[1].set_exception(error)

    def submit(request: Any) -> Callable[[], Any]:
        result: Future[Any] = Future()
        tasks.put((request, result))
        return result.result

    workers = [threading.Thread(target=work, name="towerflow-data", daemon=True) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield from in_order(submit, requests, max(ahead, threads), is_ready)
    finally:
        closed.set()
        for _ in workers:
            tasks.put(None)
        join_briefly(workers)


class ReadAhead:
    """An iterator over `source`, which a thread reads up to `ahead` items ahead."""

    def __init__(self, source: Iterator[Any], ahead: int) -> None:
        self._items: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room = threading.Semaphore(ahead)
        items, room, closed = self._items, self._room, threading.Event()

        def fill() -> None:
            try:
                while room.acquire() and not closed.is_set():
                    items.put((next(source), None))
            except BaseException as error:
                items.put((None, error))

        def close() -> None:
            closed.set()
            room.release()
            join_briefly([thread])

        thread = threading.Thread(target=fill, name="towerflow-data", daemon=True)
        self.close = weakref.finalize(self, close)
        thread.start()

    def is_ready(self) -> bool:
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
