"""Data that is already divided among the towers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, restart
from towerflow.dataflow.position import Position
from towerflow.dataflow.sources import DataFromGenerator
from towerflow.dataflow.stage import as_dataflow, one_pass
from towerflow.dataflow.stream import Stream
from towerflow.utils import checks, seeding


class PerTowerInput(DataFlow):
    """`fn(tower, towers)` runs on that tower's device, and returns its own batches: a DataFlow or any re-iterable.

    A tower that has run out sits the steps out, and the pass ends when all have.
    """

    def __init__(self, fn: Callable[[int, int], Iterable[Any]]) -> None:
        self.fn = checks.function("PerTowerInput's argument", fn)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A PerTowerInput is a config's data or a validation's input, and cannot be wrapped or iterated. "
            "Batch and map each tower's data inside its function."
        )

    def open(self, tower: int, towers: int, seed: int) -> DataFlow:
        seed = seeding.derive(seed, "shard", tower)
        with seeding.preserved_globals():
            seeding.seed_globals(seed)
            source = self.fn(tower, towers)
        if source is None:
            raise TypeError("PerTowerInput's function returned None. Return the batches, or [] for no data.")
        if isinstance(source, Iterator):  # such as a generator, which gives one pass for each call
            source = DataFromGenerator(functools.partial(self.fn, tower, towers))
        restart(flow := as_dataflow(source), seed)
        return flow


class Shard(Stream):
    """One tower's flow, read a datapoint ahead so that its end is known in time. A None closes each pass."""

    _ahead_of: Position | None = None

    def look_ahead(self, new_pass: bool) -> Any:
        """The next datapoint, or None. Call it once after each has been used."""
        if (saved := self._saved) is not None:
            self._saved = None
            self._continue(saved)
            if self._state["taken"]:  # it is again the datapoint that lay ahead
                return self._last
            self._last, new_pass = None, not saved["has_ended"]
        if new_pass or self._last is not None:
            self._ahead_of = super()._position()
            self._take_one()
        return self._last

    def _next(self) -> Any:
        if self._pass is None:
            self._begin_pass()
        for datapoint in self._pass or ():
            return datapoints.as_components(datapoint)
        self._pass = None
        return None

    def _position(self) -> Position | None:
        return self._ahead_of

    def _go_to(self, saved: dict[str, Any]) -> str | None:
        if problem := self._seek(saved["position"], mid_pass=saved["taken_in_pass"] > 1):
            return problem
        self._ahead_of, self._pass = saved["position"], one_pass(self._flow)
        self._last = self._next()
        return None

    def state_dict(self) -> dict[str, Any]:
        return self._saved or {**super().state_dict(), "has_ended": self._last is None}
