"""The state of a model that its `state_dict` leaves out: modes, frozen parameters and plain attributes."""

import weakref
from typing import Any

import numpy as np
import torch

from towerflow.forward_state import values
from towerflow.forward_state.cells import is_hook_flag
from towerflow.model import Attributes, changed_attributes, copy_attributes, plain_attributes
from towerflow.torch_utils import lazy, model_tensors, tensors

# A model that is resumed in the process where it was trained no longer shows how it began.
_at_launch: "weakref.WeakKeyDictionary[torch.nn.Module, Attributes]" = weakref.WeakKeyDictionary()


def _structure_of(model: torch.nn.Module) -> dict[str, tuple[int, ...] | None]:
    """Return the names in a model's state, with the parameters' shapes. Buffers may change theirs."""
    state = model.state_dict(keep_vars=True).items()
    return {name: tuple(value.shape) if isinstance(value, torch.nn.Parameter) else None for name, value in state}


def _kinds_of(model: torch.nn.Module) -> dict[str, str]:
    return {name: type(module).__name__ for name, module in model.named_modules() if name}


def fit_shapes(model: torch.nn.Module, saved: dict[str, Any], keys: list[str]) -> None:
    """Make room for the buffers in `keys` that were added or resized in training, and for resized parameters."""
    for name, parameter in model.named_parameters():
        if isinstance(value := saved.get(name), torch.Tensor) and value.shape != parameter.shape:
            parameter.data = value.to(parameter.device, copy=True)
    modules = dict(model.named_modules())
    device = next((parameter.device for parameter in model.parameters()), None)
    for key in keys:
        path, _, name = key.rpartition(".")
        own = getattr(modules.get(path), name, None)
        if key in saved and path in modules and (own is None or own.shape != saved[key].shape):
            modules[path].register_buffer(name, saved[key].to(device, copy=True))


def changes_since(extras: dict[str, Any], weights: dict[str, Any], model: torch.nn.Module) -> list[str]:
    """Describe how a model differs from a saved run's at its launch. It may be the very object that was trained."""
    own, saved = _structure_of(model), extras["structure"]
    changes = [f"{name} is new" for name in own if name not in saved and name not in weights]
    changes += [f"{name} is gone" for name in saved if name not in own and name in weights]
    stored = {name: getattr(value, "shape", None) for name, value in weights.items()}
    resized = (n for n in own if n in saved and own[n] != saved[n] and (own[n] is None or own[n] != stored.get(n)))
    changes += [f"{name} was {saved[name]} and is now {own[name]}" for name in resized]
    kinds, now = extras["kinds"], {} if model in _at_launch else _kinds_of(model)
    return changes + [f"{n} was {kinds[n]} and is now {now[n]}" for n in now if kinds.get(n, now[n]) != now[n]]


class ModelExtras:
    """Saves only the attributes that changed during the run, so one that the user edits between runs stays edited."""

    def __init__(self, model: torch.nn.Module, resuming: bool) -> None:
        self._model = model
        if not resuming or model not in _at_launch:
            _at_launch[model] = copy_attributes(plain_attributes(model))
        self._baseline = _at_launch[model]
        self._restored: Attributes = {}
        self.structure, self.kinds = _structure_of(model), _kinds_of(model)
        self.finite_at_launch: set[str] = set()
        self.note_finite()

    def note_finite(self) -> None:
        """Add the weights that are finite now to `finite_at_launch`. Most buffers may hold an infinity on purpose."""
        model, known = self._model, self.finite_at_launch
        statistics = ((name, b) for name, b in model.named_buffers() if name.endswith(("running_mean", "running_var")))
        watched = (*model.named_parameters(), *statistics)
        known |= {name for name, value in watched if name not in known and (value.is_meta or lazy.is_finite(value))}

    def _views(self) -> set[tuple[str, str]]:
        """Return the attributes and buffers that share memory with another of the model's tensors."""
        groups = model_tensors.overlapping(model_tensors.tensors_of(self._model))
        sharing = {id(tensor) for group in groups for tensor in group}
        modules = self._model.named_modules() if sharing else ()
        members = ((path, item) for path, module in modules for item in (vars(module) | module._buffers).items())
        return {(path, name) for path, (name, value) in members if id(model_tensors.tensor_behind(value)) in sharing}

    def state_dict(self) -> dict[str, Any]:
        """Return the model's structure, changed attributes, frozen parameters and non-persistent buffers."""
        model, now = self._model, plain_attributes(self._model)
        keys = changed_attributes(self._baseline, now).keys() | (self._restored.keys() & now.keys())
        keys = {key for key in keys if not is_hook_flag(key[1], now[key])}
        return {
            "structure": self.structure,
            "kinds": self.kinds,
            "attributes": [(*key, now[key], getattr(now[key], "is_cpu", True)) for key in sorted(keys)],
            "views": sorted(self._views()),
            "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
            "buffers": [
                (path, name, module._buffers.get(name))
                for path, module in model.named_modules()
                for name in sorted(module._non_persistent_buffers_set)
            ],
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None, from_cpu: bool = False) -> None:
        """Load that state. One `from_cpu` cannot tell what belongs on the host, so tensors that `forward` made move."""
        modules = dict(self._model.named_modules())
        self.structure, self.kinds = state["structure"], state["kinds"]
        self._restored = {}
        for path, name, value, on_host in state["attributes"]:
            is_new = torch.is_tensor(value) and not torch.is_tensor(self._baseline.get((path, name)))
            self._restored[path, name] = value.to(device) if not on_host or (from_cpu and is_new) else value
        now = plain_attributes(self._model)
        # One that is no longer plain has been made an object by a callback, and is that callback's business.
        wanted = {key: value for key, value in self._baseline.items() if key in now} | self._restored
        views = set(state.get("views", ())) & self._views()

        def to_assign(key: tuple[str, str], own: Any, value: Any) -> Any:
            """A tensor that shared its memory is written to, so that it still does, and so is a container."""
            if type(own) is type(value) and isinstance(own, values.CONTAINERS):
                values.fill(own, values.contents(value))
                return own
            if key not in views or (own.shape, own.dtype) != (value.shape, value.dtype):
                return value
            np.copyto(own, value) if isinstance(own, np.ndarray) else tensors.write(own, value)
            return own

        for (path, name), value in copy_attributes(changed_attributes(now, wanted)).items():
            if path in modules:
                setattr(modules[path], name, to_assign((path, name), now.get((path, name)), value))
        frozen = set(state["frozen"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for path, name, value in state["buffers"]:
            if path in modules:
                own, value = modules[path]._buffers.get(name), None if value is None else value.to(device)
                kept = own if tensors.same_values(own, value) else to_assign((path, name), own, value)
                modules[path].register_buffer(name, kept, persistent=False)
