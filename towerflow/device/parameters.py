"""From combined gradients to new weights: unscale, clip, and step the optimizer on what this device owns."""

import math
from typing import Any

import torch
from torch import optim

from towerflow.checkpoint import encoding
from towerflow.comm.base import Communicator, has_sparse_gradients
from towerflow.device import fused, optimizer_state
from towerflow.device.runner import TowerRunner
from towerflow.meter import Meter
from towerflow.model import overrides_before_update
from towerflow.torch_utils import model_tensors, private_torch, tensors
from towerflow.utils import checks, linux

# These exact classes treat every tensor on its own, so several owners can share the work.
_PER_TENSOR = {
    getattr(optim, name, None)
    for name in (
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop"),
        *("ASGD", "Adafactor", "Muon", "SparseAdam"),
    )
}
_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_GROWS_AFTER = 2000
_NORM_EVERY = 50  # updates, where only the stats want it, as it takes a pass over the gradients


class ParameterStore:
    """One device's optimizers, and the update that they make.

    A parameter's *number* is its index in `model.parameters()`. A `name` is a key of the dict that the model's
    `optimizer()` returned, or None for all of the optimizers.
    """

    def __init__(self, runner: TowerRunner, meter: Meter) -> None:
        self.runner, self._meter = runner, meter
        # It is as the user made it: one optimizer, or a dict. A launch that does not train has one with nothing in it.
        self.built = runner.model.optimizer() if runner.settings.trains else optim.SGD([{"params": []}])
        self.optimizers: dict[Any, optim.Optimizer] = (
            dict(self.built) if isinstance(self.built, dict) else {None: self.built}
        )
        self._numbers = {id(parameter): number for number, parameter in enumerate(runner.parameters)}
        self.has_before_update = overrides_before_update(runner.model)
        self.loss_scale = _FIRST_LOSS_SCALE if runner.settings.precision == "fp16" else 1.0
        self.steps_since_overflow = self.updates = 0
        self.rate_used: Any = None
        self.norms: list[Any] | None = None  # if it is a list, each update adds its gradient's norm
        self._kept_gradients: dict[int, torch.Tensor] = {}
        for optimizer in self.optimizers.values() or [None]:
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(f"optimizer() must return a torch optimizer or a dict of them, not {self.built!r}.")
            if isinstance(optimizer, optim.LBFGS):
                raise ValueError("LBFGS runs the model again within its step, which towers cannot. Use another.")
            private_torch.repair_copy(optimizer)
        self.groups()  # which raises for a tensor that is not the model's
        self._all = list(self.optimizers.values())
        self._updated: list[Any] = runner.parameters  # the tensors that the optimizers step on, by number
        self._received: dict[int, dict[Any, Any]] = {}  # state that is being loaded, by the optimizer's index
        self._choose_steps(runner.device)

    def _choose_steps(self, device: torch.device) -> None:
        self._steps = {id(optimizer): fused.choose_step(optimizer, device) for optimizer in self._all}

    def numbers_of(self, parameters: list[torch.Tensor]) -> list[int]:
        """Return the numbers of these parameters."""
        try:
            return [self._numbers[id(parameter)] for parameter in parameters]
        except KeyError:
            raise ValueError(
                "The optimizer holds a tensor that was not among the model's parameters at the launch. "
                "Create it in the model's __init__, as an attribute that is a torch.nn.Parameter."
            ) from None

    def groups(self) -> list[list[dict[str, Any]]]:
        """Return each optimizer's parameter groups, with numbers for parameters."""
        return [
            [{**group, "params": self.numbers_of(group["params"])} for group in optimizer.param_groups]
            for optimizer in self.optimizers.values()
        ]

    def set_groups(self, groups: list[list[dict[str, Any]]]) -> None:
        """Make the parameter groups those that `groups` returned on another device, or before a save."""
        parameters = self.runner.parameters
        for optimizer, wanted in zip(self.optimizers.values(), groups, strict=True):
            del optimizer.param_groups[len(wanted) :]
            for index, group in enumerate(wanted):
                group = {**group, "params": [parameters[number] for number in group["params"]]}
                if index < len(optimizer.param_groups):
                    optimizer.param_groups[index].update(group)
                else:
                    optimizer.add_param_group(group)

    def choose(self, name: str | None) -> list[optim.Optimizer]:
        """Return the optimizer of that name or, without a name, all."""
        if name is None:
            return self._all
        if name not in self.optimizers:
            raise ValueError(f"There is no optimizer {name!r}. {checks.suggest(name, map(str, self.optimizers))}")
        return [self.optimizers[name]]

    def trained_by(self, name: str | None) -> list[int]:
        """Return the parameters whose gradients a step of this optimizer needs."""
        parameters = self.runner.parameters
        numbers = range(len(parameters)) if name is None or len(self._all) == 1 else self._held_by(self.choose(name))
        return [number for number in numbers if parameters[number].requires_grad]

    def trained(self) -> set[int]:
        """Return the parameters that some optimizer trains."""
        return {number for number in self._held_by(self._all) if self.runner.parameters[number].requires_grad}

    def changed_by(self, name: str | None) -> list[int]:
        """Return the parameters that an update may change. `before_update` may move frozen ones too."""
        return list(range(len(self.runner.parameters))) if self.has_before_update else self.trained_by(name)

    def backward_inputs(self, name: str | None) -> list[Any] | None:
        """Return the parameters that backward should be limited to, if there are other optimizers."""
        is_limited = name is not None and len(self._all) > 1
        return [self.runner.parameters[number] for number in self.trained_by(name)] if is_limited else None

    def _held_by(self, chosen: list[optim.Optimizer]) -> list[int]:
        groups = (group for optimizer in chosen for group in optimizer.param_groups)
        return sorted({n for group in groups for n in self.numbers_of(group["params"])})

    def count_hooks(self) -> int:
        """Return how many step hooks there are. An optimizer that does not show its own counts as having one."""
        return sum(1 if hooks is None else len(hooks) for hooks in map(private_torch.step_hooks, self._all))

    def _runs_users_code(self) -> bool:
        standard = all(type(optimizer) in _PER_TENSOR for optimizer in self._all)
        return self.has_before_update or self.count_hooks() > 0 or not standard

    def is_elementwise(self) -> bool:
        """Return whether the update is known not to depend on the order of a weight's elements in memory."""
        return not self._runs_users_code() and all(type(optimizer) in fused.FUSABLE for optimizer in self._all)

    def describe_kernels(self) -> str:
        """Return a sentence for the log: whether the optimizers take fused kernels, and if not, why."""
        names, states = self.runner.parameter_names(), []
        for optimizer in self._all:
            reason = fused.why_not(optimizer, self.runner.device_type, self._steps[id(optimizer)])
            if not reason and (odd := [n for n in self._held_by([optimizer]) if not fused.fits(self._updated[n])]):
                reason = f"{names[odd[0]]} is not a dense float32 or float64 tensor"
            states.append(
                f"off for {type(optimizer).__name__}: {reason}" if reason else f"on for {type(optimizer).__name__}"
            )
        return f"Fused kernels are {'; '.join(states)}."

    def assign_owners(self, devices: int) -> list[int]:
        """Return each parameter's owner, with the sizes balanced. One owner takes all if it must see all."""
        parameters = self.runner.parameters
        owners = [0] * len(parameters)
        if self._runs_users_code() or model_tensors.overlapping(parameters):
            return owners
        loads = {True: [0] * devices, False: [0] * devices}  # frozen ones apart, as they may never be trained
        for number in sorted(range(len(parameters)), key=lambda n: -parameters[n].numel()):
            load = loads[parameters[number].requires_grad]
            owners[number] = max(range(devices), key=lambda rank: (-load[rank], rank))
            load[owners[number]] += parameters[number].numel()
        return owners

    def update(
        self,
        name: str | None,
        comm: Communicator | None = None,
        sparse: bool | None = None,
        *,
        skip: bool | torch.Tensor = False,
        norm: torch.Tensor | None = None,
    ) -> None:
        """Apply the gradients in `.grad`: unscale them, call `before_update`, clip them, and step the optimizer.

        After `comm.finish_reduce`, pass `comm`, which knows the owners, and that call's result as `sparse`. Nothing is
        applied if a loss was not finite, or with `skip`, which may be a flag on the GPU unless `why_host_must_decide`.
        `norm` is the result of `gradient_norm`, if the caller has it already.
        """
        runner, settings, chosen = self.runner, self.runner.settings, self.choose(name)
        is_owner = comm is None or comm.is_owner
        if self.norms is not None:
            self.norms.append(math.nan if norm is None else norm)
        if skip is True or runner.has_bad_loss or (comm and comm.has_bad_loss):
            return
        if sparse is None:  # the caller has assigned the gradients itself
            sparse = has_sparse_gradients(runner.parameters)
            self._conform_gradients()
        if settings.precision == "fp16" and not self._unscale(comm):
            return
        if self.has_before_update and is_owner:
            self._before_update()
            self.note_rate()
            self._conform_gradients()
        needs_norm = settings.clip_grad_norm is not None or settings.keeps_gradients or self.norms is not None
        if needs_norm or self.updates % _NORM_EVERY == 0:
            self._clip(chosen, self.gradient_norm(name, comm) if norm is None or self.has_before_update else norm)
        self.updates += 1
        if settings.keeps_gradients:
            self._kept_gradients = {n: p.grad.clone() for n, p in enumerate(self._updated) if p.grad is not None}
        for optimizer in chosen if is_owner else ():
            if skip is False:
                self._step(optimizer, sparse)
            else:
                with fused.skipping_if(optimizer, skip):
                    self._step(optimizer, sparse)
            if comm and (self.has_before_update or type(optimizer) not in _PER_TENSOR):
                comm.reclaim_parameters()

    def why_host_must_decide(self, name: str | None, sparse: bool) -> str | None:
        """Return why `update` cannot be given a `skip` that is on the GPU, or None if it can."""
        if self.runner.settings.precision == "fp16":
            return "the precision is fp16"
        if self.has_before_update or self.count_hooks():
            return "before_update or an optimizer hook runs"
        for optimizer in self.choose(name):
            if sparse or not fused.can_skip(optimizer, self.runner.device_type, self._steps[id(optimizer)]):
                return f"{type(optimizer).__name__} takes no fused kernel, or has to create state"
        return None

    def _before_update(self) -> None:
        self.runner.model.before_update()

    def _step(self, optimizer: optim.Optimizer, sparse: bool) -> None:
        if sparse:
            optimizer.step()
        else:
            self._steps[id(optimizer)](optimizer, self.runner.device_type)  # with a fused kernel where there is one

    def _conform_gradients(self) -> None:
        """Fused kernels would misread a gradient that was assigned with other strides than its parameter's."""
        for parameter in self._updated:
            if parameter.grad is not None:
                parameter.grad = tensors.laid_out_as(parameter, parameter.grad)

    def kept_gradients(self, comm: Communicator) -> dict[int, torch.Tensor]:
        """Return this device's part of the last update's gradients, which are kept for a user's own loop."""
        return self._kept_gradients if comm.rank == 0 or comm.owners else {}

    @property
    def learning_rate(self) -> float | None:
        """The rate of the first optimizer's first group, if it has one."""
        rate = self._all[0].param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def note_rate(self) -> None:
        """Keep the first group's rate as that of the step under way, for the log. A tensor is not read yet."""
        rate = self._all[0].param_groups[0].get("lr")
        self.rate_used = rate.clone() if isinstance(rate, torch.Tensor) else rate

    def gradient_norm(self, name: str | None, comm: Communicator | None) -> torch.Tensor:
        """Return the norm of the whole gradient that this optimizer is about to apply. All devices must ask."""
        return self._norm([self._updated[number] for number in self._held_by(self.choose(name))], comm)

    def own_gradients(self) -> list[torch.Tensor | None]:
        """Return, by number, the gradients that this device would apply now, without fp16's loss scale."""
        return [None if p.grad is None else tensors.stored_values(p.grad) / self.loss_scale for p in self._updated]

    def _clip(self, chosen: list[optim.Optimizer], norm: torch.Tensor) -> None:
        clipped = norm
        if (limit := self.runner.settings.clip_grad_norm) is not None:
            factor = (limit / (norm + 1e-6)).clamp(max=1)
            _scale([self._updated[number] for number in self._held_by(chosen)], factor)
            clipped = norm * factor
        self._meter.norms.append((norm, clipped))
        if self.norms:
            self.norms[-1] = norm

    def _unscale(self, comm: Communicator | None) -> bool:
        """Return whether the gradients are finite. If not, the step is skipped and the scale halves."""
        _scale(self._updated, 1 / self.loss_scale)
        if not math.isfinite(self._norm(self._updated, comm)):
            self.note_overflow()
            return False
        self.steps_since_overflow += 1
        if self.steps_since_overflow % _LOSS_SCALE_GROWS_AFTER == 0:
            self.loss_scale *= 2
        return True

    def note_overflow(self) -> None:
        """Halve fp16's loss scale, as a gradient was not finite."""
        self.steps_since_overflow, self.loss_scale = 0, self.loss_scale / 2
        if self.loss_scale < 2.0**-24:
            raise FloatingPointError("The gradients are not finite at any loss scale. Use precision='bf16'.")

    def _norm(self, parameters: list[Any], comm: Communicator | None) -> torch.Tensor:
        """The norm is taken over the tensors' norms in parameter order, so who owns what changes no bit."""
        zero = torch.zeros((), dtype=torch.float32, device=self.runner.device)
        gradients = [tensors.stored_values(p.grad) for p in parameters if p.grad is not None]
        norms = iter(private_torch.norm_of_each(gradients))
        each = torch.stack([zero if p.grad is None else next(norms).float() for p in parameters])
        return torch.linalg.vector_norm(comm.merge_owned(each) if comm else each)

    def set_loss_scale(self, scale: float, steps_since_overflow: int) -> None:
        """Put back the state of fp16's loss scaling."""
        self.loss_scale, self.steps_since_overflow = scale, steps_since_overflow

    def conform_state(self) -> None:
        """Lay the optimizers' state out as its parameters are, and on their device, as if they had never moved."""
        for optimizer in self._all:
            optimizer_state.conform(optimizer)

    def export_state(self, comm: Communicator) -> list[dict[str, Any]] | None:
        """Return each optimizer's `state_dict`, cut down to what this device owns, or None if it adds nothing."""
        if comm.rank > 0 and (comm.owners is None or not comm.is_owner):
            return None
        shares = [self._owned(optimizer, optimizer.state_dict(), comm) for optimizer in self._all]
        is_copied_anyway = comm.rank > 0 and comm.placement.on_cpus  # on its way to the chief
        return shares if is_copied_anyway else encoding.plain(shares, "The optimizer's state")

    def load_state(self, wholes: list[dict[str, Any]], comm: Communicator) -> None:
        """Load what this device owns of each optimizer's whole `state_dict`."""
        for optimizer, whole in zip(self._all, wholes, strict=True):
            optimizer_state.load(
                optimizer, encoding.plain(self._owned(optimizer, whole, comm), "The optimizer's state")
            )
        self.conform_state()

    def drop_state(self) -> None:
        """Free the state of torch's own optimizers, which a checkpoint's is about to replace."""
        for optimizer in self._all:
            if type(optimizer) in _PER_TENSOR:
                optimizer.state.clear()

    def shares_of(self, index: int, key: Any, entry: Any, comm: Communicator) -> list[Any]:
        """Return what each device needs, or None, of one entry in the "state" of an optimizer's `state_dict`."""
        number = self._number_at(index, key) if comm.owners else None
        ranks = range(comm.control.size)
        return [entry if number is None or comm.owners[number] == rank else None for rank in ranks]  # type: ignore[index]

    def _number_at(self, index: int, key: Any) -> int | None:
        held = [parameter for group in self._all[index].param_groups for parameter in group["params"]]
        return self._numbers[id(held[key])] if isinstance(key, int) and key < len(held) else None

    @linux.mapping_large_blocks()
    def receive_state(self, entries: list[tuple[int, Any, Any]] | None) -> None:
        """Copy such entries for `load_received`, each given with its optimizer's index and key. None begins anew."""
        if entries is None:
            self._received = {}
        for index, key, entry in entries or ():
            if entry is not None:
                self._received.setdefault(index, {})[key] = encoding.plain(entry, "The optimizer's state")

    def load_received(self, outlines: list[dict[str, Any]]) -> None:
        """Load each optimizer's `state_dict`, of which `outlines` lack the entries that have been received."""
        for index, (optimizer, outline) in enumerate(zip(self._all, outlines, strict=True)):
            received = {"state": self._received.pop(index, {})} if "state" in outline else {}
            optimizer_state.load(optimizer, outline | received)
        self.conform_state()

    def _owned(self, optimizer: optim.Optimizer, whole: dict[str, Any], comm: Communicator) -> dict[str, Any]:
        if comm.owners is None or "state" not in whole:
            return whole
        numbers = [n for group in optimizer.param_groups for n in self.numbers_of(group["params"])]
        owned = {key: own for key, own in whole["state"].items() if not isinstance(key, int) or comm.owns(numbers[key])}
        return {**whole, "state": owned}

    def restore_rate(self, rate: float | None) -> None:
        """Put back the rate that `note_rate` kept before a save."""
        self.rate_used = rate


def _scale(parameters: list[Any], factor: Any) -> None:
    private_torch.multiply_each([parameter.grad for parameter in parameters if parameter.grad is not None], factor)
