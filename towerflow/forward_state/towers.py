"""The attributes that each tower has its own of, as a DDP rank does.

Nobody declares them: a cell becomes the towers' own when a tower is seen to change it. Between turns, every cell holds
its baseline. After a device's last turn its first tower's values are *shown*, for the update and the callbacks, and
what those change becomes the new baseline of all towers.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from towerflow.forward_state.cells import (
    OUTSIDE,
    Attribute,
    Cell,
    Contents,
    Path,
    Slots,
    describe,
    is_hook_flag,
    is_hook_table,
    warn_of_late_find,
)
from towerflow.forward_state.globals import warn_of_lost
from towerflow.forward_state.metrics import Metrics, States
from towerflow.forward_state.parameters import SPARE_BYTES
from towerflow.forward_state.values import ATOMS, copy_state
from towerflow.forward_state.variables import Variables
from towerflow.forward_state.watch import Stamp, Watch, is_metric
from towerflow.model import all_modules
from towerflow.torch_utils import tensors
from towerflow.utils.patching import patched


class Own(NamedTuple):
    """One tower's state."""

    cells: dict[Path, Any]
    metrics: States


class Assigned(NamedTuple):
    """What callbacks have changed: cells with their new values, and metrics that were reset or updated."""

    cells: dict[Path, Any]
    metrics: set[Path]


def _lies_within(inner: Path, outer: Path) -> bool:
    outer = outer[:-1] if outer[-1] is None else outer
    return inner[: len(outer)] == outer


def _holds_objects(cell: Cell) -> bool:
    """Return whether its value may have cells within it."""
    if isinstance(cell, Contents):
        return not ATOMS.issuperset(map(type, cell.live.values() if isinstance(cell.live, dict) else cell.live))
    return isinstance(cell, Attribute | Slots) and type(cell.live) not in ATOMS


def _of_hooks(cells: dict[Path, Any]) -> list[Path]:
    """Return the hooks that forward registers once, and its flags for that. It does so again wherever both are gone."""
    flags = [path for path, value in cells.items() if is_hook_flag(path[-1], value)]
    return [*flags, *filter(is_hook_table, cells)] if flags else []


class TowerState:
    """Keeps apart the attributes and metrics of one device's towers. `active` is the tower whose turn it is.

    If it `follows_code`, modules that the model's code reaches through variables count too, as a loss may be one.
    """

    def __init__(self, model: torch.nn.Module, first: int, follows_code: bool) -> None:
        self._model, self._first, self._follows_code = model, first, follows_code
        self.metrics = Metrics(is_chief=first == 0)
        self.active: int | None = None
        self.version = 0  # grows when a callback changes something that towers had their own of
        self._cells: dict[int, dict[Path, Any]] = {}  # by tower; one that lacks a cell has the baseline
        self._known: dict[Path, Cell] = {}
        self._written: set[Path] = set()  # last time; these need a reset, even if a last reference has gone since
        self._watch: Watch | None = None  # until the first step, nothing has to be told apart
        self._modules: list[torch.nn.Module] = []
        self.is_shown, self.is_lent, self._is_stale, self._closely = True, False, False, False
        self._stamps: list[Stamp] = []
        self._noted: set[Path] = set()
        self._assigned: dict[Path, None] = {}
        self._assigned_metrics: set[Path] = set()
        self._paths: dict[int, Path] = {}  # of the modules, by id
        self._taken: set[int] = set()

    def interrupt(self) -> None:
        """Show the first tower's values, even if a failure has cut a turn or a loan short."""
        if self.active is not None:
            self.leave()
        self.end_loan()
        self.show()

    def close(self) -> None:
        """Leave the first tower's values in the model, and let go of all else."""
        self.interrupt()
        self._watch, self._paths, self._cells, self._known, self._stamps = None, {}, {}, {}, []
        self.metrics = Metrics(is_chief=False)

    def _take_stock(self) -> Watch:
        """Find the cells anew. They must hold their baselines."""
        model, self._modules, self._is_stale = self._model, all_modules(self._model), False
        roots: dict[Any, Any] = dict(model.named_modules())
        held = {n: get() for n, get in Variables(model).getters.items()} if self._follows_code else {}
        held |= vars(model).get("_functions", {}) if self._follows_code else {}  # of `ModelDesc.wrap`
        registered = set(map(id, self._modules))
        outside = {id(m): (n, m) for n, m in held.items() if isinstance(m, torch.nn.Module) and id(m) not in registered}
        roots |= {OUTSIDE + name: module for name, module in outside.values()}
        owned = list(filter(tensors.is_strided, (*model.parameters(), *model.buffers())))
        self._taken = {tensor.untyped_storage().data_ptr() for tensor in owned if tensor.numel()}
        watch = self._watch = Watch(roots, registered, self._taken, room=sum(t.nbytes for t in owned) + SPARE_BYTES)
        self._paths = {id(module): path for path, module in watch.modules.items()}
        self.metrics.take_stock({path: module for path, module in watch.modules.items() if is_metric(module)})
        self._know(list(self._known), afresh=True)
        self._closely = True
        return watch

    def _keep_up(self) -> Watch:
        return self._take_stock() if self._watch is None or self._is_stale else self._watch

    def _know(self, paths: Iterable[Path], afresh: bool = False) -> None:
        assert self._watch is not None
        self._known = {} if afresh else self._known
        self._known |= {path: cell for path in paths if path not in self._known and (cell := self._watch.cell_at(path))}

    def _write(self, cells: dict[Path, Any]) -> None:
        """Attributes come first, as they decide which other cells are in use."""
        self._written = set()
        for path in sorted(cells, key=lambda path: path[-1] is None):
            if (cell := self._known.get(path)) and self._is_in_reach(cell):
                cell.write(cells[path])
                self._written.add(path)

    def _in_use(self) -> list[Cell]:
        """Return the known cells, but for those whose objects the values in the model now keep out of reach."""
        return [cell for path, cell in self._known.items() if path in self._written or self._is_in_reach(cell)]

    def _is_in_reach(self, cell: Cell) -> bool:
        return not (self._watch and self._watch.is_out_of_reach(cell))

    def _take(self) -> dict[Path, Any]:
        """Return the values of all cells that towers have changed, and put the baselines back."""
        assert self._watch is not None
        taken = {}
        if self._known:
            for cell in self._in_use():
                if self._watch.give_own_copy(cell):
                    self._know([cell.path[:-1]])
            taken = _read_and_reset(c for c in self._in_use() if not isinstance(c, Attribute) or c.has_changed())
        if new := self._watch.changes(self._closely):
            taken |= _read_and_reset(new)
            self._known |= {cell.path: cell for cell in new}
        return taken

    def enter(self, tower: int) -> None:
        """Begin a tower's turn, or go on with it."""
        if self.is_shown or self.is_lent:
            self.hide()
        self._keep_up()
        self.active = tower
        if self._known:
            self._write(self._cells.get(tower, {}))
        if self.metrics.found:
            self.metrics.swap_in(self.metrics.by_tower.get(tower, {}))

    def leave(self) -> None:
        """End the turn, or interrupt it."""
        tower, self.active = self.active or 0, None
        if self.metrics.found:
            self.metrics.by_tower[tower] = self.metrics.swap_out()
        self._cells[tower] = self._take()

    def turn(self, tower: int) -> "_Turn":
        """Return a context that is the tower's turn, or part of it."""
        return _Turn(self if self.active is None else None, tower)

    def show(self) -> None:
        """Leave the first tower's values in the model."""
        if not self.is_shown and self.active is None and not self.is_lent:
            if self._known:
                self._keep_up()
                self._write(self._cells.get(self._first, {}))
                self._stamps = [Stamp(self._shown, self._taken)]
            self.is_shown = True

    def end_step(self) -> None:
        """After a device's last turn in a step, `show`, and go back to looking only as closely as is cheap."""
        self._closely = False
        self.show()

    def _shown(self) -> dict[Path, Any]:
        return {cell.path: cell.live for cell in self._in_use()}

    def expect_changes(self) -> None:
        """Look closely next time, and at which modules there are, as a callback may change anything."""
        if self._known and self.is_shown and len(self._stamps) < 2:
            self._stamps.append(Stamp(self._shown, self._taken, closely=True))
        self._closely = True

    def report_unseen_writes(self) -> None:
        """Warn of changes since the last close look that no cheap look has shown."""
        cells = self._watch.unseen() if self._watch and not self._closely else []
        if unseen := [describe(cell.path) for cell in cells if cell.path not in self._known]:
            warn_of_late_find(unseen)

    @contextlib.contextmanager
    def hearing_assignments(self) -> Iterator[None]:
        """No comparison shows it when a callback assigns a value that the first tower has already."""
        assign = torch.nn.Module.__setattr__

        def hear(module: torch.nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            if not torch.compiler.is_compiling():
                self.note_assignment(module, name)

        with patched(torch.nn.Module, "__setattr__", hear):
            yield

    def note_assignment(self, module: torch.nn.Module, name: str) -> None:
        """Hear that a value was assigned to a module's attribute, or written into it."""
        if self.is_shown and (path := self._paths.get(id(module))) and name in vars(module):
            self._noted.add((*path, name))

    def hide(self) -> None:
        """Put the baselines back. What has changed since `show` was a callback's work, and so is for all towers."""
        self.end_loan()
        if not self.is_shown:
            return
        self.is_shown = False
        if self._watch is None:
            return
        if self.metrics.found and (paths := self.metrics.follow_views()):
            self._assigned_metrics |= paths
            self.version += 1
        changed: list[Cell] = []
        if self._known or self._noted:
            hit = self._noted.union(*(stamp.changed() for stamp in self._stamps))
            self._noted, self._stamps = set(), []
            changed = [cell for path in hit if (cell := self._known.get(path) or self._watch.cell_at(path))]
            in_use = self._in_use()
            self._accept(changed)
            for cell in in_use:
                if cell not in changed:
                    cell.reset()
        if others := self._watch.changes(self._closely):
            self._accept(others)
        if self._closely and all_modules(self._model) != self._modules:
            self._is_stale = True

    @property
    def has_own_values(self) -> bool:
        """Whether the model has metrics, or attributes that a tower has been seen to change."""
        return bool(self._known or self.metrics.found)

    def changing(self) -> list[Any]:
        """Return the objects in the modules' attributes that towers change in place."""
        modules = self._watch.modules if self._watch else {}
        found = [vars(modules[path[:1]]).get(path[1]) for path in self._known if not is_hook_table(path)]
        return found + self.metrics.values_in_views()

    def follows(self, cell: Cell) -> bool:
        """Return whether a cell that was found by another way is among the model's attributes."""
        return bool(
            self._watch and id(cell.namespace if isinstance(cell, Attribute) else cell.live) in self._watch.seen
        )

    def has_cell(self, path: Path) -> bool:
        """Return whether the model has a place for the value at a path."""
        return bool(self._watch and self._watch.cell_at(path))

    def value_at(self, path: Path) -> Any:
        """Return what the model has at a path, or None."""
        return cell.live if self._watch and (cell := self._watch.cell_at(path)) else None

    def _accept(self, cells: list[Cell], is_news: bool = True) -> None:
        """Make the cells' values the baseline of all towers, with the first tower's values of whatever they hold."""
        for cell in cells:
            within = [path for path in self._known if _lies_within(path, cell.path)]
            first = self._cells.get(self._first, {})
            for path in within if is_news else ():
                if path in first and self._known[path] not in cells:
                    self._known[path].write(first[path])
                    self._known[path].accept()
            for own in self._cells.values():
                for path in within:
                    own.pop(path, None)
            cell.accept()
            self.version += bool(within)
            self._is_stale |= _holds_objects(cell)
            if is_news:
                self._assigned[cell.path] = None

    @contextlib.contextmanager
    def hidden(self, changes_for_all: bool = False) -> Iterator[None]:
        """Within the block, the model holds the baselines. The block may make `changes_for_all`, as a callback may."""
        self.hide()
        try:
            yield
            if changes_for_all and self._watch:
                self._accept(self._watch.changes(closely=True))
        finally:
            self.show()

    def take_assigned(self, is_broadcast: bool) -> Assigned | None:
        """Return what callbacks have changed since the last call, while `hidden`. Hooks wait for a broadcast."""
        paths = [path for path in self._assigned if is_broadcast or not is_hook_table(path)]
        if not paths and not self._assigned_metrics:
            return None
        metrics, self._assigned_metrics = self._assigned_metrics, set()
        self._assigned = dict.fromkeys(self._assigned.keys() - set(paths))
        paths = [path for path in paths if not (is_hook_table(path) and path[0].startswith(OUTSIDE))]
        watch = self._keep_up()
        cells = {path: cell.read() for path in sorted(paths, key=len) if (cell := watch.cell_at(path))}
        return Assigned(cells, metrics)

    def assign(self, assigned: Assigned, has_values: Callable[[Path], bool]) -> None:
        """Make the chief's changes on another device, while `hidden`. It `has_values` of some from a broadcast."""
        self.metrics.forget(assigned.metrics)
        for path, value in assigned.cells.items():
            watch = self._watch if self._watch and len(path) == 2 else self._keep_up()  # it may lie in a new object
            if cell := watch.cell_at(path):
                if not has_values(path):
                    cell.write(value)
                self._accept([cell], is_news=False)
            elif not has_values(path):
                warn_of_lost(path)
        self._assigned = {}

    def stand_alone(self) -> None:
        """Copy the towers' values, which may refer to the baselines, before the modules' attributes are replaced."""
        if self._known:
            self._cells = {tower: self.export(tower).cells for tower in list(self._cells)}

    def adopt_model(self) -> None:
        """Find the cells anew, while `hidden`, as the modules' attributes have all been replaced."""
        if self._watch:
            self._take_stock()

    def export(self, tower: int) -> Own:
        """Return a copy of a tower's state."""
        with self.hidden():
            self._keep_up()
            if not self._known and not self.metrics.found:
                return Own({}, {})
            self._write(self._cells.get(tower, {}))
            memo: dict[int, Any] = {}
            read = {cell.path: cell.read() for cell in self._in_use()}
            for path in _of_hooks(read) or [p for p in filter(is_hook_table, read) if not self._known[p].has_changed()]:
                del read[path]
            own = Own(copy_state(read, memo), copy_state(self.metrics.by_tower.get(tower, {}), memo))
            _read_and_reset(self._in_use())
            return own

    def load(self, towers: dict[int, Own]) -> None:
        """Replace these towers' states."""
        with self.hidden():
            self._keep_up()
            for tower, own in towers.items():
                self._know(own.cells)
                self._cells[tower], self.metrics.by_tower[tower] = own

    def lend(self, cells: dict[Path, Any]) -> None:
        """Hold these values, and empty metrics, for work whose changes no tower keeps, until `end_loan`."""
        self.hide()
        self._keep_up()
        self._know(cells)
        self._write(cells)
        self.metrics.swap_in({})
        self.is_lent = True

    def end_loan(self, is_trial: bool = False) -> States:
        """Return what the metrics have counted. Unless it `is_trial`, changes to cells that are no tower's own stay."""
        if not self.is_lent:
            return {}
        self.is_lent, counted = False, self.metrics.swap_out()
        _read_and_reset(self._in_use())
        others = {cell.path: cell for cell in self._watch.changes(closely=True)} if self._watch else {}
        dropped = others if is_trial else _of_hooks({path: cell.live for path, cell in others.items()})
        _read_and_reset(others[path] for path in dropped)
        self.show()
        return self.metrics.used(counted)


class _Turn:
    """It is a class because `contextmanager` costs too much for every tower."""

    def __init__(self, state: TowerState | None, tower: int) -> None:
        self._state, self._tower = state, tower

    def __enter__(self) -> None:
        if self._state:
            self._state.enter(self._tower)

    def __exit__(self, kind: object, *_: object) -> None:
        if self._state and kind is None:
            self._state.leave()


def _read_and_reset(cells: Iterable[Cell]) -> dict[Path, Any]:
    """All are read first, as two may be the same memory."""
    cells = list(cells)
    taken = {cell.path: cell.read() for cell in cells}
    for cell in cells:
        cell.reset()
    return taken
