"""Whether ten times the work costs more than ten times as much: `growth`."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence

from peers import report
from peers.case import Size
from peers.processes import run_program
from peers.rounds import Results, interleave, median
from peers.rows.comparison import Comparison

FACTOR = 10
# For each axis: the field of Size, and what the middle run adds to the smallest.
AXES = {"towers": ("towers", 40), "tensors": ("tensors", 100), "steps": ("epochs", 10), "data": ("rows", 64_000)}
# For each cost: its title, its format, and the least increase that can be told from noise.
COSTS: dict[str, tuple[str, Callable[[float], str], float]] = {
    "set_up": ("the chief's processor time to the first step", report.duration, 0.1),
    "training": ("time from the first step to the end", report.duration, 0.1),
    "memory": ("sum of the processes' peak memory", lambda size: f"{size / 1e6:.0f} MB", 10e6),
}


def increases(results: Results, key: str, noise: float) -> list[float]:
    """The largest run's increase over the smallest, in units of the middle run's. The fixed cost drops out."""
    rounds = ([reading[key] for reading in readings] for readings in zip(*results.values(), strict=True))
    return [(large - small) / max(middle - small, noise) for small, middle, large in rounds]


def compare(field: str, added: int, engines: Sequence[str], rounds: int, quick: bool) -> str:
    smallest = dataclasses.asdict(Size())
    amounts = [smallest[field] + times * (added // 10 if quick else added) for times in (0, 1, FACTOR)]
    sizes = {f"{field}={amount:,}": json.dumps(smallest | {field: amount}) for amount in amounts}
    results = interleave(
        list(sizes), lambda name: run_program(name, "-m", "peers.programs.sized_run", sizes[name]), rounds
    )
    rows = [
        [
            title,
            *(show(median(readings, key)) for readings in results.values()),
            *report.judge(increases(results, key, noise), FACTOR),
        ]
        for key, (title, show, noise) in COSTS.items()
    ]
    return report.markdown(rows, ["Cost", *sizes, f"Growth, at most {FACTOR}", "Range", "Verdict"])


COMPARISONS = [
    Comparison(
        "growth",
        axis,
        f"ten times the added {axis}, on two devices",
        functools.partial(compare, field, added),
        rounds=2,
        engines=["towerflow"],
    )
    for axis, (field, added) in AXES.items()
]
