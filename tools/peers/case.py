"""What the driver and the measured processes agree on. It imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

EPOCH_STEPS = 1024
RESULT_FILE = "result.json"  # what a program has measured, in its working directory

Reading = dict[str, float]


@dataclass(frozen=True)
class Case:
    """Training that every engine does alike."""

    net: str
    optimizer: str
    batch: int  # for each tower
    steps_of_data: int  # it divides EPOCH_STEPS, so that every epoch starts a pass
    timed_steps: int = 1  # in each turn
    warm_up_steps: int = 1  # before them
    towers: int = 2
    devices: int = 2
    shuffle: bool = False

    @property
    def rows(self) -> int:
        return self.steps_of_data * self.towers * self.batch


@dataclass(frozen=True)
class Size:
    """How large a run is, along each axis on which it can grow. The defaults make it as small as is useful."""

    towers: int = 2
    tensors: int = 2
    epochs: int = 1
    rows: int = 6400

    BATCH: ClassVar[int] = 32

    @property
    def steps_per_epoch(self) -> int:
        """A pass for two towers. More towers make a step larger, and not an epoch shorter."""
        return self.rows // (2 * self.BATCH)


def write_result(**reading: float) -> None:
    Path(RESULT_FILE).write_text(json.dumps(reading))
