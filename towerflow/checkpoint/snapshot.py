"""A state that waits to be written."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.errors import CheckpointError
from towerflow.torch_utils.tensors import is_finite
from towerflow.utils import checks


class Snapshot:
    """A copy of a run's `state`, in which the weights that are named in `finite` must be."""

    def __init__(self, state: dict[str, Any], finite: Collection[str]) -> None:
        self.state, self._finite = state, finite
        self.advice = ""  # for the error about ruined weights

    def _ruined(self) -> list[str]:
        weights = self.state["model"].items()
        return [n for n, w in weights if n in self._finite and isinstance(w, torch.Tensor) and not is_finite(w)]

    def is_ready(self, path: Path) -> bool:
        """Wait until it can be written as `path`, and return False if it never will. Raise for ruined weights."""
        if ruined := self._ruined():  # the last update can do that before any loss shows it
            raise CheckpointError(
                f"{path} was not written: at step {self.state['global_step']} the weights are not finite in "
                f"{checks.abridge(ruined)}. Earlier checkpoints are intact. Lower the learning rate, or look "
                f"for an operation with an infinite gradient.{self.advice}"
            )
        return True

    def write(self, state: dict[str, Any], path: Path, point_to: bool) -> None:
        """Write `state`, which is its own or a shorter form of that."""
        checkpoint.write(state, path, point_to)
