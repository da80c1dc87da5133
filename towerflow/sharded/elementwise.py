"""Making sure that an optimizer treats each element on its own, as only then may it work on flat pieces."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import optim
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from towerflow.torch_utils import private_torch

_KNOWN = {
    getattr(optim, name)
    for name in ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")
}
_NEED_WHOLE_TENSORS = tuple(
    getattr(optim, name) for name in ("Adafactor", "Muon", "SparseAdam") if hasattr(optim, name)
)
_HARMLESS = {
    *("detach", "alias", "clone", "copy", "_to_copy", "zero", "fill", "masked_fill", "view_as_real", "view_as_complex"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "_fused_adam", "_fused_adamw", "_fused_sgd", "where"),
}
_REDUCING = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}
_ASK_FOR_SHAPE = {"shape", "size", "numel", "nelement", "dim", "ndim", "ndimension", "__len__"}


def refuse(optimizer: object, reason: str) -> NoReturn:
    """Raise the error for an optimizer that cannot be sharded."""
    hooks = isinstance(optimizer, optim.Optimizer) and private_torch.step_hooks(optimizer)
    name = type(optimizer).__name__ + (", with its step hooks," if hooks else "")
    raise ValueError(
        f"{name} needs whole tensors: {reason}. Under the sharded trainer each device updates a "
        "flat piece of each. Use an optimizer that treats every element alike, such as AdamW, SGD or Lion, with any "
        "work on whole gradients in the model's before_update(). Or use SyncMultiGPUTrainer."
    )


def check(optimizer: optim.Optimizer) -> None:
    """Raise a ValueError for an optimizer that is known not to work on pieces."""
    if isinstance(optimizer, _NEED_WHOLE_TENSORS):
        refuse(optimizer, "its update depends on their rows or columns")
    if "state" not in vars(optimizer) or any(isinstance(part, optim.Optimizer) for part in vars(optimizer).values()):
        refuse(optimizer, "it wraps another optimizer, whose state is out of reach")


def is_known(optimizer: optim.Optimizer) -> bool:
    """Return whether a step runs only torch's own element-wise code."""
    return type(optimizer) in _KNOWN and not private_torch.step_hooks(optimizer)


@contextlib.contextmanager
def watched(optimizer: optim.Optimizer) -> Iterator[None]:
    """Raise within the block, before it has any effect, for an operation whose result would depend on the pieces."""

    class Shapes(TorchFunctionMode):
        """Sees what never reaches the dispatcher."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
            if name in _ASK_FOR_SHAPE and args[0].ndim:
                refuse(optimizer, f"its step asks for their {name}")
            return function(*args, **(kwargs or {}))

    class Operations(TorchDispatchMode):
        """Sees each kernel."""

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = function.overloadpacket.__name__.removesuffix("_")
            is_for_each = name.startswith("_foreach_") and name not in _REDUCING
            if not (torch.Tag.pointwise in function.tags or is_for_each or name in _HARMLESS):
                with torch._C.DisableTorchFunction():
                    if any(isinstance(leaf, torch.Tensor) and leaf.ndim for leaf in tree_leaves((args, kwargs))):
                        refuse(optimizer, f"its step calls {name}")
            return function(*args, **(kwargs or {}))

    with Shapes(), Operations():
        yield
