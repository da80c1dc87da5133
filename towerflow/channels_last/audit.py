"""Trying the first step in row order (torch's contiguous format) and in channels_last, to see whether they agree.

Each trial runs on the live model and is rolled back, so hooks and closures over the model take part in it. Other
shortcuts that build on the format join the trials in channels_last.
"""

import collections
import contextlib
import dis
import functools
import itertools
import math
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from towerflow.channels_last import layout, rollback
from towerflow.dataflow import datapoints, rows
from towerflow.device.parameters import ParameterStore
from towerflow.device.runner import TowerRunner
from towerflow.device.settings import PRECISIONS
from towerflow.torch_utils import tensors
from towerflow.utils import bytecode

Results = dict[str, torch.Tensor]  # by a description of each
Shortcut = Callable[[], contextlib.AbstractContextManager[Any]]  # it is on within the context
_Runs = Callable[[Callable[[], Any]], Any]  # runs a trial with the shortcuts, and returns its result

_ROUNDING = 1e-4  # of a result's norm
_NEGLIGIBLE = 1e-6  # of all results' norm: a gradient that should be zero is nothing but rounding
_NUDGE = 1e-5  # a relative change of the weights, some tens of times what another order of summation does
_MOST_GAP = {"fp32": 0.02, "bf16": 0.25, "fp16": 0.1}  # beyond this, noise could be hiding a fault
_UPDATES = 3  # some optimizers only prepare in their first
_VIEWS = ("view", "view_as")
_HOLDERS = {types.CellType: "cell_contents", types.MethodType: "__func__", functools.partial: "func"}
_MOST_ITEMS = 200  # a longer container is data


class Doubt(Exception):
    """A reason not to use a shortcut."""


def audit(store: ParameterStore, datapoint: Any, also: Shortcut = contextlib.nullcontext) -> None:
    """Raise a Doubt unless the model trains alike on `datapoint` in both formats. It is left in row order."""
    runner, views = store.runner, ViewCalls()
    _compare(store, datapoint, functools.partial(_in_channels_last, runner, also), views)
    _check_code(runner)
    if place := views.first_unreached(runner.model):
        raise Doubt(f"a view() that the first step does not reach could fail in it ({place})")


def audit_alone(store: ParameterStore, datapoint: Any, shortcut: Shortcut) -> None:
    """Raise a Doubt unless the model, in the format that it has, trains alike with and without the `shortcut`."""
    _compare(store, datapoint, functools.partial(_with, shortcut), contextlib.nullcontext())


def _compare(store: ParameterStore, datapoint: Any, with_shortcuts: _Runs, views: Any) -> None:
    runner = store.runner
    with views:
        plain = _in_row_order(lambda: _tower(runner, datapoint))
    _compare_towers(runner, datapoint, plain, with_shortcuts, _MOST_GAP[runner.settings.precision])
    if not store.is_elementwise():
        _compare_updates(store, plain, with_shortcuts)
    del plain
    # Other calls that the run may make. One that fails in row order too is not this audit's concern.
    if (row := _first_row(datapoint)) is not None and (plain := _attempt(lambda: _tower(runner, row))):
        _compare_towers(runner, row, plain, with_shortcuts, math.inf)
    with views:
        plain = _attempt(lambda: _forward(runner, datapoint, training=False))
    if plain is not None:
        _compare_in_eval_mode(runner, datapoint, plain, with_shortcuts)


def _check_code(runner: TowerRunner) -> None:
    """Raise a Doubt if a branch that the first step does not take could make the call that is silently wrong."""
    functions = rollback.functions_reached_from(runner.model)
    if any("instance_norm" in bytecode.names_in(function.__code__) for function in functions):
        raise Doubt(f"the model's code may call {layout.INSTANCE_NORM}")


def check_calls(runner: TowerRunner, datapoint: Any) -> None:
    """Raise a Doubt if `forward` on `datapoint` makes a hazardous call outside the layers that stay in row order."""
    _attempt(lambda: _forward(runner, datapoint, training=True))
    _check_code(runner)


def _first_row(datapoint: Any) -> Any:
    """Return a batch of one row, or None. An epoch's last batch may have that shape, which kernels treat apart."""
    with contextlib.suppress(ValueError):  # it cannot be split
        count = rows.count_rows(datapoint, quietly=True)
        return rows.split(datapoint, range(1), count, quietly=True)[0] if count > 1 else None
    return None


def _attempt(trial: Callable[[], Any], complaint: str | None = None) -> Any:
    """Return the trial's result. If it fails, raise a Doubt with `complaint`, or without one return None."""
    try:
        return trial()
    except Doubt:
        raise
    except Exception as error:
        summary = f"{type(error).__name__}: {next(iter(str(error).splitlines()), ''):.80}"
    if complaint:
        raise Doubt(f"{complaint} ({summary})")
    return None


def _in_row_order(trial: Callable[[], Any]) -> Any:
    return _attempt(trial, "a trial step to compare it with fails")


def _with(shortcut: Shortcut, trial: Callable[[], Any]) -> Any:
    with shortcut():
        return _attempt(trial, "a trial step fails in it")


def _in_channels_last(runner: TowerRunner, also: Shortcut, trial: Callable[[], Any]) -> Any:
    moved, viewed = layout.to_channels_last(runner.model)
    try:
        if viewed:
            raise Doubt(f"another tensor is a view of {viewed[0]}")
        return _with(also, trial)
    finally:
        layout.restore(moved)


class _Hazards(TorchFunctionMode):
    """Raises a Doubt at the functional forms of the hazardous layers, as a trial might not survive them."""

    spared = 0  # how many guarded layers are running

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.spared and function in (F.instance_norm, torch.instance_norm):
            if (args[0] if args else kwargs["input"]).ndim > 3:
                raise Doubt(f"forward calls {layout.INSTANCE_NORM}")
        elif not self.spared and function in (torch.conv2d, torch.conv_transpose2d, torch.convolution):
            given = {"stride": 1, **dict(zip(("input", "weight", "bias", "stride"), args, strict=False)), **kwargs}
            if layout.is_narrow_convolution(given["weight"].shape[2:], given["stride"], given["weight"].shape[1]):
                raise Doubt(f"forward calls {layout.NARROW_CONVOLUTION}")
        return function(*args, **kwargs)

    def count(self, change: int) -> Callable[..., None]:
        """Return a module hook that adds `change` to the number of guarded layers that are running."""
        return lambda *_: setattr(self, "spared", self.spared + change)


@contextlib.contextmanager
def _trial(runner: TowerRunner, *more: Any) -> Iterator[TorchFunctionMode]:
    with rollback.trial([runner.model, *more], runner.device) as mode, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real step will give them
        runner.clear_gradients()
        runner.seed("audit")
        yield mode


def _run_forward(runner: TowerRunner, datapoint: Any) -> Any:
    inputs, hazards = runner.stager.to_host(datapoints.copy_arrays(datapoint)), _Hazards()
    with contextlib.ExitStack() as stack:
        for module in layout.spared_layers(runner.model):
            stack.enter_context(module.register_forward_pre_hook(hazards.count(+1)))
            stack.enter_context(module.register_forward_hook(hazards.count(-1)))
        with hazards:
            return runner.forward(inputs, runner.model)


def _forward(runner: TowerRunner, datapoint: Any, training: bool) -> Results:
    with _trial(runner) as guarded, guarded, torch.set_grad_enabled(training):
        if not training:
            runner.model.eval()
        named = _run_forward(runner, datapoint).items()
        dense = (
            (name, value) for name, value in named if isinstance(value, torch.Tensor) and tensors.is_strided(value)
        )
        return {name: value.detach().clone() for name, value in dense if value.is_floating_point()}


def _tower(runner: TowerRunner, datapoint: Any, nudge: float = 0) -> Results:
    """Return the scalar outputs of a trial, and the gradient of their sum, which covers every phase's loss."""
    with _trial(runner) as guarded:
        _stir(runner, nudge)
        with guarded:
            named = _run_forward(runner, datapoint)
        losses = {n: v for n, v in named.items() if isinstance(v, torch.Tensor) and v.requires_grad and v.numel() == 1}
        del named
        torch.stack([loss.reshape(()).float() for loss in losses.values()]).sum().backward()
        pairs = zip(runner.parameter_names(), runner.parameters, strict=True)
        results = {f"the output {name!r}": loss.detach().clone() for name, loss in losses.items()}
        return results | {f"the gradient of {name}": p.grad for name, p in pairs if p.grad is not None}


@torch.no_grad()
def _stir(runner: TowerRunner, nudge: float) -> None:
    """Fill all-zero weights, which would hide the layers before them, and perturb each by a relative `nudge`."""
    filling, nudging = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    for parameter in runner.parameters:
        if parameter.requires_grad and tensors.is_dense(parameter):
            if not parameter.any():
                parameter.copy_(0.02 * torch.randn(parameter.shape, generator=filling, device="cpu"))
            if nudge:
                noise = torch.randn(parameter.shape, generator=nudging, device="cpu")
                parameter.mul_(noise.mul_(nudge).add_(1).to(parameter.device))


def _compare_towers(
    runner: TowerRunner, datapoint: Any, plain: Results, with_shortcuts: _Runs, most_gap: float
) -> None:
    """Compare the two formats. Rounding can flip a ReLU, so nudged weights show how large a gap is only noise."""
    gaps = _gaps(with_shortcuts(lambda: _tower(runner, datapoint)), plain)
    sizes = {name: _norm(value) for name, value in plain.items()}
    whole = math.hypot(*(size for name, size in sizes.items() if "gradient" in name))
    allowed = {name: _ROUNDING * size + _NEGLIGIBLE * whole for name, size in sizes.items()}
    if all(gaps[name] <= allowed[name] for name in plain):
        return
    kinds = [PRECISIONS[runner.settings.precision], *(p.dtype for p in runner.parameters if p.requires_grad)]
    nudge = max(_NUDGE, *(torch.finfo(kind).eps for kind in kinds if kind), 0)
    noise = _gaps(_in_row_order(lambda: _tower(runner, datapoint, nudge)), plain)
    for name in plain:
        if not gaps[name] <= allowed[name] + 3 * noise[name]:
            raise Doubt(f"{name} differs in it, by {gaps[name] / (sizes[name] or 1):.2g} of its norm")
    if not (gap := math.hypot(*(gap for name, gap in gaps.items() if "gradient" in name))) <= most_gap * (whole or 1):
        raise Doubt(f"rounding alone changes the gradient by {gap / whole:.2g} of its norm, too much to check it")


def _compare_in_eval_mode(runner: TowerRunner, datapoint: Any, plain: Results, with_shortcuts: _Runs) -> None:
    """Compare the outputs, but for those that change shape, as detections do when rounding moves a threshold."""
    got = with_shortcuts(lambda: _forward(runner, datapoint, training=False))
    for name in (name for name in plain if name in got and got[name].shape == plain[name].shape):
        if _norm(got[name] - plain[name]) > _MOST_GAP[runner.settings.precision] * _norm(plain[name]):
            raise Doubt(f"the output {name!r} differs in it, in eval mode")


def _compare_updates(store: ParameterStore, gradients: Results, with_shortcuts: _Runs) -> None:
    """Compare the updates from the same gradients, as Adam and its kind would turn rounding into whole steps."""
    plain = _in_row_order(lambda: _updates(store, gradients))
    gaps = _gaps(with_shortcuts(lambda: _updates(store, gradients)), plain)
    for (name, change), parameter in zip(plain.items(), _changing(store).values(), strict=True):
        if not gaps[name] <= 10 * _ROUNDING * _norm(change) + _NEGLIGIBLE * _norm(parameter):
            raise Doubt(f"{name} differs in it")


def _changing(store: ParameterStore) -> dict[str, torch.nn.Parameter]:
    pairs = zip(store.runner.parameter_names(), store.runner.parameters, strict=True)
    return {name: p for name, p in pairs if tensors.is_strided(p) and (p.requires_grad or p.ndim == 4)}


def _updates(store: ParameterStore, gradients: Results) -> Results:
    runner = store.runner
    with _trial(runner, store.optimizers) as guarded:
        store.conform_state()
        before = {name: parameter.detach().clone() for name, parameter in _changing(store).items()}
        for _ in range(_UPDATES):
            for name, parameter in zip(runner.parameter_names(), runner.parameters, strict=True):
                if (gradient := gradients.get(f"the gradient of {name}")) is not None:
                    parameter.grad = tensors.laid_out_as(parameter, gradient.clone())
            with guarded:
                runner.model.before_update()
                for optimizer in store.optimizers.values():
                    optimizer.step()
        return {f"the update of {name}": before[name].sub_(p.detach()) for name, p in _changing(store).items()}


def _gaps(got: Results, wanted: Results) -> dict[str, float]:
    if got.keys() != wanted.keys():
        raise Doubt("other parameters get gradients in it")
    return {name: _norm(got[name] - wanted[name]) for name in wanted}


def _norm(tensor: torch.Tensor) -> float:
    values = tensors.stored_values(tensor.detach())
    return float(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))


class ViewCalls(TorchFunctionMode):
    """A mode that records from where `view` is called. In channels_last, a call that no trial made could fail later."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[tuple[types.CodeType, int | None], set[int]] = collections.defaultdict(set)  # by line

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _VIEWS:
            caller = sys._getframe(1)
            while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # of other modes
                caller = caller.f_back
            self._made[caller.f_code, caller.f_lineno].add(caller.f_lasti)
        return function(*args, **(kwargs or {}))

    def first_unreached(self, model: torch.nn.Module) -> str | None:
        """Return the function and line of a `view` that `forward` could call but has not, or None."""
        for code in _code_of_forward(model):
            for line, count in collections.Counter(_lines_of_views(code)).items():
                if len(self._made[code, line]) < count:
                    return f"{code.co_name}, line {line}"
        return None


def _code_of_forward(model: torch.nn.Module) -> Iterator[types.CodeType]:
    """Yield the code of every `forward`, of the functions that the model holds, and of what those name in turn.

    Methods that serve other purposes, such as generating text, are left out.
    """
    by_name = collections.defaultdict(list)
    for function in rollback.functions_reached_from(model):
        by_name[function.__name__].append(function)
    waiting = [*by_name.pop("forward", ()), *by_name.pop("__call__", ())]
    waiting += [function for module in model.modules() for function in _functions_in(vars(module))]
    seen = set()
    while waiting:
        function = waiting.pop()
        if function not in seen and not bytecode.is_library(function.__module__ or ""):
            seen.add(function)
            yield from bytecode.code_within(function.__code__)
            waiting += _functions_in(function.__closure__)
            for name in bytecode.names_in(function.__code__):
                waiting += [*by_name.pop(name, ()), *_functions_in(function.__globals__.get(name))]


def _functions_in(value: Any, depth: int = 3) -> Iterator[types.FunctionType]:
    """Yield `value` if it is a function, or else those in a container, a closure's cell, a method or a partial."""
    parts: Iterable[Any] = ()
    if type(value) is types.FunctionType:
        yield value
    elif type(value) in (dict, list, tuple):
        parts = value.values() if type(value) is dict else value
    elif attribute := _HOLDERS.get(type(value)):
        with contextlib.suppress(ValueError):  # an empty cell
            parts = [getattr(value, attribute)]
    for part in itertools.islice(parts, _MOST_ITEMS if depth else 0):
        yield from _functions_in(part, depth - 1)


def _lines_of_views(code: types.CodeType) -> Iterator[int | None]:
    """Yield the line of each call of `view`, but for those that follow `contiguous()`, which cannot fail."""
    if not set(_VIEWS).isdisjoint(code.co_names):
        starts, line, previous = dict(dis.findlinestarts(code)), None, None
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset, line)
            if instruction.opname.startswith("LOAD_"):
                if instruction.opcode in dis.hasname and instruction.argval in _VIEWS and previous != "contiguous":
                    yield line
                previous = instruction.argval
