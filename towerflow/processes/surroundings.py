"""A value together with what its code reads around it, for copies that must behave as a forked process's would."""

import contextlib
import importlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from towerflow.processes.serialization import Call, checksum_of, objects_in
from towerflow.utils import bytecode

Place = tuple[Any, str]  # a class or the name of a module, and the name of one of its variables
_own_environment: dict[str, str | None] = {}  # this process's values of the variables that it has been sent


def _is_own(module: Any) -> bool:
    """Return whether the `module` with this name is the user's: one that is neither installed nor towerflow."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package == "towerflow" or module not in sys.modules:
        return False
    return not re.search("(site|dist)-packages", str(vars(sys.modules[module]).get("__file__")))


def _mentions(item: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield the holder, the name and the value of each variable that a function or a class of the user's may read."""
    if isinstance(item, (classmethod, staticmethod, types.MethodType, property)):
        yield None, "", item.fget if isinstance(item, property) else item.__func__
    elif inspect.isroutine(item) and (inner := getattr(item, "__wrapped__", None)):
        yield None, "", inner
    if isinstance(item, type) and _is_own(item.__module__):
        yield from ((None, "", base) for base in item.__bases__)
        for name, value in vars(item).items():
            is_internal = name.startswith(("__", "_abc_")) or type(item).__module__ == "enum"
            yield None if is_internal or item.__module__ == "__main__" else item, name, value
    elif isinstance(item, types.FunctionType) and _is_own(module := item.__globals__.get("__name__")):
        names = bytecode.names_in(item.__code__)
        spaces = [(module, item.__globals__)]
        for holder, space in spaces:
            for name in dict.fromkeys(name for name in names if name in space and not name.startswith("__")):
                yield None if holder == "__main__" else holder, name, (value := space[name])  # a script's travel anyway
                if type(value) is types.ModuleType and _is_own(value.__name__) and value.__name__ not in dict(spaces):
                    spaces.append((value.__name__, vars(value)))


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isdatadescriptor(value) or isinstance(value, (type, types.ModuleType))


def _is_own_cache(item: Any) -> bool:
    """Return whether `item` is a function that the user has given a `functools` cache."""
    if not hasattr(type(item), "cache_clear"):
        return False
    module, name = getattr(item, "__module__", ""), getattr(item, "__name__", "")
    return _is_own(module) or getattr(sys.modules.get(module), name, None) is not item


def _read_by(value: Any) -> tuple[list[Place], list[Any]]:
    """Return the user's variables that the code in `value` may read and that can be pickled, and the code reached."""
    places: dict[Place, None] = {}
    waiting = list(filter(_is_code, objects_in(value)))
    seen = set(map(id, waiting))
    for item in waiting:
        for holder, name, found in _mentions(item):
            reached = [found] if _is_code(found) else []
            if holder is not None and not reached and (holder, name) not in places:
                with contextlib.suppress(Exception):  # such as a lock, of which each process makes its own
                    reached, places[holder, name] = list(filter(_is_code, objects_in(found))), None
            waiting += [new for new in reached if id(new) not in seen]
            seen.update(map(id, reached))
    return list(places), waiting


def _holder(place: Place) -> Any:
    return importlib.import_module(place[0]) if isinstance(place[0], str) else place[0]


def _settle(value: Any, variables: list[tuple[Place, Any]], environment: dict[str, str | None]) -> Any:
    for place, own in variables:
        setattr(_holder(place), place[1], own)
    for name in environment.keys() - _own_environment.keys():
        _own_environment[name] = os.environ.get(name)
    for name, text in (_own_environment | environment).items():  # a change that was undone there is undone here
        os.environ.pop(name, None) if text is None else os.environ.update({name: text})
    return value


class Surroundings:
    """Finds the variables that the code in `value` reads. It also follows the changes to an `environment`.

    `caches` are the functions with a cache that it calls, whose content can neither be seen nor sent.
    """

    def __init__(self, value: Any, environment: Mapping[str, str]) -> None:
        (self._places, code), self._environment = _read_by(value), environment
        self.caches = list(filter(_is_own_cache, code))

    def around(self, value: Any) -> Any:
        """Return what pickles as `value`, and gives whoever unpickles it the surroundings as they are now."""
        changed = {name for name, _ in os.environ.items() ^ self._environment.items()}
        variables = [(place, vars(_holder(place)).get(place[1])) for place in self._places]
        return Call(_settle, value, variables, {name: os.environ.get(name) for name in sorted(changed)})

    def checksum(self, value: Any) -> int | None:
        """Return a number that changes when `value` or its surroundings do, or None if they cannot be pickled."""
        with contextlib.suppress(Exception):
            return checksum_of(self.around(value))
        return None
