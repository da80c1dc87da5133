"""ModelDesc, which tells a trainer a model's loss and optimizer, and helpers that track a model's attributes."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from towerflow.dataflow.datapoints import fingerprint
from towerflow.dataflow.rows import count_rows
from towerflow.torch_utils import tensors
from towerflow.utils.nested import is_simple

Optimizers = torch.optim.Optimizer | dict[str, torch.optim.Optimizer]
Attributes = dict[tuple[str, str], Any]  # by the module's name and the attribute's
_Function = Callable[..., Any]
_MODULE_MACHINERY = vars(torch.nn.Module()).keys() - {"training"}


class ModelDesc(torch.nn.Module):
    """A module whose `forward` takes a datapoint's components and returns the loss.

    It may instead return a dict with "loss" and other named values, which callbacks can fetch.
    """

    def optimizer(self) -> Optimizers:
        """Return a new optimizer, or a dict of them, which all step on the one loss. Each device calls it once."""
        raise NotImplementedError(
            f"{type(self).__name__} must define optimizer(), returning for example "
            "torch.optim.SGD(self.parameters(), lr=0.1)."
        )

    def batch_weight(self, *args: Any, **kwargs: Any) -> float:
        """Return a batch's weight in the mean over towers. It takes `forward`'s arguments, still on the CPU."""
        if args and type(first := args[0]) is torch.Tensor and not first.is_nested and first.ndim and first.shape[0]:
            return first.shape[0]  # as `count_rows` would find, in a fifth of the time
        return count_rows([*args, *kwargs.values()])

    def before_update(self) -> None:
        """Override this to act on the combined gradients in `.grad`. It runs once an update, before clipping."""

    def _input_signature(self) -> inspect.Signature:
        return inspect.signature(self.forward)

    @staticmethod
    def wrap(
        module: torch.nn.Module,
        loss: Callable[..., Any],
        optimizer: Callable[[Iterator[torch.nn.Parameter]], Optimizers] | None = None,
        batch_weight: Callable[..., float] | None = None,
    ) -> "ModelDesc":
        """Return a ModelDesc that trains an unchanged `module`.

        `loss(module, *inputs)` returns what `forward` would, `optimizer(parameters)` builds the
        optimizer, and `batch_weight(*inputs)` weighs a batch. The weights keep their names.
        A model that is only evaluated needs no `optimizer`.
        """
        return _Wrapped(module, loss, optimizer, batch_weight)


class _Wrapped(ModelDesc):
    """The result of `ModelDesc.wrap`. It shows the wrapped module's names, weights and attributes as its own."""

    module: torch.nn.Module

    def __init__(
        self, module: torch.nn.Module, loss: _Function, optimizer: _Function | None, batch_weight: _Function | None
    ) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"ModelDesc.wrap takes a torch.nn.Module, not {type(module).__name__}.")
        if not callable(loss) or not (optimizer is None or callable(optimizer)):
            raise TypeError(
                "ModelDesc.wrap takes functions: loss=lambda module, x, y: ..., and "
                "optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )
        self._functions: dict[str, Any] = {"loss": loss, "optimizer": optimizer, "batch_weight": batch_weight}
        self._modules["module"] = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the result of the user's loss function for the module and these inputs."""
        return self._functions["loss"](self._modules["module"], *args, **kwargs)

    def optimizer(self) -> Optimizers:
        """Return the result of the user's optimizer function for the module's parameters."""
        if self._functions["optimizer"] is None:
            raise TypeError("To train, give ModelDesc.wrap optimizer=lambda parameters: torch.optim.SGD(parameters).")
        return self._functions["optimizer"](self.module.parameters())

    def batch_weight(self, *args: Any, **kwargs: Any) -> float:
        """Return the batch's weight by the user's function, or else its number of rows."""
        return (self._functions["batch_weight"] or super().batch_weight)(*args, **kwargs)

    def _input_signature(self) -> inspect.Signature:
        signature = inspect.signature(self._functions["loss"])
        parameters = list(signature.parameters.values())
        takes_module_alone = parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
        return signature.replace(parameters=parameters[1:]) if takes_module_alone else signature

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped module's `named_modules`, which leaves this wrapper out."""
        return self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped module's `state_dict`, whose names have no prefix."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load a `state_dict` into the wrapped module, and return its result."""
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Add the prefix `module.`, as torch loads by the children's true names when this is in another module."""
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}module.{key.removeprefix(prefix)}": value for key, value in own.items()})

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("module")
        if module is None or name.startswith("__"):
            return super().__getattr__(name)
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        module = vars(self).get("_modules", {}).get("module")
        if module is None or name in vars(self) or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(module, name, value)


def input_signature(model: ModelDesc) -> inspect.Signature:
    """Return the signature whose parameters are the model's inputs: that of `forward`, or of a wrapped loss."""
    return model._input_signature()


def users_forward(model: ModelDesc) -> Callable[..., Any]:
    """Return the first of the user's functions that a tower calls: `forward`, or the loss of `ModelDesc.wrap`."""
    return model._functions["loss"] if isinstance(model, _Wrapped) else model.forward


def all_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return `model.modules()`, and also the wrapper of `ModelDesc.wrap`, which that leaves out."""
    return list({id(module): module for module in (model, *model.modules())}.values())


def register_with_transformers(model: torch.nn.Module) -> None:
    """Do for an unpickled Hugging Face model what its constructor has done, or it would return no hidden states."""
    if (registry := getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)) is not None:
        for module in (module for module in model.modules() if hasattr(type(module), "_can_record_outputs")):
            dict.setdefault(registry, str(type(module)), module._can_record_outputs)


def overrides_before_update(model: ModelDesc) -> bool:
    """Return whether the model has a `before_update` of its own."""
    return getattr(model.before_update, "__func__", None) is not ModelDesc.before_update


def plain_attributes(model: torch.nn.Module) -> Attributes:
    """Return the modules' modes, numbers, strings, containers of those, and arrays outside the `state_dict`."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_MACHINERY and (is_simple(value) or _is_plain_array(value))
    }


def _is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray or (type(value) is torch.Tensor and not value.requires_grad and not value.is_meta)


def copy_attributes(attributes: Attributes) -> Attributes:
    """Return a deep copy. Tensors are cloned, as deepcopy refuses some sparse ones and copies a view's storage."""
    return {key: v.clone() if isinstance(v, torch.Tensor) else copy.deepcopy(v) for key, v in attributes.items()}


def changed_attributes(before: Attributes, now: Attributes) -> Attributes:
    """Return the attributes in `now` that are new or have another value than in `before`."""

    def differ(one: Any, other: Any) -> bool:
        if type(one) is not type(other):
            return True
        if isinstance(one, torch.Tensor):
            return not tensors.same_values(one, other)
        if isinstance(one, np.ndarray):
            return (one.shape, fingerprint(one)) != (other.shape, fingerprint(other))
        return one != other

    return {key: value for key, value in now.items() if key not in before or differ(before[key], value)}
