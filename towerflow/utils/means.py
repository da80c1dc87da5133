"""Weighted running means of named scalars."""

from collections.abc import Iterable, Mapping
from typing import Any


class Means:
    """The weighted means of named scalars, over all the rows that were added."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}  # the weighted sum, and the sum of the weights

    def add(self, rows: Iterable[tuple[int, int, float, Mapping[str, float]]]) -> None:
        """Add `rows`, each from one tower's step: the step's number, the tower, its batch weight, its scalars."""
        by_name = self.sums
        for _, _, weight, values in rows:
            for name, value in values.items():
                sums = by_name.setdefault(name, [0.0, 0.0])
                sums[0] += value * weight
                sums[1] += weight

    def current(self) -> dict[str, float]:
        """Return each scalar's mean so far."""
        return {name: total / weight for name, (total, weight) in self.sums.items()}

    def take(self) -> dict[str, float]:
        """Return each scalar's mean, and start again from nothing."""
        means = self.current()
        self.sums = {}
        return means

    def __reduce__(self) -> tuple[Any, ...]:
        return Means, (), {"sums": self.sums}  # without what a subclass refers to

    def restore(self, sums: dict[str, list[float]]) -> None:
        """Go on from the `sums` of a saved run."""
        self.sums = sums
