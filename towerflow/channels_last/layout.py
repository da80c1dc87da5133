"""Putting a model's convolutions in channels_last, sparing the layers that torch gets wrong in it, and undoing both."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from towerflow.torch_utils import model_tensors, tensors
from towerflow.torch_utils.moving import move

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
_INSTANCE_NORMS = (nn.InstanceNorm2d, nn.InstanceNorm3d)
# AVX-512's. The rule is the same on every processor, so that a run makes the same choice on all.
_WIDEST_VECTOR = 16
_GIVE_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}
NARROW_CONVOLUTION = f"a strided 1x1 convolution of under {_WIDEST_VECTOR} channels, which oneDNN corrupts in it"
INSTANCE_NORM = "an instance norm, whose gradient torch gets wrong in it for a single row"
Strides = list[tuple[torch.Tensor, tuple[int, ...]]]
_META = torch.device("meta")


def has_convolutions(model: nn.Module) -> bool:
    """Return whether the model has a 2-D convolution, without which channels_last gains nothing."""
    return any(isinstance(module, _CONVOLUTIONS) for module in model.modules())


def is_narrow_convolution(kernel: Sequence[int], stride: int | Sequence[int], input_channels: int) -> bool:
    """Return whether oneDNN overruns its buffers, or races, when such a convolution runs in channels_last."""
    strides = stride if isinstance(stride, Sequence) else [stride]
    return tuple(kernel) == (1, 1) and max(strides, default=1) > 1 and input_channels < _WIDEST_VECTOR


def _hazard_of(module: nn.Module) -> str | None:
    if isinstance(module, _CONVOLUTIONS):
        channels = module.out_channels if module.transposed else module.in_channels
        is_narrow = is_narrow_convolution(module.kernel_size, module.stride, channels // module.groups)
        return NARROW_CONVOLUTION if is_narrow else None
    return INSTANCE_NORM if isinstance(module, _INSTANCE_NORMS) else None


def known_hazard(model: nn.Module) -> str | None:
    """Return why channels_last is unsafe for one of the model's layers, or None if only a trial could tell."""
    for name, module in model.named_modules():
        if hazard := _hazard_of(module):
            return f"{name or 'the model'} is {hazard}"
        if isinstance(module, torch.jit.ScriptModule):
            return f"{name or 'the model'} is TorchScript, whose layers cannot be checked"
    return None


def _weights(model: nn.Module, hazardous: bool) -> dict[str, nn.Parameter]:
    convolutions = (m for m in model.modules() if isinstance(m, _CONVOLUTIONS) and bool(_hazard_of(m)) == hazardous)
    wanted = {id(p) for module in convolutions for p in module.parameters() if p.ndim == 4 and tensors.is_dense(p)}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) in wanted}


def to_channels_last(model: nn.Module) -> tuple[Strides, list[str]]:
    """Put the convolutions' weights in channels_last. The kernels follow them, so the inputs need no change.

    Returns what `restore` takes to undo it, and the names of the weights that stay because something views them.
    """
    moved, viewed = [], []
    for name, weight in _weights(model, hazardous=False).items():
        strides, wanted = weight.stride(), torch.empty_like(weight, device="meta", memory_format=torch.channels_last)
        if strides != wanted.stride():
            if tensors.relocate(weight, tensors.restrided(weight, wanted.stride())):
                moved.append((weight, strides))
            else:
                viewed.append(name)
    return moved, viewed  # type: ignore[return-value]


def moved_shapes(model: nn.Module) -> set[torch.Size]:
    """Return the shapes of the weights that `to_channels_last` has taken out of row order."""
    return {weight.shape for weight in _weights(model, hazardous=False).values() if not weight.is_contiguous()}


def restore(moved: Strides) -> None:
    """Give the weights that `to_channels_last` has moved their old strides again."""
    for weight, strides in moved:
        weight.data = tensors.restrided(weight, strides)


def _in_row_order(tensor: torch.Tensor) -> torch.Tensor:
    """Make it contiguous. Unlike `contiguous()`, this also resets the stride of an axis of length 1."""
    return tensor.flatten().view(tensor.shape)


def _guard_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def guard(value: Any) -> Any:
        return _in_row_order(value) if isinstance(value, torch.Tensor) else value

    return tuple(map(guard, args)), {name: guard(value) for name, value in kwargs.items()}


def _guard_gradient(module: nn.Module, args: Any, output: Any) -> Any:
    """Reshape the output, so that backward hands the layer its gradient in row order."""
    is_at_risk = isinstance(output, torch.Tensor) and output.requires_grad
    return _in_row_order(output) if is_at_risk else output


def spared_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that torch gets wrong in channels_last, and that therefore always run in row order."""
    return [module for module in model.modules() if _hazard_of(module)]


def _spare_hazards(model: nn.Module, stack: contextlib.ExitStack) -> None:
    """Keep hazardous layers in row order even with channels_last off, as `forward` may permute images into it."""
    for module in spared_layers(model):
        if _hazard_of(module) == NARROW_CONVOLUTION:
            stack.enter_context(module.register_forward_pre_hook(_guard_input, with_kwargs=True))
        else:
            stack.enter_context(module.register_forward_hook(_guard_gradient))
    for weight in _weights(model, hazardous=True).values():
        weight.data = _in_row_order(weight.data)


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Run hazardous layers in row order within the block, then restore the model's device, strides and hooks."""
    strided = [p for p in model.parameters() if tensors.is_strided(p)]
    origins = [(p, p.device, p.shape, p.stride(), p.data_ptr()) for p in strided]
    devices = {parameter.device for parameter in model.parameters()}
    on_gpus = {id(tensor): tensor for tensor in model_tensors.tensors_of(model) if tensor.is_cuda}
    try:
        with contextlib.ExitStack() as stack:
            _spare_hazards(model, stack)
            yield
    finally:
        for parameter in model.parameters():
            parameter.grad = None
        went_elsewhere = {id(parameter) for parameter, device, *_ in origins if device not in (parameter.device, _META)}
        if len(devices) <= 1:
            move(model, next(iter(devices), torch.device("cpu")), staying=on_gpus)
        groups = model_tensors.overlapping(model_tensors.tensors_of(model)) if went_elsewhere else []
        came_back_together = went_elsewhere & {id(tensor) for group in groups for tensor in group}
        for parameter, device, shape, strides, address in origins:
            # One may be resized in training, and a sharded run gives its weights back later.
            if parameter.shape != shape or id(parameter) in came_back_together or device == _META:
                continue
            if parameter.data_ptr() != address:  # shared memory, say, which must not outlive the run
                parameter.data = tensors.restrided(parameter, strides, device)
            elif parameter.stride() != strides:
                same = tensors.same_order(parameter, torch.empty_strided(shape, strides, device="meta"))
                parameter.data = (
                    parameter.data.as_strided(shape, strides) if same else tensors.restrided(parameter, strides)
                )


def _is_channels_last(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or not tensors.is_strided(tensor):
        return False
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


class AsInRowOrder(TorchFunctionMode):
    """A mode in which views of channels_last tensors with these `shapes` (weights, masks, gradients) still work.

    A user's callback expects row order, where `view(-1)` works, and writing to the result of `flatten()` changes the
    weight. In channels_last the first fails and the second quietly makes a copy.
    """

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes
        self._sources: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()  # by copy's storage

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := getattr(function, "__name__", "")) in _GIVE_VIEWS and args and _is_channels_last(args[0]):
            if args[0].shape in self._shapes:
                return self._as_view(function, args[0], args[1:], kwargs)
            if name in ("view", "view_as"):  # of an activation, say
                with contextlib.suppress(RuntimeError):
                    return function(*args, **kwargs)
                return self._as_view(function, args[0], args[1:], kwargs)
        if not self._sources:
            return function(*args, **kwargs)
        for source, copy in self._copies_among((*args, *kwargs.values())):
            copy.copy_(source)  # it may have changed since it was copied
        result = function(*args, **kwargs)
        for source, copy in self._copies_among(tensors.written_by(function, args, kwargs)):
            source.copy_(copy)
        return result

    def _copies_among(self, values: Iterable[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield the source and the whole copy for each of `values` that is a view of such a copy."""
        for value in values:
            storage = value.untyped_storage() if isinstance(value, torch.Tensor) and tensors.is_strided(value) else None
            if storage is not None and (source := self._sources.get(storage)) is not None:
                yield source, tensors.view_of(storage, source.dtype, 0, [source.numel()], [1]).view(source.shape)

    def _as_view(self, function: Any, tensor: torch.Tensor, args: Any, kwargs: Any) -> Any:
        copy = tensor.contiguous()
        result = function(copy, *args, **kwargs)
        if result.untyped_storage() is copy.untyped_storage():
            self._sources[copy.untyped_storage()] = tensor.data
        return result
