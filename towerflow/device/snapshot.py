"""A private copy of a model, by default in eval mode, that is cheap enough to take after every step."""

import collections
import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import torch

from towerflow.forward_state.values import copy_state
from towerflow.processes.serialization import module_state
from towerflow.torch_utils import model_tensors

_PARTS = ("_parameters", "_buffers", "_modules")
_CONTAINERS = {list, tuple, set, dict, collections.OrderedDict, collections.defaultdict}
_MOST_ITEMS = 1000  # a longer container is data, and is shared
_DEEPEST = 4
Twins = dict[int, Any]  # by the original's id, as in deepcopy's memo


@torch.no_grad()
def snapshot(model: model_tensors.Model, keep_modes: bool = False, changing: Sequence[Any] = ()) -> model_tensors.Model:
    """Return a copy of `model`, in eval mode unless `keep_modes`. Unlike deepcopy, it shares objects like locks.

    `changing` are those of its attributes' values that forward writes to, which are copied with all that they hold.
    """
    twins: Twins = model_tensors.copy_unusual_tensors(model)
    if changing:
        buffers = {id(buffer): buffer for buffer in model.buffers() if id(buffer) not in twins}  # copied below
        memo = twins | buffers
        for value in changing:
            copy_state(value, memo)
        twins = {key: twin for key, twin in memo.items() if key not in buffers}
        twins |= {id(twin): twin for twin in twins.values()}
    shells: list[torch.nn.Module] = []
    result = _copy(model, twins, shells)
    # Containers come first, so that a closure over one gets the copy.
    for redirect in (_copy_containers, _redirect):
        for shell in shells:
            own = vars(shell)
            own.update({name: redirect(value, twins) for name, value in own.items() if name not in _PARTS})
    model_tensors.copy_gradient_hooks(model, twins)
    if not keep_modes:
        result.eval()
    return result


def _copy(part: Any, twins: Twins, shells: list[torch.nn.Module]) -> Any:
    if part is None or id(part) in twins:
        return twins.get(id(part))
    if isinstance(part, torch.nn.Parameter):
        twin: Any = copy.deepcopy(part)
    elif isinstance(part, torch.Tensor):
        twin = part.detach().clone()
    elif isinstance(part, (torch.jit.ScriptModule, torch.fx.GraphModule)):  # their code belongs to their class
        twin = copy.deepcopy(part, twins)
    else:
        state = dict(module_state(part))
        for kind in _PARTS:
            state[kind] = {name: _copy(child, twins, shells) for name, child in state[kind].items()}
        shells.append(twin := object.__new__(type(part)))
        twin.__setstate__(state)
    twins[id(part)] = twin
    return twin


def _copy_containers(value: Any, twins: Twins) -> Any:
    """Copy a container, so that a hook or an output that the copy stores does not land in the original."""
    if type(value) not in _CONTAINERS or type(value) is tuple or len(value) > _MOST_ITEMS:
        return value
    if id(value) not in twins:
        twins[id(value)] = value.copy()
        twins[id(twins[id(value)])] = twins[id(value)]
    return twins[id(value)]


def _redirect(value: Any, twins: Twins, depth: int = _DEEPEST) -> Any:
    """Return `value` with the copies in place of the originals in containers, methods, partials and closures."""
    kind = type(value)
    if kind in _CONTAINERS and 0 < len(value) <= _MOST_ITEMS and depth:
        return _redirect_items(value, twins, depth)
    if kind is types.MethodType and id(value.__self__) in twins:
        return types.MethodType(value.__func__, twins[id(value.__self__)])
    if kind is functools.partial and depth:
        parts = (value.func, value.args, value.keywords)
        function, args, keywords = (_redirect(part, twins, depth - 1) for part in parts)
        twin = functools.partial(function, *args, **keywords)
        vars(twin).update(vars(value))
        return twin
    if kind is types.FunctionType and value.__closure__ and depth:
        return _redirect_closure(value, twins, depth)
    return twins.get(id(value), value)


def _redirect_items(container: Any, twins: Twins, depth: int) -> Any:
    container = twins.get(id(container), container)
    is_own = twins.get(id(container)) is container
    if isinstance(container, set):
        return container
    items = container.items() if isinstance(container, dict) else enumerate(container)
    changed = {key: new for key, item in items if (new := _redirect(item, twins, depth - 1)) is not item}
    if not changed:
        return container
    if isinstance(container, tuple):
        return tuple(changed.get(index, item) for index, item in enumerate(container))
    result = container if is_own else container.copy()
    for key, item in changed.items():
        result[key] = item
    return result


def _redirect_closure(function: Any, twins: Twins, depth: int) -> Any:
    cells = list(function.__closure__)
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if (new := _redirect(cell.cell_contents, twins, depth - 1)) is not cell.cell_contents:
                cells[index] = types.CellType(new)
    if all(new is old for new, old in zip(cells, function.__closure__, strict=True)):
        return function
    twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return twin
