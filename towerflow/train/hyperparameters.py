"""Reading and setting hyper-parameters so that every tower sees the change."""

import sys
from typing import Any

import torch

from towerflow.chief.feed import copied_stages
from towerflow.dataflow.base import DataFlow
from towerflow.device.worker import DeviceWorker
from towerflow.processes.serialization import is_copied_with
from towerflow.utils import checks
from towerflow.utils.nested import is_simple


class HyperParameters:
    """A launch's hyper-parameters. A name is "learning_rate", a key of the groups, or a model's attribute."""

    def __init__(self, worker: DeviceWorker, flows: list[DataFlow]) -> None:
        self._worker, self._model = worker, worker.runner.model
        self.flows = flows
        self.holders: list[Any] = []  # the objects whose attributes setters change
        self._ratios: dict[tuple[int, int], float] = {}  # of each group's rate to the first one's
        self.last_writes: dict[Any, int] = {}  # lets several schedules of one parameter agree at the start
        self._carried: dict[int, tuple[Any, bool]] = {}
        self._note_ratios()

    def _groups(self) -> dict[tuple[int, int], dict[str, Any]]:
        optimizers = enumerate(self._worker.store.optimizers.values())
        return {(o, g): group for o, optimizer in optimizers for g, group in enumerate(optimizer.param_groups)}

    def __reduce__(self) -> Any:
        return type(None), ()  # a setter that goes to a cluster gets that launch's

    def _note_ratios(self) -> None:
        first = self._worker.store.learning_rate
        for key, group in self._groups().items():
            if key not in self._ratios and first is not None:
                rate = float(group["lr"])
                if first or not rate:
                    self._ratios[key] = rate / first if first else 1.0

    def is_optimizers(self, name: str) -> bool:
        """Return whether the name is one of the optimizer's settings."""
        return name == "learning_rate" or (name != "params" and any(name in g for g in self._groups().values()))

    def get(self, name: str) -> Any:
        """Return a hyper-parameter's value."""
        if name == "learning_rate":
            return self._worker.store.learning_rate
        if self.is_optimizers(name):
            return next(group[name] for group in self._groups().values() if name in group)
        return getattr(*self._attribute(name))

    def set(self, name: str, value: Any) -> None:
        """Set a hyper-parameter on every device. The groups' learning rates keep their ratios."""
        if name == "learning_rate":
            self._note_ratios()
            for key, group in self._groups().items():
                if key not in self._ratios:
                    raise ValueError(
                        "The first parameter group's rate is 0, so the others have no ratio to it. "
                        "Build the optimizer with its full rates, and start the schedule at (0, 0.0)."
                    )
                _set_key(group, "lr", value * self._ratios[key])
        elif self.is_optimizers(name):
            for group in self._groups().values():
                if name in group:
                    _set_key(group, name, value)
        else:
            self.set_attribute(*self._attribute(name), value)

    def _attribute(self, name: str) -> tuple[Any, str]:
        *path, last = name.split(".")
        holder: Any = self._model
        for part in path:
            holder = getattr(holder, part, None)
        value = getattr(holder, last, None)
        if not hasattr(holder, last) or not (isinstance(value, torch.Tensor) or is_simple(value)):
            root = next(self._model.modules())
            numbers = [k for k, v in vars(root).items() if type(v) in (int, float) and not k.startswith("_")]
            keys = [k for k, v in self._groups()[0, 0].items() if type(v) in (int, float)]
            known = ["learning_rate", *keys, *numbers, *root._buffers]
            raise ValueError(
                f"There is no hyper-parameter {name!r}. {checks.suggest(name, known)} "
                "Or make it a number or a buffer of the model."
            )
        return holder, last

    def set_attribute(self, holder: Any, name: str, value: Any) -> None:
        """Set an attribute of any object, and on every device if it is part of the model."""
        changes = self._worker.changes
        if isinstance(holder, torch.nn.Module):
            changes.assign(holder, name, value)
            return
        setattr(holder, name, value)
        if self._worker.control.size > 1:
            if id(holder) not in self._carried:
                self._carried[id(holder)] = holder, changes.carries(holder)
            if self._carried[id(holder)][1]:
                changes.mark_all()

    def state_dict(self) -> dict[str, Any]:
        """Return the ratios of the groups' learning rates."""
        return {"ratios": self._ratios}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` returned."""
        self._ratios = state["ratios"]

    def check_reachable(self, holder: Any) -> None:
        """Refuse an object of which other processes hold copies that no change would reach."""
        if is_copied_with([copied_stages(flow) for flow in self.flows], holder):
            where = "a dataflow, which other processes read"
        elif self._worker.control.size == 1 or self._worker.changes.carries(holder):
            return
        elif is_copied_with(self._model, holder) or self._is_global_of_model(holder):
            where = "the globals of the model's code, of which each worker has its own"
        else:
            return
        raise ValueError(
            f"A setter changes a {type(holder).__name__} that belongs to {where}, so the change would not reach "
            "them. Make the value an attribute of the model, or use one device and no data processes."
        )

    def _is_global_of_model(self, holder: Any) -> bool:
        homes = (sys.modules.get(name) for name in {type(m).__module__ for m in self._model.modules()} - {"__main__"})
        return any(value is holder for home in homes if home for value in (home, *vars(home).values()))


def _set_key(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group[key], torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = value
