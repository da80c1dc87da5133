"""The state that a saver is about to write, taken so that training can go on meanwhile."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.checkpoint import encoding
from towerflow.checkpoint.file import SHARDED_VERSION
from towerflow.checkpoint.snapshot import Snapshot
from towerflow.sharded.saving import ShardSaver
from towerflow.train.components import ModelState
from towerflow.train.starting_weights import StartingWeights


class Snapshots:
    """Takes them for one launch. With `shards`, the devices begin at once to write their shares."""

    def __init__(
        self, model: torch.nn.Module, state: ModelState, start: StartingWeights, shards: ShardSaver | None
    ) -> None:
        self._model, self._state, self._start, self._shards = model, state, start, shards

    def check_folder(self, folder: Path) -> None:
        """Raise if a device that will write to `folder` cannot."""
        if self._shards:
            self._shards.check_folder(folder)

    def take(self, make: Callable[[], dict[str, Any]], folder: Path, trained_only: bool, is_part: bool) -> Snapshot:
        """Return the state that `make` copies, to be written in `folder`. If it `is_part`, the names are its own."""
        unchanged = self._start.unchanged.now() if trained_only and self._start.unchanged and not is_part else {}
        with self._state.leaving_out(unchanged), encoding.keeping_lazy() if self._shards else contextlib.nullcontext():
            state = make()
        if unchanged:
            for name in unchanged:
                state["model"].pop(name, None)
            state |= {"format_version": SHARDED_VERSION, "unchanged": dict(unchanged)}
        if not is_part and (pretrained := checkpoint.pretrained.describe(self._model)):
            state["pretrained"] = pretrained
        finite = self._state.extras.finite_at_launch
        return self._shards.start(state, folder, finite) if self._shards else Snapshot(state, finite)
