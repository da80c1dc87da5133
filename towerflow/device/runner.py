"""One device's model, and one tower's forward and backward on it."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from towerflow.dataflow.datapoints import copy_arrays
from towerflow.device import gradient_hooks, outputs
from towerflow.device.early_gradients import EarlyGradients, Takers
from towerflow.device.hooks import Hooks
from towerflow.device.inputs import Inputs, Stager
from towerflow.device.messages import Fetched, StepRequest, StepResult
from towerflow.device.recent_inputs import RecentInputs
from towerflow.device.scalars import ScalarQueue
from towerflow.device.settings import COMPILE_MODES, Settings, autocast
from towerflow.forward_state.globals import Globals
from towerflow.forward_state.parameters import ParameterWatch
from towerflow.forward_state.towers import TowerState
from towerflow.forward_state.watch import weight_places
from towerflow.model import ModelDesc, register_with_transformers
from towerflow.processes.error_context import error_context
from towerflow.ranks.lockstep import isolated
from towerflow.torch_utils import model_tensors, private_torch
from towerflow.torch_utils.buffers import Buffers
from towerflow.torch_utils.moving import move
from towerflow.utils import linux, seeding

# Such a tower leaves large holes in the heap, and beside its arithmetic, faulting pages in again costs little.
_LARGE_TOWER_SECONDS = 2
_NO_CONTEXT = contextlib.nullcontext()


def _runs_backward_itself(loss: torch.Tensor) -> bool:
    """A node that is written in Python, as in re-entrant checkpointing, may reach parameters that the graph hides."""
    return any(isinstance(node, BackwardCFunction) for node in model_tensors.graph_nodes(loss))


class TowerRunner:
    """Holds a device's one copy of the model, and runs a tower's forward and backward on it. `first` is its first."""

    def __init__(self, model: ModelDesc, device: torch.device, settings: Settings, hooks: Hooks, first: int) -> None:
        move(model, device)
        register_with_transformers(model)
        self.model, self.settings, self.hooks = model, settings, hooks
        self.device, self.device_type = device, device.type  # torch makes a new string for every `.type`
        self.parameters = list(model.parameters())
        self.tower_state = TowerState(model, first, follows_code=not settings.is_asynchronous)
        self.parameter_watch = ParameterWatch(self.parameters, self.parameter_names, settings.towers > 1)
        self.globals = Globals(model, self.tower_state.follows)
        self.take_stock()
        self.stager = Stager(model, device, settings.cast_inputs)
        mode = settings.compile if isinstance(settings.compile, str) else "default"
        self._call: Any = torch.compile(model, mode=mode) if settings.compile else model
        self._run_backward = private_torch.choose_backward()
        self._replays_graphs = COMPILE_MODES[mode] != mode
        self.scalars = ScalarQueue(device)
        self.recent_inputs = RecentInputs(self.stager, self.scalars, on_cpu=self.device_type == "cpu")
        self.losses: list[torch.Tensor] = []  # this step's on a GPU, if it may be skipped

    def take_stock(self) -> None:
        """Find the model's buffers, weights and gradient hooks, which callbacks may have changed."""
        self.buffers, self.weight_places = Buffers(self.model), weight_places(self.model)
        self._hooked = [parameter for parameter in self.parameters if any(private_torch.gradient_hooks(parameter))]

    def seed(self, *parts: int | str) -> None:
        """Seed the global generators from the run's seed and `parts`, so that no draw depends on the device."""
        seed = seeding.derive(self.settings.seed, *parts)
        seeding.seed_globals(seed)
        if self.device_type == "cuda" and seeding.owns_globals():
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device_type == "mps" and seeding.owns_globals():
            torch.mps.manual_seed(seed)

    def parameter_names(self) -> list[str]:
        """Return the names of `parameters`, as the model now calls them."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [names.get(id(parameter), "?") for parameter in self.parameters]

    def clear_gradients(self) -> None:
        """Set every `.grad` to None."""
        for parameter in self.parameters:
            parameter.grad = None

    def prepare(
        self, request: StepRequest, towers: Sequence[int], datapoints: list[Any]
    ) -> tuple[dict[int, Inputs], list[float]]:
        """Return the inputs of the towers that will run, and the batch weights of all. One of weight 0 sits out."""
        inputs, weights, given = {}, [], {}
        for tower, datapoint in zip(towers, datapoints, strict=True):
            with error_context(f"preparing tower {tower} at step {request.step}"):
                if self.hooks.listed and self.device_type == "cuda":  # they may write to inputs, which are not copied
                    datapoint = copy_arrays(datapoint)
                own = None if datapoint is None else self.stager.to_host(datapoint)
                weights.append(0.0 if own is None else self.weigh(own))
            if own is not None and weights[-1]:
                inputs[tower], given[tower] = own, datapoint
        self.recent_inputs.keep(request.number, given, inputs)
        return inputs, weights

    def weigh(self, inputs: Inputs) -> float:
        """Return the batch weight, which is the number of samples unless the model's `batch_weight` says otherwise."""
        if inputs.is_empty():
            return 0.0
        weight = float(self.model.batch_weight(*inputs.args, **inputs.kwargs))
        if not 0 <= weight < math.inf:
            raise ValueError(f"batch_weight returned {weight}. Return a count, or 0 to sit the step out.")
        return weight

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which `forward` may be called. Every device enters it, even with nothing to run."""
        return _NO_CONTEXT

    def forward(self, inputs: Inputs, model: torch.nn.Module | None = None) -> Mapping[str, Any]:
        """Upload the inputs, and return the outputs by name. `model` takes the place of the compiled model."""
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
        self,
        request: StepRequest,
        tower: int,
        inputs: Inputs,
        weight: float,
        *,
        scale: float,
        only: list[torch.nn.Parameter] | None,
        share: float | None,
        takers: Takers | None = None,
    ) -> list[Any]:
        """Add `scale` times the loss's gradient to `.grad`, and return the values that the request fetches.

        `only` limits backward to some parameters. `share` is the part of `scale` that weighs this tower
        among others, or None if it trains alone. `takers` may be given their gradients during backward.
        """
        started, on_cpu = time.monotonic(), self.device_type == "cpu"
        with error_context(f"running tower {tower} at step {request.step}"), self.tower_state.turn(tower):
            self.parameter_watch.before_tower()
            early = EarlyGradients(self.parameters, takers) if takers else None
            if self.hooks.listed:
                self.seed("pre_update", request.number, tower)
                hooked = self.hooks.before(tower, request.global_step, self.model, inputs)
            self.seed("tower", request.number, tower)
            with _NO_CONTEXT if self.settings.runs_in_lockstep else isolated():
                named = self.forward(inputs)
            if self.hooks.listed:
                self.hooks.keep(hooked, named)
            loss = outputs.find_loss(named, request.loss)
            self.scalars.add_outputs(request, tower, weight, outputs.scalars_of(named, request.loss))
            if self.settings.skips_nonfinite and not on_cpu:
                self.losses.append(loss.detach())
            fetched = (
                outputs.fetch(request.fetches, {**request.known, **inputs.by_name(), **named})
                if request.fetches
                else []
            )
            del named  # whatever backward does not need can be freed
            if self._hooked and share:
                with gradient_hooks.unweighted([p for p in self._hooked if p.requires_grad], share):
                    self._backward(loss, scale, only)
            elif early:
                with early.taken_from(loss):
                    self._backward(loss, scale, only)
            else:
                self._backward(loss, scale, only)
            if share or scale != 1 or self.settings.clip_grad_norm is not None:
                model_tensors.separate_gradients(self.parameters)
            self.parameter_watch.after_tower()
        if on_cpu and time.monotonic() - started > _LARGE_TOWER_SECONDS:
            linux.return_freed_memory()
        return fetched

    @property
    def has_bad_loss(self) -> bool:
        """Whether a tower's loss in this step is known not to be finite. On a GPU that is learnt only later."""
        return self.device_type == "cpu" and bool(self.scalars.faults)

    def end_step(self) -> None:
        """After the device's last tower, show its first one's attributes to the update and the callbacks."""
        self.tower_state.end_step()
        self.parameter_watch.end_step()

    def undo_writes(self, only_if: torch.Tensor | None = None) -> None:
        """Give the untrained parameters that `forward` has written to in this step their earlier values."""
        written = self.parameter_watch.take()
        if only_if is not None:
            self.parameter_watch.put({n: torch.where(only_if, self.parameters[n].data, v) for n, v in written.items()})

    def _backward(self, loss: torch.Tensor, scale: float, only: list[Any] | None) -> None:
        if only and _runs_backward_itself(loss):
            self._run_backward(loss, scale, None)
            wanted = set(map(id, only))
            for parameter in self.parameters:
                if id(parameter) not in wanted:
                    parameter.grad = None
        elif only is None or only:
            self._run_backward(loss, scale, only)

    def finish_hooks(self, request: StepRequest) -> None:
        """Call the tower hooks' `post_update` for the towers that have run since the last call."""

        @contextlib.contextmanager
        def as_tower(tower: int) -> Iterator[None]:
            self.seed("post_update", request.number, tower)
            with self.tower_state.turn(tower):
                yield

        self.hooks.after(as_tower)

    def add_scalars(self, request: StepRequest, tower: int, weight: float, values: Mapping[str, float]) -> None:
        """Log more scalars with those that a tower's forward returned."""
        self.scalars.add_numbers(request, tower, weight, values)

    def result(self, fetched: Fetched) -> StepResult:
        """Return the answer to a step: the fetches, and whatever is ready for the log without a wait."""
        rows, faults = self.scalars.take()
        return StepResult(fetched, rows, self.hooks.take_records(), faults)
