"""Flows that combine several others. Each is indexed if all its inputs are."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from towerflow.dataflow.base import DataFlow, Transient, length_of, separate_copy, source_lengths, stages, state_of
from towerflow.dataflow.passes import forever, wrap_round
from towerflow.dataflow.rows import as_components
from towerflow.dataflow.shares import Shares, Stretch
from towerflow.dataflow.stage import Router, Stage, as_dataflow, indexed_length, is_indexed, library_stages, one_pass
from towerflow.utils import checks, seeding


class _Several(Stage):
    """The base class of the flows that read a list of flows, `self.df_lists`."""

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
    """Yields a pass of each flow, one after the other."""

    # These are kept, so that the cost of a datapoint does not grow with the number of flows.
    _known_length, _first_indices = Transient[int](), Transient[list[int]]()

    def __len__(self) -> int:
        return self._known_length or super().__len__()

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        if (starts := self._first_indices) is None:
            self._known_length = length_of(self)
            starts = self._first_indices = [0, *itertools.accumulate(map(indexed_length, self.df_lists))]
        number = bisect.bisect_right(starts, index) - 1
        return self.df_lists[number], pass_num, index - starts[number]

    def _stream(self) -> Iterator[Any]:
        state = state_of(self)
        while state.cursor < len(self.df_lists):
            yield from one_pass(self.df_lists[state.cursor])
            state.cursor += 1


class JoinData(_Several):
    """Joins a datapoint of each flow into one list or one dict. A pass ends when the shortest flow ends."""

    def __len__(self) -> int:
        finite = [flow for flow in self.df_lists if length_of(flow) is not None or not is_indexed(flow)]
        return min(len(flow) for flow in finite or self.df_lists)

    def read_at(self, pass_num: int, index: int) -> Any:
        return _join([flow.read_at(pass_num, index) for flow in self.df_lists])

    def _stream(self) -> Iterator[Any]:
        state, passes = state_of(self), [one_pass(flow) for flow in self.df_lists]
        while not state.cursor:  # set once the pass has ended, which only the shortest flow knows
            parts = [next(source, None) for source in passes]  # from all, so that equal flows all finish
            if any(part is None for part in parts):
                state.cursor = 1
            else:
                yield _join(parts)


def _join(parts: Iterable[Any]) -> Any:
    listed = [as_components(part) for part in parts]
    if not any(isinstance(part, Mapping) for part in listed):
        return [component for part in listed for component in part]
    if not all(isinstance(part, Mapping) for part in listed):
        raise TypeError("JoinData cannot join a list to a dict. Make all its flows yield the same kind, with MapData.")
    if twice := checks.repeated(itertools.chain(*listed)):
        raise ValueError(f"Two of JoinData's flows have the component {twice[0]!r}. Rename one, with MapData.")
    return {key: value for part in listed for key, value in part.items()}


class RandomMixData(_Several, Router):
    """Mixes the datapoints of all flows at random, each in its own order. A pass is as long as theirs together.

    Without `weights`, each flow gives one pass. With them, each gets that share of the datapoints: it repeats as
    needed, and goes on in the next pass where it stopped. The mixture is then endless if a flow has no length.
    """

    _shares: Shares | None = None
    _turns_of_pass = Transient[tuple[int, np.ndarray]]()
    _stretch = Transient[Stretch]()
    _sources = Transient[list[Iterator[Any]]](is_positional=True)

    def __init__(self, df_lists: Iterable[Any], weights: Iterable[float] | None = None) -> None:
        super().__init__(df_lists)
        if weights is not None:
            self._shares = Shares(weights, len(self.df_lists))
            self.spans_passes, self.keeps_passes = True, False
            if checks.repeated(map(id, stages(self))):  # two readers of one stage would move each other on
                self.df_lists = list(map(separate_copy, self.df_lists))
            for number, flow in enumerate(self.df_lists):
                if self._shares.fractions[number] and length_of(flow) == 0:
                    raise ValueError(f"Flow {number} of RandomMixData is empty. Check its source, or give it weight 0.")
        elif unsized := [type(flow).__name__ for flow in self.df_lists if length_of(flow) is None]:
            raise ValueError(
                f"RandomMixData needs lengths, but {unsized[0]} has none. Give it weights, or use FixedSizeData."
            )

    def describe_order(self) -> dict[str, Any]:
        if not self._shares:
            return {}
        shares = ":".join(f"{float(part):.6g}" for part in self._shares.fractions)
        return {"mixture": shares, "length of the mixed sources": str(source_lengths(self))}

    def _weighted_turn(self, shares: Shares, pass_num: int, index: int) -> tuple[int, int]:
        """Return the number of the flow that gives a datapoint, and how many that flow has given before."""
        known = self._stretch
        if known is None or known.pass_num != pass_num or not 0 <= index - known.first < len(known.flows):
            known = self._stretch = shares.stretch(state_of(self).seed, pass_num, index, indexed_length(self))
        return known.flows[index - known.first], known.counts[index - known.first]

    def _turns(self, pass_num: int) -> np.ndarray:
        """Return, for each datapoint of a pass, the number of its flow and its index there."""
        if (known := self._turns_of_pass) is None or known[0] != pass_num:
            lengths = [len(flow) for flow in self.df_lists]
            turns = np.empty((sum(lengths), 2), np.int64)
            rng = seeding.generator(seeding.derive(state_of(self).seed, "mix", pass_num))
            turns[:, 0] = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
            turns[np.argsort(turns[:, 0], kind="stable"), 1] = np.concatenate([np.arange(n) for n in lengths])
            known = self._turns_of_pass = pass_num, turns
        return known[1]

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        if self._shares:
            number, count = self._weighted_turn(self._shares, pass_num, index)
            return wrap_round(self.df_lists[number], 0, count)
        number, index = self._turns(pass_num)[index].tolist()
        return self.df_lists[number], pass_num, index

    def _stream(self) -> Iterator[Any]:
        return self._weighted_pass(self._shares) if self._shares else self._pass_of_each()

    def _weighted_pass(self, shares: Shares) -> Iterator[Any]:
        state = state_of(self)
        sources = self._sources = self._sources or [forever(flow) for flow in self.df_lists]
        for index in range(state.index, indexed_length(self)):
            try:
                datapoint = next(sources[self._weighted_turn(shares, state.pass_num, index)[0]])
            except Exception:
                self._sources = None  # that iterator has ended with its error
                raise
            yield datapoint

    def _pass_of_each(self) -> Iterator[Any]:
        state, passes = state_of(self), [one_pass(flow) for flow in self.df_lists]
        turns = self._turns(state.pass_num)[:, 0]
        for number in turns[state.cursor :]:
            state.cursor += 1
            yield from itertools.islice(passes[number], 1)  # a flow that drops datapoints is shorter than it says
        if state.cursor == len(turns):
            state.cursor += 1
            for flow, source in zip(self.df_lists, passes, strict=True):
                if not any(stage.spans_passes for stage in library_stages(flow)):
                    next(source, None)  # a flow may have work to do after its last datapoint


class Interleaved(_Several):
    """Yields a datapoint from each prefetching stage in turn, until all their passes have ended."""

    _always_streams = True

    def __len__(self) -> int:
        return DataFlow.__len__(self)

    def _stream(self) -> Iterator[Any]:
        state, count = state_of(self), len(self.df_lists)
        for runner in self.df_lists:  # so that they start up side by side
            runner.start_producer(state_of(runner).resuming)
        passes, misses = [one_pass(runner) for runner in self.df_lists], 0
        while misses < count:
            turn, state.cursor, misses = state.cursor % count, state.cursor + 1, misses + 1
            for datapoint in itertools.islice(passes[turn], 1):
                misses = 0
                yield datapoint
