"""Stepping SGD, Adam and AdamW with torch's fused kernels, where the user has left the choice open."""

from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW)
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
ParameterGroup = dict[str, Any]


def _has_kernel(optimizer: optim.Optimizer, device_type: str) -> bool:
    return type(optimizer) in _FUSABLE and device_type in ("cpu", "cuda")


def fusable_groups(optimizer: optim.Optimizer, device_type: str) -> list[ParameterGroup]:
    if not _has_kernel(optimizer, device_type):
        return []
    return [
        group
        for group in optimizer.param_groups
        if _is_left_open(group) and all(p.dtype in (torch.float32, torch.float64) for p in group["params"])
    ]


def _is_left_open(group: ParameterGroup) -> bool:
    is_unusual = group["differentiable"] or group.get("dampening") or group.get("capturable")
    return group["fused"] is None and group["foreach"] is None and not is_unusual


def step(optimizer: optim.Optimizer, device_type: str) -> None:
    """For dense gradients. The user's groups, and so checkpoints, stay as they were written."""
    if _has_kernel(optimizer, device_type) and _call_kernels(optimizer):
        return
    groups = fusable_groups(optimizer, device_type)
    for group in groups:
        group["fused"] = True
        if group.get("momentum"):  # fused SGD cannot start one parameter's momentum later than another's
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    try:
        optimizer.step()
    finally:
        for group in groups:
            group["fused"] = None


def _call_kernels(optimizer: optim.Optimizer) -> bool:
    """On a small model, the Python in `optimizer.step` takes ten times as long as its kernel.

    Returns False, with nothing done, if that Python is needed: to create state, or to run a user's code.
    """
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer):
        return False
    is_sgd, calls = type(optimizer) is optim.SGD, []
    for group in optimizer.param_groups:
        if not _is_left_open(group) or isinstance(group["lr"], torch.Tensor):
            return False
        if is_sgd:
            names: tuple[str, ...] = ("momentum_buffer",) if group["momentum"] else ()
        else:
            names = (*_ADAM_STATE, "max_exp_avg_sq") if group["amsgrad"] else _ADAM_STATE
        if (columns := _columns(optimizer, group, names)) is None:
            return False
        calls.append((group, columns))
    with torch._C._AutoDispatchBelowAutograd():  # as no_grad would, but without its Python
        for group, columns in calls:
            if columns[0]:
                _sgd(group, *columns) if is_sgd else _adam(type(optimizer), group, *columns)
    return True


def _columns(optimizer: optim.Optimizer, group: ParameterGroup, names: tuple[str, ...]) -> list[list[Any]] | None:
    """The parameters that have gradients, those gradients, and a list for each name of their state."""
    parameters, gradients, states = [], [], []
    for parameter in group["params"]:
        if parameter.dtype is not torch.float32:
            return None
        if (gradient := parameter.grad) is not None:
            parameters.append(parameter)
            gradients.append(gradient)
            states.append(optimizer.state.get(parameter, {}))
    columns = [parameters, gradients]
    for name in names:
        columns.append(column := [])
        for state in states:
            if (tensor := state.get(name)) is None:
                return None
            column.append(tensor)
    return columns


def _sgd(group: ParameterGroup, parameters: Any, gradients: Any, momenta: Any = ()) -> None:
    torch._fused_sgd_(
        parameters,
        gradients,
        momenta,
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=0,
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
    )


def _adam(
    kind: type,
    group: ParameterGroup,
    parameters: Any,
    gradients: Any,
    steps: Any,
    means: Any,
    squares: Any,
    most: Any = (),
) -> None:
    torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if group.get("decoupled_weight_decay", kind is optim.AdamW) else torch._fused_adam_
    kernel(
        parameters,
        gradients,
        means,
        squares,
        most,
        steps,
        amsgrad=group["amsgrad"],
        lr=group["lr"],
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
    )
