"""The variables that a model's code names: globals, those of closures, and members of modules and classes."""

import collections
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from towerflow.forward_state import values
from towerflow.model import all_modules
from towerflow.utils import bytecode

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_MOST_ITEMS = 200
_own_packages: set[str] = set()  # in which a model or a loss is defined, and which may be installed like any other
_Place = tuple[Callable[[], Any], Callable[[Any], None]]  # how to get and to set a variable


def _is_users(module: str | None) -> bool:
    if (module or "").partition(".")[0] in _own_packages:
        return True
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or ""
    return not bytecode.is_library(module or "") and not file.startswith(_INSTALLED)


def _functions_in(value: Any, depth: int = 3) -> Iterator[types.FunctionType]:
    """Yield `value` if it is a function, or else those that it wraps, holds, or has as methods."""
    kind, parts = type(value), []
    if kind is types.FunctionType:
        yield value
    elif kind in (types.MethodType, staticmethod, classmethod):
        parts = [value.__func__]
    elif kind is property:
        parts = [value.fget]
    elif kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif kind in (dict, collections.OrderedDict, list, tuple) and len(value) <= _MOST_ITEMS:
        parts = list(value.values() if issubclass(kind, dict) else value)
    elif issubclass(kind, type):
        parts = [member for base in value.__mro__ if _is_users(base.__module__) for member in vars(base).values()]
    elif kind not in values.ATOMS and _is_users(kind.__module__):
        parts = [kind]
    for part in parts if depth else ():
        yield from _functions_in(part, depth - 1)


class Variables:
    """Those that the user's own code can reach from `model`, under names that are the same in every process."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules, own = all_modules(model), (type(model), *vars(model).get("_functions", {}).values())
        homes = (str(getattr(part, "__module__", "builtins")) for part in own)
        _own_packages.update(home.partition(".")[0] for home in homes if not bytecode.is_library(home))
        self._places: dict[str, dict[int, _Place]] = collections.defaultdict(dict)
        self._closures: dict[int, str] = {}
        self._names: set[str] = set()
        self._holders: dict[int, Any] = {}  # modules and classes, whose members count if any code names them
        held = [value for module in modules for value in vars(module).values() if value is not None]
        waiting, seen = [*dict.fromkeys(map(type, modules)), *(v for v in held if type(v) not in values.ATOMS)], set()
        while waiting:
            reached = []
            for value in waiting:
                self._note_holder(value)
                for function in _functions_in(value):
                    if function not in seen:
                        seen.add(function)
                        reached += self._visit(function)
            waiting = reached + self._visit_members()

    def _note_holder(self, value: Any) -> None:
        if issubclass(type(value), types.ModuleType) and _is_users(vars(value).get("__name__")):
            self._holders[id(value)] = value
        elif issubclass(type(value), type):
            self._holders.update((id(base), base) for base in value.__mro__ if _is_users(base.__module__))

    def _add(self, name: str, holder: Any, get: Callable[[], Any], put: Callable[[Any], None]) -> list[Any]:
        if id(holder) not in self._places[name]:
            self._places[name][id(holder)] = get, put
            return [get()]
        return []

    def _visit(self, function: types.FunctionType) -> list[Any]:
        cells, held = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True), []
        home = function.__globals__
        if not _is_users(home.get("__name__")):  # a decorator's, whose closure leads to the user's function
            return [value for _, cell in cells if type(value := _contents(cell)) is types.FunctionType]
        for variable, cell in cells:
            name = f"{function.__qualname__}.{variable}"
            while id(cell) not in self._closures and name in self._places:
                name += "'"
            get, put = functools.partial(_contents, cell), functools.partial(setattr, cell, "cell_contents")
            held += self._add(self._closures.setdefault(id(cell), name), cell, get, put)
        self._names.update(names := bytecode.names_in(function.__code__))
        for name in filter(home.__contains__, names):
            get, put = functools.partial(home.get, name, ...), functools.partial(home.__setitem__, name)
            held += self._add(f"{home['__name__']}.{name}", home, get, put)
        return held

    def _visit_members(self) -> list[Any]:
        held = []
        for holder in list(self._holders.values()):
            is_class = isinstance(holder, type)
            prefix = f"{holder.__module__}.{holder.__qualname__}" if is_class else holder.__name__
            for name in sorted(name for name in self._names & vars(holder).keys() if not name.startswith("__")):
                get, put = functools.partial(vars(holder).get, name, ...), functools.partial(setattr, holder, name)
                held += self._add(f"{prefix}.{name}", holder if is_class else vars(holder), get, put)
        return held

    @functools.cached_property
    def getters(self) -> dict[str, Callable[[], Any]]:
        """For each variable, a function that returns its value, or `...` if it has none."""
        return {name: next(iter(places.values()))[0] for name, places in self._places.items()}

    def assign(self, name: str, value: Any) -> None:
        """Give a variable a value. A worker may have several copies of a script's globals, which all get it."""
        for _, put in self._places[name].values():
            put(value)


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return ...
