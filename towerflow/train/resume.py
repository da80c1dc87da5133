"""Finding the checkpoint to resume from, and checking that it fits the launch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.callbacks.monitors import JSONWriter
from towerflow.callbacks.saver import ModelSaver
from towerflow.checkpoint import encoding, history_file
from towerflow.chief.chief import Chief
from towerflow.config import TrainConfig
from towerflow.errors import START_ANEW, CheckpointError
from towerflow.folders.pointer import numbered_in
from towerflow.strategies.base import Strategy
from towerflow.train.loop import Loop
from towerflow.train.model_state import changes_since
from towerflow.train.position import Position
from towerflow.utils import checks, logger
from towerflow.utils.nested import is_simple

_FIXES = {
    "tower count": (
        "Give the trainer {before} towers again; they run on any number of devices. The count can change only in a run "
        "with split_batch=True and a synchronous trainer that averages the gradients."
    ),
    "batch size": (
        "Use the batch size {before} again. If it does not fit, use more towers, which with split_batch=True "
        "share that batch."
    ),
}


class RunDescription:
    """The settings that a checkpoint records, so that a resumed run can be compared with them."""

    def __init__(self, identity: Callable[[], Any], config: TrainConfig, strategy: Strategy, chief: Chief) -> None:
        self._identity, self._config, self._strategy, self._chief = identity, config, strategy, chief
        store = chief.pool.worker.store
        self._at_launch = {name: getattr(strategy, name) for name in strategy.live_settings}
        self._algorithm = {"average": strategy.average, "the algorithm": strategy.describe()}
        self.starting_settings: dict[str, Any] = {"requires_grad": [p.requires_grad for p in store.runner.parameters]}
        for key, value in (item for groups in store.groups() for group in groups for item in group.items()):
            if is_simple(value):
                self.starting_settings.setdefault(key, []).append(value)

    def state_dict(self) -> dict[str, Any]:
        """Return the settings. A resumed run must keep its "identity", and is warned of other "arithmetic"."""
        worker, strategy = self._chief.pool.worker, self._strategy
        arithmetic = {name: getattr(self._config, name) for name in ("precision", "clip_grad_norm", "compile")}
        arithmetic |= {"cast_inputs": self._config.cast_inputs, **self._algorithm}
        live = {name: getattr(strategy, name) for name in self._at_launch}
        return {
            "identity": self._identity(),
            "arithmetic": arithmetic,
            "changed_settings": {name: value for name, value in live.items() if value != self._at_launch[name]},
            "optimizer_kinds": [
                f"{name or ''} {type(o).__name__}".strip() for name, o in worker.store.optimizers.items()
            ],
            "starting_settings": self.starting_settings,
            "seed": worker.runner.settings.seed,
            "threads": worker.placement.threads if worker.placement.on_cpus else None,
            **self._chief.shortcuts.choices(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the trainer's settings that callbacks had changed. The others are only compared, by `SavedRun`."""
        for name, value in state.get("changed_settings", {}).items():
            if name in self._at_launch:
                setattr(self._strategy, name, value)


class SavedRun:
    """A checkpoint to resume from. `state` is as it was read, and `run` is its decoded section of that name."""

    def __init__(self, path: Path, state: dict[str, Any]) -> None:
        self.path, self.state, self.run = path, state, encoding.decode(state["run"])
        self.left_out: dict[str, str] = state.get("unchanged", {})  # the digests of parameters that it does not hold

    @classmethod
    def find(cls, folders: list[Path], savers: list[ModelSaver]) -> "SavedRun | None":
        """Return the newest whole checkpoint, in the folder of the saver that got furthest, if there is one."""
        if all(saver.saves_part for saver in savers):
            logger.warning("There is no ModelSaver among the callbacks, so this run could not be resumed.")
        # A subclass with its own trigger may have written anything.
        plain = [saver.folder() for saver in savers if not saver.saves_part and saver.has_plain_trigger]
        candidates = plain if any(map(numbered_in, plain)) else folders
        furthest = max(candidates, key=lambda folder: max(numbered_in(folder), default=-1))
        newest = checkpoint.find_newest(furthest, lazily=True)
        return cls(newest.path, history_file.complete(newest.state, newest.path)) if newest else None

    def release(self) -> None:
        """Let go of the file."""
        self.state = self.run = {}

    def refusal(self, change: object, fix: str) -> CheckpointError:
        """Return the error for a change that the run cannot be resumed with."""
        return CheckpointError(f"Cannot resume from {self.path}: {change}. {fix} {START_ANEW}")

    def _refuse_change(self, what: str, before: Any, now: Any) -> None:
        if before != now:
            before, now = (checks.abridge(map(str, v)) or "none" if isinstance(v, list) else v for v in (before, now))
            fix = _FIXES.get(what, "Change it back.").format(before=before)
            raise self.refusal(f"the {what} was {before} and is now {now}", fix)

    def check_before_devices(self, identity: dict[str, Any], model: torch.nn.Module, strategy: Strategy) -> None:
        """Raise if the data, the tower count or the model differs. It needs no worker, and so fails at once."""
        for what, before in self.run["identity"].items():
            if what != "tower count" or not _allows_other_towers(self.run, strategy):
                self._refuse_change(what, before, identity.get(what))
        if changes := changes_since(self.run["model_extras"], self.state["model"], model):
            raise self.refusal(f"the model has changed ({checks.abridge(changes)})", "Use the same model.")

    def is_finished(self, max_epoch: int, max_steps: int | None) -> bool:
        """Return whether the saved run has nothing left to do."""
        position = Position.from_saved(self.state["global_step"], self.run)
        is_beyond = position.epoch_num > max_epoch or (max_steps is not None and position.global_step > max_steps)
        return is_beyond or position.is_final(max_epoch, max_steps)

    def check_optimizer(self, now: dict[str, Any]) -> None:
        """Refuse another optimizer than that of `now`, which is a `RunDescription`'s state."""
        self._refuse_change("optimizer", self.run["optimizer_kinds"], now["optimizer_kinds"])
        logger.info(
            "Resuming from %s, at step %d in epoch %d.", self.path, self.state["global_step"], self.run["epoch_num"]
        )


def arithmetic_of(run: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that decided a saved `run`'s arithmetic, with the defaults of those that it may lack."""
    return {"the algorithm": "synchronous", "average": True, "cast_inputs": True, **run["arithmetic"]}


def _allows_other_towers(run: dict[str, Any], strategy: Strategy) -> bool:
    """Return whether a step is the mean over the same samples, however many towers they are divided among."""
    before = arithmetic_of(run)
    was_mean = before["the algorithm"].startswith("synchronous") and before["average"]
    is_mean = strategy.name == "synchronous" and strategy.average and not run.get("changed_settings")
    return bool(run["identity"].get("split_batch") and was_mean and is_mean)


def show_finished(saved: SavedRun, loop: Loop) -> None:
    """Leave the loop's position, its stats and their file as a run that has finished did."""
    by_steps = loop.max_steps is not None and saved.state["global_step"] >= loop.max_steps
    unit, count = ("step", saved.state["global_step"]) if by_steps else ("epoch", saved.run["epoch_num"])
    more = f"Ask for more {unit}s to go on, or use another log folder to start anew."
    logger.info("%s has reached %s %d already. %s", saved.path, unit, count, more)
    loop.stand_at(Position(saved.run["epoch_num"], saved.state["global_step"]), saved.run["history"])
    for key, callback in loop.callbacks.by_key.items():
        if isinstance(callback, JSONWriter) and key in saved.state["callbacks"]:
            loop.callbacks.set_up([callback])
            callback.rewrite_if_missing(encoding.decode(saved.state["callbacks"][key]))
