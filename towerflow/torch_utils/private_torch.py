"""The private parts of torch that a step uses. Where one is missing, a public call stands in."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

Backward = Callable[[torch.Tensor, float, Sequence[torch.Tensor] | None], None]


def _by_type(tensors: Sequence[torch.Tensor]) -> Iterable[list[int]]:
    """Group the tensors' indices by dtype and device. For a mixed list, a GPU launches a kernel for each tensor."""
    places: dict[tuple[torch.dtype, int], list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault((tensor.dtype, tensor.get_device()), []).append(place)
    return places.values()


def _for_each(method: str, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], *more: Any) -> None:
    if kernel := getattr(torch, f"_foreach_{method}", None):
        for places in _by_type(targets):
            kernel([targets[place] for place in places], [sources[place] for place in places], *more)
    else:
        for target, source in zip(targets, sources, strict=True):
            getattr(target, method)(source, *more)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source into its target, in few kernels."""
    _for_each("copy_", targets, sources)


def copy_alike(targets: list[torch.Tensor], sources: list[Any]) -> None:
    """Do as `copy_each` does, for targets that are known to have one dtype and one device."""
    if targets:
        getattr(torch, "_foreach_copy_", copy_each)(targets, sources)


def clone_each(sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a clone of each source, made in few kernels."""
    if hasattr(torch, "_foreach_clone"):
        clones: dict[int, torch.Tensor] = {}
        for places in _by_type(sources):
            clones.update(zip(places, torch._foreach_clone([sources[place] for place in places]), strict=True))
        return [clones[place] for place in range(len(sources))]
    copies = [torch.empty_like(source) for source in sources]
    copy_each(copies, sources)
    return copies


def add_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Add each source to its target in place, in few kernels."""
    _for_each("add_", targets, sources)


def multiply_each(targets: Sequence[torch.Tensor], factor: float | torch.Tensor) -> None:
    """Multiply each target by `factor` in place, in few kernels."""
    if targets and hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(list(targets), factor)
    else:
        for target in targets:
            target.mul_(factor)


def lerp_each(targets: Sequence[torch.Tensor], ends: Sequence[torch.Tensor], weight: float) -> None:
    """Move each target `weight` of the way to its end in place, in few kernels."""
    _for_each("lerp_", targets, ends, weight)


def norm_of_each(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return each tensor's Euclidean norm."""
    if tensors and hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(list(tensors))
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any] | None:
    """Return the hooks that are registered around the optimizer's step, or None if this torch hides them."""
    try:
        return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    except AttributeError:
        return None


def repair_copy(optimizer: object) -> None:
    """Restore the flag that pickling drops, without which Adafactor raises a KeyError on a machine with a GPU."""
    vars(optimizer).setdefault("_warned_capturable_if_run_uncaptured", True)


class EngineHook(functools.partial[Any]):
    """A hook on a gradient that is towerflow's own, and so is neither copied nor sent."""


class Bracket(EngineHook):
    """One that goes with the user's hooks, and so runs before the engine's others."""


def _hook_tables(parameter: torch.Tensor) -> list[dict[int, Any]]:
    return [getattr(parameter, name, None) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]


def gradient_hooks(parameter: torch.Tensor) -> list[list[Any]]:
    """Return the user's hooks in two lists: from `register_hook`, and from `register_post_accumulate_grad_hook`."""
    return [[hook for hook in table.values() if not isinstance(hook, EngineHook)] for table in _hook_tables(parameter)]


def set_gradient_hooks(parameter: torch.Tensor, hooks: list[list[Any]]) -> None:
    """Replace the user's hooks with `hooks`, from `gradient_hooks`. A frozen parameter keeps them for later."""
    for table in _hook_tables(parameter):
        for key in [key for key, hook in table.items() if not isinstance(hook, EngineHook)]:
            del table[key]
    if any(hooks):
        is_trained = parameter.requires_grad
        parameter.requires_grad_()
        for hook in hooks[0]:
            parameter.register_hook(hook)
        for hook in hooks[1]:
            parameter.register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(is_trained)


def has_views(tensor: torch.Tensor) -> bool:
    """Return whether another tensor uses this one's storage, even one that only C++ holds."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def version_of(tensor: torch.Tensor) -> int:
    """Return how often autograd has seen the tensor written to."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Put that count back, along with the values that the tensor had at the time."""
    if version_of(tensor) != version:
        try:
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
        except TypeError:  # older releases take one at a time
            torch._C._autograd._unsafe_set_version_counter(tensor, version)  # type: ignore[arg-type]


def order_gradient_hooks(parameter: torch.Tensor, first: Any) -> None:
    """Have the hook `first` run before the parameter's others of its kind, and towerflow's own after them."""
    for table in _hook_tables(parameter):
        ordered = sorted(table.items(), key=lambda item: (item[1] is not first, type(item[1]) is EngineHook))
        table.clear()  # autograd ignores `move_to_end`
        table.update(ordered)


def _public_backward(loss: torch.Tensor, scale: float, only: Sequence[torch.Tensor] | None) -> None:
    """Add `scale` times the loss's gradient to `.grad`: of the parameters in `only`, if that is given."""
    (loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale).backward(inputs=only)


def _direct_backward(loss: torch.Tensor, scale: float, only: Sequence[torch.Tensor] | None) -> None:
    # A loss scale may overflow float16, and `full_like` can raise an error where the scaler expects infinity.
    if torch.overrides.has_torch_function_unary(loss) or loss.is_complex() or loss.dtype is torch.float16:
        _public_backward(loss, scale, only)
    else:
        start, inputs = (torch.full_like(loss, scale),), tuple(only or ())
        torch.autograd.graph._engine_run_backward(
            (loss,), start, False, False, inputs, allow_unreachable=True, accumulate_grad=True
        )


@torch.enable_grad()
def choose_backward() -> Backward:
    """Return a function `(loss, scale, only)` that adds `scale` times the gradient to `.grad`, of `only` if given.

    It calls the autograd engine directly if that passes a trial, as torch's checks take a tenth of a small step.
    """
    with contextlib.suppress(Exception):
        wanted, other = (torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True) for _ in range(2))
        _direct_backward(wanted * other * 3, 0.5, [wanted])
        if wanted.grad == 1.5 and other.grad is None:
            return _direct_backward
    return _public_backward
