"""Learning-rate schedules for subclasses of `imagenet.ImageNetRecipe`, built on image_utils.py."""

import towerflow as tf
from image_utils import Points, in_steps, tenfold_drops, warm_up

__all__ = ["Points", "stretched", "tenfold_drops", "warm_up"]


def stretched(points: Points, epochs: int, steps: int) -> tf.Callback:
    """Return a callback that follows `points`, which were written for `epochs` epochs, over a run of `steps` steps."""
    return tf.ScheduledHyperParamSetter("learning_rate", in_steps(points, epochs, steps), step_based=True)
