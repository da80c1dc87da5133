"""Users' code that runs on every tower."""

from collections.abc import Mapping
from typing import Any

import torch

from towerflow.device.inputs import Inputs
from towerflow.processes.error_context import error_context
from towerflow.utils.nested import map_leaves

Record = tuple[int, str, float]  # the tower, a name and a value


class Tower(int):
    """A tower's index, with what a hook needs of the tower."""

    model: Any
    optimizer: Any
    global_step: int
    _records: list[Record]

    @property
    def index(self) -> int:
        return int(self)

    def record(self, name: str, value: Any) -> None:
        """Log a number as the stat `<name>/tower<index>`."""
        self._records.append((int(self), name, float(value.detach() if isinstance(value, torch.Tensor) else value)))

    def __reduce__(self) -> Any:
        return int, (int(self),)


class TowerHook:
    """The chief runs the object itself, and each worker a copy. Neither is called for a tower that sits out."""

    _hook_names = ("pre_update", "post_update")

    def pre_update(self, tower: Tower, inputs: dict[str, Any]) -> None:
        """Before the tower's forward. `inputs` are on the host, by name, and may be changed."""

    def post_update(self, tower: Tower, outputs: Mapping[str, Any]) -> None:
        """After the update, with what forward returned, detached."""


class Hooks:
    """One device's."""

    def __init__(self) -> None:
        self.listed: dict[int, TowerHook] = {}
        self.optimizer: Any = None
        self._records: list[Record] = []
        self._pending: dict[int, tuple[Tower, Mapping[str, Any]]] = {}

    def before(self, index: int, global_step: int, model: Any, inputs: Inputs) -> Tower:
        tower, named = Tower(index), inputs.by_name()
        tower.model, tower.optimizer, tower.global_step = model, self.optimizer, global_step
        tower._records = self._records
        for hook in self.listed.values():
            hook.pre_update(tower, named)
        inputs.args = [named.pop(name) for name in inputs.names]
        inputs.kwargs, inputs.is_flat = named, False
        return tower

    def keep(self, tower: Tower, outputs: Mapping[str, Any]) -> None:
        detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, outputs)
        self._pending[int(tower)] = tower, detached

    def after(self, index: int) -> None:
        tower, outputs = self._pending.pop(index)
        with error_context(f"running post_update on tower {index} at step {tower.global_step}"):
            for hook in self.listed.values():
                hook.post_update(tower, outputs)

    def take_records(self) -> list[Record]:
        records, self._records = self._records, []
        return records
