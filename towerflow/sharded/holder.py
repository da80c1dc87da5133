"""The modules that `fully_shard` is applied to.

A `Holder` has a flat stand-in for each parameter of one unit. `fully_shard` gathers and frees those, and reduces their
gradients. While they are whole, the holder puts views of them into the user's modules, which thus keep their classes,
their hooks and, between calls, their own parameters.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from towerflow.forward_state import data_uses
from towerflow.sharded.comm import ShardComm
from towerflow.torch_utils import private_torch, tensors

_C: Any = torch._C
_DATA: Any = torch.Tensor.data  # which `data_uses` does not hear
_OF_LAZY = ("source", "_own_class", "_is_param")
_FREED = (
    "A sharded weight, or a view of one, was kept beyond the call of its unit, where its memory is freed. "
    "Keep a clone() of it."
)


class Weight:
    """One parameter of the model. `lazy` is the user's object, and `whole` takes its places while it is gathered."""

    def __init__(self, number: int, lazy: nn.Parameter, length: int, on_gradient: Callable[..., None]) -> None:
        self.number, self.lazy, self._on_gradient = number, lazy, on_gradient
        self.length = length  # of the stand-in, padding included
        self.places: list[tuple[nn.Module, str]] = []
        self.sharded: Any = None  # the stand-in, as `fully_shard` keeps it
        self.flat: Any = None  # the stand-in as it is gathered; in between, its memory is freed
        self.whole: Any = None
        self.is_placed = self.has_gradient = False
        self.written: torch.Tensor | None = None  # what the running tower has made of it
        self._before: torch.Tensor | None = None
        self._hook: Any = None
        self._version, self._listener = 0, self._note_values

    def _view(self) -> torch.Tensor:
        return _DATA.__get__(self.flat)[: self.lazy.numel()].view(self.lazy.shape)

    def place(self, flat: torch.Tensor) -> None:
        """Give the user's modules the values that have been gathered in `flat`."""
        self.flat = flat
        if self.whole is None:
            self.whole = nn.Parameter(self._view(), flat.requires_grad)
            vars(self.whole).update({k: v for k, v in vars(self.lazy).items() if k not in _OF_LAZY})
            data_uses.listen(self.whole, self._listener)
            if flat.requires_grad:
                hook = private_torch.EngineHook(self._on_gradient, self)
                self._hook = self.whole.register_post_accumulate_grad_hook(hook)
        elif self.whole.data_ptr() != flat.data_ptr():
            _DATA.__set__(self.whole, self._view())
        if self.written is not None:
            self._view().copy_(self.written)
        self.whole.requires_grad_(self.lazy.requires_grad)
        self.is_placed, self._version = True, self.whole._version
        self._swap(self.lazy, self.whole)

    def withdraw(self) -> None:
        """Put the user's own parameter back."""
        if self.is_placed:
            self.is_placed = False
            self.lazy.requires_grad_(self.whole.requires_grad)
            self._swap(self.whole, self.lazy)

    def guard(self, is_on: bool) -> None:
        """Have any use of the freed memory raise an error, where torch would crash. It must be off for a gather."""
        if self.flat is not None and not self.is_placed:
            storage = self.flat.untyped_storage()._cdata
            _C._set_storage_data_ptr_access_error_msg(
                storage, _FREED
            ) if is_on else _C._clear_storage_data_ptr_access_error_msg(storage)

    def _swap(self, old: torch.Tensor, new: Any) -> None:
        for module, name in self.places:
            if module._parameters.get(name) is old:  # and not another, as in `functional_call`
                module._parameters[name] = new
                if isinstance(module, nn.RNNBase) and name in module._flat_weights_names:
                    index = module._flat_weights_names.index(name)
                    module._flat_weights[index], module._flat_weight_refs[index] = new, weakref.ref(new)

    def _note_values(self) -> None:
        if self._before is None and self.is_placed:
            self._before = self.whole.detach().clone()

    def look_for_write(self) -> None:
        """Keep what `forward` has written to the gathered copy, which is about to be freed."""
        if not self.flat.untyped_storage().resizable():
            raise ValueError("forward calls numpy() on a sharded weight, which pins its memory. Call clone() first.")
        before, self._before = self._before, None
        if self.whole._version != self._version or (before is not None and not tensors.same_values(before, self.whole)):
            if self.whole.shape != self.lazy.shape:
                raise ValueError("forward resizes a parameter, which is sharded. Give it its shape before the launch.")
            self.written, self._version = self.whole.detach().clone(), self.whole._version

    def close(self) -> None:
        """Free the memory now. The garbage collector cannot see the cycle through the hook."""
        if self._hook:
            self._hook.remove()
        if self.sharded is not None:
            self.sharded.grad, storage = None, self.sharded._local_tensor.untyped_storage()
            if storage.resizable():
                storage.resize_(0)

    def write(self, values: torch.Tensor) -> None:
        """Change the weight for the rest of the running tower."""
        self.written = values
        if self.is_placed:
            _DATA.__get__(self.whole).copy_(values)


class Holder(nn.Module):
    """Holds `weights` of one type. It becomes an `FSDPModule`."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__()
        self.weights = {str(weight.number): weight for weight in weights}
        for name, weight in self.weights.items():
            flat = torch.empty(weight.length, dtype=weight.lazy.dtype, device="meta")
            self._parameters[name] = nn.Parameter(flat, flat.is_floating_point() or flat.is_complex())

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` assigns a parameter whenever it has gathered it, and before it frees it."""
        if name not in vars(self).get("weights", ()):
            return super().__setattr__(name, value)
        self._parameters[name] = value
        with torch._C.DisableTorchFunctionSubclass():  # or each look at a lazy tensor would run Python
            self.weights[name].withdraw() if isinstance(value, DTensor) else self.weights[name].place(value)

    def forward(self, job: Callable[[Any], Any], watched: Any) -> Any:
        """Return `job(watched)`. `fully_shard` hooks backward to the tensors in `watched` and in the result."""
        return job(watched)


class Collective:
    """A holder's gather or reduction, in the form that `fully_shard` takes in place of its own."""

    def __init__(self, comm: ShardComm, kind: str, weights: Sequence[Weight]) -> None:
        self._comm, self._kind, self._weights = comm, kind, weights

    def _taking_part(self) -> list[Weight]:
        """A reduction leaves out the parameters without a gradient."""
        return [weight for weight in self._weights if self._kind == "gather" or weight.has_gradient]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return a tensor for the collective. The smaller of a reduction's two lives on, as the gradients' pieces."""
        if self._comm.control.size > 1 and size[0] == sum(weight.length for weight in self._taking_part()):
            return self._comm.buffer(size[0], dtype)
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        weights, run = self._taking_part(), self._comm.gather_pieces
        if self._kind == "reduce":
            run = self._comm.reduce_pieces  # type: ignore[assignment]
            for weight in weights:
                weight.has_gradient = False
        request = self._kind, tuple(("weight", weight.number) for weight in weights)
        self._comm.request(request, functools.partial(run, output_tensor, input_tensor))
