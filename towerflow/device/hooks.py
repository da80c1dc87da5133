"""Users' code that runs on every tower."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from towerflow.device.inputs import Inputs
from towerflow.device.messages import Record
from towerflow.processes.error_context import error_context
from towerflow.processes.serialization import Serialized
from towerflow.utils.nested import map_leaves


class Tower(int):
    """A tower's index, with what a hook needs of the tower."""

    model: Any
    optimizer: Any
    global_step: int
    _records: list[Record]

    @property
    def index(self) -> int:
        """The tower's index as a plain int."""
        return int(self)

    def record(self, name: str, value: Any) -> None:
        """Log a number as the stat `<name>/tower<index>`."""
        self._records.append((int(self), name, float(value.detach() if isinstance(value, torch.Tensor) else value)))

    def __reduce__(self) -> Any:
        return int, (int(self),)


class TowerHook:
    """Code that runs on every tower that has data. The chief runs the object itself, and each worker a copy."""

    _hook_names = ("pre_update", "post_update")

    def pre_update(self, tower: Tower, inputs: dict[str, Any]) -> None:
        """Runs before the tower's forward. `inputs` are on the host, by name, and may be changed."""

    def post_update(self, tower: Tower, outputs: Mapping[str, Any]) -> None:
        """Runs after the update, with what forward returned, detached."""


class Hooks:
    """The tower hooks that run on one device."""

    def __init__(self) -> None:
        self.listed: dict[int, TowerHook] = {}
        self._optimizer: Any = None
        self._records: list[Record] = []
        self._pending: list[tuple[Tower, Mapping[str, Any]]] = []

    def replace(self, wanted: dict[int, Any], optimizer: Any) -> None:
        """Run these hooks from now on. A None stands for the hook that already has that key."""
        opened = {key: hook.open() if isinstance(hook, Serialized) else hook for key, hook in wanted.items()}
        self.listed = {key: self.listed[key] if hook is None else hook for key, hook in opened.items()}
        self._optimizer = optimizer

    def before(self, index: int, global_step: int, model: Any, inputs: Inputs) -> Tower:
        """Call each `pre_update`, which may change `inputs`, and return the `Tower` that they saw."""
        tower, named = Tower(index), inputs.by_name()
        tower.model, tower.optimizer, tower.global_step = model, self._optimizer, global_step
        tower._records = self._records
        for hook in self.listed.values():
            hook.pre_update(tower, named)
        inputs.replace(named)
        return tower

    def keep(self, tower: Tower, outputs: Mapping[str, Any]) -> None:
        """Hold a tower's outputs until the update is over."""
        detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, outputs)
        self._pending.append((tower, detached))

    def after(self, as_tower: Callable[[int], AbstractContextManager[None]]) -> None:
        """Call each `post_update` for the towers that are held, within `as_tower(tower)`."""
        pending, self._pending = self._pending, []
        for tower, outputs in pending:
            activity = f"running post_update on tower {tower.index} at step {tower.global_step + 1}"
            with error_context(activity), as_tower(int(tower)):
                for hook in self.listed.values():
                    hook.post_update(tower, outputs)

    def take_records(self) -> list[Record]:
        """Return what the hooks have recorded since the last call."""
        records, self._records = self._records, []
        return records
