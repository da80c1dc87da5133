"""Watching one step on a lone device: its inputs, losses, modules and gradients."""

import contextlib
import dataclasses
import functools
import inspect
import math
import pdb
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from tabulate import tabulate

from towerflow.dataflow.datapoints import copy_arrays
from towerflow.device.inputs import Inputs
from towerflow.device.messages import StepRequest
from towerflow.device.recent_inputs import as_saved, floating_tensors, is_all_finite
from towerflow.device.worker import DeviceWorker
from towerflow.model import all_modules, users_forward
from towerflow.torch_utils import tensors
from towerflow.utils import checks
from towerflow.utils.patching import patched


@dataclasses.dataclass
class Update:
    """What one call of `minimize` did. The dicts are keyed by tower, and `findings` also by their kind."""

    loss: str
    inputs: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    batch_weights: dict[int, float] = dataclasses.field(default_factory=dict)
    losses: dict[int, float] = dataclasses.field(default_factory=dict)
    findings: dict[tuple[int, str], str] = dataclasses.field(default_factory=dict)
    norms: list[list[float | None]] = dataclasses.field(default_factory=list)  # by optimizer step, and by parameter


def _has_nan(value: Any) -> bool:
    return any(tensors.stored_values(leaf.detach()).isnan().any() for leaf in floating_tensors(value))


def is_compiled(worker: DeviceWorker) -> bool:
    """Return whether the config or the script has given the model, or one of its modules, to `torch.compile`."""
    modules = all_modules(worker.runner.model)
    return bool(worker.runner.settings.compile) or any(
        hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) for module in modules
    )


class Probe:
    """Collects the `updates` of step number `step`. With `debugs`, it stops in pdb where each tower enters forward."""

    def __init__(self, worker: DeviceWorker, step: int, debugs: bool) -> None:
        self._worker, self._runner, self._step, self._debugs = worker, worker.runner, step, debugs
        self._names = {id(module): name for name, module in worker.runner.model.named_modules()}
        self._parameter_names = worker.runner.parameter_names()
        self.updates: list[Update] = []

    @contextlib.contextmanager
    def watching(self, loss: str) -> Iterator[None]:
        """Watch one call of `minimize`, which minimizes the output `loss`. No arithmetic changes, but for compiling."""
        runner, store = self._runner, self._worker.store
        self.updates.append(Update(loss))
        with (
            patched(runner, "run_tower", functools.partial(self._run_tower, runner.run_tower)),
            patched(runner.scalars, "add_outputs", functools.partial(self._add_outputs, runner.scalars.add_outputs)),
            patched(store, "update", functools.partial(self._update, store.update)),
            torch.nn.modules.module.register_module_forward_hook(self._after_module),
            torch.compiler.set_stance("force_eager") if is_compiled(self._worker) else contextlib.nullcontext(),
        ):
            yield

    def _run_tower(
        self, run: Callable[..., Any], request: StepRequest, tower: int, inputs: Inputs, weight: float, **more: Any
    ) -> Any:
        update = self.updates[-1]
        update.inputs[tower], update.batch_weights[tower] = as_saved(copy_arrays(inputs.by_name())), weight
        for name, value in update.inputs[tower].items():
            if not is_all_finite(value):
                update.findings[tower, f"input {name}"] = f"The input {name!r} is not finite{_where_in(value)}."
        if self._debugs:
            _debug_in(users_forward(self._runner.model), f"Tower {tower} enters forward at step {self._step}.")
        return run(request, tower, inputs, weight, **more)

    def _add_outputs(self, add: Callable[..., None], request: StepRequest, tower: int, weight: float, own: Any) -> None:
        self.updates[-1].losses[tower] = float(own[request.loss])
        add(request, tower, weight, own)

    def _name_of(self, module: torch.nn.Module) -> str:
        if module is self._runner.model:
            return "the model itself, and none of its submodules"
        return f"{self._names.get(id(module)) or 'the module'} ({type(module).__name__})"

    def _after_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if (tower := self._runner.tower_state.active) is None:  # the audit of channels_last
            return
        findings, name = self.updates[-1].findings, self._name_of(module)
        if (tower, "NaN") not in findings and not is_all_finite(output):
            if (tower, "forward") in findings:  # an infinity may be there on purpose, as in a mask
                if _has_nan(output):
                    findings[tower, "NaN"] = f"The first module whose output has a NaN is {name}."
            else:
                own, is_root = dict(module.named_parameters(recurse=False)), module is self._runner.model
                causes = ["Its input was not finite already."] * (not is_root and not is_all_finite(args))
                causes += [f"Its {key} is not finite." for key, value in own.items() if not is_all_finite(value)]
                findings[tower, "forward"] = " ".join(
                    [f"The first module whose output is not finite is {name}.", *causes]
                )
                findings.update({(tower, "NaN"): ""} if _has_nan(output) else {})
        for tensor in floating_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(self._on_gradient, tower, name))

    def _on_gradient(self, tower: int, name: str, gradient: torch.Tensor | None) -> None:
        update = self.updates[-1]
        if (
            math.isfinite(update.losses.get(tower, 0))
            and (tower, "backward") not in update.findings
            and not is_all_finite(gradient)
        ):
            update.findings[tower, "backward"] = (
                f"In backward, the gradient is first not finite at the output of {name}. "
                "Look at the operations that use that output."
            )

    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        gradients = self._worker.store.own_gradients()
        self.updates[-1].norms.append([None if g is None else float(g.abs().double().norm()) for g in gradients])
        update(*args, **kwargs)

    def describe(self) -> str:
        """Return what was seen, as text."""
        parts = []
        for number, update in enumerate(self.updates, 1):
            parts += [f"Update {number} of {len(self.updates)}, on {update.loss!r}:"] * (len(self.updates) > 1)
            if update.norms:
                parts.append(self._norm_table(update.norms))
            rows = [
                (t, f"{w:g}", f"{update.losses.get(t, math.nan):.9g}") for t, w in sorted(update.batch_weights.items())
            ]
            parts.append(tabulate(rows, ("tower", "batch weight", update.loss), disable_numparse=True))
            found = sorted(update.findings.items(), key=lambda item: item[0][0])
            lines = [f"In tower {tower}: {text}" for (tower, _), text in found if text]
            parts.append("\n".join(lines) or "Every input and every module's output is finite.")
        return "\n\n".join(parts)

    def _norm_table(self, norms: list[list[float | None]]) -> str:
        rows = [
            (name, *own)
            for name, *own in zip(self._parameter_names, *norms, strict=True)
            if any(n is not None for n in own)
        ]
        rows.append(("all", *(math.sqrt(sum(norm * norm for norm in own if norm is not None)) for own in norms)))
        headers = ["gradient norm"] if len(norms) == 1 else [f"gradient norm {n}" for n in range(len(norms))]
        return tabulate(rows, ("parameter", *headers), floatfmt=".6g", disable_numparse=[0])

    def as_saved(self) -> dict[str, Any]:
        """Return the inputs and losses in the form of a bad step's file. "updates" has them for each `minimize`."""
        each = [{"towers": update.inputs, "losses": update.losses} for update in self.updates]
        return {"step": self._step, **each[0], **({"updates": each} if len(each) > 1 else {})}


def _where_in(value: Any) -> str:
    if not isinstance(value, torch.Tensor) or not tensors.is_strided(value) or not value.ndim:
        return ""
    rows = (~value.isfinite()).reshape(len(value), -1).any(1).nonzero()[:, 0].tolist()
    return f" in row{'s' * (len(rows) > 1)} {checks.abridge(map(str, rows))}"


def _debug_in(function: Callable[..., Any], greeting: str) -> None:
    """Have pdb stop where this thread next calls `function`."""
    function = inspect.unwrap(getattr(function, "func", function))
    code: CodeType = (
        getattr(function, "__code__", None) or getattr(function, "forward", type(function).__call__).__code__
    )

    def wait(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code is not code:
            return None
        print(greeting, flush=True)
        (debugger := pdb.Pdb(nosigint=True)).set_trace(frame)
        return debugger.trace_dispatch

    sys.settrace(wait)
