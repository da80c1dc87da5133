"""Printing a comparison's results, and judging them by its targets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.processes import engine_of
from benchmarks.specs import FEATURES, Measurement, Results
from benchmarks.timing import duration, median_and_range, print_table, ratios

TITLES = {
    "towerflow": "towerflow",
    "bare": "a bare loop",
    "ddp": "default DDP",
    "tuned": "hand-tuned DDP",
    "no-exchange": "no exchange",
    "ignite": "Ignite",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "import": "importing torch and building an optimizer",
    "torch-save": "`torch.save` with fsync",
    "by-hand": "a loop by hand",
    "by-hand-tuned": "a loop by hand, with images in channels_last",
    **FEATURES,
}
# The optional keys of a measurement, each with its column's header, scale and format.
COLUMNS = {
    "loss": ("Loss", 1, ".4f"),
    "accuracy": ("Accuracy, %", 100, ".2f"),
    "added_seconds": ("Added to a step, ms", 1000, "+.2f"),
    "lost_seconds": ("With the next step's delay, ms", 1000, ".1f"),
    "file_bytes": ("File, MB", 1e-6, ".1f"),
}
NOT_MEASURED = ["", "not measured"]


@dataclass(frozen=True)
class Target:
    """An upper bound on towerflow's time over the peer's, or with `speed_up`, a lower bound on the inverse."""

    peer: str
    bound: float
    speed_up: bool = False

    def cells(self, results: Results) -> list[str]:
        claim = "at least {:.2f} times as fast as {}" if self.speed_up else "at most {:.2f} times the time of {}"
        claim = claim.format(self.bound, title_of(self.peer))
        if not {"towerflow", self.peer} <= results.keys():
            return [claim, *NOT_MEASURED]
        return [claim, *verdict(time_ratios(results, "towerflow", self.peer, self.speed_up), self.bound, self.speed_up)]


def title_of(name: str) -> str:
    return TITLES.get(name) or name.replace("@", " from ", 1)


def column(measurements: Sequence[Measurement], key: str) -> list[float]:
    return [measurement[key] for measurement in measurements if key in measurement]


def time_ratios(results: Results, name: str, peer: str, speed_up: bool) -> list[float]:
    own, other = column(results[name], "seconds"), column(results[peer], "seconds")
    return ratios(other, own) if speed_up else ratios(own, other)


def verdict(values: Sequence[float], bound: float, at_least: bool = False, digits: int = 2) -> list[str]:
    """Return two cells: the median with the range, and whether the median is within the bound."""
    met, *held = (value >= bound if at_least else value <= bound for value in (statistics.median(values), *values))
    return [median_and_range(values, digits), f"{'met' if met else 'missed'} (held in {sum(held)} of {len(held)})"]


def report(results: Results, targets: Sequence[Target], *further_targets: list[str]) -> None:
    """Print each engine beside the first one, as a speed-up if the first target is one, and then the targets."""
    first, speed_up = next(iter(results)), bool(targets) and targets[0].speed_up
    extra = {key: how for key, how in COLUMNS.items() if key in results[first][-1]}
    rows = [
        [
            title_of(name),
            duration(statistics.median(column(rounds, "seconds"))),
            median_and_range(time_ratios(results, name, first, speed_up)),
            *(format(scale * statistics.median(column(rounds, key)), form) for key, (_, scale, form) in extra.items()),
        ]
        for name, rounds in results.items()
    ]
    headers = ["Engine", "Time", "Speed-up" if speed_up else "Ratio", *(header for header, *_ in extra.values())]
    print_table(headers, rows, end="\n\n")
    targets = [*targets, *(Target(name, 1) for name in results if name != engine_of(name))]
    if rows := [*(target.cells(results) for target in targets), *further_targets]:
        print_table(["Target", "Measured", "Verdict"], rows)
