"""From combined gradients to new weights: unscale, clip, and step the optimizer on what this device owns."""

import math
from typing import Any

import torch
from torch import optim

from towerflow.model import overrides_before_update
from towerflow.towers import fused
from towerflow.towers.layout import laid_out_as
from towerflow.towers.replica import Replica
from towerflow.towers.transport import Transport
from towerflow.utils import checks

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


class Updater:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.built = replica.model.optimizer()
        self.optimizers: dict[Any, optim.Optimizer] = (
            dict(self.built) if isinstance(self.built, dict) else {None: self.built}
        )
        self._numbers = {id(parameter): number for number, parameter in enumerate(replica.parameters)}
        self.sees_all_gradients = overrides_before_update(replica.model)
        self.loss_scale = _FIRST_LOSS_SCALE if replica.settings.precision == "fp16" else 1.0
        self.steps_since_overflow = self._updates = 0
        self.kept_gradients: dict[int, torch.Tensor] = {}
        for optimizer in self.optimizers.values() or [None]:
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(f"optimizer() must return a torch optimizer or a dict of them, not {self.built!r}.")
            if isinstance(optimizer, optim.LBFGS):
                raise ValueError("LBFGS runs the model again within its step, which towers cannot. Use another.")
        self.groups()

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

    def choose(self, name: str | None) -> optim.Optimizer:
        if name is None and len(self.optimizers) == 1:
            return next(iter(self.optimizers.values()))
        if name is None:
            raise ValueError(
                f"The model has the optimizers {list(self.optimizers)}. Subclass the trainer and override "
                "run_step() to call self.minimize(loss=..., optimizer=...) for each."
            )
        if name not in self.optimizers:
            raise ValueError(f"There is no optimizer {name!r}. {checks.suggest(name, map(str, self.optimizers))}")
        return self.optimizers[name]

    def trained_by(self, optimizer: optim.Optimizer) -> list[int]:
        """The parameters whose gradients a step of this optimizer needs."""
        parameters = self.replica.parameters
        numbers = range(len(parameters)) if len(self.optimizers) == 1 else self._held_by(optimizer)
        return [number for number in numbers if parameters[number].requires_grad]

    def changed_by(self, optimizer: optim.Optimizer) -> list[int]:
        """The parameters that an update may change. `before_update` may move frozen ones too."""
        return list(range(len(self.replica.parameters))) if self.sees_all_gradients else self.trained_by(optimizer)

    def only(self, optimizer: optim.Optimizer) -> list[Any] | None:
        """The parameters that backward should be limited to, if there are other optimizers."""
        return [self.replica.parameters[n] for n in self.trained_by(optimizer)] if len(self.optimizers) > 1 else None

    def _held_by(self, optimizer: optim.Optimizer) -> list[int]:
        return sorted({n for group in optimizer.param_groups for n in self.numbers_of(group["params"])})

    def count_hooks(self) -> int:
        kinds = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
        return sum(len(getattr(optimizer, kind, ())) for optimizer in self.optimizers.values() for kind in kinds)

    def assign_owners(self, devices: int) -> list[int]:
        """Each parameter's owner, with the sizes balanced. One owner takes all if it must see all."""
        parameters = self.replica.parameters
        owners = [0] * len(parameters)
        standard = all(type(optimizer) in _PER_TENSOR for optimizer in self.optimizers.values())
        if self.sees_all_gradients or self.count_hooks() or not standard:
            return owners
        loads = {True: [0] * devices, False: [0] * devices}  # frozen ones apart, as they may never be trained
        for number in sorted(range(len(parameters)), key=lambda n: -parameters[n].numel()):
            load = loads[parameters[number].requires_grad]
            owners[number] = max(range(devices), key=lambda rank: (-load[rank], rank))
            load[owners[number]] += parameters[number].numel()
        return owners

    def update(self, optimizer: optim.Optimizer, transport: Transport, sparse: bool) -> None:
        """`sparse` says whether any owner has a sparse gradient."""
        settings = self.replica.settings
        if settings.precision == "fp16" and not self._unscale(transport):
            return
        if self.sees_all_gradients and transport.is_owner:
            self.replica.model.before_update()
            for parameter in self.replica.parameters:
                if parameter.grad is not None:
                    parameter.grad = laid_out_as(parameter, parameter.grad)
        if settings.clip_grad_norm is not None or settings.own_loop or self._updates % _NORM_EVERY == 0:
            self._measure_and_clip(optimizer, transport)
        self._updates += 1
        if settings.own_loop:
            self.kept_gradients = {
                n: p.grad.clone() for n, p in enumerate(self.replica.parameters) if p.grad is not None
            }
        if transport.is_owner:
            optimizer.step() if sparse else fused.step(optimizer, self.replica.device_type)
            if self.sees_all_gradients or type(optimizer) not in _PER_TENSOR:
                transport.reclaim_weights()

    def _measure_and_clip(self, optimizer: optim.Optimizer, transport: Transport) -> None:
        held = [self.replica.parameters[number] for number in self._held_by(optimizer)]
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
        gradients = [
            p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None
        ]
        norms = iter(torch._foreach_norm(gradients) if gradients else ())
        each = torch.stack([zero if p.grad is None else next(norms).float() for p in parameters])
        return torch.linalg.vector_norm(transport.merge(each))

    def conform_state(self) -> None:
        """Fused kernels walk raw memory, so state must be laid out as its parameter is, and on its device."""
        for optimizer in self.optimizers.values():
            groups = fused.fusable_groups(optimizer, self.replica.device_type)
            fusable = {id(p) for group in groups for p in group["params"]}
            for parameter, state in optimizer.state.items():
                for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
                    if key == "step" and id(parameter) in fusable:
                        state[key] = torch.as_tensor(value).to(parameter.device, torch.float32)
                    elif key != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                        state[key] = laid_out_as(parameter, value)


def _scale(parameters: list[Any], factor: Any) -> None:
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        torch._foreach_mul_(gradients, factor)
