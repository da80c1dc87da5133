"""Hearing of the uses of a parameter's `.data`, as a write through it leaves no trace in the parameter."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from towerflow.utils.patching import patched

_listeners: "weakref.WeakValueDictionary[int, Callable[[], None]]" = weakref.WeakValueDictionary()  # by parameter's id
_DATA: Any = torch.Tensor.data


def listen(parameter: torch.Tensor, listener: Callable[[], None]) -> None:
    """Call `listener` before each use, in place of any earlier one, for as long as the caller keeps it alive."""
    _listeners[id(parameter)] = listener


def _get(parameter: torch.Tensor) -> torch.Tensor:
    listener = _listeners.get(id(parameter))
    if listener and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch._"):  # the compiler's
        listener()
    return _DATA.__get__(parameter)


def _set(parameter: torch.Tensor, value: torch.Tensor) -> None:
    _get(parameter)
    _DATA.__set__(parameter, value)


def heard() -> contextlib.AbstractContextManager[None]:
    """Return the context within which the listeners are called."""
    return patched(torch.nn.Parameter, "data", property(_get, _set))
