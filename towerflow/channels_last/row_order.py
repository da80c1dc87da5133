"""Letting a user's callback treat weights and activations in channels_last as it would in row order.

There, `view(-1)` works, and `flatten()` gives a view, so that writing to the result changes the weight. In
channels_last the first fails and the second quietly makes a copy.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from towerflow.torch_utils import tensors

_GIVE_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}


def _is_channels_last(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or not tensors.is_strided(tensor):
        return False
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


class AsInRowOrder(TorchFunctionMode):
    """A mode in which views of channels_last tensors with these `shapes` (weights, masks, gradients) still work."""

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes
        self._sources: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()  # by copy's storage

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := getattr(function, "__name__", "")) in _GIVE_VIEWS and args and _is_channels_last(args[0]):
            if args[0].shape in self._shapes:
                return self._as_view(function, args[0], args[1:], kwargs)
            if name in ("view", "view_as"):  # of an activation, say
                with contextlib.suppress(RuntimeError):
                    return function(*args, **kwargs)
                return self._as_view(function, args[0], args[1:], kwargs)
        if not self._sources:
            return function(*args, **kwargs)
        for source, copy in self._copies_among((*args, *kwargs.values())):
            copy.copy_(source)  # it may have changed since it was copied
        result = function(*args, **kwargs)
        for source, copy in self._copies_among(tensors.written_by(function, args, kwargs)):
            source.copy_(copy)
        return result

    def _copies_among(self, values: Iterable[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the source and the whole copy for each of `values` that is a view of such a copy."""
        for value in values:
            storage = value.untyped_storage() if isinstance(value, torch.Tensor) and tensors.is_strided(value) else None
            if storage is not None and (source := self._sources.get(storage)) is not None:
                yield source, tensors.view_of(storage, source.dtype, 0, [source.numel()], [1]).view(source.shape)

    def _as_view(self, function: Any, tensor: torch.Tensor, args: Any, kwargs: Any) -> Any:
        copy = tensor.contiguous()
        result = function(copy, *args, **kwargs)
        if result.untyped_storage() is copy.untyped_storage():
            self._sources[copy.untyped_storage()] = tensor.data
        return result
