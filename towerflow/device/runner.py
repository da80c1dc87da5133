"""One device's model, and one tower's forward and backward on it."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from towerflow.dataflow.datapoints import copy_arrays
from towerflow.device import gradient_hooks, outputs
from towerflow.device.hooks import Hooks, Record
from towerflow.device.inputs import Inputs, Stager
from towerflow.errors import TowerError
from towerflow.model import ModelDesc
from towerflow.processes.error_context import error_context
from towerflow.torch_utils import model_tensors, private_torch
from towerflow.torch_utils.buffers import Buffers
from towerflow.torch_utils.moving import move
from towerflow.utils import linux, seeding

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# torch.compile's modes, each with its equivalent that records no CUDA graphs.
COMPILE_MODES = {
    "default": "default",
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
    "max-autotune-no-cudagraphs": "max-autotune-no-cudagraphs",
}
# Such a tower leaves large holes in the heap, and beside its arithmetic, faulting pages in again costs little.
_LARGE_TOWER_SECONDS = 2


def autocast(device: torch.device, precision: str) -> Any:
    dtype = PRECISIONS[precision]
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def _runs_backward_itself(loss: torch.Tensor) -> bool:
    """Whether the graph has a node written in Python. That may run a backward of its own, as re-entrant
    checkpointing does, to parameters that the graph does not show."""
    return any(isinstance(node, BackwardCFunction) for node in model_tensors.graph_nodes(loss))


@dataclass(frozen=True)
class Settings:
    """The part of a config that every device needs."""

    seed: int
    precision: str
    clip_grad_norm: float | None
    compile: bool | str
    gpu_memory_fraction: float | None
    own_loop: bool
    cast_inputs: bool = True


@dataclass
class Order:
    """What the chief asks of every device in one step."""

    number: int  # of this call to `minimize`, which seeds it
    global_step: int
    epoch: int
    loss: str
    optimizer: str | None
    fetches: Sequence[str]
    known: Mapping[str, Any]  # what can be fetched besides inputs and outputs


# The order's number, the tower, its weight, and its scalar outputs.
Scalars = tuple[int, int, float, dict[str, float]]
Prepared = tuple[dict[int, Inputs], list[float]]  # the inputs of the towers that will run, and the weights of all
Only = list[Any] | None  # the parameters that backward is limited to
Fetched = list[tuple[float, list[Any]]]  # the weight and the fetches of each tower that ran
StepResult = tuple[Fetched, list[Scalars], list[Record]]


def _describe_non_finite(order: Order, tower: int, loss: float) -> str:
    return (
        f"The loss is not finite: {order.loss!r} is {loss} in tower {tower} at step {order.global_step}. No checkpoint "
        "was replaced. Check that step's data, lower the learning rate, or set clip_grad_norm."
    )


class TowerRunner:
    def __init__(self, model: ModelDesc, device: torch.device, settings: Settings) -> None:
        move(model, device)
        self.model = model
        self.device, self.device_type = device, device.type  # torch makes a new string for every `.type`
        self.settings = settings
        self.parameters = list(model.parameters())
        self.take_stock()
        self.stager = Stager(model, device, settings.cast_inputs)
        self.hooks = Hooks()
        mode = settings.compile if isinstance(settings.compile, str) else "default"
        self._call: Any = torch.compile(model, mode=mode) if settings.compile else model
        self._run_backward = private_torch.choose_backward()
        self._replays_graphs = COMPILE_MODES[mode] != mode
        self._unread: list[tuple[Order, int, float, outputs.UnreadScalars]] = []
        self._read: list[Scalars] = []

    def take_stock(self) -> None:
        """Find the model's buffers and gradient hooks, which callbacks may have changed."""
        self.buffers = Buffers(self.model)
        self._hooked = [parameter for parameter in self.parameters if any(private_torch.gradient_hooks(parameter))]

    def seed(self, *parts: int | str) -> None:
        seed = seeding.derive(self.settings.seed, *parts)
        seeding.seed_globals(seed)
        if self.device_type == "cuda" and seeding.owns_globals():
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device_type == "mps" and seeding.owns_globals():
            torch.mps.manual_seed(seed)

    def parameter_names(self) -> list[str]:
        """By number, as the model now calls them."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [names.get(id(parameter), "?") for parameter in self.parameters]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def has_sparse_gradients(self) -> bool:
        for parameter in self.parameters:
            if (gradient := parameter.grad) is not None and gradient.layout is not torch.strided:
                return True
        return False

    def prepare(self, order: Order, towers: Sequence[int], datapoints: list[Any]) -> Prepared:
        inputs, weights = {}, []
        for tower, datapoint in zip(towers, datapoints, strict=True):
            with error_context(f"preparing tower {tower} at step {order.global_step}"):
                if self.hooks.listed and self.device_type == "cuda":  # they may write to inputs, which are not copied
                    datapoint = copy_arrays(datapoint)
                own = None if datapoint is None else self.stager.to_host(datapoint)
                weights.append(0.0 if own is None else self.weigh(own))
            if own is not None and weights[-1]:
                inputs[tower] = own
        return inputs, weights

    def will_run(self, datapoint: Any) -> bool:
        """Whether a tower would run this datapoint. The step itself reports one that is at fault."""
        with contextlib.suppress(Exception), seeding.preserved_globals():
            return self.weigh(self.stager.to_host(datapoint)) > 0
        return True

    def weigh(self, inputs: Inputs) -> float:
        if inputs.is_empty():
            return 0.0
        weight = float(self.model.batch_weight(*inputs.args, **inputs.kwargs))
        if not 0 <= weight < math.inf:
            raise ValueError(f"batch_weight returned {weight}. Return a count, or 0 to sit the step out.")
        return weight

    def forward(self, inputs: Inputs, model: Any = None) -> Mapping[str, Any]:
        """With `model`, that takes the place of the replica's own."""
        call = self._call if model is None else model
        if self._replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        as_they_are = self.device_type == "cpu" and inputs.is_flat
        args, kwargs = (inputs.args, inputs.kwargs) if as_they_are else self.stager.to_device(inputs)
        if self.settings.precision == "fp32":
            return outputs.by_name(call(*args, **kwargs))
        with autocast(self.device, self.settings.precision):
            return outputs.by_name(call(*args, **kwargs))

    def run_tower(
        self, order: Order, tower: int, inputs: Inputs, weight: float, scale: float, only: Only, share: float = 0
    ) -> list[Any]:
        """Add `scale` times the loss's gradient to `.grad` (of `only`, if given); return the fetches.

        Where towers' gradients are combined, `share` is the part of `scale` that weighs this one.
        """
        started, on_cpu = time.monotonic(), self.device_type == "cpu"
        with error_context(f"running tower {tower} at step {order.global_step}"):
            if self.hooks.listed:
                self.seed("pre_update", order.number, tower)
                hooked = self.hooks.before(tower, order.global_step, self.model, inputs)
            self.seed("tower", order.number, tower)
            named = self.forward(inputs)
            if self.hooks.listed:
                self.hooks.keep(hooked, named)
            loss = outputs.find_loss(named, order.loss)
            scalars = outputs.scalars_of(named, order.loss)
            if on_cpu:
                if not math.isfinite(scalars[order.loss]):
                    raise TowerError(_describe_non_finite(order, tower, scalars[order.loss]))
                self._read.append((order.number, tower, weight, scalars))
            else:  # reading would stall the device, so it waits for the log
                self._unread.append((order, tower, weight, outputs.UnreadScalars(scalars)))
            fetched = (
                outputs.fetch(order.fetches, {**order.known, **inputs.by_name(), **named}) if order.fetches else []
            )
            del named  # whatever backward does not need can be freed
            if self._hooked and share:
                with gradient_hooks.unweighted([p for p in self._hooked if p.requires_grad], share):
                    self._backward(loss, scale, only)
            else:
                self._backward(loss, scale, only)
            if share or scale != 1 or self.settings.clip_grad_norm is not None:
                self._separate_gradients()
        if on_cpu and time.monotonic() - started > _LARGE_TOWER_SECONDS:
            linux.return_freed_memory()
        return fetched

    def _backward(self, loss: torch.Tensor, scale: float, only: Only) -> None:
        if only and _runs_backward_itself(loss):
            self._run_backward(loss, scale, None)
            wanted = set(map(id, only))
            for parameter in self.parameters:
                if id(parameter) not in wanted:
                    parameter.grad = None
        elif only is None or only:
            self._run_backward(loss, scale, only)

    def _separate_gradients(self) -> None:
        """After `a.view(3) + b.view(3)`, both gradients are one memory, where a sum or a scale would count twice."""
        dense = [g for p in self.parameters if type(g := p.grad) is torch.Tensor and g.layout is torch.strided]
        if len({gradient.untyped_storage().data_ptr() for gradient in dense}) < len(dense):
            shared = {id(gradient) for group in model_tensors.overlapping(dense) for gradient in group}
            for parameter in self.parameters:
                if parameter.grad is not None and id(parameter.grad) in shared:
                    parameter.grad = parameter.grad.clone()

    def finish_hooks(self, order: Order, towers: Sequence[int]) -> None:
        for tower in towers if self.hooks.listed else ():
            self.seed("post_update", order.number, tower)
            self.hooks.after(tower)

    def add_scalars(self, order: Order, tower: int, weight: float, values: Mapping[str, float]) -> None:
        self._read.append((order.number, tower, weight, {name: float(value) for name, value in values.items()}))

    def read_scalars(self) -> tuple[int, int, str] | None:
        """Returns the first loss that is not finite, if any: its order's number, its tower, and what to tell."""
        unread, self._unread = self._unread, []
        for order, tower, weight, scalars in unread:
            if not math.isfinite(loss := (values := scalars.read())[order.loss]):
                return order.number, tower, _describe_non_finite(order, tower, loss)
            self._read.append((order.number, tower, weight, values))
        return None

    def take_scalars(self) -> list[Scalars]:
        read, self._read = self._read, []
        return read

    def result(self, fetched: Fetched) -> StepResult:
        return fetched, self.take_scalars(), self.hooks.take_records()
