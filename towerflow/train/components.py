"""The components of a run's state that torch's own objects hold: weights, optimizers, schedulers and generators."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.chief import optimizer_shares
from towerflow.chief.chief import Chief
from towerflow.device.runner import TowerRunner
from towerflow.errors import CheckpointError
from towerflow.forward_state.values import copy_state
from towerflow.torch_utils import lazy, model_tensors
from towerflow.train.model_state import ModelExtras, fit_shapes
from towerflow.utils import checks, seeding


class ModelChanged(CheckpointError):
    """The saved weights have other names than the model, even after the callbacks have loaded their state."""


class ModelState:
    """The weights, and the `extras` that a module's `state_dict` leaves out."""

    def __init__(self, runner: TowerRunner, resuming: bool) -> None:
        self._model, self._device, self.extras = runner.model, runner.device, ModelExtras(runner.model, resuming)
        self._without_towers = runner.tower_state.hidden  # what they have changed is saved apart
        self._must_reload = True
        self.left_out: Collection[str] = ()  # the weights that a saver does not want, while it takes the state

    def weights(self) -> dict[str, Any]:
        """Return a copy of the model's `state_dict`, on the CPU."""
        weights = self._model.state_dict()
        for name in self.left_out:
            del weights[name]
        return encoding.plain(weights, "The model's state")

    def state_dict(self) -> dict[str, Any]:
        """Return the model's part of a checkpoint."""
        names = [name for name, _ in self._model.named_buffers()]
        with self._without_towers():
            extras = copy_state(self.extras.state_dict())
        return {"model": self.weights(), "run": {"buffer_names": names, "model_extras": extras}}

    def load_early(self, saved: dict[str, Any], hooks_may_change_them: bool) -> None:
        """Load the weights before the first hook. That is the only load, unless a hook may change or complete them."""
        self._must_reload = bool(self._load(saved, None)) or hooks_may_change_them

    def _load(self, saved: dict[str, Any], buffer_names: list[str] | None) -> list[str]:
        differing = load_weights(self._model, saved["model"], buffer_names)
        return [name for name in differing if name not in saved.get("unchanged", ())]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load the extras, and the weights again if `load_early` was not enough."""
        run = saved["run"]
        if self._must_reload and (differing := self._load(saved, run["buffer_names"])):
            raise ModelChanged(f"the model changed during the run ({checks.abridge(differing)})")
        with self._without_towers(changes_for_all=True):
            self.extras.load_state_dict(run["model_extras"], self._device, from_cpu=run["gpu_random"] is None)


def load_weights(model: torch.nn.Module, saved: dict[str, Any], buffer_names: list[str] | None = None) -> list[str]:
    """Load saved weights, adding any of `buffer_names`. Return the names that only one of the two has."""
    fit_shapes(model, saved, list(dict(model.named_buffers())) if buffer_names is None else buffer_names)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    copied, saved = {name for name, _ in named}, copy.copy(saved)
    saved.update({name: lazy.fetched(saved[name]) for name in saved.keys() - copied})  # a module may keep those
    missing, unexpected = model_tensors.load_state(model, saved, strict=False)
    return [*missing, *unexpected]


class OptimizerState:
    """The optimizers' whole state, though each device may hold only its share of it."""

    def __init__(self, chief: Chief, load: Callable[[dict[str, Any]], None]) -> None:
        self._chief, self._pool, self._store = chief, chief.pool, chief.pool.worker.store
        self._load = load  # the trainer's `load_state_dict`, which leads to `scatter` unless it is overridden

    def gather(self) -> dict[Any, Any]:
        """Return the optimizer's `state_dict` or, for a dict of optimizers, a dict of them."""
        names, wholes = list(self._store.optimizers), optimizer_shares.gather(self._pool)
        return wholes[0] if names == [None] else dict(zip(names, wholes, strict=True))

    def scatter(self, state: dict[Any, Any]) -> None:
        """Give every device its share of what `gather` returned."""
        optimizer_shares.scatter(self._pool, [state if n is None else state[n] for n in self._store.optimizers])

    def bring_home(self) -> None:
        """Leave the whole state in the chief's own optimizers, which outlive the devices."""
        if self._chief.has_owners:
            wholes = optimizer_shares.gather(self._pool)
            for optimizer, whole in zip(self._store.optimizers.values(), wholes, strict=True):
                optimizer.load_state_dict(whole)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizers' part of a checkpoint."""
        store, names = self._store, self._store.runner.parameter_names()
        run = {
            "loss_scale": (store.loss_scale, store.steps_since_overflow),
            "rate_used": None if store.rate_used is None else float(store.rate_used),
            "groups": [[[names[number] for number in group["params"]] for group in each] for each in store.groups()],
        }
        return {"optimizer": self.gather(), "run": run}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load that part. A callback may have added groups, so they are rebuilt from the parameters' names."""
        run, store = saved["run"], self._store
        parameters = dict(store.runner.model.named_parameters())
        store.set_groups(
            [[{"params": store.numbers_of([parameters[n] for n in names])} for names in gs] for gs in run["groups"]]
        )
        store.restore_rate(run.get("rate_used"))
        self._chief.mark_model_changed()
        self._pool.run(store.drop_state)
        self._load({"optimizer": saved["optimizer"]})
        if run["arithmetic"]["precision"] == store.runner.settings.precision:
            self._pool.run(store.set_loss_scale, *run["loss_scale"])


class Schedulers:
    """torch's rate schedulers, which people keep in the model or a callback without thinking of them as state."""

    def __init__(self, holders: dict[str, Any]) -> None:
        self._holders = holders

    def _find(self) -> dict[str, Any]:
        found = ((f"{key}.{name}", own) for key, holder in self._holders.items() for name, own in vars(holder).items())
        return {name: own for name, own in found if isinstance(own, torch.optim.lr_scheduler.LRScheduler)}

    def state_dict(self) -> dict[str, Any]:
        """Return each scheduler's state, under its holder's key and its attribute's name."""
        return {name: scheduler.state_dict() for name, scheduler in self._find().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the state of each scheduler that was saved."""
        for name, scheduler in self._find().items():
            if name in state:
                scheduler.load_state_dict(state[name])


class Generators:
    """The chief's global random number generators, which callbacks draw from."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None

    def state_dict(self) -> dict[str, Any]:
        """Return their states."""
        return {"random": seeding.global_states(), "gpu_random": self._gpu and torch.cuda.get_rng_state(self._gpu)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set their states."""
        seeding.set_global_states(state["random"])
        if state["gpu_random"] is not None and self._gpu:
            torch.cuda.set_rng_state(state["gpu_random"], self._gpu)
