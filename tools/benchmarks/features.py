"""The endless loops of the row `features`, each of which adds one option to towerflow's plain config."""

import torch

import towerflow as tf
from benchmarks.engines import launch, ticker
from benchmarks.timers import StepTimer
from benchmarks.workloads import Workload


class EmptyHook(tf.Callback):
    """A user's step-level hook that does nothing."""

    def _trigger_step(self) -> None:
        pass


def slow_decay(optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
    """Return a schedule that sets a new rate in every step, yet so close to the first that the losses compare."""
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1_000_000)


# Each is built only when it runs, as a checkout given to --against may be older than the option.
CALLBACKS = {
    "grad-norm": lambda: tf.GradientNormTracker(),
    "scheduler": lambda: tf.LRSchedulerCallback(slow_decay, step_based=True),
    "ema": lambda: tf.WeightEMA(),
    "step-hook": EmptyHook,
}
KEYWORDS = {"skip": {"on_nonfinite": "skip"}}


def run(name: str, work: Workload, timer: StepTimer) -> None:
    """Train with the named option, or with none if the name is `towerflow`."""
    callbacks = [CALLBACKS[name]()] if name in CALLBACKS else []
    launch(work, [*callbacks, ticker(work, timer)], **KEYWORDS.get(name, {}))
