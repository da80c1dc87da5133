"""Showing the hooks on a parameter's gradient what a DDP rank's would see: the tower's own gradient, unweighted.

Backward starts from the tower's share of the loss, and adds to the gradients of the towers before it. A hook that
clamps or normalises would notice both.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from towerflow.torch_utils import private_torch, tensors


@contextlib.contextmanager
def unweighted(parameters: Sequence[torch.Tensor], share: float) -> Iterator[None]:
    """Hide the loss's `share` and earlier towers' gradients from the hooks on `parameters`, for one backward pass."""
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            _bracket(parameter, share, stack)
        yield


def _bracket(parameter: Any, share: float, stack: contextlib.ExitStack) -> None:
    earlier = []

    def first(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        earlier.append(parameter.grad)
        parameter.grad = None
        return gradient / share

    def last(_: torch.Tensor) -> None:
        if earlier:
            own = parameter.grad
            parameter.grad = tensors.add(earlier.pop(), None if own is None else own.mul_(share))

    stack.enter_context(parameter.register_hook(first))
    stack.enter_context(parameter.register_post_accumulate_grad_hook(last))
    private_torch.order_gradient_hooks(parameter, first)
