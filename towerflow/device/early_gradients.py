"""Handing each gradient on as soon as backward has made it, so that a tower's whole gradient is never in memory.

That is done only where nothing but torch's own operations run in backward. Python code there could read `.grad`, or
add to it a second time, as re-entrant checkpointing does. Without it the results are the same, and need more memory.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from towerflow.torch_utils import model_tensors, private_torch
from towerflow.utils import linux

Takers = Mapping[int, Callable[[], None]]  # by a parameter's id: what to call once its `.grad` is complete


class EarlyGradients:
    """Serves one tower, and is made before its forward."""

    def __init__(self, parameters: Sequence[torch.Tensor], takers: Takers) -> None:
        self._parameters, self._takers = parameters, takers
        self._hooks_so_far = RemovableHandle.next_id  # torch counts every hook that is registered, of any kind

    @contextlib.contextmanager
    def taken_from(self, loss: torch.Tensor) -> Iterator[None]:
        """Within the block, the backward from `loss` calls the takers, if that is safe."""
        thread = threading.get_ident()

        def hook_for(take: Callable[[], None]) -> Callable[..., None]:
            # Towers that run side by side, each in its thread, share these nodes.
            return lambda *_: take() if threading.get_ident() == thread else None

        with contextlib.ExitStack() as stack:
            stack.enter_context(linux.mapping_large_blocks())
            for node in self._accumulators(loss):
                if take := self._takers.get(id(node.variable)):
                    stack.enter_context(node.register_hook(hook_for(take)))
            yield

    def _accumulators(self, loss: torch.Tensor) -> list[Any]:
        """Return the nodes that write to `.grad`, or none if users' code takes part in making the gradients."""
        if RemovableHandle.next_id != self._hooks_so_far or any(p.grad is not None for p in self._parameters):
            return []
        nodes: list[Any] = list(model_tensors.graph_nodes(loss))
        leaves = [node for node in nodes if hasattr(node, "variable")]
        is_hooked = any(any(private_torch.gradient_hooks(node.variable)) for node in leaves)
        return [] if is_hooked or any(isinstance(node, BackwardCFunction) for node in nodes) else leaves
