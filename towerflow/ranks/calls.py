"""One tower's call of a collective, and the error for towers whose calls do not agree."""

import collections
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from towerflow.errors import TowerError

_OWN_PACKAGES = ("torch", "towerflow", "typing_extensions")
_UNEQUAL_PARTS = (
    "If the towers' batches differ in size, use gather_rows, which takes unequal parts, "
    "or make every batch a multiple of the number of towers."
)


class Call(NamedTuple):
    """All towers must agree on `name` and `arguments`. `note` is any small value that the others need of this one."""

    name: str
    arguments: tuple[Any, ...]
    note: Any
    place: tuple[str, int] | None  # the file and line of the user's code

    def __str__(self) -> str:
        where = f" at {self.place[0]}:{self.place[1]}" if self.place else ""
        return f"{self.name}({', '.join(map(str, self.arguments))}){where}"


class Kind(NamedTuple):
    """A tensor's type and shape, as an argument of a `Call`."""

    dtype: torch.dtype
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


def kind_of(tensor: torch.Tensor) -> Kind:
    """Return the tensor's type and shape."""
    return Kind(tensor.dtype, tuple(tensor.shape))


def place_of_caller() -> tuple[str, int] | None:
    """Return the innermost line of the user's code in this tower's stack. torch's own backward passes have none."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "run_tower":
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OWN_PACKAGES:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def check_agreement(calls: Mapping[int, Call | None], step: int) -> None:
    """Raise a TowerError unless all towers make the same call. None stands for a tower that has finished."""
    made = [call and call[:2] for call in calls.values()]
    if made.count(made[0]) == len(made):
        return
    towers = collections.defaultdict(list)
    for tower, call in sorted(calls.items()):
        towers[str(call or "none; its forward and backward are over")].append(str(tower))
    lines = [f"  tower{'s' * (len(each) > 1)} {', '.join(each)}: {call}" for call, each in towers.items()]
    fix = "As in DDP, every tower must make the same calls in the same order, in forward and in backward."
    if {call and call.name for call in calls.values()} <= {"all_gather", "all_gather_into_tensor"}:
        fix += f" {_UNEQUAL_PARTS}"
    raise TowerError("\n".join([f"The towers disagree on their next collective, at step {step}:", *lines, fix]))
