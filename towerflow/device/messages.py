"""What the chief asks of a device in one step, and what the device answers."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from towerflow.processes.serialization import Serialized


class Draw(NamedTuple):
    """What a DataLoader's sampler has drawn for one batch."""

    seed: int  # of the global generators, while it is loaded
    indices: Any
    version: int | None  # of the dataset's copy, or None for the dataset itself
    number: int
    pass_num: int


@dataclass
class Order:
    """The batches of a DataLoader that a device is to load for a step, and those that its `workers` may start on."""

    step: int
    draws: list[Draw] = field(compare=False)
    ahead: list[Draw] = field(compare=False)
    versions: dict[int, Serialized] = field(compare=False)  # those that the device does not have yet
    workers: int


Batches = list[Any] | int | Order  # a datapoint for each of a device's towers or, if it reads them itself, what to read
Fetched = list[tuple[float, list[Any]]]  # the batch weight and the fetched values of each tower that ran
Scalars = tuple[int, int, float, dict[str, float]]  # the request's number, a tower, its batch weight and its scalars
Record = tuple[int, str, float]  # a tower, and the name and value that a tower hook recorded on it


class Pending(enum.Enum):
    """Stands among the fetched values for one that only the update can tell."""

    NORM = "grad_norm"


class Fault(NamedTuple):
    """A tower's loss that is not finite or, with None for the tower, an update that was skipped."""

    number: int  # of the request
    step: int
    tower: int | None
    loss: str  # the output's name


class StepRequest(NamedTuple):
    """One call of `trainer.minimize`. Every device gets the same."""

    number: int  # counts the calls, and seeds this one
    global_step: int
    epoch: int
    loss: str  # the name of the output to minimize
    optimizer: str | None  # the name of the one to apply, or None for all
    fetches: Sequence[str]  # the names of the inputs and outputs that callbacks want
    known: Mapping[str, Any]  # what can be fetched besides those
    steps_left: int  # in the epoch, with this one
    average: bool  # the chief's `Strategy.average`, which a callback may change
    logs_norm: bool = False  # whether the gradient's norm joins the scalars
    is_answered: bool = True  # if not, the devices keep their scalars and send no result

    def following(self) -> "StepRequest":
        """Return the request for the next step of the epoch, if nothing else changes."""
        return self._replace(number=self.number + 1, global_step=self.global_step + 1, steps_left=self.steps_left - 1)

    @property
    def step(self) -> int:
        """The step's number in messages and file names. It counts from 1, as `global_step` does afterwards."""
        return self.global_step + 1

    @property
    def needs_norm(self) -> bool:
        """Whether the gradient's norm is logged or fetched."""
        return self.logs_norm or "grad_norm" in self.fetches

    @property
    def norm_name(self) -> str:
        """The name under which the gradient's norm is logged. It has the optimizer's, if the request names one."""
        return "grad_norm" if self.optimizer is None else f"grad_norm/{self.optimizer}"


class StepResult(NamedTuple):
    """A device's answer. On a GPU the scalars come later, as reading them would make the host wait."""

    fetched: Fetched
    scalars: list[Scalars]
    records: list[Record]
    faults: Sequence[Fault] = ()


NO_RESULT = StepResult([], [], [])
