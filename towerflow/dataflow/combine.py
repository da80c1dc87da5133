"""Flows made of several others. Each is indexed if all its inputs are."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, length_of, place_of, stages
from towerflow.dataflow.routing import Router
from towerflow.dataflow.stage import Stage, as_dataflow, extent, is_indexed, one_pass
from towerflow.utils import checks, seeding


class _Several(Stage):
    def __init__(self, df_lists: Iterable[Any]) -> None:
        flows = [] if isinstance(df_lists, DataFlow) else [as_dataflow(flow) for flow in df_lists]
        if not flows:
            raise ValueError(f"{type(self).__name__} needs a list of one or more dataflows, such as [first, second].")
        self.df_lists: list[Any] = flows

    def __len__(self) -> int:
        return sum(len(flow) for flow in self.df_lists)

    def _can_address(self) -> bool:
        return all(is_indexed(flow) for flow in self.df_lists)

    def reset_state(self) -> None:
        for flow in self.df_lists:
            flow.reset_state()
        super().reset_state()


class ConcatData(_Several, Router):
    """A pass of each flow, one after the other."""

    def __len__(self) -> int:
        cache = place_of(self).cache if "_place" in vars(self) else {}
        return cache.get("length") or super().__len__()

    def _route(self, lap: int, index: int) -> tuple[Any, int, int]:
        cache = place_of(self).cache
        if "starts" not in cache:  # kept, so that a datapoint's cost does not grow with the number of flows
            cache["length"] = length_of(self)
            cache["starts"] = [0, *itertools.accumulate(map(extent, self.df_lists))]
        number = bisect.bisect_right(cache["starts"], index) - 1
        return self.df_lists[number], lap, index - cache["starts"][number]

    def _stream(self) -> Iterator[Any]:
        place = place_of(self)
        while place.cursor < len(self.df_lists):
            yield from one_pass(self.df_lists[place.cursor])
            place.cursor += 1


class JoinData(_Several):
    """A datapoint of each flow, joined into one list or one dict. A pass ends with the shortest flow's."""

    def __len__(self) -> int:
        finite = [flow for flow in self.df_lists if length_of(flow) is not None or not is_indexed(flow)]
        return min(len(flow) for flow in finite or self.df_lists)

    def _read(self, lap: int, index: int) -> Any:
        return _join([flow._read(lap, index) for flow in self.df_lists])

    def _stream(self) -> Iterator[Any]:
        place, passes = place_of(self), [one_pass(flow) for flow in self.df_lists]
        while not place.cursor:  # set once the pass has ended, which only the shortest flow knows
            parts = [next(source, None) for source in passes]  # from all, so that equal flows all finish
            if any(part is None for part in parts):
                place.cursor = 1
            else:
                yield _join(parts)


def _join(parts: Iterable[Any]) -> Any:
    listed = [datapoints.as_components(part) for part in parts]
    if not any(isinstance(part, Mapping) for part in listed):
        return [component for part in listed for component in part]
    if not all(isinstance(part, Mapping) for part in listed):
        raise TypeError("JoinData cannot join a list to a dict. Make all its flows yield the same kind, with MapData.")
    if twice := checks.repeated(itertools.chain(*listed)):
        raise ValueError(f"Two of JoinData's flows have the component {twice[0]!r}. Rename one, with MapData.")
    return {key: value for part in listed for key, value in part.items()}


class RandomMixData(_Several, Router):
    """As many datapoints of each flow as its length says, shuffled together. Each flow keeps its own order."""

    def __init__(self, df_lists: Iterable[Any]) -> None:
        super().__init__(df_lists)
        if unsized := [type(flow).__name__ for flow in self.df_lists if length_of(flow) is None]:
            raise ValueError(f"RandomMixData needs lengths, but {unsized[0]} has none. Wrap it in FixedSizeData.")

    def _turns(self, lap: int) -> np.ndarray:
        """For each datapoint of a pass, its flow's number and its index there."""
        place = place_of(self)
        made_for, turns = place.cache.get("turns", (None, None))
        if made_for != lap:
            lengths = [len(flow) for flow in self.df_lists]
            turns = np.empty((sum(lengths), 2), np.int64)
            rng = seeding.generator(seeding.derive(place.seed, "mix", lap))
            turns[:, 0] = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
            turns[np.argsort(turns[:, 0], kind="stable"), 1] = np.concatenate([np.arange(n) for n in lengths])
            place.cache["turns"] = lap, turns
        return turns

    def _route(self, lap: int, index: int) -> tuple[Any, int, int]:
        number, index = self._turns(lap)[index].tolist()
        return self.df_lists[number], lap, index

    def _stream(self) -> Iterator[Any]:
        place, passes = place_of(self), [one_pass(flow) for flow in self.df_lists]
        turns = self._turns(place.lap)[:, 0]
        for number in turns[place.cursor :]:
            place.cursor += 1
            yield from itertools.islice(passes[number], 1)  # a flow that drops datapoints is shorter than it says
        if place.cursor == len(turns):
            place.cursor += 1
            for flow, source in zip(self.df_lists, passes, strict=True):
                if not any(getattr(stage, "_spans_passes", False) for stage in stages(flow)):
                    next(source, None)  # a flow may have work to do after its last datapoint


class Interleaved(_Several):
    """A datapoint from each runner in turn, until all their passes have ended."""

    def __len__(self) -> int:
        return DataFlow.__len__(self)

    def _can_address(self) -> bool:
        return False

    def _stream(self) -> Iterator[Any]:
        place, count = place_of(self), len(self.df_lists)
        for runner in self.df_lists:  # so that they start up side by side
            runner._start(place_of(runner).resuming)
        passes, misses = [one_pass(runner) for runner in self.df_lists], 0
        while misses < count:
            turn, place.cursor, misses = place.cursor % count, place.cursor + 1, misses + 1
            for datapoint in itertools.islice(passes[turn], 1):
                misses = 0
                yield datapoint
