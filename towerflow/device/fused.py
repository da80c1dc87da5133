"""Stepping SGD, Adam and AdamW with torch's fused kernels, where the user has left the choice open.

The kernels walk raw memory. So they get only parameters without gaps, with gradients and state in the same order.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim

from towerflow.torch_utils import private_torch, tensors

FUSABLE = (optim.SGD, optim.Adam, optim.AdamW)
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_HOME_OF_GLOBAL_HOOKS: Any = sys.modules["torch.optim.optimizer"]
ParameterGroup = dict[str, Any]
Step = Callable[[optim.Optimizer, str], None]


def _has_kernel(optimizer: optim.Optimizer, device_type: str) -> bool:
    return type(optimizer) in FUSABLE and device_type in ("cpu", "cuda")


def fusable_groups(optimizer: optim.Optimizer, device_type: str) -> list[ParameterGroup]:
    """Return the optimizer's parameter groups whose settings and parameters allow the fused kernels."""
    if not _has_kernel(optimizer, device_type):
        return []
    return [group for group in optimizer.param_groups if _is_left_open(group) and all(map(fits, group["params"]))]


def _has_repeats(optimizer: optim.Optimizer) -> bool:
    """Return whether a parameter is listed twice, which torch allows, but its kernels count steps differently."""
    return any(len(set(map(id, group["params"]))) < len(group["params"]) for group in optimizer.param_groups)


def fits(parameter: torch.Tensor) -> bool:
    """Return whether the fused kernels can update this parameter."""
    return parameter.dtype in (torch.float32, torch.float64) and tensors.is_dense(parameter)


def _is_left_open(group: ParameterGroup) -> bool:
    is_unusual = group["differentiable"] or group.get("dampening") or group.get("capturable")
    return group["fused"] is None and group["foreach"] is None and not is_unusual


def choose_step(optimizer: optim.Optimizer, device: torch.device) -> Step:
    """Return the fastest step function that gives the plain result in a trial with this optimizer's settings."""
    if (groups := fusable_groups(optimizer, device.type)) and not _has_repeats(optimizer):
        settings = {key: value for key, value in groups[0].items() if key not in ("params", "param_names")}
        for way in (step, public_step):
            with contextlib.suppress(Exception):  # this torch lacks the kernel, or calls it in another way
                got, wanted = (_try_out(each, type(optimizer), settings, device) for each in (way, plain_step))
                if torch.allclose(got, wanted, rtol=1e-4, atol=1e-5):
                    return way
    return plain_step


def why_not(optimizer: optim.Optimizer, device_type: str, chosen: Step) -> str | None:
    """Return why the optimizer takes no fused kernel for any parameters, or None. `chosen` is from `choose_step`."""
    if not _has_kernel(optimizer, device_type):
        return "only SGD, Adam and AdamW have them, on CPUs and CUDA"
    if not all(group["fused"] or _is_left_open(group) for group in optimizer.param_groups):
        return "its own settings rule them out"
    if _has_repeats(optimizer):
        return "it lists a parameter twice"
    is_refused = chosen is plain_step and fusable_groups(optimizer, device_type)
    return "this torch's do not give the plain result" if is_refused else None


def can_skip(optimizer: optim.Optimizer, device_type: str, chosen: Step) -> bool:
    """Return whether the next step takes only fused kernels and creates no state, so that `skipping_if` works."""
    if not _has_kernel(optimizer, device_type) or _has_global_hooks():
        return False
    switched = set(map(id, fusable_groups(optimizer, device_type))) if chosen is not plain_step else ()
    for group in optimizer.param_groups:
        has_state = type(optimizer) is not optim.SGD or group["momentum"]
        is_new = has_state and any(p.grad is not None and not optimizer.state.get(p) for p in group["params"])
        if is_new or not (group["fused"] or id(group) in switched):
            return False
    return True


@contextlib.contextmanager
def skipping_if(optimizer: optim.Optimizer, flag: Any) -> Iterator[None]:
    """Within the block, fused kernels change nothing if the tensor `flag` is set. GradScaler does the same."""
    vars(optimizer)["found_inf"] = flag.float()
    try:
        yield
    finally:
        del vars(optimizer)["found_inf"]


def _has_global_hooks() -> bool:
    return bool(_HOME_OF_GLOBAL_HOOKS._global_optimizer_pre_hooks or _HOME_OF_GLOBAL_HOOKS._global_optimizer_post_hooks)


def _try_out(way: Step, kind: type, settings: ParameterGroup, device: torch.device) -> torch.Tensor:
    """Return a small weight after three steps. The trial has its own learning rate, as a schedule may start at 0."""
    parameter = torch.nn.Parameter(torch.linspace(-1, 1, 37, dtype=torch.float32, device=device))
    optimizer = kind([{**settings, "lr": 0.1, "params": [parameter]}])
    for number in range(3):
        parameter.grad = torch.linspace(number, 9, 37, dtype=torch.float32, device=device).cos()
        way(optimizer, device.type)
    return parameter.detach()


def plain_step(optimizer: optim.Optimizer, device_type: str) -> None:
    """Step the optimizer as the user has configured it."""
    optimizer.step()


def step(optimizer: optim.Optimizer, device_type: str) -> None:
    """Step on dense gradients, calling the kernels directly if possible. Groups and checkpoints stay as written."""
    if not (_has_kernel(optimizer, device_type) and _call_kernels(optimizer)):
        public_step(optimizer, device_type)


def public_step(optimizer: optim.Optimizer, device_type: str) -> None:
    """Step with the fused kernels through `optimizer.step`, which creates the state and runs users' hooks."""
    switched: list[ParameterGroup] = []

    def switch(*_: Any) -> None:
        for group in fusable_groups(optimizer, device_type):
            switched.append(group)
            group["fused"] = True
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _conform(parameter, optimizer.state, starts_momentum=bool(group.get("momentum")))

    handle = optimizer.register_step_pre_hook(switch)  # after the user's hooks, which may replace gradients
    try:
        optimizer.step()
    finally:
        handle.remove()
        for group in switched:
            group["fused"] = None


def _conform(parameter: Any, states: Any, starts_momentum: bool) -> None:
    if not tensors.same_order(parameter, parameter.grad):
        parameter.grad = tensors.laid_out_as(parameter, parameter.grad)
    # Fused SGD cannot start one parameter's momentum later than another's.
    if starts_momentum and states[parameter].get("momentum_buffer") is None:
        states[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    state = states.get(parameter, {})
    for name, value in state.items():
        if name == "step":
            state[name] = torch.as_tensor(value).to(parameter.device, torch.float32)
        elif isinstance(value, torch.Tensor) and not tensors.same_order(parameter, value):
            if value.shape != parameter.shape:
                raise ValueError(
                    f"The optimizer's {name} has the shape {tuple(value.shape)}, and its parameter "
                    f"{tuple(parameter.shape)}. After resizing a parameter, delete its entry in optimizer.state."
                )
            state[name] = tensors.laid_out_as(parameter, value)


def _call_kernels(optimizer: optim.Optimizer) -> bool:
    """Step without the Python in `optimizer.step`, which on a small model takes ten times as long as its kernel.

    Returns False, with nothing done, if that Python is needed: to create state, or to run a user's code.
    """
    if _has_global_hooks() or "found_inf" in vars(optimizer):
        return False
    if private_torch.step_hooks(optimizer) != [] or "step" in vars(optimizer):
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
                _sgd(group, *columns) if is_sgd else _adam(type(optimizer), group, columns)
    return True


def _columns(optimizer: optim.Optimizer, group: ParameterGroup, names: tuple[str, ...]) -> list[list[Any]] | None:
    """Return lists of the parameters with gradients, those gradients, and each named state, or None if one is unfit.

    The layouts are checked at every step, as users' code may give a parameter new data at any time.
    """
    columns: list[list[Any]] = [[], [], *([] for _ in names)]
    for parameter in group["params"]:
        if parameter.dtype is not torch.float32 or parameter.layout is not torch.strided:
            return None
        if not (in_rows := parameter.is_contiguous()) and not tensors.is_dense(parameter):
            return None
        if (gradient := parameter.grad) is None:
            continue
        if not (gradient.is_contiguous() if in_rows else tensors.same_order(parameter, gradient)):
            return None
        columns[0].append(parameter)
        columns[1].append(gradient)
        state, size = optimizer.state.get(parameter, {}), parameter.numel()
        for index, name in enumerate(names, 2):
            if (tensor := state.get(name)) is None:
                return None
            if name == "step":  # loading a state leaves it on the CPU
                is_alike = type(tensor) is torch.Tensor and tensor.is_cpu == parameter.is_cpu
            else:
                is_alike = (
                    tensor.is_contiguous() and tensor.numel() == size
                    if in_rows
                    else tensors.same_order(parameter, tensor)
                )
            if not is_alike:
                return None
            columns[index].append(tensor)
    return columns


def _sgd(group: ParameterGroup, parameters: Any, gradients: Any, momenta: Any = ()) -> None:
    settings = {name: group[name] for name in ("lr", "momentum", "nesterov", "weight_decay", "maximize")}
    torch._fused_sgd_(parameters, gradients, momenta, dampening=0, is_first_step=False, **settings)


def _adam(kind: type, group: ParameterGroup, columns: list[list[Any]]) -> None:
    parameters, gradients, steps, means, squares = columns[:5]
    largest_squares = columns[5] if group["amsgrad"] else []
    settings = {name: group[name] for name in ("lr", "eps", "amsgrad", "weight_decay", "maximize")}
    beta1, beta2 = float(group["betas"][0]), float(group["betas"][1])
    torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if group.get("decoupled_weight_decay", kind is optim.AdamW) else torch._fused_adam_
    kernel(parameters, gradients, means, squares, largest_squares, steps, beta1=beta1, beta2=beta2, **settings)
