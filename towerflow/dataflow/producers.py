"""One reader of a streamed flow, pass after pass: here, in a thread or in a process."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.dataflow import pool
from towerflow.dataflow.base import DataFlow, inputs_of, place_of, restart, stages
from towerflow.dataflow.position import Position, position_of, seek
from towerflow.dataflow.stage import is_addressable, one_pass, skip_records
from towerflow.dataflow.threads import ReadAhead
from towerflow.utils import process
from towerflow.utils.channel import Channel
from towerflow.utils.parcel import Parcel

# Whether the pass has ended; the datapoint or, if it has, the files skipped; and the flow's position.
Item = tuple[bool, Any, Position]
# A position, and whether to continue its pass.
Start = tuple[Position, bool] | None


def _produce(flow: DataFlow, start: Start, keep: Callable[[Any], Any] = lambda datapoint: datapoint) -> Iterator[Item]:
    if start:
        seek(flow, *start)
    while True:
        for datapoint in one_pass(flow):
            yield False, keep(datapoint), position_of(flow)
        yield True, [dict(record) for record in skip_records(flow)], position_of(flow)


class InlineProducer:
    def __init__(self, flow: DataFlow) -> None:
        self._flow = flow

    def begin(self, start: Start) -> None:
        """Forget what was read ahead, and go to `start`."""
        self._items = _produce(self._flow, start)

    def take(self) -> Item:
        return next(self._items)

    def close(self) -> None:
        pass


class ThreadProducer(InlineProducer):
    """`keep` copies a datapoint, as the flow may reuse its buffers."""

    def __init__(self, flow: DataFlow, ahead: int, keep: Callable[[Any], Any]) -> None:
        self._flow, self._ahead, self._keep = flow, ahead, keep
        self._thread: ReadAhead | None = None

    def begin(self, start: Start) -> None:
        self.close()
        self._items = self._thread = ReadAhead(_produce(self._flow, start, self._keep), self._ahead)

    def close(self) -> None:
        if self._thread:
            self._thread.close()


class ProcessProducer:
    """With `helpers`, that many more processes compute each of the flow's `slow_parts`."""

    def __init__(self, flow: DataFlow, ahead: int, helpers: int) -> None:
        parcel = pool.pack_flow(flow)
        self._child = process.Child("The data process", _serve)
        self.close = weakref.finalize(self, self._child.stop)
        self._ahead, self._owed = min(ahead, pool.MOST_AHEAD_PER_PROCESS), 0
        pool.send_quietly(self._child, (parcel, place_of(flow).given_seed, helpers))

    def begin(self, start: Start) -> None:
        for _ in range(self._owed):
            self._child.receive()
        for message in (start, *itertools.repeat("more", self._ahead)):
            pool.send_quietly(self._child, message)
        self._owed = self._ahead

    def take(self) -> Item:
        pool.send_quietly(self._child, "more")
        return pool.receive_datapoint(self._child)


def slow_parts(flow: Any) -> list[Any]:
    """The largest parts of a streamed pipeline that several processes can compute, and that are worth it."""
    if is_addressable(flow):
        return [flow] if any(getattr(stage, "_is_slow", False) for stage in stages(flow)) else []
    return [part for source in inputs_of(flow) for part in slow_parts(source)]


def _serve(channel: Channel) -> None:
    parcel, seed, helpers = channel.receive()
    flow = pool.open_flow(parcel)
    restart(flow, seed)
    for part in slow_parts(flow) if helpers else ():
        place_of(part).cache["reader"] = pool.ReaderPool(part, helpers, 4 * helpers).answer
    while True:
        message = channel.receive()
        if message != "more":
            source, failure = _produce(flow, message), None
            continue
        try:
            reply = failure or Parcel.pack(next(source))
        except Exception:
            reply = failure = Parcel.pack(pool.Failure.current())
        channel.send_parcel(reply)
