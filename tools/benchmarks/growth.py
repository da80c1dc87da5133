"""The row `growth`, which compares the costs of a run with those of one that has ten times the work."""

import functools
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.processes import run_program
from benchmarks.reports import column, verdict
from benchmarks.specs import Measurement, RunSize
from benchmarks.timing import duration, interleave, print_table, ratios


def run_at(**size: int) -> Measurement:
    return run_program("towerflow", "-m", "benchmarks.programs.growth", json.dumps(asdict(RunSize(**size))))


@functools.cache
def smallest_runs(rounds: int) -> list[Measurement]:
    """Measure the smallest run, which is the same for every axis and enters no verdict."""
    return [run_at() for _ in range(rounds)]


def measure_growth(field: str, middle: int, engines: Sequence[str], rounds: int, quick: bool) -> None:
    """Run at the smallest size, with `field` at `middle`, and with it at ten times that, and compare the costs."""
    smallest = getattr(RunSize(), field)
    middle = 2 * smallest if quick else middle
    amounts = [smallest, middle, 10 * middle]
    sizes = {f"{field}={amount:,}": {field: amount} for amount in amounts}
    first, *larger = sizes
    results = {first: smallest_runs(rounds)}
    results |= interleave(larger, lambda name: run_at(**sizes[name]), rounds, progress=True)
    more_work, rows = (amounts[2] - amounts[0]) / (amounts[1] - amounts[0]), []
    for key, title, show, noise in (
        ("set_up", "the chief's processor time to the first step", duration, 0.1),
        ("training", "time from the first step to the end", duration, 0.1),
        ("memory", "sum of the processes' peak memory", lambda size: f"{size / 1e6:.0f} MB", 10e6),
    ):
        costs = [column(measurements, key) for measurements in results.values()]
        small, medium, large = map(statistics.median, costs)
        # The smallest run's cost is the fixed part, so this is how the cost of one unit of work grows.
        unit = f"{(large - small) / (medium - small) / more_work:.2f}" if medium - small > noise else "within noise"
        rows.append([title, show(small), show(medium), show(large), *verdict(ratios(costs[2], costs[1]), 10), unit])
    print_table(["Cost", *sizes, "Growth, at most 10", "Verdict", "Of a unit"], rows)
