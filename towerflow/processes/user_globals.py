"""Settings that a script keeps in modules, such as `config.LR = 0.1` or `PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True`.

A new interpreter imports those modules afresh and would compute with their defaults. So it is sent the plain values
of every module, wherever that is installed, and takes those that differ from its own. Namespaces are read directly,
which runs none of a lazy module's or a proxy's code.
"""

import argparse
import contextlib
import contextvars
import copy
import enum
import gc
import os
import pathlib
import pickle
import socket
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from towerflow.processes.bookkeeping import assigns_itself, is_bookkeeping, set_through_functions
from towerflow.processes.import_watcher import ImportWatcher
from towerflow.utils import notices
from towerflow.utils.nested import is_simple

_MOST_ITEMS = 10_000  # a longer container is data, not a setting
_DEEPEST = 4
_LEFT_OUT = {
    *("__main__", "__mp_main__"),  # a script's globals travel with its functions
    *("torch", "numpy"),  # their settings are not variables
    *("sympy", "mpmath", "networkx", "triton"),  # torch imports these for itself, and they are slow to read
    *("towerflow", "ray", "pyspark", "py4j"),  # their variables describe one process
}
_SCALARS = {type(None), bool, int, float, str, pathlib.PosixPath}
_CODE = {types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType, property, classmethod}
_NAMESPACES = (dict, types.SimpleNamespace, argparse.Namespace)
_MISSING: Any = object()


class _Settings(NamedTuple):
    """The settings of a module, a class, an object or a dict."""

    values: dict[Any, Any]
    parts: dict[Any, "_Settings"]
    left_behind: set[Any]
    aliases: dict[str, tuple[str, str]]  # the module and the name of each function or class that may have been assigned
    class_name: str = ""
    maker: type | None = None  # makes an empty namespace, for a receiver that has None in its place

    def __bool__(self) -> bool:
        return bool(self.values or self.parts or self.aliases)


_NONE = _Settings({}, {}, set(), {})
_received: dict[str, tuple[bytes, bool]] = {}  # by module, with whether they come from another machine
_adopted: dict[str, bytes] = {}
_assigned: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}  # the holder, the key and a copy of the value
_registries: dict[int, Any] = {}  # containers that stay as they are, also in the modules that import them
# While this thread imports a watched module, the watched modules that have been imported on the way.
_imported: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("imported", default=None)


class WithUserGlobals:
    """Pickles as `value`, and brings the settings along to whoever unpickles it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        found = {name: packed for name, (packed, _) in _received.items()}  # of modules that were not imported here
        return _adopt, (self.value, found | _read_modules(), socket.gethostname())


def _read_modules() -> dict[str, bytes]:
    """Each module's settings, pickled apart, so that a receiver opens only those that it imports."""
    reader, collects = _Reader(), gc.isenabled()
    gc.disable()  # collections of the whole heap would take as long as the reading
    try:
        modules = [(name, module) for name, module in list(sys.modules.items()) if reader.is_wanted(name)]
        found = {name: reader.read(module, 0) for name, module in modules if module is not None}
        return {name: pickle.dumps(each) if each else b"" for name, each in found.items()}
    finally:
        if collects:
            gc.enable()


class _Reader:
    """Collects settings, and reads each object that holds them only once."""

    def __init__(self) -> None:
        self._seen: dict[int, _Settings] = {}
        self._wanted: dict[str, bool] = {}
        self._stdlib = sysconfig.get_path("stdlib")

    def is_wanted(self, module: str) -> bool:
        """Return whether the settings of the module named `module` are sent."""
        package = module.partition(".")[0]
        if package not in self._wanted:
            file = _members(sys.modules.get(package)).get("__file__") or self._stdlib
            is_stdlib = package in sys.stdlib_module_names and str(file).startswith(self._stdlib)
            self._wanted[package] = not is_stdlib and package not in _LEFT_OUT
        return self._wanted[package]

    def read(self, holder: Any, depth: int) -> _Settings:
        """Return the settings of `holder`, which lies `depth` levels below a module."""
        if id(holder) in self._seen:
            return self._seen[id(holder)]
        self._seen[id(holder)] = _NONE  # it may hold itself
        maker = type(holder) if type(holder) in (types.SimpleNamespace, argparse.Namespace) else None
        settings, members = _Settings({}, {}, set(), {}, _class_name(holder), maker), _members(holder)
        is_dict = issubclass(type(holder), dict)
        has_setters = set_through_functions(members) if issubclass(type(holder), types.ModuleType) else set()
        for key, value in members.items() if len(members) <= _MOST_ITEMS else ():
            origin = None if is_dict or type(key) is not str or key[:1] == "_" else _origin(value)
            if origin and (origin[0] == "__main__" or origin[1] != key):
                settings.aliases[key] = origin
            if type(value) in _CODE:
                continue
            if type(key) is str and key[:1] == "_" and not is_dict and key not in has_setters:
                if key[:2] != "__":
                    settings.left_behind.add(key)
            elif type(key) is not str and not is_simple(key):
                continue
            elif _is_plain(value):
                settings.values[key] = value
            else:
                if part := self._read_part(value, depth + 1):
                    settings.parts[key] = part
                settings.left_behind.add(key)
        self._seen[id(holder)] = settings
        return settings

    def _read_part(self, value: Any, depth: int) -> _Settings:
        if depth > _DEEPEST or issubclass(type(value), types.ModuleType):
            return _NONE
        if not issubclass(type(value), _NAMESPACES):
            home = _namespace(value if issubclass(type(value), type) else type(value)).get("__module__")
            if type(home) is not str or not self.is_wanted(home):
                return _NONE
        return self.read(value, depth)


def _class_name(holder: Any) -> str:
    return vars(type)["__qualname__"].__get__(holder) if issubclass(type(holder), type) else ""


def _origin(value: Any) -> tuple[str, str] | None:
    """Where a function or a class was defined, and under what name."""
    if type(value) in (types.FunctionType, types.BuiltinFunctionType):
        return str(value.__module__), value.__name__
    if issubclass(type(value), type) and type(home := _namespace(value).get("__module__")) is str:
        return home, _class_name(value)
    return None


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in _SCALARS or kind is getattr(sys.modules.get("torch"), "dtype", None) or is_simple(value, _MOST_ITEMS):
        return True
    if issubclass(kind, enum.Enum):  # it is pickled by name
        is_named = _members(sys.modules.get(kind.__module__)).get(kind.__qualname__) is kind
        return is_named and kind.__module__ != "__main__" and is_simple(value._value_)
    return _is_small_array(value)


def _is_small_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc" and value.size <= _MOST_ITEMS
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    return value.is_cpu and not value.requires_grad and value.numel() <= _MOST_ITEMS


def _members(holder: Any) -> dict[Any, Any]:
    """A copy of its items or attributes."""
    if issubclass(type(holder), dict):
        return dict(dict.items(holder))
    return dict(_namespace(holder))


def _namespace(holder: Any) -> Mapping[str, Any]:
    """Like `vars`, but past any `__getattribute__` or property."""
    attributes_of = vars(type)["__dict__"].__get__
    if issubclass(type(holder), type):
        return attributes_of(holder)
    for kind in vars(type)["__mro__"].__get__(type(holder)):
        slot = attributes_of(kind).get("__dict__")
        if type(slot) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            with contextlib.suppress(Exception):  # a proxy that is written in C may still object
                return slot.__get__(holder)
    return {}


def _adopt(value: Any, found: dict[str, bytes], host: str) -> Any:
    """The modules that `value` needs have been imported by now. Others get their settings if they ever are."""
    is_remote = host != socket.gethostname()
    for name, packed in found.items():
        _received[name] = packed, is_remote
        if sys.modules.get(name) is None:
            _watcher.watch(name)
        else:
            _adopt_in_module(name)
    return value


@contextlib.contextmanager
def _importing(name: str) -> Iterator[None]:
    """The sender imported this module too, so its settings already show whatever the import does to them."""
    if (outer := _imported.get()) is not None:  # as in a script, all imports come first and the settings after them
        yield
        outer.append(name)
        return
    imported: list[str] = []
    _imported.set(imported)
    intact = [entry for entry in list(_assigned.values()) if _is_same(_members(entry[0]).get(entry[1]), entry[2])]
    try:
        yield
        imported.append(name)
    finally:
        _imported.set(None)
        for holder, key, value in intact:
            if not _is_same(own := _members(holder).get(key), value):
                _assign(holder, key, copy.deepcopy(value), own)
        for each in filter(sys.modules.__contains__, imported):
            _adopt_in_module(each)


_watcher = ImportWatcher(_importing)


def _adopt_in_module(name: str) -> None:
    (packed, is_remote), earlier = _received[name], _adopted.get(name)
    _adopted[name] = packed
    if packed and packed != earlier:
        _apply(sys.modules[name], pickle.loads(packed), pickle.loads(earlier) if earlier else _NONE, is_remote)


def _apply(holder: Any, settings: _Settings, earlier: _Settings, is_remote: bool) -> None:
    """What has not changed since the `earlier` settings is left, as this process may have moved on from it."""
    members = _members(holder)
    home = members if issubclass(type(holder), (type, types.ModuleType)) else _members(type(holder))
    for key, value in settings.values.items():
        own = members.get(key, _MISSING)
        if _is_same(own, value) or _is_same(earlier.values.get(key, _MISSING), value):
            continue
        if id(own) in _registries or (is_remote and _is_local_path(own, value)):
            continue
        if is_bookkeeping(key, value, own, home, settings.left_behind):
            _registries.update({id(own): own} if type(own) in (list, set, dict) else {})
            if type(own) is dict and "__name__" in members:
                notices.warn_once(
                    f"{members['__name__']}.{key} looks like a registry, so each process fills its own. "
                    "If the script has added settings to it, add them in a module that your model's code imports."
                )
            continue
        with contextlib.suppress(Exception):  # it cannot be assigned, and so was not
            _assign(holder, key, value, own)
            _assigned[id(holder), key] = holder, key, copy.deepcopy(value)
    for key, origin in settings.aliases.items():
        was_assigned = _origin(members.get(key)) not in (None, origin) and earlier.aliases.get(key) != origin
        if was_assigned and not assigns_itself(key, home):
            _follow_alias(holder, key, *origin)
    for key, part in settings.parts.items():
        if members.get(key) is None and part.maker:  # as after `config.ARGS = parser.parse_args()`
            members[key] = part.maker()
            _assign(holder, key, members[key], None)
        if members.get(key) is not None and _class_name(members[key]) == part.class_name:
            _apply(members[key], part, earlier.parts.get(key, _NONE), is_remote)


def _follow_alias(holder: Any, key: str, module: str, name: str) -> None:
    """As after `config.NORM = nn.GroupNorm`. A function of the script's own would bring the script's state along."""
    if module != "__main__" and _origin(found := _members(sys.modules.get(module)).get(name)) == (module, name):
        _assign(holder, key, found, None)
    else:
        notices.warn_once(
            f"{_members(holder).get('__name__') or _class_name(holder) or type(holder).__name__}.{key} was replaced "
            f"with {module}.{name}, but other processes still have the original. Replace it in a module that your "
            "model's or dataflow's code imports, or use one device."
        )


def _is_same(own: Any, value: Any) -> bool:
    if type(own) is not type(value) or not _is_plain(own):
        return False
    if _is_small_array(own):
        return (own.dtype, own.shape) == (value.dtype, value.shape) and bool(((own == value) | (own != own)).all())
    return bool(own == value)


def _is_local_path(own: Any, value: Any) -> bool:
    """Such as a package's data folder, which another machine has in another place."""
    are_paths = all(type(path) in (str, pathlib.PosixPath) and os.path.isabs(path) for path in (own, value))
    return are_paths and os.path.exists(own) and not os.path.exists(value)


def _assign(holder: Any, key: Any, value: Any, own: Any) -> None:
    if type(own) is type(value) is dict:  # others may hold the same dict
        for gone in [name for name in own if name not in value and _is_plain(own[name])]:
            del own[gone]
        own.update(value)
    elif issubclass(type(holder), dict):
        holder[key] = value
    elif issubclass(type(holder), type):
        type.__setattr__(holder, key, value)
    else:
        _namespace(holder)[key] = value  # type: ignore[index]
