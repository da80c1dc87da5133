"""Markdown tables of times, and of targets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from peers.catalogue import TITLES
from peers.rounds import Results, median, time_ratios

# A reading's keys that get a column, with its header, scale and format.
_DETAILS = {
    "loss": ("Loss", 1, ".4f"),
    "accuracy": ("Accuracy, %", 100, ".2f"),
    "lost_seconds": ("With the next step's delay, ms", 1000, ".1f"),
    "file_bytes": ("File, MB", 1e-6, ".1f"),
}
TARGET_HEADERS = ["Target", "Measured", "Range", "Verdict"]
NOT_MEASURED = ["", "", "not measured"]


def markdown(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def duration(seconds: float) -> str:
    if seconds < 5e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def spread(values: Sequence[float]) -> list[str]:
    return [f"{statistics.median(values):.2f}", f"{min(values):.2f} to {max(values):.2f}"]


def judge(values: Sequence[float], bound: float, at_least: bool = False) -> list[str]:
    """The median, the range and the verdict, which is the median's."""

    def meets(value: float) -> bool:
        return value >= bound if at_least else value <= bound

    verdict = "met" if meets(statistics.median(values)) else "missed"
    return [*spread(values), f"{verdict} (held in {sum(map(meets, values))} of {len(values)})"]


@dataclass(frozen=True)
class Target:
    """A bound on towerflow's time over the peer's, or with `speed_up`, on the peer's over towerflow's."""

    peer: str
    bound: float
    speed_up: bool = False

    def cells(self, results: Results) -> list[str]:
        claim = "at least {:.2f} times as fast as {}" if self.speed_up else "at most {:.2f} times the time of {}"
        claim = claim.format(self.bound, TITLES[self.peer])
        if not {"towerflow", self.peer} <= results.keys():
            return [claim, *NOT_MEASURED]
        return [claim, *judge(_ratios(results, "towerflow", self.peer, self.speed_up), self.bound, self.speed_up)]


def _ratios(results: Results, name: str, peer: str, speed_up: bool) -> list[float]:
    return time_ratios(results, peer, name) if speed_up else time_ratios(results, name, peer)


def tables(results: Results, targets: Sequence[Target], further_targets: Sequence[list[str]] = ()) -> str:
    """Every engine is compared with the first, in the manner of the first target."""
    first, speed_up = next(iter(results)), targets[0].speed_up
    details = {key: column for key, column in _DETAILS.items() if key in results[first][-1]}
    rows = [
        [
            TITLES[name],
            duration(median(readings, "seconds")),
            *spread(_ratios(results, name, first, speed_up)),
            *(format(scale * median(readings, key), form) for key, (_, scale, form) in details.items()),
        ]
        for name, readings in results.items()
    ]
    headers = ["Engine", "Time", "Speed-up" if speed_up else "Ratio", "Range", *(name for name, *_ in details.values())]
    verdicts = [*(target.cells(results) for target in targets), *further_targets]
    return f"{markdown(rows, headers)}\n\n{markdown(verdicts, TARGET_HEADERS)}"
