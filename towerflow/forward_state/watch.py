"""Noticing what changes within some objects, cheaply enough to look after every tower."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from towerflow.forward_state import values
from towerflow.forward_state.cells import SMALL_BYTES, Attribute, Cell, Contents, Elements, Opaque, Path, Versioned
from towerflow.torch_utils import model_tensors, tensors

_MOST_ITEMS = 1000  # a longer container is data, of which only the length is followed
_DEEPEST = 5
_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"}
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
METRIC_COUNTERS = ("_update_count", "_computed", "_forward_cache")


def is_metric(value: Any) -> bool:
    """Return whether `value` is a torchmetrics `Metric`, without importing that package."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics.metric"), "Metric", ()))


def _left_out(holder: Any) -> Collection[str]:
    """Return the names that are no state: torch's caches, weights that a hook derives, and what `Metrics` keeps."""
    if not isinstance(holder, torch.nn.Module):
        return ()
    derived = [name.rpartition("_")[0] for name, _ in holder._parameters.items() if name.endswith(("_orig", "_g"))]
    of_metric = (*vars(holder)["_defaults"], *METRIC_COUNTERS, "_defaults") if is_metric(holder) else ()
    return (*_RNN_CACHES, *derived, *of_metric)


class Watch:
    """Follows the attributes of `roots`, and whatever those hold. A root is an object or a dict of names.

    `registered` are the ids of the modules whose buffers and children are someone else's business; without them, all
    modules are. `taken` are the addresses of such storages. Unless it `can_reset`, it copies no large tensor or array.
    """

    def __init__(
        self,
        roots: Mapping[Any, Any],
        registered: Collection[int] | None = None,
        taken: Collection[int] = (),
        can_reset: bool = True,
    ) -> None:
        self._registered, self._taken, self._can_reset = registered, taken, can_reset
        self._namespaces: dict[Path, tuple[dict[Any, Any], dict[Any, Any], Collection[str]]] = {}
        self._in_place: dict[Path, Cell] = {}
        self._containers: list[Contents] = []
        self._long: list[Contents] = []
        self._compared: list[Elements | Opaque | Versioned] = []
        self.modules: dict[Path, torch.nn.Module] = {}
        self._seen = {*map(id, roots.values()), *(registered or ())}
        for name, root in roots.items():
            self._visit_namespace((name,), root, _DEEPEST)
        # Python compares these two lists by identity first, at a few nanoseconds an item.
        self._live = [each[0] for each in self._namespaces.values()] + [cell.live for cell in self._containers]
        self._before = [each[1] for each in self._namespaces.values()] + [cell.baseline for cell in self._containers]

    def _visit_namespace(self, path: Path, holder: Any, depth: int) -> None:
        namespace, left_out = holder if type(holder) is dict else vars(holder), _left_out(holder)
        self._namespaces[path] = namespace, dict(namespace), left_out
        if is_module := isinstance(holder, torch.nn.Module):
            self.modules[path] = holder
        for name, value in list(namespace.items()):
            if type(value) not in values.ATOMS and name not in left_out:
                if not is_module or name not in _MACHINERY:
                    self._visit((*path, name), value, depth - 1)
                elif name in ("_buffers", "_modules") and id(holder) not in (self._registered or ()):
                    self._visit((*path, name), value, depth + 1)

    def _visit(self, path: Path, value: Any, depth: int) -> None:
        kind, own = type(value), (*path, None)
        if kind in values.ATOMS or id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        if kind is torch.Tensor:
            self._visit_tensor(own, value)
        elif issubclass(kind, values.GENERATORS) or (kind is np.ndarray and self._is_own_array(value)):
            self._in_place[own] = opaque = Opaque(own, value)
            self._compared.append(opaque)
        elif issubclass(kind, (tuple, *values.CONTAINERS)):
            if not issubclass(kind, tuple):
                self._in_place[own] = cell = Contents(own, value)
                is_quick = len(value) <= _MOST_ITEMS and kind.__module__ in ("builtins", "collections")
                (self._containers if is_quick else self._long).append(cell)
            if len(value) <= _MOST_ITEMS and not issubclass(kind, set):
                for key, item in list(dict.items(value) if issubclass(kind, dict) else enumerate(value)):
                    if type(key) in (int, str):
                        self._visit((*path, key), item, depth - 1)
        elif (self._registered is not None and issubclass(kind, torch.nn.Module)) or values.is_helper(value):
            self._visit_namespace(path, value, depth)

    def _is_own_array(self, array: np.ndarray) -> bool:
        is_own = array.flags.writeable and (array.base is None or type(array.base) is np.ndarray)
        if (tensor := model_tensors.tensor_behind(array)) is not None:
            is_own = tensor.untyped_storage().data_ptr() not in self._taken
        return is_own and (self._can_reset or array.nbytes <= SMALL_BYTES)

    def _visit_tensor(self, path: Path, tensor: torch.Tensor) -> None:
        if tensor.is_meta or not tensors.is_strided(tensor) or tensor.untyped_storage().data_ptr() in self._taken:
            return
        if not tensor.requires_grad and (self._can_reset or (tensor.is_cpu and tensor.nbytes <= SMALL_BYTES)):
            self._in_place[path] = elements = Elements(path, tensor)
            self._compared.append(elements)
        elif not self._can_reset:
            self._in_place[path] = versioned = Versioned(path, tensor)
            self._compared.append(versioned)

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
        for cell in self._long:
            is_worth_it = closely or len(cell.live) != len(cell.baseline) or len(cell.baseline) <= _MOST_ITEMS
            if is_worth_it and cell.has_changed():
                found.append(cell)
        if self._compared:
            found += [each for each in self._compared if each.has_changed(closely)]
        return found

    def _looks_unchanged(self) -> bool:
        try:
            return self._live == self._before
        except Exception:  # a tensor that was replaced cannot say whether it is equal
            return False


class Stamp:
    """Tells which of some values have been replaced or changed since it was made. `read` returns them by name."""

    def __init__(self, read: Callable[[], dict[Any, Any]], taken: Collection[int] = (), closely: bool = False) -> None:
        self._read, self._values, self._closely = read, read(), closely
        self._watch = Watch({None: self._values}, taken=taken, can_reset=closely)

    def changed(self) -> set[Any]:
        """Return the names of those values."""
        self._values.update(self._read())
        return {cell.path[1] for cell in self._watch.changes(self._closely)}
