"""What the command tells a measured process to run, and what it gets back. This module imports no torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

EPOCH_STEPS = 1024
RESULT_FILE = "result.json"  # in the working directory of a program

# The engines of the row `features`, with their titles. Each is towerflow with one option.
FEATURES = {
    "skip": 'with `on_nonfinite="skip"`',
    "grad-norm": "with `GradientNormTracker`",
    "scheduler": "with a step-based `LRSchedulerCallback`",
    "ema": "with `WeightEMA`",
    "step-hook": "with an empty `_trigger_step`",
}

Measurement = dict[str, float]
Results = dict[str, list[Measurement]]  # for each engine, a measurement from every round


@dataclass(frozen=True)
class TrainingSpec:
    """The training that every engine of a comparison does, and how many of its steps are timed in a round."""

    net: str
    optimizer: str
    batch: int  # for each tower
    steps_of_data: int  # it divides EPOCH_STEPS, so that every epoch starts a pass
    timed_steps: int = 1
    warm_up_steps: int = 0  # before the timed ones, in every turn; long steps need none
    towers: int = 2
    devices: int = 2
    shuffle: bool = False
    saves: bool = False  # whether a checkpoint is timed instead of the steps
    trainer: str = "SyncMultiGPUTrainer"  # towerflow's, for several towers
    module: str = "engines"  # of this package; its function `run` is the endless loop of a rank

    @property
    def rows(self) -> int:
        return self.steps_of_data * self.towers * self.batch

    @property
    def period(self) -> int:
        """The most steps that can pass between two looks at the clock."""
        return math.gcd(self.warm_up_steps, self.timed_steps)


@dataclass(frozen=True)
class RunSize:
    """The size of a run along each axis that the `growth` row scales. The defaults are the smallest useful run."""

    towers: int = 2
    tensors: int = 2
    epochs: int = 1
    rows: int = 6400

    BATCH: ClassVar[int] = 32

    @property
    def steps_per_epoch(self) -> int:
        """An epoch is one pass for two towers. More towers make a step larger, and not an epoch shorter."""
        return self.rows // (2 * self.BATCH)


def write_result(**measurement: float) -> None:
    Path(RESULT_FILE).write_text(json.dumps(measurement))
