"""Carrying the changes that callbacks make in the chief over to the workers."""

import pickle
from typing import Any

import cloudpickle
import torch

from towerflow.device.parameters import ParameterStore
from towerflow.model import Attributes, all_modules, changed_attributes, copy_attributes, plain_attributes
from towerflow.processes.serialization import Serialized, is_copied_with, module_state
from towerflow.torch_utils import private_torch, tensors
from towerflow.utils import logger


class ChangeLog:
    """Each device has one. The chief's `changes` are what the workers `apply`."""

    def __init__(self, updater: ParameterStore, is_only_tower: bool) -> None:
        self._may_resize = is_only_tower
        self._updater = updater
        self._replica = updater.replica
        self._kinds = [(p.shape, p.dtype) for p in self._replica.parameters]
        self._sent_settings = b""
        self._optimizer_hooks = updater.count_hooks()
        self._attributes: Attributes = {}
        self._assignments: list[tuple[int, str, Any, bool]] = []
        self.stale = True  # whether anything at all may have changed
        # For trainers whose towers hold older copies: how often a setter wrote to a tensor, and when to each.
        self.tensors_set = 0
        self.last_set: dict[tuple[torch.nn.Module, str], int] = {}
        self.generation = 0  # counts the broadcasts
        self._take_stock()

    def resend(self) -> None:
        """Assume nothing of what the workers have."""
        self.stale, self._sent_settings = True, b""

    def _take_stock(self) -> None:
        self.generation += 1
        self._modules = all_modules(self._replica.model)
        self._types = [type(module) for module in self._modules]
        self._replica.take_stock()

    def _known(self) -> list[Any]:
        """What both sides have. A module whose class was swapped, as parametrizing does, is sent anew."""
        same = [m if type(m) is kind else object() for m, kind in zip(self._modules, self._types, strict=True)]
        return [*same, *self._replica.parameters, *self._updater.optimizers.values()]

    def _states(self) -> list[tuple[Any, Any]]:
        return [(module, module_state(module)) for module in all_modules(self._replica.model)]

    def carries(self, obj: Any) -> bool:
        """Whether `obj` is the model or is held by it, so that a broadcast brings its changes along."""
        return any(obj is m for m in self._modules) or is_copied_with(self._states(), obj, self._known())

    def assign(self, module: torch.nn.Module, name: str, value: Any) -> None:
        """Set one attribute on every device, which is far cheaper than a broadcast."""
        _assign(module, name, value, in_place=True)
        self._queue(module, name, value, in_place=True)
        if isinstance(getattr(module, name), torch.Tensor):
            self.tensors_set += 1
            self.last_set[module, name] = self.tensors_set

    def _queue(self, module: torch.nn.Module, name: str, value: Any, in_place: bool) -> None:
        index = next((index for index, known in enumerate(self._modules) if known is module), None)
        if index is None:
            self.stale = True
        else:
            self._assignments.append((index, name, value, in_place))

    def follow_attributes(self) -> None:
        """Pass on the plain attributes that have changed since the last call."""
        modules = dict(self._replica.model.named_modules())
        changed = copy_attributes(changed_attributes(self._attributes, plain_attributes(self._replica.model)))
        self._attributes.update(changed)
        for (path, name), value in changed.items():
            self._queue(modules[path], name, value, in_place=False)

    def changes(self, for_workers: bool) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        assignments, self._assignments = self._assignments, []
        if for_workers:
            settings = (self._updater.groups(), [p.requires_grad for p in self._replica.parameters])
            try:
                packed = pickle.dumps(settings)
            except (pickle.PicklingError, AttributeError):
                packed = cloudpickle.dumps(settings)
            if packed != self._sent_settings:
                changes["settings"], self._sent_settings = settings, packed
            if assignments and not self.stale:
                changes["assignments"] = assignments
        if self.stale:
            self.check_parameters()
            if for_workers and self._updater.count_hooks() > self._optimizer_hooks:
                self._optimizer_hooks = self._updater.count_hooks()
                logger.warning(
                    "An optimizer hook that a callback registers runs only in the chief, on its share of the "
                    "parameters. If it changes them, register it in optimizer(), or use before_update()."
                )
            hooks = list(map(private_torch.gradient_hooks, self._replica.parameters))
            changes["model"] = pack_model((self._states(), hooks), self._known()) if for_workers else None
            self.stale = False
        return changes

    def check_parameters(self) -> None:
        """Raises if the model no longer has the parameters that the towers were set up to exchange."""
        parameters = self._replica.parameters
        pairs = zip(parameters, self._kinds, strict=True)
        are_alike = all(p.dtype == dtype and (self._may_resize or p.shape == shape) for p, (shape, dtype) in pairs)
        if not are_alike or {id(p) for p in self._replica.model.parameters()} != {id(p) for p in parameters}:
            raise ValueError(
                "A parameter was added, removed, replaced or resized after the launch. Build every parameter "
                "before it, freeze those that are needed later, and change values in place with copy_(). "
                "If forward gives one its shape, run the model once on a batch before the launch."
            )

    def apply(self, changes: dict[str, Any], is_chief: bool) -> None:
        if not is_chief:
            if "settings" in changes:
                groups, trainable = changes["settings"]
                for parameter, flag in zip(self._replica.parameters, trainable, strict=True):
                    parameter.requires_grad_(flag)
                self._updater.set_groups(groups)
            for index, *assignment in changes.get("assignments", ()):
                _assign(self._modules[index], *assignment)
            if "model" in changes:
                self._adopt(*changes["model"].open(self._known()))
        if "model" in changes:
            self._take_stock()

    def _adopt(self, states: list[tuple[Any, Any]], hooks: list[list[Any]]) -> None:
        for module, state in states:
            vars(module).clear()
            module.__setstate__(state)
        for parameter, functions in zip(self._replica.parameters, hooks, strict=True):
            private_torch.set_gradient_hooks(parameter, functions)


def pack_model(value: Any, known: Any = ()) -> Serialized:
    return Serialized.pack_or_explain(
        value,
        "The model cannot be sent to the workers",
        "Keep locks, threads, open files and TorchScript out of the model and out of the globals that it uses "
        "(a callback may hold them), or use devices=1.",
        known,
    )


def _assign(module: torch.nn.Module, name: str, value: Any, in_place: bool) -> None:
    old = getattr(module, name, None)
    if in_place and isinstance(old, torch.Tensor):
        if not (old.is_floating_point() or old.is_complex()) and (torch.as_tensor(value).double() % 1).any():
            raise ValueError(f"{name} is a tensor of {old.dtype}, which cannot hold {value}. Make it a float.")
        tensors.write(old.data, torch.as_tensor(value, dtype=old.dtype).expand_as(old))
    else:
        setattr(module, name, value)
