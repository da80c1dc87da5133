"""Maps that run in several threads or processes, over any flow, with the results in order."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import Transient, copy_without_input, stages, state_of
from towerflow.dataflow.pools import ReadAhead, ReaderPool, map_in_threads
from towerflow.dataflow.position import StagePosition
from towerflow.dataflow.prefetch import ReadsAhead, usable_processes
from towerflow.dataflow.sources import DataFromQueue
from towerflow.dataflow.stage import Dropped, can_rewind, one_pass, pack_for_processes
from towerflow.dataflow.stream import position_of, seek
from towerflow.dataflow.transforms import MapData
from towerflow.utils import checks


class _Mapper:
    """A map stage without its input, which a data process does not need and may not be able to unpickle."""

    def __init__(self, flow: MapData) -> None:
        self._flow = copy_without_input(flow)

    def answer_request(self, request: tuple[Any, int]) -> Any:
        """Return the map's result for `request`, which is a datapoint and its number."""
        return self._flow.map_datapoint(*request)


def _requests(flow: Any, first: int, positions: collections.deque[StagePosition]) -> Iterator[tuple[Any, int]]:
    for number, datapoint in enumerate(one_pass(flow), first):
        positions.append(position_of(flow))
        yield datapoints.copy_arrays(datapoint), number


class _ParallelMap(MapData, ReadsAhead):
    """The base class of the maps whose function runs in threads or in processes."""

    _is_in_pass = Transient[bool](is_positional=True)

    def __init__(self, ds: Any, map_func: Callable[[Any], Any], buffer_size: int, strict: bool) -> None:
        super().__init__(ds, map_func, one_to_one=strict)
        self._ahead = checks.whole_number("buffer_size", buffer_size)
        self.may_keep_state, self.may_drop = False, not strict

    def _map_all(self, requests: Iterator[tuple[Any, int]], is_ready: Callable[[], bool]) -> Iterator[Any]:
        raise NotImplementedError

    def _stream(self) -> Iterator[Any]:
        results = self._results()
        if not can_rewind(self.ds):  # an unfinished pass is taken over, as its input cannot be read again
            results = self._continue_pass(results)
        elif self._is_in_pass:
            self._warn_of_abandoning()
        self._is_in_pass = True
        for result in results:  # noqa: UP028  (`yield from` would close it)
            yield result
        state_of(self).forget_iterators()

    def _results(self) -> Iterator[Any]:
        state = state_of(self)
        if known := self.input_positions:
            seek(self.ds, known[0], mid_pass=state.index > 0)
        positions: collections.deque[StagePosition] = collections.deque()
        requests, is_ready = _requests(self.ds, state.count, positions), lambda: True
        if any(isinstance(stage, DataFromQueue) for stage in stages(self.ds)):  # waiting for it must hold up no result
            requests = waiting = ReadAhead(requests, self._ahead)
            is_ready = waiting.is_ready
        for result in self._map_all(requests, is_ready):
            self.input_positions = [positions.popleft()]
            state.count += 1
            if not isinstance(result, Dropped):
                yield result
        self.input_positions = None


class MultiThreadMapData(_ParallelMap):
    """A MapData that runs in `num_thread` threads, at most `buffer_size` datapoints ahead. It is streamed.

    `map_func` must keep no state. With `strict`, it may not return None.
    """

    uses_threads = _always_streams = True

    def __init__(
        self, ds: Any, num_thread: int, map_func: Callable[[Any], Any], *, buffer_size: int = 200, strict: bool = False
    ) -> None:
        super().__init__(ds, map_func, buffer_size, strict)
        self._thread_count = checks.whole_number("num_thread", num_thread)

    def _map_all(self, requests: Iterator[tuple[Any, int]], is_ready: Callable[[], bool]) -> Iterator[Any]:
        self._note_inexact_threads()
        return map_in_threads(_Mapper(self).answer_request, self.worker_threads(), self._ahead, requests, is_ready)


class MultiProcessMapData(_ParallelMap):
    """A MapData that runs in `num_proc` data processes, at most `buffer_size` datapoints ahead.

    `map_func` must keep no state. With `strict`, it may not return None, and an indexed flow stays indexed.
    """

    def __init__(
        self, ds: Any, num_proc: int, map_func: Callable[[Any], Any], *, buffer_size: int = 200, strict: bool = False
    ) -> None:
        super().__init__(ds, map_func, buffer_size, strict)
        self._process_count = usable_processes(checks.whole_number("num_proc", num_proc, minimum=0))

    def _is_copied(self) -> bool:
        return self._process_count > 0

    def _map_all(self, requests: Iterator[tuple[Any, int]], is_ready: Callable[[], bool]) -> Iterator[Any]:
        workers = self._worker_set
        if self._process_count and not workers.pool and (packed := pack_for_processes(self, _Mapper(self))):
            workers.pool = ReaderPool(packed, self._process_count, self._ahead)
        if workers.pool:
            return workers.pool.answer(requests, is_ready)
        return (self.map_datapoint(*request) for request in requests)


MultiProcessMapDataZMQ = MultiProcessMapData
