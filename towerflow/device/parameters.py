"""From combined gradients to new weights: unscale, clip, and step the optimizer on what this device owns."""

import math
from typing import Any

import torch
from torch import optim

from towerflow.comm.base import Transport
from towerflow.device import fused
from towerflow.device.runner import TowerRunner
from towerflow.model import overrides_before_update
from towerflow.torch_utils import model_tensors, private_torch, tensors
from towerflow.utils import checks

Chosen = list[optim.Optimizer]  # those that one step applies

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
    def __init__(self, replica: TowerRunner) -> None:
        self.replica = replica
        self.built = replica.model.optimizer()
        self.optimizers: dict[Any, optim.Optimizer] = (
            dict(self.built) if isinstance(self.built, dict) else {None: self.built}
        )
        self._numbers = {id(parameter): number for number, parameter in enumerate(replica.parameters)}
        self.sees_all_gradients = overrides_before_update(replica.model)
        self.loss_scale = _FIRST_LOSS_SCALE if replica.settings.precision == "fp16" else 1.0
        self.steps_since_overflow = self._updates = 0
        self.rate_used: Any = None
        self.kept_gradients: dict[int, torch.Tensor] = {}
        for optimizer in self.optimizers.values() or [None]:
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(f"optimizer() must return a torch optimizer or a dict of them, not {self.built!r}.")
            if isinstance(optimizer, optim.LBFGS):
                raise ValueError("LBFGS runs the model again within its step, which towers cannot. Use another.")
            private_torch.repair_copy(optimizer)
        self.groups()
        self._all = list(self.optimizers.values())
        self._steps = {id(optimizer): fused.choose_step(optimizer, replica.device) for optimizer in self._all}

    def numbers_of(self, parameters: list[torch.Tensor]) -> list[int]:
        try:
            return [self._numbers[id(parameter)] for parameter in parameters]
        except KeyError:
            raise ValueError(
                "The optimizer holds a tensor that was not among the model's parameters at the launch. "
                "Create it in the model's __init__, as an attribute that is a torch.nn.Parameter."
            ) from None

    def groups(self) -> list[list[dict[str, Any]]]:
        """Each optimizer's parameter groups, with numbers for parameters."""
        return [
            [{**group, "params": self.numbers_of(group["params"])} for group in optimizer.param_groups]
            for optimizer in self.optimizers.values()
        ]

    def set_groups(self, groups: list[list[dict[str, Any]]]) -> None:
        parameters = self.replica.parameters
        for optimizer, wanted in zip(self.optimizers.values(), groups, strict=True):
            del optimizer.param_groups[len(wanted) :]
            for index, group in enumerate(wanted):
                group = {**group, "params": [parameters[number] for number in group["params"]]}
                if index < len(optimizer.param_groups):
                    optimizer.param_groups[index].update(group)
                else:
                    optimizer.add_param_group(group)

    def choose(self, name: str | None) -> Chosen:
        """The optimizer of that name or, without a name, all."""
        if name is None:
            return self._all
        if name not in self.optimizers:
            raise ValueError(f"There is no optimizer {name!r}. {checks.suggest(name, map(str, self.optimizers))}")
        return [self.optimizers[name]]

    def trained_by(self, chosen: Chosen) -> list[int]:
        """The parameters whose gradients a step of these optimizers needs."""
        parameters = self.replica.parameters
        numbers = range(len(parameters)) if len(chosen) == len(self._all) else self._held_by(chosen)
        return [number for number in numbers if parameters[number].requires_grad]

    def changed_by(self, chosen: Chosen) -> list[int]:
        """The parameters that an update may change. `before_update` may move frozen ones too."""
        return list(range(len(self.replica.parameters))) if self.sees_all_gradients else self.trained_by(chosen)

    def only(self, chosen: Chosen) -> list[Any] | None:
        """The parameters that backward should be limited to, if there are other optimizers."""
        return [self.replica.parameters[n] for n in self.trained_by(chosen)] if len(chosen) < len(self._all) else None

    def _held_by(self, chosen: Chosen) -> list[int]:
        groups = (group for optimizer in chosen for group in optimizer.param_groups)
        return sorted({n for group in groups for n in self.numbers_of(group["params"])})

    def count_hooks(self) -> int:
        """An optimizer that does not show its hooks counts as having one."""
        return sum(1 if hooks is None else len(hooks) for hooks in map(private_torch.step_hooks, self._all))

    def _runs_users_code(self) -> bool:
        standard = all(type(optimizer) in _PER_TENSOR for optimizer in self._all)
        return self.sees_all_gradients or self.count_hooks() > 0 or not standard

    def is_elementwise(self) -> bool:
        """Whether the update is known not to depend on the order of a weight's elements in memory."""
        return not self._runs_users_code() and all(type(optimizer) in fused.FUSABLE for optimizer in self._all)

    def describe_kernels(self) -> str:
        """A sentence for the log: whether the optimizers take fused kernels, and if not, why."""
        names, states = self.replica.parameter_names(), []
        for optimizer in self._all:
            reason = fused.why_not(optimizer, self.replica.device_type, self._steps[id(optimizer)])
            if not reason and (
                odd := [n for n in self._held_by([optimizer]) if not fused.fits(self.replica.parameters[n])]
            ):
                reason = f"{names[odd[0]]} is not a dense float32 or float64 tensor"
            states.append(
                f"off for {type(optimizer).__name__}: {reason}" if reason else f"on for {type(optimizer).__name__}"
            )
        return f"Fused kernels are {'; '.join(states)}."

    def assign_owners(self, devices: int) -> list[int]:
        """Each parameter's owner, with the sizes balanced. One owner takes all if it must see all."""
        parameters = self.replica.parameters
        owners = [0] * len(parameters)
        if self._runs_users_code() or model_tensors.overlapping(parameters):
            return owners
        loads = {True: [0] * devices, False: [0] * devices}  # frozen ones apart, as they may never be trained
        for number in sorted(range(len(parameters)), key=lambda n: -parameters[n].numel()):
            load = loads[parameters[number].requires_grad]
            owners[number] = max(range(devices), key=lambda rank: (-load[rank], rank))
            load[owners[number]] += parameters[number].numel()
        return owners

    def update(self, chosen: Chosen, transport: Transport, sparse: bool) -> None:
        """`sparse` says whether any owner has a sparse gradient."""
        settings = self.replica.settings
        if settings.precision == "fp16" and not self._unscale(transport):
            return
        if self.sees_all_gradients and transport.is_owner:
            self.replica.model.before_update()
            self.note_rate()
            for parameter in self.replica.parameters:
                if parameter.grad is not None:
                    parameter.grad = tensors.laid_out_as(parameter, parameter.grad)
        if settings.clip_grad_norm is not None or settings.own_loop or self._updates % _NORM_EVERY == 0:
            self._measure_and_clip(chosen, transport)
        self._updates += 1
        if settings.own_loop:
            self.kept_gradients = {
                n: p.grad.clone() for n, p in enumerate(self.replica.parameters) if p.grad is not None
            }
        for optimizer in chosen if transport.is_owner else ():
            optimizer.step() if sparse else self._steps[id(optimizer)](optimizer, self.replica.device_type)
            if self.sees_all_gradients or type(optimizer) not in _PER_TENSOR:
                transport.reclaim_weights()

    def note_rate(self) -> None:
        """Keep the first group's rate as that of the step under way, for the log. A tensor is not read yet."""
        rate = self._all[0].param_groups[0].get("lr")
        self.rate_used = rate.clone() if isinstance(rate, torch.Tensor) else rate

    def _measure_and_clip(self, chosen: Chosen, transport: Transport) -> None:
        held = [self.replica.parameters[number] for number in self._held_by(chosen)]
        before = after = self._norm(held, transport)
        if (limit := self.replica.settings.clip_grad_norm) is not None:
            factor = (limit / (before + 1e-6)).clamp(max=1)
            _scale(held, factor)
            after = before * factor
        transport.link.meter.norms.append((before, after))

    def _unscale(self, transport: Transport) -> bool:
        """Whether the gradients are finite. If not, the step is skipped and the scale halves."""
        _scale(self.replica.parameters, 1 / self.loss_scale)
        finite = math.isfinite(self._norm(self.replica.parameters, transport))
        self.steps_since_overflow = self.steps_since_overflow + 1 if finite else 0
        if self.steps_since_overflow % _LOSS_SCALE_GROWS_AFTER == 0:
            self.loss_scale *= 2 if finite else 0.5
        if self.loss_scale < 2.0**-24:
            raise FloatingPointError("The gradients are not finite at any loss scale. Use precision='bf16'.")
        return finite

    def _norm(self, parameters: list[Any], transport: Transport) -> torch.Tensor:
        """Taken over the tensors' norms in parameter order, so its bits do not depend on who owns what."""
        zero = torch.zeros((), dtype=torch.float32, device=self.replica.device)
        gradients = [tensors.stored_values(p.grad) for p in parameters if p.grad is not None]
        norms = iter(private_torch.norm_of_each(gradients))
        each = torch.stack([zero if p.grad is None else next(norms).float() for p in parameters])
        return torch.linalg.vector_norm(transport.merge(each))

    def conform_state(self) -> None:
        """Lay the optimizers' state out as its parameters are, and on their device, as if they had never moved."""
        for optimizer in self._all:
            _move_state(optimizer)
            for parameter, state in optimizer.state.items():
                for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
                    if key != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                        state[key] = tensors.laid_out_as(parameter, value)


def _move_state(optimizer: optim.Optimizer) -> None:
    """It may have been made before the launch. torch keeps its counters on the host, unless a kernel counts."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = getattr(optimizer, "state", {}).get(parameter, {})
            for key, value in state.items():
                is_elsewhere = isinstance(value, torch.Tensor) and value.device != parameter.device
                if is_elsewhere and (counts_on_device or not value.is_cpu or key not in ("step", "mu_product")):
                    state[key] = value.to(parameter.device)


def _scale(parameters: list[Any], factor: Any) -> None:
    private_torch.multiply_each([parameter.grad for parameter in parameters if parameter.grad is not None], factor)
