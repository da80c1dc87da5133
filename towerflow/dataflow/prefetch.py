"""Stages that read ahead of training. They change the speed, never the datapoints."""

import queue as queues
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from towerflow.dataflow import datapoints, pool
from towerflow.dataflow.base import DataFlow, place_of, restart, set_seed
from towerflow.dataflow.position import Position, can_seek, position_of, seek
from towerflow.dataflow.stage import Wrapper, is_indexed, one_pass
from towerflow.utils import checks, linux, logger, process, seeding
from towerflow.utils.channel import Channel
from towerflow.utils.parcel import Parcel

# Whether the pass has ended, the datapoint if not, and the flow's position if it is of use.
Item = tuple[bool, Any, Position | None]
Start = tuple[Position, bool] | None


def _produce(flow: DataFlow, start: Start) -> Iterator[Item]:
    if start:
        seek(flow, *start)
    seekable = can_seek(flow)
    while True:
        for datapoint in one_pass(flow):
            yield False, datapoint, position_of(flow) if seekable else None
        yield True, None, position_of(flow)


class _Prefetch(Wrapper):
    """An indexed input stays indexed and is computed by `_processes` processes.

    A streamed one is read by a single producer, as copies of it would repeat each other's samples.
    """

    _shapes_data = False
    _processes = 1
    _ahead = 50

    def _producer(self, start: Start) -> Any:
        raise NotImplementedError

    def _read(self, lap: int, index: int) -> Any:
        return self.ds._read(lap, index)

    def _read_batch(self, lap: int, rows: range) -> Any:
        return self.ds._read_batch(lap, rows)

    def _read_parts(self, lap: int, index: int, wanted: range, parts: int) -> list[Any]:
        return self.ds._read_parts(lap, index, wanted, parts)

    def _read_ahead(self) -> tuple[int, int]:
        processes, ahead = super()._read_ahead()
        return (processes, ahead) if processes > self._processes else (self._processes, self._ahead)

    def _stream(self) -> Iterator[Any]:
        place = place_of(self)
        cache = place.cache
        if "helper" not in cache:
            start = (cache["input positions"][0], place.index > 0) if "input positions" in cache else None
            cache["helper"] = self._producer(start)
        elif cache["in pass"]:  # the last pass was abandoned, but the producer is still in it
            while not cache["helper"].take()[0]:
                pass
        cache["in pass"] = True
        while cache["in pass"]:
            ended, datapoint, position = cache["helper"].take()
            cache["in pass"] = not ended
            if position:
                cache["input positions"] = [position]
            if not ended:
                yield datapoint


class MultiProcessRunner(_Prefetch):
    """Computes `ds` in `num_proc` data processes, about `num_prefetch` datapoints ahead."""

    def __init__(self, ds: Any, num_prefetch: int, num_proc: int) -> None:
        super().__init__(ds)
        self._ahead = checks.whole_number("num_prefetch", num_prefetch)
        self._processes = checks.whole_number("num_proc", num_proc, minimum=0)
        if self._processes and not linux.is_linux():
            logger.warning("Data processes need Linux, so this flow is read between steps.")
            self._processes = 0
        if self._processes > 1 and not is_indexed(self.ds):
            logger.warning(
                "%s is streamed, so one process reads it, not %d. To use them all, build it from indexed "
                "stages: DataFromDataset, MapData(..., one_to_one=True) and the like.",
                type(self.ds).__name__,
                self._processes,
            )

    def _is_copied(self) -> bool:
        return self._processes > 0

    def reset_state(self) -> None:
        if self._processes:  # the input is reset in the process that reads it
            set_seed(self, seeding.draw_seed())
        else:
            super().reset_state()

    def _producer(self, start: Start) -> Any:
        if not self._processes:
            return _InlineProducer(self.ds, start)
        return _ProcessProducer(self.ds, start, min(self._ahead, pool.MOST_AHEAD_PER_PROCESS))


class QueueInput(_Prefetch):
    """Reads `ds` ahead of training: a streamed flow in a thread, an indexed one in a data process.

    `queue` is a `queue.Queue` whose `maxsize` says how far ahead; the default is 50.
    """

    def __init__(self, ds: Any, queue: "queues.Queue[Any] | None" = None) -> None:
        super().__init__(ds)
        if queue is not None:
            self._ahead = checks.whole_number("The queue's maxsize", getattr(queue, "maxsize", None))

    def _producer(self, start: Start) -> Any:
        if not vars(self).get("_warned"):
            self._warned = True
            logger.info(
                "QueueInput reads this flow in a thread. The run repeats exactly only if the flow draws its "
                "random numbers from self.rng; MultiProcessRunner has no such limit."
            )
        return _ThreadProducer(self.ds, start, self._ahead)


class _InlineProducer:
    def __init__(self, flow: DataFlow, start: Start) -> None:
        self.take = _produce(flow, start).__next__

    def close(self) -> None:
        pass


class _ThreadProducer:
    def __init__(self, flow: DataFlow, start: Start, ahead: int) -> None:
        self._items: queues.SimpleQueue[Item | BaseException] = queues.SimpleQueue()
        room, closed = threading.Semaphore(ahead), threading.Event()
        self._room = room
        source, items = _produce(flow, start), self._items

        def fill() -> None:
            try:
                while room.acquire() and not closed.is_set():
                    ended, datapoint, position = next(source)
                    items.put((ended, datapoints.copy_arrays(datapoint), position))
            except BaseException as error:
                items.put(error)

        def close() -> None:
            closed.set()
            room.release()
            if threading.current_thread() is not thread:
                thread.join(1)  # it may be waiting on a live queue for ever

        thread = threading.Thread(target=fill, name="towerflow-data", daemon=True)
        self.close = weakref.finalize(self, close)
        thread.start()

    def take(self) -> Item:
        item = self._items.get()
        if isinstance(item, BaseException):
            self._items.put(item)  # a later call must not wait for a thread that has ended
            raise item
        self._room.release()
        return item


class _ProcessProducer:
    def __init__(self, flow: DataFlow, start: Start, ahead: int) -> None:
        parcel = pool.pack_flow(flow)
        self._child = process.Child("The data process", _serve)
        self.close = weakref.finalize(self, self._child.stop)
        pool.send_quietly(self._child, (parcel, place_of(flow).given_seed, start))
        for _ in range(ahead):
            pool.send_quietly(self._child, "more")

    def take(self) -> Item:
        pool.send_quietly(self._child, "more")
        return pool.receive_datapoint(self._child)


def _serve(channel: Channel) -> None:
    parcel, seed, start = channel.receive()
    flow = pool.open_flow(parcel)
    restart(flow, seed)
    source = _produce(flow, start)
    failure = None
    while channel.receive():
        try:
            reply = failure or Parcel.pack(next(source))
        except Exception:
            reply = failure = Parcel.pack(pool.Failure.current())
        channel.send_parcel(reply)


PrefetchData = MultiProcessRunner
