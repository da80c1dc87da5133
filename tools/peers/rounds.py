"""Interleaved rounds, and the ratios between them."""

import statistics
from collections.abc import Callable, Sequence

from tqdm import tqdm

from peers.case import Reading

Results = dict[str, list[Reading]]  # for each name, a reading from every round


def interleave(names: Sequence[str], measure: Callable[[str], Reading], rounds: int) -> Results:
    """Every other round is in reverse, so that a drift in the machine's speed favours nobody."""
    results: Results = {name: [] for name in names}
    for number in tqdm(range(rounds), unit="round", leave=False, disable=None):
        for name in names[:: -1 if number % 2 else 1]:
            results[name].append(measure(name))
    return results


def median(readings: Sequence[Reading], key: str) -> float:
    """Over the rounds that have it."""
    return statistics.median(reading[key] for reading in readings if key in reading)


def time_ratios(results: Results, name: str, over: str) -> list[float]:
    return [own["seconds"] / other["seconds"] for own, other in zip(results[name], results[over], strict=True)]
