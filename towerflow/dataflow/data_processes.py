"""A pool of data processes that compute datapoints ahead of their reader."""

import collections
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from towerflow.dataflow.threads import ReadAhead, in_order
from towerflow.processes import process
from towerflow.processes.channel import Channel
from towerflow.processes.serialization import Allocate, Serialized
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.utils import linux, logger

# Each message in flight may hold a file descriptor.
MOST_AHEAD_PER_PROCESS = 64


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
    return Serialized.pack(WithUserGlobals(flow))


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

        for datapoint in in_order(submit, requests, self._ahead, is_ready):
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
