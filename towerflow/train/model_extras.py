"""The state of a model that its `state_dict` leaves out: modes, frozen parameters and plain attributes."""

import copy
from typing import Any

import torch

from towerflow import storable


def _plain_attributes(model: torch.nn.Module) -> dict[tuple[str, str], Any]:
    inherited = vars(torch.nn.Module()).keys() - {"training"}
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in inherited and storable.is_simple(value)
    }


class ModelExtras:
    """Only attributes that changed during the run are saved, so one that the user edits between runs stays edited."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._at_launch = copy.deepcopy(_plain_attributes(model))
        self._restored: set[tuple[str, str]] = set()
        self.finite_at_launch = {
            name for name, p in model.named_parameters() if p.is_meta or bool(p.detach().isfinite().all())
        }

    def state_dict(self) -> dict[str, Any]:
        model = self._model
        return {
            "attributes": [
                (*key, value)
                for key, value in _plain_attributes(model).items()
                if key in self._restored or key not in self._at_launch or value != self._at_launch[key]
            ],
            "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
            "buffers": [
                (path, name, module._buffers.get(name))
                for path, module in model.named_modules()
                for name in sorted(module._non_persistent_buffers_set)
            ],
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        modules = dict(self._model.named_modules())
        changed = {(path, name): value for path, name, value in state["attributes"]}
        self._restored = set(changed)
        now = _plain_attributes(self._model)
        for (path, name), value in {**copy.deepcopy(self._at_launch), **changed}.items():
            # One that a callback has since made an object of is the callback's business.
            differs = now[path, name] != value if (path, name) in now else (path, name) in changed
            if differs and path in modules:
                setattr(modules[path], name, value)
        frozen = set(state["frozen"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for path, name, value in state["buffers"]:
            if path in modules:
                modules[path].register_buffer(name, None if value is None else value.to(device), persistent=False)
