"""Input that the user divides among the towers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towerflow.dataflow.base import DataFlow, restart
from towerflow.dataflow.sources import DataFromGenerator
from towerflow.dataflow.stage import as_dataflow
from towerflow.dataflow.stream import Shard as Shard
from towerflow.utils import checks, seeding


class PerTowerInput(DataFlow):
    """Gives each tower its own data: `fn(tower, towers)` runs on its device, and returns an iterable of batches.

    A tower that has run out skips the remaining steps, and the pass ends when all have run out.
    """

    def __init__(self, fn: Callable[[int, int], Iterable[Any]]) -> None:
        self.fn = checks.function("PerTowerInput's argument", fn)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A PerTowerInput is a config's data or a validation's input, and cannot be wrapped or iterated. "
            "Batch and map each tower's data inside its function."
        )

    def open(self, tower: int, towers: int, seed: int) -> DataFlow:
        """Return the flow of one `tower` out of `towers`, restarted with a seed that is derived from `seed`."""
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
