"""The running means of the model's scalar outputs."""

import itertools

from towerflow.towers.replica import Scalars


class EpochMeans:
    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}  # the weighted sum, and the sum of the weights

    def add(self, devices: list[list[Scalars]]) -> None:
        # In the order of steps and towers, so that the bits do not depend on the devices.
        for _, _, weight, values in sorted(itertools.chain(*devices), key=lambda row: row[:2]):
            for name, value in values.items():
                sums = self.sums.setdefault(name, [0.0, 0.0])
                sums[0] += value * weight
                sums[1] += weight

    def current(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items()}

    def take(self) -> dict[str, float]:
        means = self.current()
        self.sums = {}
        return means
