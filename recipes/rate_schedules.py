"""Learning rates by epoch, for runs of any length."""

import towerflow as tf

Points = list[tuple[int, float]]


def warm_up(start: float, base: float, epochs: int) -> Points:
    """Rises once an epoch from `start` to `base`. A lower `base` holds from the beginning."""
    if base <= start:
        return [(0, base)]
    return [(epoch, start + (base - start) * epoch / epochs) for epoch in range(epochs + 1)]


def tenfold_drops(base: float, *epochs: int) -> Points:
    return [(epoch, base / 10**drops) for drops, epoch in enumerate(epochs, 1)]


def stretched(points: Points, epochs: int, steps: int) -> tf.Callback:
    """Sets the rates of a schedule that was written for `epochs`, over a run of `steps`."""
    by_step = [(-(-epoch * steps // epochs), rate) for epoch, rate in points]
    return tf.ScheduledHyperParamSetter("learning_rate", by_step, step_based=True)
