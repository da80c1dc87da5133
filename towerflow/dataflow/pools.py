"""Pools of threads and of data processes, which work ahead of their reader and give the results in order.

The threads are daemons, so stuck code cannot block exit.
"""

import collections
import contextlib
import functools
import itertools
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from towerflow.processes import process
from towerflow.processes.channel import Channel
from towerflow.processes.serialization import Allocate, Call, Serialized
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.utils import linux, logger
from towerflow.utils.concurrency import GRACE_SECONDS, join_briefly

# Each message in flight may hold a file descriptor.
MOST_AHEAD_PER_PROCESS = 64


def _in_order(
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
    """Yield `function(request)` for each of `requests`, computed in `threads`. `_in_order` explains the rest."""
    owed: collections.deque[Future[Any]] = collections.deque()

    def submit(request: Any) -> Callable[[], Any]:
        owed.append(threads.submit(functools.partial(function, request)))
        return lambda: owed.popleft().result()

    try:
        yield from _in_order(submit, requests, max(ahead, threads.count), is_ready)
    finally:
        _abandon(owed)


class ReadAhead(Iterator[Any]):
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

    def __next__(self) -> Any:
        item, error = self._items.get()
        if error is not None:
            self._items.put((None, error))  # a later call must not wait for a thread that has ended
            raise error
        self._room.release()
        return item


@dataclass
class Failure:
    """An exception in a data process. The reader raises it when that datapoint is due, as it would without one."""

    text: str

    @classmethod
    def current(cls) -> "Failure":
        """Log the exception that is being handled, and return it as a `Failure`."""
        logger.warning("A data process could not make a datapoint: %r", sys.exc_info()[1])
        return cls(traceback.format_exc())


def receive_datapoint(child: process.Child) -> Any:
    """Return the next message from `child`, or raise the exception that it reports."""
    message = child.receive()
    if isinstance(message, Failure):
        raise RuntimeError(f"The dataflow failed in a data process:\n{message.text}")
    return message


def pack_flow(flow: Any) -> Serialized:
    """Return `flow` serialized for another process, with the globals of the user's modules."""
    if (torch := sys.modules.get("torch")) and torch.get_default_dtype() is not torch.float32:
        flow = Call(_set_default_type, torch.get_default_dtype(), flow)
    return Serialized.pack(WithUserGlobals(flow))


def _set_default_type(dtype: Any, flow: Any) -> Any:
    sys.modules["torch"].set_default_dtype(dtype)
    return flow


def open_flow(packed: Serialized) -> Any:
    """Return the `packed` flow in a data process, and limit torch there to one thread."""
    flow = packed.open(share=True)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    process.set_activity("reading data")
    return flow


def incoming(channel: Channel) -> Iterator[Any]:
    """Return the messages of `channel`. A thread receives them, so that both ends never wait to send at once."""
    return ReadAhead((channel.receive() for _ in itertools.count()), sys.maxsize)


class ReaderPool:
    """Processes that each hold a copy of a packed flow, which is anything with `answer_request(request)`.

    `sharers` devices of this machine have such a pool each, and divide the `processes` among them. Large arrays
    arrive in memory from `allocate`.
    """

    def __init__(
        self, packed: Serialized, processes: int, ahead: int, sharers: int = 1, allocate: Allocate | None = None
    ) -> None:
        processes, ahead = _within_open_files(-(-processes // sharers), ahead, sharers)
        self.size = processes  # which take the requests of each `answer` in turn
        self._children: list[process.Child] = []
        self.close = weakref.finalize(self, _stop, self._children)
        self._children.extend(process.Child(f"Data process {n}", _serve, allocate=allocate) for n in range(processes))
        for child in self._children:
            child.send(packed)
        self._ahead = min(max(ahead, 2 * processes), MOST_AHEAD_PER_PROCESS * processes)
        self._owed: collections.deque[process.Child] = collections.deque()

    def answer(self, requests: Iterable[Any], is_ready: Callable[[], bool] = lambda: True) -> Iterator[Any]:
        """Yield the answers to `requests` in order. `is_ready` says whether the next request can be had at once."""
        while self._owed:  # left by a pass that was abandoned
            self._owed.popleft().receive()
        owed = self._owed = collections.deque()
        turns = itertools.cycle(self._children)

        def submit(request: Any) -> Callable[[], Any]:
            child = next(turns)
            child.send(request)
            owed.append(child)
            return lambda: receive_datapoint(owed.popleft())

        for datapoint in _in_order(submit, requests, self._ahead, is_ready):
            yield datapoint
            if owed is not self._owed:
                raise RuntimeError("A flow with data processes serves one pass at a time. Build a second flow.")


def _within_open_files(processes: int, ahead: int, sharers: int) -> tuple[int, int]:
    """Return `processes` and `ahead`, reduced so that a run with several flows fits the limit on open files.

    A process takes three of its reader's files. The datapoints in flight on a machine share one such limit.
    """
    limit = linux.open_files_limit()
    most = max(min(limit // 32, limit // (8 * sharers)), 1)
    if processes > most:
        logger.warning(
            "A device reads with %d data processes instead of %d, as a process may open only %d files. "
            "Raise that with `ulimit -n`.",
            *(most, processes, limit),
        )
    return min(processes, most), min(ahead, limit // (4 * sharers))


def _stop(children: list[process.Child]) -> None:
    for child in children:
        child.stop()


def _serve(channel: Channel) -> None:
    flow = open_flow(channel.receive())
    with linux.keeping_freed_memory():
        for request in incoming(channel):
            try:
                reply = Serialized.pack(flow.answer_request(request))
            except Exception:
                reply = Serialized.pack(Failure.current())
            channel.send_parcel(reply)
