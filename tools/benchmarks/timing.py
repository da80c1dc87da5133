"""Taking measurements in interleaved rounds, and printing them as Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tabulate import tabulate
from tqdm import tqdm

T = TypeVar("T")


def interleave(
    names: Sequence[str], measure: Callable[[str], T], rounds: int, *, alternate: bool = True, progress: bool = False
) -> dict[str, list[T]]:
    """Call `measure` for every name in each round, and return each name's results.

    With `alternate`, every other round runs in reverse, so that a drift in the machine's speed favours nobody.
    """
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in tqdm(range(rounds), unit="round", leave=False, disable=None) if progress else range(rounds):
        for name in reversed(names) if alternate and number % 2 else names:
            results[name].append(measure(name))
    return results


def ratios(values: Iterable[float], baseline: Iterable[float]) -> list[float]:
    """Divide each round's value by the baseline's in the same round."""
    return [value / base for value, base in zip(values, baseline, strict=True)]


def median_and_range(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def duration(seconds: float) -> str:
    if seconds < 5e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], end: str = "\n") -> None:
    print(tabulate(rows, headers, "github", disable_numparse=True), end=end, flush=True)
