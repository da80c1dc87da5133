"""Correcting the gradient of torch's batch norm on CPUs.

An axis of length 1 may have any stride. torch takes such a tensor for row order when it picks a kernel, and for
channels_last inside that kernel, so the gradient is wrong. `norm(x).flatten(2).transpose(1, 2)` meets this at one row.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_libraries: list[torch.library.Library] = []  # at most one: older torch refuses a second kernel


def _unambiguous(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor`, or a copy of it if its strides could be misread."""
    if 1 in tensor.shape and (order := _CHANNELS_LAST.get(tensor.ndim)) and not tensor.is_contiguous():
        return tensor.to(memory_format=order) if tensor.is_contiguous(memory_format=order) else tensor
    return tensor


def _backward(gradient: torch.Tensor, inputs: torch.Tensor, *rest: Any) -> Any:
    # This operator leads to the same kernel. Its last argument is cuDNN's workspace.
    return torch.ops.aten.batch_norm_backward.default(_unambiguous(gradient), _unambiguous(inputs), *rest, None)


@contextlib.contextmanager
def corrected_backward() -> Iterator[None]:
    """Wrap torch's kernel within the block, which leaves the model alone and covers functional calls too."""
    if _libraries:  # a callback has launched a run within a run
        yield
        return
    _libraries.append(torch.library.Library("aten", "IMPL"))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")  # as older torch says
            _libraries[0].impl("aten::native_batch_norm_backward", _backward, "CPU")
        yield
    finally:
        _libraries.clear()  # which puts torch's own kernel back
