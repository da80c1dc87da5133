"""The state that a saver is about to write, taken so that training can go on meanwhile."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.callbacks.saver import ModelSaver
from towerflow.checkpoint import encoding
from towerflow.checkpoint.file import SHARDED_VERSION
from towerflow.checkpoint.snapshot import Snapshot
from towerflow.folders import files
from towerflow.sharded.saving import ShardSaver
from towerflow.train.components import ModelState
from towerflow.train.starting_weights import StartingWeights
from towerflow.utils import logger
from towerflow.utils.invocation import Invocation


class Snapshots:
    """Takes them for one launch. With `shards`, the devices begin at once to write their shares."""

    def __init__(
        self,
        model: torch.nn.Module,
        state: ModelState,
        start: StartingWeights,
        shards: ShardSaver | None,
        invocation: Invocation | None,
    ) -> None:
        self._model, self._state, self._start, self._shards = model, state, start, shards
        self._invocation = invocation

    def check_folder(self, folder: Path) -> None:
        """Raise if a device that will write to `folder` cannot."""
        if self._shards:
            self._shards.check_folder(folder)

    def save_last_weights(self, global_step: int, savers: Sequence[ModelSaver]) -> None:
        """Write the weights of a run whose model will not keep them, unless a checkpoint of this step has them."""
        folder = savers[0].folder() if savers else logger.get_logger_dir()
        if self._shards and self._start.stays_on_meta and folder and not any(s.has_saved(global_step) for s in savers):
            path = Path(folder, f"weights-{global_step}.pt")
            path, only = files.stamped(path) if path.exists() else path, any(saver.trained_only for saver in savers)
            snapshot = self.take(
                lambda: checkpoint.of_weights(global_step, self._state.weights()), path.parent, only, False
            )
            if snapshot.is_ready(path):
                snapshot.write(snapshot.state, path, point_to=False)
                logger.info("No checkpoint has the last step's weights, so they are saved as %s.", path)

    def take(self, make: Callable[[], dict[str, Any]], folder: Path, trained_only: bool, is_part: bool) -> Snapshot:
        """Return the state that `make` copies, to be written in `folder`. If it `is_part`, the names are its own."""
        unchanged = self._start.unchanged.now() if trained_only and self._start.unchanged and not is_part else {}
        try:
            self._state.left_out = unchanged
            with encoding.keeping_lazy() if self._shards else contextlib.nullcontext():
                state = make()
        finally:
            self._state.left_out = ()
        if unchanged:
            for name in unchanged:
                state["model"].pop(name, None)
            state |= {"format_version": SHARDED_VERSION, "unchanged": dict(unchanged)}
        if not is_part and (pretrained := checkpoint.pretrained.describe(self._model)):
            state["pretrained"] = pretrained
        finite = self._state.extras.finite_at_launch
        snapshot = self._shards.start(state, folder, finite) if self._shards else Snapshot(state, finite)
        if self._invocation and (step := state.get("global_step")):
            snapshot.advice = f"\n{self._invocation.replay_advice(step)}"
        return snapshot
