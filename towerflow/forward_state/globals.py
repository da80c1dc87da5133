"""Carrying a callback's change of a global variable from the chief to the workers, which have their own copies."""

from typing import Any

import torch

from towerflow.forward_state.cells import Path, describe
from towerflow.forward_state.variables import Variables
from towerflow.forward_state.watch import Watch
from towerflow.utils import notices


class Globals:
    """The `Variables` that a model's code names, and whatever they hold, as one process has them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._variables = Variables(model)
        self._getters = self._variables.getters()
        self._values: dict[str, Any] = {}
        self._watch = self._watch_anew()

    def _refresh(self) -> None:
        for name, get in self._getters.items():
            self._values[name] = get()

    def _watch_anew(self) -> Watch:
        self._refresh()
        return Watch({"": self._values}, can_reset=False)

    def take_changes(self) -> dict[Path, Any]:
        """Return the cells that have changed since the last call, with their values."""
        self._refresh()
        if cells := self._watch.changes():
            self._watch = self._watch_anew()
        return {cell.path: cell.read() for cell in cells}

    def assign(self, changes: dict[Path, Any]) -> None:
        """Make the changes that `take_changes` returned in another process."""
        watch = self._watch_anew()
        for path, value in changes.items():
            if len(path) == 2 and path[1] in self._getters:
                self._variables.assign(path[1], value)
            elif len(path) > 2 and (cell := watch.cell_at(path)):
                cell.write(value)
            else:
                warn_of_lost(path)


def warn_of_lost(path: Path) -> None:
    """Warn that the other devices go on without a change."""
    notices.warn_once(
        f"{describe(path)} has changed in the chief, but the change cannot be sent to the other devices. "
        "If forward depends on it, make it a number or a tensor in an attribute of the model."
    )
