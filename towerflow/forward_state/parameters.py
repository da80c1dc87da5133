"""Parameters that `forward` writes to, such as a momentum teacher's."""

import collections
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch

from towerflow.errors import TowerError
from towerflow.forward_state import data_uses
from towerflow.forward_state.cells import Elements, warn_of_late_find
from towerflow.torch_utils import model_tensors, private_torch, tensors
from towerflow.utils import checks, notices

SPARE_BYTES = 16 << 20
LASTING_HOOK = (
    "forward registers a lasting hook on a parameter, which every tower on a device would add once more. "
    "Register it in the model's __init__."
)
_VERSION = operator.attrgetter("_version")


def choose_guarded(parameters: list[Any], trained: Collection[int]) -> list[int]:
    """Return the untrained parameters to keep a copy of: one for each trained one of its shape, and 16 MiB more."""
    shapes = collections.Counter(parameters[number].shape for number in trained)
    others = [n for n, p in enumerate(parameters) if n not in trained and tensors.is_strided(p) and not p.is_meta]
    sharing = {id(tensor) for group in model_tensors.overlapping(parameters) for tensor in group} if others else ()
    guarded, room = [], SPARE_BYTES
    for number in sorted(others, key=lambda number: parameters[number].nbytes):
        if id(parameter := parameters[number]) not in sharing:
            shapes[parameter.shape] -= 1
            if shapes[parameter.shape] >= 0 or (room := room - parameter.nbytes) >= 0:
                guarded.append(number)
    return sorted(guarded)


def _digest(parameter: torch.Tensor) -> str:
    """Return a checksum that is taken on the parameter's own device. As text, a NaN equals itself."""
    values = tensors.stored_values(parameter.detach())
    return repr(values.sum(dtype=values.dtype if values.is_complex() or values.itemsize == 8 else torch.float32).item())


class ParameterWatch:
    """Notices writes to a device's parameters. Those to the `guarded` can be undone.

    The rest are reported if the parameters `are_shared` by several towers.
    """

    def __init__(self, parameters: list[Any], names: Callable[[], list[str]], are_shared: bool = True) -> None:
        self._parameters, self._names, self._are_shared = parameters, names, are_shared
        self.guarded: list[int] = []
        self._cells: dict[int, Elements] | None = {}  # None until the weights have arrived
        self._hidden_writes: set[int] = set()
        self._unguarded: dict[int, torch.Tensor] = {}
        self._versions: list[int] = []
        self._listeners: dict[int, Callable[[], None]] = {}
        self._hooks: list[int] = []
        self._digests: dict[int, str] = {}
        self._is_in_tower = self._looks_closely = self._may_move = False

    def close(self) -> None:
        """Stop listening, and free the copies."""
        self.guarded, self._cells, self._unguarded, self._listeners = [], {}, {}, {}

    def take_stock(self, guarded: list[int], may_move: bool) -> None:
        """Begin afresh, as anything may have changed. If they `may_move`, the guarded are swapped with their memory."""
        self.close()
        self.guarded, self._cells, self._may_move = guarded, None, may_move

    def _start(self) -> dict[int, Elements]:
        self._cells = {number: Elements((), self._parameters[number], self._may_move) for number in self.guarded}
        others = ((n, p) for n, p in enumerate(self._parameters) if n not in self._cells)
        self._unguarded = {number: p for number, p in others if self._are_shared and not p.is_inference()}
        self._looks_closely = True
        for number, parameter in self._unguarded.items():
            self._listeners[number] = functools.partial(self._note_digest, number)
            data_uses.listen(parameter, self._listeners[number])
        return self._cells

    def _note_digest(self, number: int) -> None:
        """Once for each parameter, as most uses of `.data` only read."""
        if self._is_in_tower and number in self._listeners:
            del self._listeners[number]
            self._digests[number] = _digest(self._parameters[number])

    def was_changed_outside(self) -> bool:
        """Return whether a guarded parameter has changed since `accept`."""
        return bool(self._cells) and any(c.has_changed(False) and c.differs() for c in (self._cells or {}).values())

    def report_unseen_writes(self) -> None:
        """Warn of guarded parameters that differ from their copies although nothing was seen to write to them."""
        if unseen := self._unseen():
            warn_of_late_find(self._names()[number] for number in unseen)

    def _unseen(self) -> set[int]:
        return {n for n, cell in (self._cells or {}).items() if not cell.has_changed(False) and cell.differs()}

    def accept(self, only: Collection[int] | None = None) -> None:
        """Take the guarded parameters, or `only` some, as they now are for the values that towers start from."""
        for number, cell in (self._start() if self._cells is None else self._cells).items():
            # A callback may have had it trained since, and a fused update leaves no trace.
            if (only is None or number in only) and (cell.live.requires_grad or cell.has_changed(False)):
                cell.accept()

    def take(self, but: Collection[int] = ()) -> dict[int, torch.Tensor]:
        """Undo the writes to guarded parameters, `but` for some, and return the values that they had left."""
        if not self._cells:
            return {}
        if self._looks_closely:  # for views that were taken before the step
            self._hidden_writes |= self._unseen()
        cells = [
            (n, c)
            for n, c in self._cells.items()
            if n not in but and (n in self._hidden_writes or c.has_changed(False))
        ]
        taken = {number: cell.read() for number, cell in cells}
        for _, cell in cells:
            cell.reset()
        return taken

    def put(self, taken: dict[int, torch.Tensor]) -> None:
        """Give the parameters the values that `take` returned."""
        for number, value in taken.items():
            if self._cells and number in self._cells:
                self._cells[number].write(value)
            else:
                tensors.write(self._parameters[number].data, value)

    def end_step(self) -> None:
        """Go back to looking only as closely as is cheap."""
        self._looks_closely = False

    def before_tower(self) -> None:
        """Begin to look for writes to the parameters that are not guarded."""
        if self._unguarded and not self._is_in_tower:
            self._is_in_tower, self._versions = True, list(map(_VERSION, self._unguarded.values()))
            self._hooks = self._count_hooks() if self._looks_closely else []

    def _count_hooks(self) -> list[int]:
        return [sum(map(len, private_torch.gradient_hooks(parameter))) for parameter in self._parameters]

    def after_tower(self) -> None:
        """Warn of such writes, unless a tower that ran beside this one has looked."""
        if not self._is_in_tower:
            return
        versions, self._is_in_tower = list(map(_VERSION, self._unguarded.values())), False
        if self._hooks and any(map(operator.gt, self._count_hooks(), self._hooks)):
            raise TowerError(LASTING_HOOK)
        if versions != self._versions or self._digests:
            written = {n for n, now, old in zip(self._unguarded, versions, self._versions, strict=True) if now != old}
            digests, self._digests = self._digests, {}
            written |= {n for n, old in digests.items() if _digest(self._parameters[n]) != old}
            self._report(sorted(written))

    def _report(self, numbers: list[int]) -> None:
        if numbers:
            names = self._names()
            notices.warn_once(
                f"forward changes {checks.abridge([names[number] for number in numbers])}, of which the towers have "
                "one copy. Unless doing that again changes nothing, as with a clamp, the run depends on the number of "
                "devices. Make the change in the model's before_update(), or keep the tensor in a buffer."
            )
        for number in numbers:
            del self._unguarded[number]
