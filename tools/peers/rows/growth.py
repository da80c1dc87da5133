"""Whether ten times the work costs more than ten times as much: `growth`."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Sequence

from peers import report
from peers.case import Size
from peers.processes import run_program
from peers.rounds import Results, interleave, median
from peers.rows.comparison import Comparison

FACTOR = 10
# For each axis: the smallest run, the field that grows, and its value in the middle run.
AXES = {
    "towers": (Size(epochs=3), "towers", 40),
    "tensors": (Size(epochs=3), "tensors", 100),
    "steps": (Size(), "epochs", 10),
    "data": (Size(), "rows", 64_000),
}
# For each cost: its title, its format, and the least increase that can be told from noise.
COSTS: dict[str, tuple[str, Callable[[float], str], float]] = {
    "set_up": ("the chief's processor time to the first step", report.duration, 0.1),
    "training": ("time from the first step to the end", report.duration, 0.1),
    "memory": ("sum of the processes' peak memory", lambda size: f"{size / 1e6:.0f} MB", 10e6),
}


def growth(results: Results, key: str, noise: float, amounts: list[int]) -> list[str]:
    """The largest run's cost over the middle run's; and the same for the cost of a unit, less the smallest run's."""
    rounds = [[reading[key] for reading in readings] for readings in zip(*results.values(), strict=True)]
    small, middle, large = (statistics.median(costs) for costs in zip(*rounds, strict=True))
    more_work = (amounts[2] - amounts[0]) / (amounts[1] - amounts[0])
    each_unit = f"{(large - small) / (middle - small) / more_work:.2f}" if middle - small > noise else "within noise"
    return [*report.judge([costs[2] / costs[1] for costs in rounds], FACTOR), each_unit]


def compare(base: Size, field: str, middle: int, engines: Sequence[str], rounds: int, quick: bool) -> str:
    smallest = dataclasses.asdict(Size() if quick else base)
    middle = 2 * smallest[field] if quick else middle
    amounts = [smallest[field], middle, FACTOR * middle]
    sizes = {f"{field}={amount:,}": json.dumps(smallest | {field: amount}) for amount in amounts}
    results = interleave(
        list(sizes), lambda name: run_program(name, "-m", "peers.programs.sized_run", sizes[name]), rounds
    )
    rows = [
        [
            title,
            *(show(median(readings, key)) for readings in results.values()),
            *growth(results, key, noise, amounts),
        ]
        for key, (title, show, noise) in COSTS.items()
    ]
    return report.markdown(rows, ["Cost", *sizes, f"Growth, at most {FACTOR}", "Range", "Verdict", "Of a unit"])


COMPARISONS = [
    Comparison(
        "growth",
        axis,
        f"ten times the {axis}, on two devices",
        functools.partial(compare, *plan),
        rounds=3,
        engines=["towerflow"],
    )
    for axis, plan in AXES.items()
]
