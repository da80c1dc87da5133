"""Whose turn it is in a weighted mixture. Any turn is found at once, and resumed runs rely on it never changing."""

import math
import numbers
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from towerflow.utils import checks, seeding

_STRETCH = 1024  # turns, among which each flow has its share exactly, and which are shuffled together


class Stretch(NamedTuple):
    """Consecutive turns of a pass from index `first`: the flow of each, and how many turns that has had before."""

    pass_num: int
    first: int
    flows: list[int]
    counts: list[int]


def _is_weight(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


class Shares:
    """The `weights` of `count` flows, as exact `fractions` of the whole."""

    def __init__(self, weights: Any, count: int) -> None:
        weights = weights.tolist() if hasattr(weights, "tolist") else weights
        listed = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, (Mapping, set)) else []
        if len(listed) != count or not all(map(_is_weight, listed)) or not any(listed):
            raise ValueError(
                f"weights must be a list of {count} numbers, one for each flow, none below 0 and not all 0. "
                f"It is {checks.quote(weights)}."
            )
        exact = [Fraction(f"{float(weight):.12g}") for weight in listed]  # so that 0.7 and 0.3 are as 7 and 3
        self.fractions = [weight / sum(exact) for weight in exact]

    def _quotas(self, turns: int) -> list[int]:
        """Return each flow's part of the first `turns`. Each takes its share of what is left, so none ever shrinks."""
        quotas, rest = [], Fraction(1)
        for fraction in self.fractions:
            quotas.append(quota := math.floor(turns * fraction / rest + Fraction(1, 2)) if fraction else 0)
            turns, rest = turns - quota, rest - fraction
        return quotas

    def stretch(self, seed: int, pass_num: int, index: int, length: int) -> Stretch:
        """Return the turns around `index` of pass `pass_num`, where a pass has `length`."""
        first = index - index % _STRETCH
        before, after = (self._quotas(pass_num * length + at) for at in (first, min(first + _STRETCH, length)))
        rng = seeding.generator(seeding.derive(seed, "mix", pass_num, first))
        flows = rng.permutation(np.repeat(np.arange(len(before)), [b - a for a, b in zip(before, after, strict=True)]))
        counts = []
        for flow in (listed := flows.tolist()):
            counts.append(before[flow])
            before[flow] += 1
        return Stretch(pass_num, first, listed, counts)
