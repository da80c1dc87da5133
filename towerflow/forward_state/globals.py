"""Following the global variables of a model's code, which each process has its own of, and its towers share."""

from collections.abc import Callable
from typing import Any

import torch

from towerflow.forward_state.cells import Cell, Path, Versioned, describe
from towerflow.forward_state.variables import Variables
from towerflow.forward_state.watch import Watch
from towerflow.utils import notices


class Globals:
    """The `Variables` that a model's code names, and whatever they hold, but for what `is_attribute` too."""

    def __init__(self, model: torch.nn.Module, is_attribute: Callable[[Cell], bool]) -> None:
        self._model, self._is_attribute = model, is_attribute
        self.take_stock()

    def take_stock(self) -> None:
        """Find the variables anew when they are next needed, as the model's code may have been replaced."""
        self._watch: Watch | None = None
        self._variables: Variables | None = None

    def _changes(self) -> list[Cell]:
        if self._variables is None:
            self._variables, self._values = Variables(self._model), dict[str, Any]()
        for name, get in self._variables.getters.items():
            self._values[name] = get()
        self._watch = self._watch or Watch({"": self._values}, can_reset=False)
        return self._watch.changes()

    def accept(self) -> dict[Path, Any]:
        """Make the values as they are the baseline, and return those that have changed."""
        if cells := self._changes():
            self._watch = None
            self._changes()
        return {cell.path: cell.read() for cell in cells if not self._is_attribute(cell)}

    def take(self) -> dict[Path, Any]:
        """Undo the changes since `accept`, but for writes to large tensors, and return them."""
        cells = [cell for cell in self._changes() if not isinstance(cell, Versioned) and not self._is_attribute(cell)]
        taken = {cell.path: cell.read() for cell in cells}
        for cell in cells:
            cell.reset()
            self._rebind(cell)
        return taken

    def put(self, changes: dict[Path, Any]) -> None:
        """Make the changes that `take` has returned."""
        for path, value in changes.items():
            if self._watch and path[1] in self._values and (cell := self._watch.cell_at(path)):
                cell.write(value)
                self._rebind(cell)
            else:
                warn_of_lost(path)

    def _rebind(self, cell: Cell) -> None:
        if len(cell.path) == 2 and self._variables and cell.live is not ...:
            self._variables.assign(cell.path[1], cell.live)

    def assign(self, changes: dict[Path, Any]) -> None:
        """Make the changes that `accept` has returned in another process."""
        self.accept()
        self.put(changes)


def warn_of_lost(path: Path) -> None:
    """Warn that the other devices go on without a change."""
    notices.warn_once(
        f"{describe(path)} has changed in the chief, but the change cannot be sent to the other devices. "
        "If forward depends on it, make it a number or a tensor in an attribute of the model."
    )
