"""What a checkpoint holds, whether it fits a run, and putting a run back as it stood."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from towerflow.callbacks.base import innermost
from towerflow.callbacks.monitors import JSONWriter
from towerflow.checkpoint import encoding
from towerflow.checkpoint.file import FORMAT_VERSION
from towerflow.device import optimizer_state
from towerflow.errors import START_ANEW, CheckpointError
from towerflow.torch_utils import model_tensors
from towerflow.train.loop import Progress
from towerflow.train.model_state import fit_shapes, kinds_of, structure_of, was_launched
from towerflow.utils import checks, logger, seeding
from towerflow.utils.nested import is_simple

_FIXES = {
    "tower count": "Give the trainer {before} towers again; they run on any number of devices.",
    "batch size": "Use the batch size {before} again. If it does not fit, start anew with more towers.",
}


def _identity(trainer: Any) -> dict[str, Any]:
    """What a resumed run must not change."""
    return {
        "tower count": trainer.towers,
        **(trainer.feed.describe() if trainer.feed else {}),
        "steps_per_epoch": trainer.fixed_steps,
    }


def _optimizer_kinds(trainer: Any) -> list[str]:
    return [f"{name or ''} {type(o).__name__}".strip() for name, o in trainer.group.updater.optimizers.items()]


def _arithmetic(trainer: Any) -> dict[str, Any]:
    """What a resumed run may change, at the price of no longer being the same run."""
    config = trainer.config
    settings = {"precision": config.precision, "clip_grad_norm": config.clip_grad_norm, "compile": config.compile}
    of_trainer = {"average": getattr(trainer, "average", True), "the algorithm": trainer._algorithm()}
    return settings | {"cast_inputs": config.cast_inputs} | of_trainer


def _kind_of(trainer: Any) -> str:
    return trainer._algorithm().split()[0].rstrip(",")


def starting_settings(trainer: Any) -> dict[str, Any]:
    """What the script sets before the launch, and a checkpoint overrides."""
    settings: dict[str, Any] = {"requires_grad": [p.requires_grad for p in trainer.group.replica.parameters]}
    for groups in trainer.group.updater.groups():
        for key, value in (item for group in groups for item in group.items() if is_simple(item[1])):
            settings.setdefault(key, []).append(value)
    return settings


def _schedulers(trainer: Any) -> dict[str, Any]:
    """torch's rate schedulers, which people keep in the model or a callback without thinking of them as state."""
    holders = {
        "model": trainer.model,
        **dict(zip(trainer.callback_keys, map(innermost, trainer.callbacks), strict=True)),
    }
    found = ((f"{key}.{name}", value) for key, holder in holders.items() for name, value in vars(holder).items())
    return {name: value for name, value in found if isinstance(value, torch.optim.lr_scheduler.LRScheduler)}


def capture(trainer: Any) -> dict[str, Any]:
    state = trainer.state_dict()
    updater, device = trainer.group.updater, trainer.placement.devices[0]
    names = trainer.group.replica.parameter_names()
    run = {
        "identity": _identity(trainer),
        "arithmetic": _arithmetic(trainer),
        "optimizer_kinds": _optimizer_kinds(trainer),
        "starting_settings": trainer.starting_settings,
        "schedulers": {name: scheduler.state_dict() for name, scheduler in _schedulers(trainer).items()},
        "seed": trainer.seed,
        "threads": trainer.placement.threads if trainer.placement.on_cpus else None,
        "channels_last": trainer.channels_last,
        "epoch_num": trainer.epoch_num,
        "local_step": trainer.local_step,
        "steps_this_epoch": trainer.steps_per_epoch,
        "progress": dataclasses.asdict(trainer.progress),
        "minimize_calls": trainer.minimize_calls,
        "loss_scale": (updater.loss_scale, updater.steps_since_overflow),
        "rate_used": None if updater.rate_used is None else float(updater.rate_used),
        "groups": [[[names[number] for number in group["params"]] for group in each] for each in updater.groups()],
        "ratios": trainer.hyperparameters.ratios,
        "means": trainer.means.sums,
        "history": trainer.monitors.state_dict(),
        "random": seeding.global_states(),
        "gpu_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "buffer_names": [name for name, _ in trainer.model.named_buffers()],
        "model_extras": trainer.model_extras.state_dict(),
    }
    pairs = zip(trainer.callback_keys, trainer.callbacks, strict=True)
    return {
        "format_version": FORMAT_VERSION,
        "global_step": trainer.global_step,
        **state,
        "run": encoding.encode(run, "The run's state"),
        "data": encoding.encode(trainer.feed and trainer.feed.state_dict(), "The dataflow's state"),
        "trainer": encoding.encode({_kind_of(trainer): trainer._own_state()}, "The trainer's state"),
        "callbacks": {key: encoding.encode(cb.state_dict(), f"{key}.state_dict()") for key, cb in pairs},
    }


class SavedRun:
    def __init__(self, path: Path, state: dict[str, Any]) -> None:
        self.path = path
        self._state = state
        self._run = encoding.decode(state["run"])
        self.seed: int = self._run["seed"]
        self.threads: int | None = self._run["threads"]
        self.channels_last: bool | None = self._run["channels_last"]

    def _refuse(self, change: str, fix: str) -> CheckpointError:
        return CheckpointError(f"Cannot resume from {self.path}: {change}. {fix} {START_ANEW}")

    def _refuse_change(self, what: str, before: Any, now: Any) -> CheckpointError:
        before, now = (checks.abridge(map(str, v)) or "none" if isinstance(v, list) else v for v in (before, now))
        fix = _FIXES.get(what, "Change it back.").format(before=before)
        return self._refuse(f"the {what} was {before} and is now {now}", fix)

    def check(self, trainer: Any, model: torch.nn.Module) -> None:
        """Needs no worker, so a run that does not fit is refused at once."""
        now = _identity(trainer)
        for what, before in self._run["identity"].items():
            if now.get(what) != before:
                raise self._refuse_change(what, before, now.get(what))
        # As it was launched: callbacks may since have added to it. It may also be the very object that was trained.
        own = structure_of(model)
        saved = self._run["model_extras"]["structure"]
        changes = [f"{name} is new" for name in own if name not in saved and name not in self._state["model"]]
        changes += [f"{name} is gone" for name in saved if name not in own and name in self._state["model"]]
        stored = {name: getattr(value, "shape", None) for name, value in self._state["model"].items()}
        resized = (n for n in own if n in saved and own[n] != saved[n] and (own[n] is None or own[n] != stored.get(n)))
        changes += [f"{name} was {saved[name]} and is now {own[name]}" for name in resized]
        if not was_launched(model):
            kinds, now = self._run["model_extras"]["kinds"], kinds_of(model)
            changes += [f"{n} was {kinds[n]} and is now {now[n]}" for n in now if kinds.get(n, now[n]) != now[n]]
        if changes:
            raise self._refuse(f"the model has changed ({checks.abridge(changes)})", "Use the same model.")

    def is_finished(self, max_epoch: int) -> bool:
        epoch = self._run["epoch_num"]
        return epoch > max_epoch or (epoch == max_epoch and self._run["progress"]["stage"] == "between_epochs")

    def show_result(self, trainer: Any, model: torch.nn.Module) -> None:
        """Leave the model and the trainer as the finished run did."""
        logger.info(
            "%s has reached epoch %d already. Ask for more epochs to go on, or use another log folder to start anew.",
            self.path,
            self._run["epoch_num"],
        )
        self.load_weights(model)
        trainer.global_step, trainer.epoch_num = self._state["global_step"], self._run["epoch_num"]
        trainer.monitors.load_state_dict(self._run["history"])
        for key, callback in zip(trainer.callback_keys, trainer.callbacks, strict=True):
            if isinstance(callback, JSONWriter) and key in self._state["callbacks"]:
                callback.setup_graph(trainer)
                callback.rewrite_if_missing(encoding.decode(self._state["callbacks"][key]))

    def load_weights(self, model: torch.nn.Module, strict: bool = False) -> None:
        """Only after the callbacks have had their say must the model have every saved name."""
        saved = self._state["model"]
        fit_shapes(model, saved, self._run["buffer_names"] if strict else list(dict(model.named_buffers())))
        missing, unexpected = model_tensors.load_state(model, saved, strict=False)
        if strict and (missing or unexpected):
            change = f"the model changed during the run ({checks.abridge([*missing, *unexpected])})"
            raise self._refuse(change, "The callback that changed it must do so again in its load_state_dict().")

    def begin(self, trainer: Any) -> None:
        """What `before_train` should already see."""
        run = self._run
        if run["optimizer_kinds"] != _optimizer_kinds(trainer):
            raise self._refuse_change("optimizer", run["optimizer_kinds"], _optimizer_kinds(trainer))
        logger.info(
            "Resuming from %s, at step %d in epoch %d.", self.path, self._state["global_step"], run["epoch_num"]
        )
        self._warn_of_changes(trainer)
        self.load_weights(trainer.model)
        if trainer.feed:
            trainer.feed.load_state_dict(encoding.decode(self._state["data"]))
        trainer.resuming = True
        trainer.steps_per_epoch = run.get("steps_this_epoch", trainer.steps_per_epoch)
        trainer.global_step, trainer.minimize_calls = self._state["global_step"], run["minimize_calls"]
        trainer.starting_epoch = run["epoch_num"] + (run["progress"]["stage"] not in ("steps", "trigger_step"))
        trainer.epoch_num = trainer.starting_epoch - 1
        trainer.monitors.load_state_dict(run["history"])

    def _warn_of_changes(self, trainer: Any) -> None:
        for what, now in _arithmetic(trainer).items():
            if now != (
                before := {"the algorithm": "synchronous", "cast_inputs": True, **self._run["arithmetic"]}[what]
            ):
                logger.warning("%s was %r and is now %r, so the run will differ from here on.", what, before, now)
        began, own = self._run["starting_settings"], trainer.starting_settings
        if edited := [key for key in began if own.get(key, began[key]) != began[key]]:
            logger.warning(
                "The script now starts with other values for %s, but the checkpoint's hold. To change them in a "
                "resumed run, use a ScheduledHyperParamSetter or an epoch-level hook.",
                ", ".join(edited),
            )
        if trainer.config.seed != self.seed:
            logger.info("The saved seed, %d, takes the place of the config's.", self.seed)
        saved = self._state["callbacks"]
        if gone := [key for key in saved if saved[key] and key not in trainer.callback_keys]:
            logger.warning("The saved state of %s is dropped, as the config no longer has them.", ", ".join(gone))
        if new := [key for key in trainer.callback_keys if key not in saved]:
            logger.info("New since the checkpoint, and so starting afresh: %s.", ", ".join(new))

    def restore(self, trainer: Any) -> None:
        run, updater = encoding.decode(self._state["run"]), trainer.group.updater
        device = trainer.placement.devices[0]
        trainer.epoch_num, trainer.local_step = run["epoch_num"], run["local_step"]
        trainer.progress = Progress(**run["progress"])
        updater.rate_used = run.get("rate_used")
        trainer.means.sums, trainer.hyperparameters.ratios = run["means"], run["ratios"]
        trainer.monitors.load_state_dict(run["history"])
        for key, callback in zip(trainer.callback_keys, trainer.callbacks, strict=True):
            if key in self._state["callbacks"]:
                callback.load_state_dict(encoding.decode(self._state["callbacks"][key]))
        for name, scheduler in _schedulers(trainer).items():
            if name in run["schedulers"]:
                scheduler.load_state_dict(run["schedulers"][name])
        self.load_weights(trainer.model, strict=True)
        trainer.model_extras.load_state_dict(run["model_extras"], device, from_cpu=run["gpu_random"] is None)
        # A callback may have added groups, so they are rebuilt from the parameters' names.
        parameters = dict(trainer.model.named_parameters())
        updater.set_groups(
            [[{"params": updater.numbers_of([parameters[n] for n in names])} for names in gs] for gs in run["groups"]]
        )
        trainer.broadcast()
        trainer.load_state_dict({"optimizer": self._state["optimizer"]})
        if run["arithmetic"]["precision"] == trainer.config.precision:
            trainer.devices.run(optimizer_state.set_loss_scale, *run["loss_scale"])
        if own := self._state.get("trainer", {}).get(_kind_of(trainer)):
            trainer._load_own_state(encoding.decode(own))
        trainer.broadcast()
        seeding.set_global_states(run["random"])
        if run["gpu_random"] is not None and device.type == "cuda":
            torch.cuda.set_rng_state(run["gpu_random"], device)

    def release(self) -> None:
        """Free the copy of the weights."""
        self._state = {}
