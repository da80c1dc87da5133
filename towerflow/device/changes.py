"""Carrying the changes that callbacks make in the chief over to the workers."""

import pickle
from typing import Any, NamedTuple

import cloudpickle
import torch

from towerflow.device.parameters import ParameterStore
from towerflow.model import Attributes, all_modules, changed_attributes, copy_attributes, plain_attributes
from towerflow.processes.serialization import Serialized, is_copied_with, module_state
from towerflow.torch_utils import private_torch, tensors
from towerflow.utils import logger


class Changes(NamedTuple):
    """What the chief sends along with its next call."""

    version: int
    settings: tuple[list[Any], list[bool]] | None  # the parameter groups, and which parameters are trained
    assignments: list[tuple[int, str, Any, bool]]  # a module's index, a name, a value, and whether to write in place
    is_broadcast: bool  # whether anything at all may have changed, so that the chief's weights follow
    modules: Serialized | None  # in a broadcast, every module's attributes


class ChangeLog:
    """The one record of changes to a device's model. The chief's log `collect`s them, and each device's `apply`s them.

    `version` grows whenever a tensor may have changed, so a strategy that keeps copies can tell when to look.
    """

    def __init__(self, store: ParameterStore, is_only_tower: bool) -> None:
        self._store, self._runner, self._may_resize = store, store.runner, is_only_tower
        self._kinds = [(p.shape, p.dtype) for p in self._runner.parameters]
        self._sent_settings = b""
        self._optimizer_hooks = store.count_hooks()
        self._attributes: Attributes = {}
        self._assignments: list[tuple[int, str, Any, bool]] = []
        self._assigned_at: dict[tuple[torch.nn.Module, str], int] = {}
        self.version = self.broadcast_version = 0  # the latter is that of the last broadcast that was applied
        self.needs_broadcast = True
        self._take_stock()

    def mark_all(self, settings_too: bool = False) -> None:
        """Note that anything in the model may have changed. With `settings_too`, the groups are sent again as well."""
        self.version, self.needs_broadcast = self.version + 1, True
        if settings_too:
            self._sent_settings = b""

    def assigned_since(self, version: int) -> list[tuple[torch.nn.Module, str]]:
        """Return the module and the name of each tensor that `assign` has written to since that version."""
        return [key for key, at in self._assigned_at.items() if at > version]

    def _take_stock(self) -> None:
        self._modules = all_modules(self._runner.model)
        self._types = [type(module) for module in self._modules]
        self._runner.take_stock()

    def _known(self) -> list[Any]:
        """Return what both sides have. A module whose class was swapped, as parametrizing does, is sent anew."""
        same = [m if type(m) is kind else object() for m, kind in zip(self._modules, self._types, strict=True)]
        return [*same, *self._runner.parameters, *self._store.optimizers.values()]

    def _states(self) -> list[tuple[Any, Any]]:
        return [(module, module_state(module)) for module in all_modules(self._runner.model)]

    def carries(self, obj: Any) -> bool:
        """Return whether `obj` is the model or is held by it, so that a broadcast brings its changes along."""
        return any(obj is m for m in self._modules) or is_copied_with(self._states(), obj, self._known())

    def assign(self, module: torch.nn.Module, name: str, value: Any) -> None:
        """Set one attribute on every device, which is far cheaper than a broadcast."""
        _assign(module, name, value, in_place=True)
        self._queue(module, name, value, in_place=True)
        if isinstance(getattr(module, name), torch.Tensor):
            self.version = self._assigned_at[module, name] = self.version + 1

    def _queue(self, module: torch.nn.Module, name: str, value: Any, in_place: bool) -> None:
        index = next((index for index, known in enumerate(self._modules) if known is module), None)
        if index is None:
            self.mark_all()
        else:
            self._assignments.append((index, name, value, in_place))

    def follow_attributes(self) -> None:
        """Pass on the plain attributes that have changed since the last call."""
        modules = dict(self._runner.model.named_modules())
        changed = copy_attributes(changed_attributes(self._attributes, plain_attributes(self._runner.model)))
        self._attributes.update(changed)
        for (path, name), value in changed.items():
            self._queue(modules[path], name, value, in_place=False)

    def collect(self, for_workers: bool) -> Changes | None:
        """Return what has changed since the last call, if anything. A lone chief needs to hear only of a broadcast."""
        assignments, self._assignments = self._assignments, []
        settings, modules = self._changed_settings() if for_workers else None, None
        if not self.needs_broadcast:
            has_news = for_workers and (settings or assignments)
            return Changes(self.version, settings, assignments, False, None) if has_news else None
        self.check_parameters()
        if for_workers:
            if self._store.count_hooks() > self._optimizer_hooks:
                self._optimizer_hooks = self._store.count_hooks()
                logger.warning(
                    "An optimizer hook that a callback registers runs only in the chief, on its share of the "
                    "parameters. If it changes them, register it in optimizer(), or use before_update()."
                )
            hooks = list(map(private_torch.gradient_hooks, self._runner.parameters))
            modules = pack_model((self._states(), hooks), self._known())
        self.needs_broadcast = False
        return Changes(self.version, settings, [], True, modules)

    def _changed_settings(self) -> tuple[list[Any], list[bool]] | None:
        settings = (self._store.groups(), [p.requires_grad for p in self._runner.parameters])
        try:
            packed = pickle.dumps(settings)
        except (pickle.PicklingError, AttributeError):
            packed = cloudpickle.dumps(settings)
        sent, self._sent_settings = self._sent_settings, packed
        return None if packed == sent else settings

    def check_parameters(self) -> None:
        """Raise if the model no longer has the parameters that the towers were set up to exchange."""
        parameters = self._runner.parameters
        pairs = zip(parameters, self._kinds, strict=True)
        are_alike = all(p.dtype == dtype and (self._may_resize or p.shape == shape) for p, (shape, dtype) in pairs)
        if not are_alike or {id(p) for p in self._runner.model.parameters()} != {id(p) for p in parameters}:
            raise ValueError(
                "A parameter was added, removed, replaced or resized after the launch. Build every parameter "
                "before it, freeze those that are needed later, and change values in place with copy_(). "
                "If forward gives one its shape, run the model once on a batch before the launch."
            )

    def apply(self, changes: Changes, is_chief: bool) -> None:
        """Make the changes on this device, but for the weights' values, which the communicator brings."""
        if not is_chief:
            if changes.settings:
                groups, trainable = changes.settings
                for parameter, flag in zip(self._runner.parameters, trainable, strict=True):
                    parameter.requires_grad_(flag)
                self._store.set_groups(groups)
            for index, *assignment in changes.assignments:
                _assign(self._modules[index], *assignment)  # type: ignore[arg-type]
            if changes.modules:
                self._adopt(*changes.modules.open(self._known()))
        if changes.is_broadcast:
            self.broadcast_version = changes.version
            self._take_stock()

    def _adopt(self, states: list[tuple[Any, Any]], hooks: list[list[Any]]) -> None:
        for module, state in states:
            vars(module).clear()
            module.__setstate__(state)
        for parameter, functions in zip(self._runner.parameters, hooks, strict=True):
            private_torch.set_gradient_hooks(parameter, functions)


def pack_model(value: Any, known: Any = ()) -> Serialized:
    """Serialize a model, or part of one, for the workers, or raise an error that says what to take out of it."""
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
