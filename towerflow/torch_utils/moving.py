"""Moving a model to another device. `Module.to` separates tensors that share memory, and leaves attributes behind."""

import collections
import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from towerflow.torch_utils import model_tensors, tensors
from towerflow.torch_utils.lazy import Lazy
from towerflow.utils import checks, logger
from towerflow.utils.nested import is_opaque, leaves, map_leaves

_were_on_a_gpu = WeakIdKeyDictionary()  # attributes that came to the host with their model, and will go back with it


def move(model: Module, device: torch.device, staying: Collection[int] = ()) -> None:
    """Move `model` to `device` in place, so that the tensors that shared memory still do.

    An attribute goes along if it is a view of a parameter, or is on a GPU and its id is not among the `staying`.
    """
    if any(isinstance(p, Lazy) or (p.is_meta and device.type == "meta") for p in model.parameters()):
        return  # the parameters of a sharded model have no memory to move, and its buffers must keep theirs
    if device.type != "meta" and any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        if device.type != "cpu":
            _check_views_can_follow(model)
        _replace(model, _copies_on(device, model, staying))
    model.to(device)


def move_buffers(model: Module, device: torch.device) -> None:
    """Move only the buffers to `device`. One that several modules hold stays one."""
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers() if not buffer.is_meta}
    for module in model.modules():
        module._buffers.update({name: moved.get(id(buffer), buffer) for name, buffer in module._buffers.items()})


@contextlib.contextmanager
def warning_of_views_left_behind(model: Module) -> Iterator[None]:
    """Warn if the block moves the model while something outside it holds a view of a parameter's old memory."""
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad and tensors.is_strided(p))
    before = [(name, p, p.device, weakref.ref(p.untyped_storage())) for name, p in trained]
    yield
    if names := [
        name for name, parameter, device, memory in before if parameter.device != device and memory() is not None
    ]:
        logger.warning(
            "Something outside the model shares memory with %s, as a state_dict() does. It stays behind as the model "
            "changes device, and will not follow the training. If it should, take it in a callback's _setup_graph.",
            checks.abridge(names),
        )


@torch.no_grad()
def _copies_on(device: torch.device, model: Module, staying: Collection[int]) -> dict[int, torch.Tensor]:
    """Return copies on `device`, by the original's id, of the tensors that `Module.to` would get wrong."""
    found, copies = model_tensors.tensors_of(model), dict[int, torch.Tensor]()
    buffers = collections.Counter(id(buffer) for _, buffer in model.named_buffers(remove_duplicate=False))
    for group in model_tensors.overlapping(found):
        group = group if isinstance(group[0], Parameter) else [tensor for tensor in group if id(tensor) in buffers]
        if len(group) > 1 and group[0].device != device:
            copies.update(zip(map(id, group), model_tensors.copy_together(group, device), strict=True))
    for tensor in found:
        if id(tensor) in copies or isinstance(tensor, Parameter) or tensor.device == device:
            continue
        if buffers[id(tensor)] > 1:
            copies[id(tensor)] = tensor.to(device)
        elif not buffers[id(tensor)] and id(tensor) not in staying and (tensor.is_cuda or tensor in _were_on_a_gpu):
            copies[id(tensor)] = tensor.to(device)
            _were_on_a_gpu[copies[id(tensor)]] = True
    return copies


def _replace(model: Module, copies: dict[int, torch.Tensor]) -> None:
    """Put the `copies` into the model. Only parameters change in place, as others may hold the other tensors."""

    def swap(leaf: Any) -> Any:
        if id(leaf) not in copies or isinstance(leaf, Parameter):
            return leaf
        copy = copies[id(leaf)]
        if leaf.grad_fn and isinstance(leaf._base, Parameter) and leaf.dtype is leaf._base.dtype:
            with torch.enable_grad():
                return leaf._base.as_strided(copy.shape, copy.stride(), copy.storage_offset())
        return copy

    for parameter in (parameter for parameter in model.parameters() if id(parameter) in copies):
        parameter.data = copies[id(parameter)]
    for module in model.modules() if copies else ():
        for name, value in module._buffers.items():
            module._buffers[name] = swap(value)
        for name, value in model_tensors.attributes_of(module):
            if any(id(tensor) in copies for tensor in _in_containers(value)):
                vars(module)[name] = map_leaves(swap, value, is_opaque)


def _in_containers(value: Any) -> list[torch.Tensor]:
    """Return the tensors other than parameters that `_replace` can reach in an attribute."""
    found = leaves(value, is_opaque) if model_tensors.holds_tensors(value) else []
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Parameter)]


def _check_views_can_follow(model: Module) -> None:
    values = (value for module in model.modules() for _, value in model_tensors.attributes_of(module))
    reachable = {id(tensor) for value in values for tensor in _in_containers(value)} | set(map(id, model.buffers()))
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for first, *views in model_tensors.overlapping(model_tensors.tensors_of(model)):
        if id(first) in names and any(id(view) not in reachable and id(view) not in names for view in views):
            raise ValueError(
                f"A NumPy array or a helper object in the model has a view of {names[id(first)]}, which cannot follow "
                "it to a GPU. Take the view in forward, or keep it as a tensor in an attribute."
            )
