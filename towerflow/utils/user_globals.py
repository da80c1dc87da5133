"""Settings that a script keeps in its own modules, such as `config.LR = 0.1`.

A new interpreter imports those modules afresh and would compute with their defaults.
"""

import argparse
import contextlib
import functools
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from towerflow.utils.nested import is_simple

_MOST_ITEMS = 10_000  # a longer container is data, not a setting
_DEEPEST = 4
Settings = list[tuple[str, tuple[Any, ...], Any]]  # the module, the path within it, and the value


class WithUserGlobals:
    """Pickles as `value`, and brings the settings along to whoever unpickles it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        modules = [(name, module) for name, module in list(sys.modules.items()) if _is_users(name)]
        return _adopt, (self.value, [(name, *found) for name, module in modules for found in _walk(module, ())])


@functools.cache
def _installed_under() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def _is_users(name: str) -> bool:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    ours = name.partition(".")[0] in ("towerflow", "__main__", "__mp_main__")
    return (
        isinstance(file, str) and not ours and not file.startswith(_installed_under()) and "site-packages" not in file
    )


def _members(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return {key: value for key, value in holder.items() if is_simple(key)} if len(holder) <= _MOST_ITEMS else {}
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if not name.startswith("_")}


def _walk(holder: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in _members(holder).items():
        kind = value if issubclass(type(value), type) else type(value)
        if not issubclass(kind, dict) and is_simple(value, _MOST_ITEMS):
            yield (*path, key), value
        elif len(path) < _DEEPEST and (
            issubclass(type(value), (dict, types.SimpleNamespace, argparse.Namespace)) or _is_users(kind.__module__)
        ):
            yield from _walk(value, (*path, key))


def _adopt(value: Any, settings: Settings) -> Any:
    """Only modules that unpickling `value` has imported are touched."""
    for name, (*path, last), setting in settings:
        holder = sys.modules.get(name)
        for key in path:
            holder = _members(holder).get(key)
        if holder is None:
            continue
        own = (
            holder.get(last, _adopt) if isinstance(holder, dict) else getattr(holder, "__dict__", {}).get(last, _adopt)
        )
        if not is_simple(own) or own != setting:
            with contextlib.suppress(AttributeError, TypeError):  # it is frozen, and so was never changed
                holder.__setitem__(last, setting) if isinstance(holder, dict) else setattr(holder, last, setting)
    return value
