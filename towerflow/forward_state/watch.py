"""Noticing what changes within some objects, cheaply enough to look after every tower."""

import copy
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from towerflow.forward_state import values
from towerflow.forward_state.cells import (
    HOOK_TABLES,
    Attribute,
    Cell,
    Contents,
    Elements,
    Length,
    Opaque,
    Path,
    Slots,
    Versioned,
)
from towerflow.torch_utils import model_tensors, tensors

_MOST_ITEMS = 1000  # a longer container is data, of which only the length is followed
_DEEPEST = 5
_SMALL_BYTES = 1 << 16
_MOST_COMPARED = 32  # small tensors and arrays whose values are compared at every look
_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"}
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
METRIC_COUNTERS = ("_update_count", "_computed", "_forward_cache")


def is_metric(value: Any) -> bool:
    """Return whether `value` is a torchmetrics `Metric`, without importing that package."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics.metric"), "Metric", ()))


def _derived_weights(module: torch.nn.Module) -> list[str]:
    """Return the attributes that pruning or a weight norm computes from parameters before every forward."""
    return [name.rpartition("_")[0] for name, _ in module._parameters.items() if name.endswith(("_orig", "_g"))]


def weight_places(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Return the table, the name and the parameter of each weight. A derived weight has None for the last."""
    modules = [module for module in model.modules() if type(module._parameters) is dict]
    places = [(module._parameters, *item) for module in modules for item in module._parameters.items()]
    return places + [(vars(module), name, None) for module in modules for name in _derived_weights(module)]


def _left_out(holder: Any) -> Collection[str]:
    """Return the names that are no state: torch's caches, weights that a hook derives, and what `Metrics` keeps."""
    if not isinstance(holder, torch.nn.Module):
        return ()
    of_metric = (*vars(holder)["_defaults"], *METRIC_COUNTERS, "_defaults") if is_metric(holder) else ()
    return (*_RNN_CACHES, *_derived_weights(holder), *of_metric)


class Watch:
    """Follows the attributes of `roots`, and whatever those hold. A root is an object or a dict of names.

    `registered` are the ids of the modules whose buffers and children are someone else's business; without them, all
    modules are. `taken` are the addresses of such storages. Unless it `can_reset`, it copies no large tensor or array.
    It looks into containers of up to `most_items`, and at other modules' parameters while it has `room` for copies.
    """

    def __init__(
        self,
        roots: Mapping[Any, Any],
        registered: Collection[int] | None = None,
        taken: Collection[int] = (),
        can_reset: bool = True,
        most_items: int = _MOST_ITEMS,
        room: int = 0,
    ) -> None:
        self._registered, self._taken, self._can_reset = registered, taken, can_reset
        self._most_items, self._room, self._comparisons_left = most_items, room, _MOST_COMPARED
        self._hook_tables: list[Contents] = []
        self._namespaces: dict[Path, tuple[dict[Any, Any], dict[Any, Any], Collection[str]]] = {}
        self._in_place: dict[Path, Cell] = {}
        self._containers: list[Contents] = []
        self._long: list[Contents] = []
        self._compared: list[Cell] = []
        self.modules: dict[Path, torch.nn.Module] = {}
        self.seen = {*map(id, roots.values()), *(registered or ())}
        for name, root in roots.items():
            self._visit_namespace((name,), root, _DEEPEST)
        # Python compares these two lists by identity first, at a few nanoseconds an item.
        self._live = [each[0] for each in self._namespaces.values()] + [cell.live for cell in self._containers]
        self._before = [each[1] for each in self._namespaces.values()] + [cell.baseline for cell in self._containers]
        self._hooks, self._hooks_before = ([c.live for c in self._hook_tables], [c.baseline for c in self._hook_tables])

    def _visit_namespace(self, path: Path, holder: Any, depth: int) -> None:
        namespace, left_out = holder if type(holder) is dict else vars(holder), _left_out(holder)
        self.seen.add(id(namespace))
        self._namespaces[path] = namespace, dict(namespace), left_out
        if is_module := isinstance(holder, torch.nn.Module):
            self.modules[path] = holder
        for name, value in list(namespace.items()):
            if type(value) not in values.ATOMS and name not in left_out:
                if not is_module or name not in _MACHINERY:
                    self._visit((*path, name), value, depth - 1)
                elif name in HOOK_TABLES and isinstance(value, dict):
                    self._hook_tables.append(cell := Contents((*path, name, None), value))
                    self._in_place[cell.path] = cell
                elif name in ("_parameters", "_buffers", "_modules") and id(holder) not in (self._registered or ()):
                    self._visit((*path, name), value, depth + 1)

    def _visit(self, path: Path, value: Any, depth: int) -> None:
        kind, own = type(value), (*path, None)
        if kind in values.ATOMS or id(value) in self.seen or depth < 0:
            return
        self.seen.add(id(value))
        if kind is torch.Tensor:
            self._visit_tensor(own, value)
        elif kind is torch.nn.Parameter:
            self._visit_parameter(own, value)
        elif issubclass(kind, values.GENERATORS):
            self._compare(Opaque(own, value, is_cheap=True))
        elif kind is np.ndarray and self._is_own_array(value):
            if (is_cheap := self._is_cheap(value)) or self._can_reset:
                self._compare(Opaque(own, value, is_cheap))
        elif kind is dict and 0 < len(value) <= self._most_items and set(map(type, value)) == {str}:
            self._visit_namespace(path, value, depth)  # a record, of which a callback may set one field
        elif issubclass(kind, values.CONTAINERS) and self._most_items < _MOST_ITEMS < len(value):
            self._compare(Length(own, value))
        elif issubclass(kind, (tuple, *values.CONTAINERS)):
            if not issubclass(kind, tuple):
                self._in_place[own] = cell = Contents(own, value)
                is_quick = len(value) <= _MOST_ITEMS and kind.__module__ in ("builtins", "collections")
                (self._containers if is_quick else self._long).append(cell)
            if len(value) <= self._most_items and not issubclass(kind, set):
                for key, item in list(dict.items(value) if issubclass(kind, dict) else enumerate(value)):
                    if type(key) in (int, str):
                        self._visit((*path, key), item, depth - 1)
        elif values.is_helper(value) and values.has_slots(value):
            self._compare(Slots(own, value))
            for name, held in values.fields(value).items():
                self._visit((*path, name), held, depth - 1)
        elif (self._registered is not None and issubclass(kind, torch.nn.Module)) or values.is_helper(value):
            self._visit_namespace(path, value, depth)

    def _compare(self, cell: Cell) -> None:
        self._in_place[cell.path] = cell
        self._compared.append(cell)

    def _is_cheap(self, holder: torch.Tensor | np.ndarray) -> bool:
        is_small = holder.nbytes <= _SMALL_BYTES and getattr(holder, "is_cpu", True)
        self._comparisons_left -= is_small
        return is_small and self._comparisons_left >= 0

    def _visit_parameter(self, path: Path, parameter: torch.Tensor) -> None:
        if self._is_own_tensor(parameter) and parameter.nbytes <= self._room:
            self._room -= parameter.nbytes
            self._compare(Elements(path, parameter))

    def _is_own_array(self, array: np.ndarray) -> bool:
        is_own = array.flags.writeable and (array.base is None or type(array.base) is np.ndarray)
        if (tensor := model_tensors.tensor_behind(array)) is not None:
            is_own = tensor.untyped_storage().data_ptr() not in self._taken
        return is_own

    def _is_own_tensor(self, tensor: torch.Tensor) -> bool:
        is_plain = tensors.is_strided(tensor) and not tensor.is_meta
        return is_plain and tensor.untyped_storage().data_ptr() not in self._taken

    def _visit_tensor(self, path: Path, tensor: torch.Tensor) -> None:
        if not self._is_own_tensor(tensor):
            return
        if not tensor.requires_grad and ((is_cheap := self._is_cheap(tensor)) or self._can_reset):
            self._compare(Elements(path, tensor, is_cheap=is_cheap))
        elif not self._can_reset:
            self._compare(Versioned(path, tensor))

    def cell_at(self, path: Path) -> Cell | None:
        """Return the cell that has this path, if there is one."""
        if path[-1] is None:
            return self._in_place.get(path)
        found = self._namespaces.get(path[:-1])
        return Attribute(path, *found[:2]) if found and path[-1] not in found[2] else None

    def changes(self, closely: bool = False) -> list[Cell]:
        """Return the cells that differ from their baselines. `closely` also finds what only a long comparison shows."""
        found: list[Cell] = []
        if closely or not self._looks_unchanged():
            for path, (namespace, before, left_out) in self._namespaces.items():
                for name in namespace.keys() | before.keys():
                    if namespace.get(name, ...) is not before.get(name, ...):
                        found.append(Attribute((*path, name), namespace, before))
                        if name in left_out:
                            found.pop().accept()
            found += [cell for cell in self._containers if cell.has_changed()]
        if self._hooks != self._hooks_before:
            found += [cell for cell in self._hook_tables if cell.has_changed()]
        for cell in self._long:
            is_worth_it = closely or len(cell.live) != len(cell.baseline) or len(cell.baseline) <= _MOST_ITEMS
            if is_worth_it and cell.has_changed():
                found.append(cell)
        if self._compared:
            found += [each for each in self._compared if each.has_changed(closely)]
        return found

    def _is_alone(self, cell: Cell, in_attribute: bool) -> bool:
        """Return whether only this watch refers to a container or an array, and its attribute if `in_attribute`."""
        found = self._namespaces.get(cell.path[:-2]) if isinstance(cell, Contents | Opaque) else None
        if found is None or (found[0].get(cell.path[-2]) is cell.live) != in_attribute:
            return False
        # The attribute's baseline, the cell and getrefcount's argument, and perhaps the quick comparison.
        return sys.getrefcount(cell.live) == 3 + in_attribute + (cell in self._containers)

    def is_out_of_reach(self, cell: Cell) -> bool:
        """Return whether nothing can change the cell for now, as its attribute holds another object."""
        return self._is_alone(cell, in_attribute=False)

    def give_own_copy(self, cell: Cell) -> bool:
        """Put a copy of a large list or array in its attribute, unless something else refers to it. Return which.

        From then on, the tower's value is swapped as one object, at a cost that does not grow with its size.
        """
        is_long = type(cell.live) in values.CONTAINERS and len(cell.live) > _MOST_ITEMS
        is_large = type(cell.live) is np.ndarray and cell.live.flags.owndata and cell.live.nbytes > _SMALL_BYTES
        if is_given := (is_long or is_large) and self._is_alone(cell, in_attribute=True):
            self._namespaces[cell.path[:-2]][0][cell.path[-2]] = copy.copy(cell.live)
            cell.reset()
        return is_given

    def unseen(self) -> list[Cell]:
        """Return the cells that only a long comparison shows to have changed."""
        return [cell for cell in self._compared if not cell.has_changed(False) and cell.has_changed(True)]

    def _looks_unchanged(self) -> bool:
        try:
            return self._live == self._before
        except Exception:  # a tensor that was replaced cannot say whether it is equal
            return False


class Stamp:
    """Tells which of some values have been replaced or changed since it was made. `read` returns them by name."""

    def __init__(self, read: Callable[[], dict[Any, Any]], taken: Collection[int] = (), closely: bool = False) -> None:
        self._read, self._values, self._closely = read, read(), closely
        self._watch = Watch(
            {None: self._values}, taken=taken, can_reset=closely, most_items=_MOST_ITEMS if closely else _MOST_COMPARED
        )

    def changed(self) -> set[Any]:
        """Return the names of those values."""
        self._values.update(self._read())
        return {cell.path[1] for cell in self._watch.changes(self._closely)}
