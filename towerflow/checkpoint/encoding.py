"""Turning state into what `torch.load(weights_only=True)` opens, and back."""

import collections
import contextlib
import contextvars
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from towerflow.errors import CheckpointError
from towerflow.torch_utils.lazy import Lazy

_TAG = "__towerflow__"
_AS_IS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_HUGE = 2**2000  # torch's safe unpickler reads integers of up to 255 bytes


_keeps_lazy = contextvars.ContextVar("keeps_lazy", default=False)


@contextlib.contextmanager
def keeping_lazy() -> Iterator[None]:
    """Within the block, `encode`, `plain` and `decode` leave lazy tensors as they are, for the caller to deal with."""
    token = _keeps_lazy.set(True)
    try:
        yield
    finally:
        _keeps_lazy.reset(token)


def encode(value: Any, where: str) -> Any:
    """Return a deep copy in which types that torch refuses are tagged for `decode`. `where` names it in errors."""
    return _Encoder(tagged=True).visit(value, where)


def plain(value: Any, where: str) -> Any:
    """Return a deep copy of `value` without tags, for the parts of a checkpoint that other programs read."""
    return _Encoder(tagged=False).visit(value, where)


class _Encoder:
    """Makes one deep copy on the CPU, with or without tags."""

    def __init__(self, tagged: bool) -> None:
        self._tagged = tagged
        self._copies: dict[Any, torch.Tensor] = {}

    def _tag(self, kind: str, value: Any, **more: Any) -> Any:
        return {_TAG: kind, "value": value, **more} if self._tagged else value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Lazy):
            place = tensor.source, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
            if self._tagged or place not in self._copies:
                self._copies[place] = tensor if _keeps_lazy.get() else tensor.fetch().cpu().contiguous()
            return self._copies[place]
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            return tensor.detach().to("cpu", copy=True)
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if self._tagged or key not in self._copies:  # tied weights are stored once
            self._copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return self._copies[key]

    def visit(self, value: Any, where: str) -> Any:
        """Return the copy of `value`, or raise a CheckpointError that names it as `where`."""
        if type(value) is int and abs(value) >= _HUGE:
            return self._tag("int", hex(value))
        if type(value) in _AS_IS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, bytes):
            return self._tag("bytes", value.decode("latin-1"))
        if isinstance(value, (np.ndarray, np.generic)):
            return self._numpy(value, where)
        if isinstance(value, pathlib.PurePath):
            return self._tag("path", str(value))
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
            items = [self.visit(item, f"{where}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return self._tag("deque", items, maxlen=value.maxlen)
            if isinstance(value, (set, frozenset)):
                return self._tag("set", items)
            return items if isinstance(value, list) else tuple(items)
        raise CheckpointError(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold without running code when it "
            "is loaded. Use tensors, arrays, numbers, strings, and lists or dicts of them."
        )

    def _numpy(self, value: np.ndarray | np.generic, where: str) -> Any:
        scalar = isinstance(value, np.generic)
        if not self._tagged:
            return self.visit(value.item(), where) if scalar else torch.tensor(value.copy())
        if value.dtype.hasobject or value.dtype.names:
            return self.visit(value.tolist(), where)
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return self._tag("numpy", raw, dtype=value.dtype.str, shape=value.shape, scalar=scalar)

    def _mapping(self, value: Mapping[Any, Any], where: str) -> Any:
        pairs = [(self.visit(k, f"A key of {where}"), self.visit(v, f"{where}[{k!r}]")) for k, v in value.items()]
        factory = getattr(value, "default_factory", None)
        if self._tagged and factory in _FACTORIES.values():
            return self._tag("dict", pairs, factory=factory.__name__)  # type: ignore[union-attr]
        if self._tagged and any(type(key) not in _AS_IS for key in value):
            return self._tag("dict", pairs, factory=None)
        kind: Any = type(value) if type(value) in (collections.OrderedDict, collections.Counter) else dict
        result = kind(dict(pairs))
        if hasattr(value, "_metadata"):  # the modules' versions, in a state_dict
            result._metadata = self.visit(value._metadata, where)
        return result


_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def decode(value: Any) -> Any:
    """Return the value that `encode` was given. It shares nothing with `value`, which can be decoded again."""
    if isinstance(value, dict) and _TAG in value:
        return _untag(value[_TAG], decode(value["value"]), value)
    if isinstance(value, dict):
        result = value.copy()
        for key, item in value.items():
            result[key] = decode(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(decode(item) for item in value)
    is_kept = isinstance(value, Lazy) and _keeps_lazy.get()
    return value.clone() if isinstance(value, torch.Tensor) and not is_kept else value


def _untag(kind: str, value: Any, details: dict[str, Any]) -> Any:
    if kind == "numpy":
        array = np.ndarray(details["shape"], details["dtype"], value.numpy())
        return array[()] if details["scalar"] else array
    if kind == "deque":
        return collections.deque(value, details["maxlen"])
    if kind == "dict":
        return collections.defaultdict(_FACTORIES[details["factory"]], value) if details["factory"] else dict(value)
    if kind == "int":
        return int(value, 16)
    if kind == "bytes":
        return value.encode("latin-1")
    return {"set": set, "path": pathlib.Path}[kind](value)
