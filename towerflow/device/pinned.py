"""Pinned memory that a data process's arrays are received into, so that a GPU can take them without another copy."""

import weakref
from typing import Any

import numpy as np
import torch

from towerflow.torch_utils import tensors

_received: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # storages, by address


def allocate_pinned(device: torch.device, size: int) -> np.ndarray:
    """An array of `size` bytes, for any thread."""
    with torch.cuda.device(device):  # a new thread would pin memory through GPU 0
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    _received[buffer.data_ptr()] = buffer.untyped_storage()
    return buffer.numpy()


def as_received(tensor: torch.Tensor) -> torch.Tensor | None:
    """The same values as a view of their pinned storage, or None if they do not lie in one piece in such memory.

    torch knows an upload's memory by its storage, and reuses it only once the upload is over.
    """
    address = tensor.data_ptr()
    for reference in _received.valuerefs() if tensor.is_contiguous() and not any(tensors.signs_of(tensor)) else ():
        if (storage := reference()) is not None and 0 <= (start := address - storage.data_ptr()) < storage.nbytes():
            offset, rest = divmod(start, tensor.element_size())
            strides = torch.empty(tensor.shape, device="meta").stride()
            return None if rest else tensors.view_of(storage, tensor.dtype, offset, tensor.shape, strides)
    return None
