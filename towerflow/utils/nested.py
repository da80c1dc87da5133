"""Walking values that are nested in lists, tuples and mappings."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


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
