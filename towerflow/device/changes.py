"""Carrying the changes that callbacks make in the chief over to the workers."""

import pickle
from typing import Any, NamedTuple

import cloudpickle
import torch

from towerflow.device.parameters import ParameterStore
from towerflow.forward_state.cells import OUTSIDE, Path
from towerflow.forward_state.globals import Globals, warn_of_lost
from towerflow.forward_state.watch import is_metric
from towerflow.model import all_modules
from towerflow.processes.serialization import Serialized, is_copied_with, module_state
from towerflow.torch_utils import private_torch, tensors
from towerflow.torch_utils.process_settings import adopt_process_settings, torch_settings
from towerflow.utils import logger


class Changes(NamedTuple):
    """What the chief sends along with its next call."""

    version: int
    settings: tuple[list[Any], list[bool]] | None  # the parameter groups, and which parameters are trained
    assignments: list[tuple[int, str, Any]]  # a module's index, a name and a value
    attributes: Serialized | None  # what was seen to change in the modules' attributes
    variables: dict[Path, Serialized] | None  # and in the globals that the model's code names
    is_broadcast: bool  # whether anything at all may have changed, so that the chief's weights follow
    modules: Serialized | None  # in a broadcast, every module's attributes
    torch_settings: dict[str, Any] | None = None  # in a broadcast, the process's, if they have changed


class ChangeLog:
    """The one record of changes to a device's model. The chief's log `collect`s them, and each device's `apply`s them.

    `version` grows whenever a tensor may have changed, so a strategy that keeps copies can tell when to look.
    It `sends` if it is the chief's, and there are workers.
    """

    def __init__(self, store: ParameterStore, sends: bool) -> None:
        self._store, self._runner, self._is_only_tower = store, store.runner, store.runner.settings.towers == 1
        self._kinds = [(p.shape, p.dtype) for p in self._runner.parameters]
        self._sent_settings = b""
        self._sent_torch_settings = torch_settings() if sends else None
        self._optimizer_hooks = store.count_hooks()
        self._globals = Globals(self._runner.model, self._runner.tower_state.follows) if sends else None
        self.after_step()  # which takes the first look
        self._assignments: list[tuple[int, str, Any]] = []
        self._assigned_at: dict[tuple[torch.nn.Module, str], int] = {}
        self.version = self.broadcast_version = 0  # the latter is that of the last broadcast that was applied
        self.needs_broadcast = True
        self._take_stock()

    def mark_all(self, settings_too: bool = False) -> None:
        """Note that anything in the model may have changed. With `settings_too`, the groups are sent again as well."""
        if not self.needs_broadcast and not self._is_only_tower:  # so this is the first after some steps
            self._runner.tower_state.report_unseen_writes()
            self._runner.parameter_watch.report_unseen_writes()
        self.version, self.needs_broadcast = self.version + 1, True
        self._runner.tower_state.expect_changes()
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
        _assign(module, name, value)
        self._runner.tower_state.note_assignment(module, name)
        self._queue(module, name, value)
        if isinstance(getattr(module, name), torch.Tensor):
            self.version = self._assigned_at[module, name] = self.version + 1

    def _queue(self, module: torch.nn.Module, name: str, value: Any) -> None:
        index = next((index for index, known in enumerate(self._modules) if known is module), None)
        if index is None:
            self.mark_all()
        else:
            self._assignments.append((index, name, value))

    def follow(self) -> None:
        """Notice what has been done to the model's attributes since the last step."""
        with self._runner.tower_state.hidden():
            pass

    def follow_untrained(self) -> None:
        """Ask for a broadcast if a callback has written to an untrained parameter, of which each device has its own."""
        if not self.needs_broadcast and self._runner.parameter_watch.was_changed_outside():
            self.mark_all()

    def after_step(self) -> None:
        """Forget what the step has done to the globals, as it has done the same to each worker's."""
        if self._globals:
            self._globals.accept()

    def collect(self, for_workers: bool) -> Changes | None:
        """Return what has changed since the last call, if anything. A lone chief needs to hear only of a broadcast."""
        state = self._runner.tower_state
        if state.is_lent:  # in a validation, after which there is a broadcast
            return None
        if for_workers:
            self.follow_untrained()
        assignments, self._assignments = self._assignments, []
        if is_broadcast := self.needs_broadcast:
            self.check_parameters()
        self.needs_broadcast = False
        if not for_workers:
            return Changes(self.version, None, [], None, None, True, None) if is_broadcast else None
        with state.hidden():
            attributes = (assigned := state.take_assigned(is_broadcast)) and self.pack(assigned)
            modules = self._pack_modules() if is_broadcast else None
        news = self._changed_settings(), [] if is_broadcast else assignments, attributes, self._changed_globals()
        if is_broadcast:
            return Changes(self.version, *news, True, modules, self._changed_torch_settings())
        return Changes(self.version, *news, False, None) if any(news) else None

    def _changed_torch_settings(self) -> dict[str, Any] | None:
        sent, self._sent_torch_settings = self._sent_torch_settings, torch_settings()
        return None if sent == self._sent_torch_settings else self._sent_torch_settings

    def _pack_modules(self) -> Serialized:
        if self._store.count_hooks() > self._optimizer_hooks:
            self._optimizer_hooks = self._store.count_hooks()
            logger.warning(
                "An optimizer hook that a callback registers runs only in the chief, on its share of the "
                "parameters. If it changes them, register it in optimizer(), or use before_update()."
            )
        return self.pack((self._states(), list(map(private_torch.gradient_hooks, self._runner.parameters))))

    def pack(self, value: Any) -> Serialized:
        """Serialize a value for another device, whose own model stands in for any part of this one in it."""
        return pack_model(value, self._known())

    def unpack(self, value: Any) -> Any:
        """Return the value that `pack` was given on another device. Any other is returned as it is."""
        return value.open(self._known()) if isinstance(value, Serialized) else value

    def _changed_globals(self) -> dict[Path, Serialized]:
        packed = {}
        for path, value in self._globals.accept().items() if self._globals else ():
            try:
                packed[path] = self.pack(value)
            except TypeError:
                warn_of_lost(path)
        return packed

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
        are_alike = all(p.dtype == dtype and (self._is_only_tower or p.shape == shape) for p, (shape, dtype) in pairs)
        if not are_alike or {id(p) for p in self._runner.model.parameters()} != {id(p) for p in parameters}:
            raise ValueError(
                "A parameter was added, removed, replaced or resized after the launch. Build every parameter "
                "before it, freeze those that are needed later, and change values in place with copy_(). "
                "If forward gives one its shape, run the model once on a batch before the launch."
            )

    def apply(self, changes: Changes, is_chief: bool) -> None:
        """Make the changes on this device, but for the weights' values, which the communicator brings."""
        if not is_chief:
            if changes.torch_settings:
                adopt_process_settings(changes.torch_settings)
            if changes.settings:
                groups, trainable = changes.settings
                for parameter, flag in zip(self._runner.parameters, trainable, strict=True):
                    parameter.requires_grad_(flag)
                self._store.set_groups(groups)
            if changes.modules:
                self._runner.tower_state.stand_alone()
            with self._runner.tower_state.hidden():
                self._apply_to_model(changes)
        if changes.is_broadcast:
            self.broadcast_version = changes.version
            self._take_stock()

    def _apply_to_model(self, changes: Changes) -> None:
        state, assigned = self._runner.tower_state, self.unpack(changes.attributes)
        for index, name, value in changes.assignments:
            _assign(self._modules[index], name, value)
        if changes.modules:
            self._adopt(*self.unpack(changes.modules))
            self._runner.globals.take_stock()
        if changes.variables:
            self._runner.globals.assign({path: self.unpack(value) for path, value in changes.variables.items()})
        if changes.modules:
            state.adopt_model()
        if assigned:
            state.assign(assigned, lambda path: changes.is_broadcast and not path[0].startswith(OUTSIDE))

    def _adopt(self, states: list[tuple[Any, Any]], hooks: list[list[Any]]) -> None:
        for module, state in states:
            vars(module).clear()
            module.__setstate__(state)
            if is_metric(module):
                module._device = self._runner.device  # it has come with the chief's card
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


def _assign(module: torch.nn.Module, name: str, value: Any) -> None:
    old = getattr(module, name, None)
    if isinstance(old, torch.Tensor):
        if not (old.is_floating_point() or old.is_complex()) and (torch.as_tensor(value).double() % 1).any():
            raise ValueError(f"{name} is a tensor of {old.dtype}, which cannot hold {value}. Make it a float.")
        tensors.write(old.data, torch.as_tensor(value, dtype=old.dtype).expand_as(old))
    else:
        setattr(module, name, value)
