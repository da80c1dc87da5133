"""Argument checks whose messages name the fix. Most take the argument's `name`, for the message, and its `value`."""

import collections
import difflib
import importlib
import numbers
import types
from collections.abc import Iterable
from typing import Any


def shorten(text: str, most: int = 200) -> str:
    """Return `text`, cut to `most` characters with an ellipsis if it is longer."""
    return text if len(text) <= most else f"{text[: most - 3]}..."


def quote(value: Any, most: int = 200) -> str:
    """Return the repr of a user's value for a message, cut to `most` characters."""
    return shorten(repr(value[:most] if isinstance(value, (str, bytes)) else value), most)


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise a ValueError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {quote(value)}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise a ValueError unless it is a number above 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a number above 0, not {quote(value)}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """Return `value` as a float, or raise a ValueError unless it is at least 0 and below 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {quote(value)}.")
    return float(value)


def function(name: str, value: Any) -> Any:
    """Return `value`, or raise a TypeError unless it is callable."""
    if not callable(value):
        fix = "Pass it without calling it, or use a lambda."
        raise TypeError(f"{name} must be a function, not {quote(value, 60)}. {fix}")
    return value


def bounds(name: str, value: Any) -> tuple[float, float]:
    """Return `value` as a lower and an upper bound, or raise a ValueError unless it is two numbers."""
    try:
        least, most = map(float, value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be two numbers, the least and the most, not {quote(value)}.") from None
    return least, most


def one_of(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise a ValueError unless `value` is among `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {quote(value)}.")


def instance(name: str, value: Any, kind: type | types.UnionType, maker: str) -> None:
    """Raise a TypeError unless `value` is a `kind`. `maker` tells the user how to make one."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be made by {maker}, not be {quote(value, 60)}.")


def names(name: str, value: Any) -> list[str]:
    """Return one name or several as a list, or raise a TypeError unless all are strings."""
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in listed):
        raise TypeError(f"{name} must be a name or a list of names, not {quote(value, 60)}.")
    return listed


def repeated(items: Iterable[Any]) -> list[Any]:
    """Return the items that occur more than once."""
    return [item for item, count in collections.Counter(items).items() if count > 1]


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown `name`: the closest of the `known` names, and a list of them."""
    names = sorted(set(known))
    close = difflib.get_close_matches(shorten(str(name)), names, n=1)
    return (f"Did you mean {quote(close[0])}? " if close else "") + f"Use one of: {abridge(names, 20)}."


def abridge(names: Iterable[str], most: int = 5) -> str:
    """Return the first `most` names joined by commas, with a count of the rest."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(shorten, listed[:most])) + more


def import_extra(module: str, package: str) -> Any:
    """Import and return the optional `module`, or raise an ImportError that says to install `package`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This needs {module}. Install it with: pip install {package}") from error
