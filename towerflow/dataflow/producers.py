"""Producers, which read a streamed flow for a prefetching stage: in the calling thread, a thread or a process."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.dataflow import data_processes
from towerflow.dataflow.base import DataFlow, inputs_of, restart
from towerflow.dataflow.position import StagePosition
from towerflow.dataflow.seeking import position_of, same_stages, seek
from towerflow.dataflow.stage import (
    Producer,
    is_addressable,
    library_stages,
    one_pass,
    pack_for_processes,
    skip_records,
)
from towerflow.dataflow.threads import ReadAhead, Threads
from towerflow.processes import process
from towerflow.processes.channel import Channel
from towerflow.processes.serialization import Allocate, Serialized
from towerflow.utils import logger

Item = tuple[bool, Any, StagePosition]  # what `Producer.take` returns
Start = tuple[StagePosition | None, bool]  # what `Producer.begin` takes
_MORE, _BEGUN = "more", "begun"


class InlineProducer(Producer):
    """Reads in the calling thread. It stops at the end of a pass, as the next one may never be wanted."""

    def __init__(self, flow: DataFlow, keep: Callable[[Any], Any] = lambda datapoint: datapoint) -> None:
        self._flow, self._keep = flow, keep
        self._first: StagePosition | None = None

    def begin(self, start: Start | None) -> None:
        self._items = self.produce(start)

    def produce(self, start: Start | None) -> Iterator[Item]:
        """Yield the items of the pass that `start` names, as `begin` and `take` would give them."""
        flow, (position, mid_pass) = self._flow, start or (None, False)
        position = (position or self._first) if start else None
        self._first = self._first or position_of(flow)
        if position and not same_stages(position, position_of(flow)):
            logger.warning("The dataflow's stages have changed, so it does not continue where it stopped.")
        elif position:
            seek(flow, position, mid_pass)
        for datapoint in one_pass(flow):
            yield False, self._keep(datapoint), position_of(flow)
        yield True, [dict(record) for record in skip_records(flow)], position_of(flow)

    def take(self) -> Item:
        return next(self._items)

    def close(self) -> None:
        self._items = iter(())  # the pass refers back to this object, so its threads would last until a collection


class ThreadProducer(Producer):
    """Runs another producer in a thread, up to `ahead` datapoints ahead."""

    def __init__(self, reader: "InlineProducer | ProcessProducer", ahead: int, threads: Threads) -> None:
        self._reader, self._ahead, self._threads = reader, ahead, threads
        self._thread: ReadAhead | None = None

    def begin(self, start: Start | None) -> None:
        if self._thread:
            self._thread.close()
        self._thread = ReadAhead(self._reader.produce(start), self._ahead, self._threads)

    def take(self) -> Item:
        assert self._thread is not None
        return next(self._thread)

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        self._reader.close()


class ProcessProducer(Producer):
    """Reads in a data process. With `helpers`, that many more processes compute each of the flow's `slow_parts`."""

    def __init__(
        self, packed: Serialized, seed: int, ahead: int, helpers: int, allocate: Allocate | None = None
    ) -> None:
        self._child = process.Child("The data process", _serve, allocate=allocate)
        self._stop = weakref.finalize(self, self._child.stop)
        self._ahead, self._unconfirmed = min(ahead, data_processes.MOST_AHEAD_PER_PROCESS), 0
        self._child.send((packed, seed, helpers))

    def begin(self, start: Start | None) -> None:
        for message in (start, *itertools.repeat(_MORE, self._ahead)):
            self._child.send(message)
        self._unconfirmed += 1

    def take(self) -> Item:
        while self._unconfirmed:  # what comes before belongs to a pass that was abandoned
            self._unconfirmed -= self._child.receive() == _BEGUN
        self._child.send(_MORE)
        return data_processes.receive_datapoint(self._child)

    def produce(self, start: Start | None) -> Iterator[Item]:
        """Yield the items of the pass that `start` names, as `begin` and `take` would give them."""
        self.begin(start)
        while not (item := self.take())[0]:
            yield item
        yield item

    def close(self) -> None:
        self._stop()


def slow_parts(flow: Any) -> list[Any]:
    """Return the largest parts of the streamed `flow` that several processes can compute, and that are worth it."""
    if is_addressable(flow):
        return [flow] if any(stage.is_expensive for stage in library_stages(flow)) else []
    return [part for source in inputs_of(flow) for part in slow_parts(source)]


def _serve(channel: Channel) -> None:
    packed, seed, helpers = channel.receive()
    flow = data_processes.open_flow(packed)
    restart(flow, seed)
    for part in slow_parts(flow) if helpers else ():
        if packed := pack_for_processes(part, part):
            part.lend_reader(data_processes.ReaderPool(packed, helpers, 4 * helpers).answer)
    producer, failure = InlineProducer(flow), None
    for message in data_processes.incoming(channel):
        if message != _MORE:
            producer.begin(message)
            failure = None
            channel.send(_BEGUN)
            continue
        try:
            reply = failure or Serialized.pack(producer.take())
        except StopIteration:
            continue
        except Exception:
            reply = failure = Serialized.pack(data_processes.Failure.current())
        channel.send_parcel(reply)
