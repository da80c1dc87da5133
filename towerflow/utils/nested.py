"""Walking values that are nested in lists, tuples and mappings."""

import collections
import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np


def map_values(function: Callable[[Any], Any], mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Like a dict comprehension, but a subclass of dict or UserDict keeps its type."""
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return {key: function(value) for key, value in mapping.items()}
    result = copy.copy(mapping)
    for key, value in mapping.items():
        result[key] = function(value)
    return result


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return same_sequence(value, [map_leaves(function, item) for item in value])
    if isinstance(value, Mapping):
        return map_values(lambda item: map_leaves(function, item), value)
    return function(value)


def same_sequence(original: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    if isinstance(original, list):
        return items
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def is_simple(value: Any, most_items: float = math.inf) -> bool:
    """Whether it is only numbers, strings and None, perhaps in plain containers."""
    if type(value) in (list, tuple, set, dict, collections.deque):
        items = value.items() if type(value) is dict else value
        return len(value) <= most_items and all(is_simple(item, most_items) for item in items)
    return type(value) in (type(None), bool, int, float, str) or issubclass(type(value), (np.number, np.bool_))
