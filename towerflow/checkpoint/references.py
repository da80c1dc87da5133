"""The placeholders in a sharded checkpoint's index, and the tensors that they stand for."""

from collections.abc import Sequence
from typing import Any

import torch

from towerflow.checkpoint import safetensors_file
from towerflow.checkpoint.tensor_bytes import OpenFile, Saved
from towerflow.torch_utils.lazy import Lazy
from towerflow.utils.nested import map_leaves

_TAG = "__towerflow_sharded__"


def reference(key: str, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
    """Return the placeholder for the tensor whose flattened values are the shares' pieces under `key`, in order."""
    return {_TAG: key, "shape": [int(size) for size in shape], "dtype": dtype}


def stored_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type of a piece in a share: its own, or bytes if safetensors lacks that."""
    return dtype if dtype in safetensors_file.TYPES else torch.uint8


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _TAG in value


def resolve(state: dict[str, Any], shares: Sequence[OpenFile]) -> dict[str, Any]:
    """Return `state` with a `Lazy` for each reference, or raise a ValueError if the pieces do not make it up."""
    headers, found = [safetensors_file.entries(share) for share in shares], {}

    def tensor_for(value: Any) -> Any:
        if not _is_reference(value):
            return value
        key, shape, dtype = identity = value[_TAG], tuple(value["shape"]), value["dtype"]
        if identity not in found:
            pieces = [header[key] for header in headers if key in header]
            try:
                if any(kind != stored_type(dtype) and extent.size for _, kind, extent in pieces):
                    raise ValueError(f"some are not of the type {dtype}")
                found[identity] = Lazy(Saved(shape, dtype, [extent for _, _, extent in pieces]))
            except ValueError as error:
                raise ValueError(f"the pieces of {key!r} do not make up that tensor: {error}") from None
        return found[identity]

    return map_leaves(tensor_for, state, whole=_is_reference)
