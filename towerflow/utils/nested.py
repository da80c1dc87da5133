"""The one walker of nested values: sequences, mappings, dataclasses, and objects with `to()` or `pin_memory()`."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np


def _classify(cls: type) -> str | None:
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, (list, tuple, collections.deque)):
        return "sequence"
    if any(hasattr(cls, name) for name in ("__array__", "named_parameters", "reset_state")):
        return None  # arrays, modules and dataflows are not looked into
    if dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace):
        return "fields"
    return "object" if any(callable(getattr(cls, name, None)) for name in ("to", "pin_memory")) else None


_kind_of: Callable[[type], str | None] = functools.lru_cache(maxsize=1024)(_classify)


def is_record(value: Any) -> bool:
    """Return whether `value` is a dataclass, a namespace, or an object with `to()` or `pin_memory()`."""
    return _kind_of(type(value)) in ("fields", "object")


def is_opaque(value: Any) -> bool:
    """Return whether `value` is an object with `to()` or `pin_memory()`, which moves its own contents."""
    return _kind_of(type(value)) == "object"


def children(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by position, key or attribute, or None for a leaf or a self-referring object."""
    items = _items(value)
    return None if items and is_record(value) and _leads_to(value, items.values(), set()) else items


def _leads_to(target: Any, values: Iterable[Any], seen: set[int]) -> bool:
    for value in values:
        if _kind_of(type(value)) and id(value) not in seen:
            seen.add(id(value))
            if value is target or _leads_to(target, (_items(value) or {}).values(), seen):
                return True
    return False


def _items(value: Any) -> dict[Any, Any] | None:
    kind = _kind_of(type(value))
    if kind == "sequence":
        return dict(enumerate(value))
    if kind == "mapping":
        return dict(value.items())
    if kind is None:
        return None
    members = (member for cls in type(value).__mro__ for member in vars(cls).values())
    slots = [m.__name__ for m in members if type(m) is types.MemberDescriptorType and not m.__name__.startswith("__")]
    return {**{name: getattr(value, name) for name in slots if hasattr(value, name)}, **getattr(value, "__dict__", {})}


def rebuild(original: Any, items: list[Any]) -> Any:
    """Return a container of the same type as `original`, with `items` in the places of its `children`."""
    if type(original) is list:
        return items
    if isinstance(original, tuple):
        return _rebuild_tuple(original, items)
    if type(original) is dict:
        return dict(zip(original, items, strict=True))
    if is_opaque(original):
        return _copy_with(original, items)
    if isinstance(original, Mapping) and not isinstance(original, (dict, collections.UserDict)):
        return _rebuild_mapping(original, items)
    result = copy.copy(original)
    if isinstance(original, (list, collections.deque)):
        result.clear()
        result.extend(items)
        return result
    assign = type(result).__setitem__ if isinstance(original, Mapping) else object.__setattr__  # it may be frozen
    for key, item in zip(children(original) or {}, items, strict=True):
        assign(result, key, item)
    return result


def _rebuild_tuple(original: Any, items: list[Any]) -> Any:
    kind = type(original)
    if kind is tuple:
        return tuple(items)
    if kind.__module__.startswith("torch") and not hasattr(kind, "_make"):  # a Size, or what `topk` returns
        return kind(items)
    result = tuple.__new__(kind, items)
    getattr(result, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return result


def _copy_with(original: Any, items: list[Any]) -> Any:
    """Deep-copy `original` with `items` for its children. Its own `__deepcopy__` repairs links among its parts."""
    replaced = zip((children(original) or {}).values(), items, strict=True)
    return copy.deepcopy(original, {id(old): new for old, new in replaced})


def _rebuild_mapping(original: Mapping[Any, Any], items: list[Any]) -> Any:
    """Copy deeply, as a shallow copy would share the original's store. A lazily computed mapping becomes a dict."""
    with contextlib.suppress(Exception):
        if all(original[key] is value for key, value in list(original.items())):
            result, new = _copy_with(original, items), set(map(id, items))
            if all(id(value) in new for value in result.values()):
                return result
    return dict(zip(original, items, strict=True))


def map_values(function: Callable[[Any], Any], mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return `mapping` with `function` applied to each value. A subclass of dict or UserDict keeps its type."""
    return rebuild(mapping, [function(value) for value in mapping.values()])


def map_leaves(function: Callable[[Any], Any], value: Any, whole: Callable[[Any], bool] | None = None) -> Any:
    """Return `value` with `function` applied to each leaf. A container for which `whole` is true is a leaf."""
    if type(value) is list:
        return [map_leaves(function, item, whole) for item in value]
    if (items := children(value)) is None or (whole and whole(value)):
        return function(value)
    return rebuild(value, [map_leaves(function, item, whole) for item in items.values()])


def leaves(value: Any, whole: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the leaves of a nested value, in the order in which `map_leaves` visits them."""
    if (items := children(value)) is None or (whole and whole(value)):
        return [value]
    return [leaf for item in items.values() for leaf in leaves(item, whole)]


def is_simple(value: Any, most_items: float = math.inf) -> bool:
    """Return whether `value` is only numbers, strings and None, in plain containers of up to `most_items`."""
    if type(value) in (list, tuple, set, dict, collections.deque):
        items = value.items() if type(value) is dict else value
        return len(value) <= most_items and all(is_simple(item, most_items) for item in items)
    return type(value) in (type(None), bool, int, float, str) or issubclass(type(value), (np.number, np.bool_))
