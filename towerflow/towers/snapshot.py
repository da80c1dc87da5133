"""A private copy of a model, by default in eval mode, that is cheap enough to take after every step."""

import copy
import types
from typing import Any

import torch

from towerflow.utils.parcel import module_state

_MACHINERY = frozenset(vars(torch.nn.Module()))


@torch.no_grad()
def snapshot(model: torch.nn.Module, keep_modes: bool = False) -> Any:
    """Modules, parameters and buffers are copied. Unlike deepcopy, it shares the rest, such as a lock or tokenizer."""
    twins: dict[int, Any] = {}
    result = _copy(model, twins)
    for twin in twins.values():
        if isinstance(twin, torch.nn.Module):
            own = vars(twin)
            own.update({name: _redirect(own[name], twins) for name in own.keys() - _MACHINERY})
    if not keep_modes:
        result.eval()
    return result


def _copy(part: Any, twins: dict[int, Any]) -> Any:
    if part is None or id(part) in twins:
        return twins.get(id(part))
    if isinstance(part, (torch.nn.Parameter, torch.jit.ScriptModule)):
        twin: Any = copy.deepcopy(part)
        for hook in (
            (getattr(part, "_backward_hooks", None) or {}).values() if getattr(part, "requires_grad", 0) else ()
        ):
            twin.register_hook(hook)
    elif isinstance(part, torch.Tensor):
        twin = part.detach().clone()
    else:
        state = dict(module_state(part))
        for kind in ("_parameters", "_buffers", "_modules"):
            state[kind] = {name: _copy(child, twins) for name, child in state[kind].items()}
        twin = object.__new__(type(part))
        twin.__setstate__(state)
    twins[id(part)] = twin
    return twin


def _redirect(value: Any, twins: dict[int, Any]) -> Any:
    """A module may also know its parts through a bound method, or a plain list or dict."""
    if isinstance(value, types.MethodType) and id(value.__self__) in twins:
        return types.MethodType(value.__func__, twins[id(value.__self__)])
    if type(value) in (list, tuple) and value and not isinstance(value[0], (str, int, float)):
        return type(value)(_redirect(item, twins) for item in value)
    if type(value) is dict and not isinstance(next(iter(value.values()), 0), (str, int, float)):
        return {key: _redirect(item, twins) for key, item in value.items()}
    return twins.get(id(value), value)
