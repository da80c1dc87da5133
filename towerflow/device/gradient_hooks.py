"""Showing the hooks on a parameter's gradient what a DDP rank's would see: the tower's own gradient, unweighted.

Backward starts from the tower's share of the loss, and adds to the gradients of the towers before it. A hook that
clamps or normalises would notice both.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from towerflow.ranks.lockstep import here
from towerflow.torch_utils import private_torch, tensors


@contextlib.contextmanager
def unweighted(parameters: Sequence[torch.Tensor], share: float) -> Iterator[None]:
    """Hide the loss's `share` and earlier towers' gradients from the hooks on `parameters`, for one backward pass."""
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            _bracket(parameter, share, stack)
        yield


def _bracket(parameter: Any, share: float, stack: contextlib.ExitStack) -> None:
    earlier, rank = [], here.rank  # towers that run side by side have their brackets on at once

    def first(gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None or here.rank != rank else gradient / share

    def set_aside(gradient: torch.Tensor | None) -> None:
        if gradient is not None and here.rank == rank:
            earlier.append(parameter.grad)
            parameter.grad = None

    def last(_: torch.Tensor) -> None:
        if earlier:
            own = parameter.grad
            parameter.grad = tensors.add(earlier.pop(), None if own is None else own.mul_(share))

    stack.enter_context(parameter.register_hook(opening := private_torch.Bracket(first)))
    stack.enter_context(parameter.register_hook(private_torch.Bracket(set_aside)))
    stack.enter_context(parameter.register_post_accumulate_grad_hook(private_torch.Bracket(last)))
    private_torch.order_gradient_hooks(parameter, opening)
