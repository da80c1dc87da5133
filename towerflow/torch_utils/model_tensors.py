"""Copying and loading a model whose tensors are strided, sparse, non-leaf, or views of each other.

torch's own pickling and deepcopy refuse some of these, and quietly separate those that share memory.
"""

import collections
import contextlib
import copy
import itertools
import mmap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import Module, Parameter

from towerflow.torch_utils import private_torch, tensors

Model = TypeVar("Model", bound=Module)
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]  # as `__reduce__` returns
_Kind = tuple[bool, bool, dict[str, Any]]  # whether it is a parameter, whether it requires grad, and its attributes
_Sizes = Sequence[int]
_MACHINERY = frozenset(vars(Module()))
_ATOMS = {type(None), bool, int, float, str, type, types.ModuleType, types.FunctionType}
_MOST_ITEMS = 1000  # a longer container is data
_DEEPEST = 3
_ALIGNMENT = 64  # it selects kernels, so a copy keeps it


def tensors_of(model: Module) -> list[torch.Tensor]:
    """Return the parameters, then the buffers, then the tensors in attributes, containers and helper objects."""
    found = itertools.chain(model.parameters(), model.buffers(), in_attributes(model))
    return list({id(tensor): tensor for tensor in found}.values())


def in_attributes(model: Module) -> list[torch.Tensor]:
    """Return the tensors in attributes, containers and helper objects, each as often as it is there."""
    found = map(tensor_behind, _in_attributes(model, (torch.Tensor, np.ndarray)))
    return [tensor for tensor in found if tensor is not None]


def tensor_behind(value: Any) -> torch.Tensor | None:
    """Return `value` if it is a tensor, the tensor whose `numpy()` it views if it is an array, or else None."""
    base = _base_of(value)
    return base if issubclass(type(base), torch.Tensor) else None


def _base_of(value: Any) -> Any:
    while issubclass(type(value), np.ndarray):
        value = value.base
    return value


def _in_attributes(model: Module, kind: type | tuple[type, ...]) -> Iterator[Any]:
    values = (value for module in model.modules() for _, value in attributes_of(module))
    return (found for value in values for found in _within(value, _DEEPEST, kind))


def attributes_of(module: Module) -> list[tuple[str, Any]]:
    """Return the names and values of the module's attributes that could hold a tensor, without torch's own."""
    return [item for item in vars(module).items() if item[0] not in _MACHINERY and type(item[1]) not in _ATOMS]


def holds_tensors(value: Any) -> bool:
    """Return whether `value` is a tensor, or has one within a few levels of containers or attributes."""
    return any(True for _ in _within(value, _DEEPEST, torch.Tensor))


def _within(value: Any, depth: int, kind: type | tuple[type, ...]) -> Iterator[Any]:
    if issubclass(type(value), kind):
        yield value
    elif depth and type(value) not in _ATOMS and not issubclass(type(value), (Module, type, types.ModuleType)):
        items: Any = value
        if not issubclass(type(value), (list, tuple, collections.deque)):
            items = dict.values(value if issubclass(type(value), dict) else getattr(value, "__dict__", {}))
        for item in items if len(items) <= _MOST_ITEMS else ():
            yield from _within(item, depth - 1, kind)


def _has_memory(tensor: torch.Tensor) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not is_lazy and tensors.is_strided(tensor) and not tensor.is_meta and tensor.numel() > 0


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the offset of the tensor's first byte in its storage, and that of the byte after its last."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def overlapping(candidates: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Return the groups of two or more `candidates` that share memory, each group in the order given."""
    by_storage = collections.defaultdict(list)
    for tensor in filter(_has_memory, candidates):
        by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(tensor)
    groups: list[list[torch.Tensor]] = []
    for sharers in (sharers for sharers in by_storage.values() if len(sharers) > 1):
        runs: list[list[int]] = []
        end = 0
        for (start, stop), index in sorted((_span(tensor), index) for index, tensor in enumerate(sharers)):
            if start >= end:
                runs.append([])
            runs[-1].append(index)
            end = max(end, stop)
        groups += [[sharers[index] for index in sorted(run)] for run in runs if len(run) > 1]
    return groups


def separate_gradients(parameters: Sequence[torch.Tensor]) -> None:
    """Give each `.grad` its own memory. After `a.view(3) + b.view(3)`, two are one, which a sum would count twice."""
    dense = [g for p in parameters if type(g := p.grad) is torch.Tensor and g.layout is torch.strided]
    if len({gradient.untyped_storage().data_ptr() for gradient in dense}) < len(dense):
        shared = {id(gradient) for group in overlapping(dense) for gradient in group}
        for parameter in parameters:
            if parameter.grad is not None and id(parameter.grad) in shared:
                parameter.grad = parameter.grad.clone()


def _block_around(group: list[torch.Tensor]) -> torch.Tensor:
    """Return a view of the bytes in which these tensors of one storage lie."""
    starts, stops = zip(*map(_span, group), strict=True)
    start = min(starts) // _ALIGNMENT * _ALIGNMENT
    return tensors.view_of(group[0].untyped_storage(), torch.uint8, start, [max(stops) - start], [1])


def copy_together(group: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Return copies of the tensors of `group` on `device`, which share memory as the originals do."""
    start, block = _span(source := _block_around(group))[0], source.to(device)
    places = ((_span(t)[0] - start, t.dtype, tensors.signs_of(t), t.shape, t.stride()) for t in group)
    return [_beside(block, *place, (False, False, {})) for place in places]


def _recipes_for(model: Module, found: list[torch.Tensor]) -> dict[int, Recipe]:
    """Return, by id, how to copy each tensor in `found` that torch would refuse or would copy unfaithfully."""
    found = [tensor for tensor in found if type(tensor) in (torch.Tensor, Parameter)]
    recipes: dict[int, Recipe] = {}
    groups = {id(tensor): group for group in overlapping(found) for tensor in group}
    for tensor in found:
        kind = type(tensor) is Parameter, tensor.requires_grad, vars(tensor)
        group = groups.get(id(tensor), [tensor])
        place = tensor.dtype, tensors.signs_of(tensor)
        base = None if tensor.is_leaf else tensor._base
        if type(base) is Parameter and id(base) in groups and (base.dtype, tensors.signs_of(base)) == place:
            offset = tensor.storage_offset() - base.storage_offset()
            recipes[id(tensor)] = _differentiable_view, (base, offset, tensor.shape, tensor.stride())
        elif not tensor.is_leaf:
            recipes[id(tensor)] = _without_graph, (tensor.detach(), _depends_on(tensor, model))
        elif tensor is not group[0]:
            offset = _span(tensor)[0] - _span(group[0])[0]
            recipes[id(tensor)] = _beside, (group[0], offset, *place, tensor.shape, tensor.stride(), kind)
        elif _has_memory(tensor) and (len(group) > 1 or not tensor.is_contiguous() or vars(tensor)):
            block = _block_around(group)
            offset = _span(tensor)[0] - _span(block)[0]
            recipes[id(tensor)] = _in_copy_of, (block, offset, *place, tensor.shape, tensor.stride(), kind)
        elif tensors.is_sparse(tensor):
            recipes[id(tensor)] = _copy_of, (tensor.detach(), kind)
    for array in _in_attributes(model, np.ndarray) if groups else ():
        if (behind := tensor_behind(array)) is not None and id(behind) in groups:
            offset = array.ctypes.data - behind.data_ptr()
            recipes[id(array)] = _array_beside, (behind, offset, array.dtype, array.shape, array.strides)
    return recipes


def recipes_for_sending(model: Module) -> dict[int, Recipe]:
    """Return, by id, how to pickle the model's tensors so that they arrive as faithful copies."""
    found = tensors_of(model)
    # What arrives in a message's memory cannot be resized, as `forward` may want to do.
    plain = (t for t in found if type(t) is torch.Tensor and _has_memory(t) and t.untyped_storage().resizable())
    copies: dict[int, Recipe] = {
        id(tensor): (_copy_of, (tensor.detach(), (False, tensor.requires_grad, {}))) for tensor in plain
    }
    return {**copies, **_recipes_for(model, found)}


def _as_kind(data: torch.Tensor, kind: _Kind) -> torch.Tensor:
    is_parameter, requires_grad, attributes = kind
    tensor = Parameter(data, requires_grad) if is_parameter else data.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _copy_of(data: torch.Tensor, kind: _Kind) -> torch.Tensor:
    return _as_kind(data.clone(), kind)


def _in_copy_of(block: torch.Tensor, *place_and_kind: Any) -> torch.Tensor:
    return _beside(block.clone(), *place_and_kind)


def _beside(
    other: torch.Tensor,
    offset: int,
    dtype: torch.dtype,
    signs: tuple[bool, bool],
    shape: _Sizes,
    strides: _Sizes,
    kind: _Kind,
) -> torch.Tensor:
    """Return a view of the memory of `other` that begins `offset` bytes after its start."""
    start = (_span(other)[0] + offset) // dtype.itemsize
    view = tensors.view_of(other.untyped_storage(), dtype, start, shape, strides)
    return _as_kind(tensors.with_signs(view, *signs), kind)


def _array_beside(other: torch.Tensor, offset: int, dtype: np.dtype, shape: _Sizes, strides: _Sizes) -> np.ndarray:
    storage = other.untyped_storage()
    memory = tensors.view_of(storage, torch.uint8, 0, [storage.nbytes()], [1]).numpy()
    return np.ndarray(shape, dtype, memory, _span(other)[0] + offset, strides)


@torch.enable_grad()
def _differentiable_view(parameter: torch.Tensor, offset: int, shape: _Sizes, strides: _Sizes) -> torch.Tensor:
    return parameter.as_strided(shape, strides, int(parameter.storage_offset()) + offset)


@torch.enable_grad()
def _without_graph(data: torch.Tensor, led_to_parameters: bool) -> torch.Tensor:
    """Stand in for a non-leaf tensor. That is usually one that `forward` computes anew, as weight_norm's is."""

    def refuse(gradient: torch.Tensor) -> None:
        raise RuntimeError(
            "The loss depends on an attribute that was computed from the parameters before this step, and a copy "
            "of the model cannot follow that graph. Compute the tensor in forward, or detach() it."
        )

    leaf = data.detach().requires_grad_()
    if led_to_parameters:
        leaf.register_hook(refuse)
    return leaf.clone()


def graph_nodes(tensor: torch.Tensor) -> Iterator[torch.autograd.graph.Node]:
    """Yield each node of the autograd graph behind `tensor`, once."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def _depends_on(tensor: torch.Tensor, model: Module) -> bool:
    parameters = set(map(id, model.parameters()))
    return any(id(getattr(node, "variable", None)) in parameters for node in graph_nodes(tensor))


def copy_unusual_tensors(model: Module) -> dict[int, Any]:
    """Return a memo for `copy.deepcopy` with faithful copies of the model's tensors that it would get wrong."""
    copies: dict[int, Any] = {}
    for key, (make, (source, *details)) in _recipes_for(model, tensors_of(model)).items():
        copies[key] = make(copies.get(id(source), source), *details)  # a view comes after the tensor that it is of
    return copies


def copy_gradient_hooks(model: Module, copies: Mapping[int, Any]) -> None:
    """Register the user's hooks on each parameter's gradient on its copy too. `copies` is by the original's id."""
    for parameter in model.parameters():
        if (twin := copies.get(id(parameter), parameter)) is not parameter:
            private_torch.set_gradient_hooks(twin, private_torch.gradient_hooks(parameter))


def deep_copy(model: Model, memo: dict[int, Any] | None = None) -> Model:
    """Return `copy.deepcopy(model, memo)`, keeping strides, shared memory, gradient hooks and mapped files."""
    memo = {} if memo is None else memo
    memo.update(copy_unusual_tensors(model))
    memo.update((id(a), a) for a in _in_attributes(model, np.ndarray) if isinstance(_base_of(a), mmap.mmap))
    result = copy.deepcopy(model, memo)
    for parameter in (parameter for parameter in result.parameters() if not parameter.is_leaf):
        parameter.detach_().requires_grad_()  # TorchScript's copies hang on to the originals' graph
    copy_gradient_hooks(model, memo)
    return result


def load_state(model: Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Return `model.load_state_dict(state, strict)`, made to work for expanded and resized sparse tensors too."""
    expanded = [(t, t.data) for t in itertools.chain(model.parameters(), model.buffers()) if tensors.is_expanded(t)]
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.layout in tensors.COMPRESSED and getattr(state.get(name), "layout", None) == tensor.layout:
            tensors.write(tensor, state[name])
    try:
        for tensor, data in expanded:
            tensor.data = data.contiguous()
        has_inference_tensors = any(t.is_inference() for t in itertools.chain(model.parameters(), model.buffers()))
        with torch.inference_mode() if has_inference_tensors else contextlib.nullcontext():
            return model.load_state_dict(state, strict=strict)
    finally:
        for tensor, data in expanded:
            narrow = tensors.restrided(tensor, data.stride())
            if torch.equal(narrow, tensor):  # or else it has been given values that differ, and needs the room
                tensors.write(data, narrow)
                tensor.data = data
