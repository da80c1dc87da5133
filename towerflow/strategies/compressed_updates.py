"""Towers that tell each other of their own optimizer steps."""

import copy
from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.device.runner import Order, StepResult
from towerflow.device.worker import Group, Share
from towerflow.processes.error_context import error_context
from towerflow.sharing import GradientsAccumulator
from towerflow.strategies.per_tower_optimizer import Turns
from towerflow.torch_utils import tensors
from towerflow.utils import checks, logger
from towerflow.utils.nested import map_leaves


class Sharers(Turns):
    """No tower keeps its own update, so all have the same weights at every step."""

    def __init__(self, group: Group, prototype: GradientsAccumulator, average: bool) -> None:
        super().__init__(group)
        if any(p.requires_grad and p.element_size() < 4 for p in group.replica.parameters):
            raise ValueError(
                "Steps as small as a threshold would round away in 16-bit parameters. Keep them in float32, "
                "and set precision='bf16'."
            )
        self._prototype, self._average = prototype, average
        # For each optimizer: the parameters that its updates cover, and each tower's accumulator.
        self._numbers: dict[str | None, list[int]] = {}
        self._accumulators: dict[str | None, dict[int, GradientsAccumulator]] = {}

    def _accumulators_for(self, name: str | None, numbers: list[int]) -> dict[int, GradientsAccumulator]:
        if self._numbers.get(name) != numbers:
            if name in self._numbers and self.group.link.rank == 0:
                logger.warning("Other parameters are trained from here on, so the unsent residuals are dropped.")
            self._numbers[name] = numbers
            self._accumulators[name] = {tower: copy.deepcopy(self._prototype) for tower in self.group.towers}
        return self._accumulators[name]

    def step(self, order: Order, share: Share) -> StepResult:
        group, replica = self.group, self.group.replica
        inputs, own_weights = group.prepare(order, share)
        weights = group.all_weights(own_weights)
        numbers = self.changing(order)
        accumulators = self._accumulators_for(order.optimizer, numbers)
        parameters = [replica.parameters[number] for number in numbers]
        fetched, messages, self.alike = [], [], False
        if any(weights):
            start, start_buffers, kept_buffers = _flatten(parameters), replica.buffers.copy(), None
            for tower in list(inputs):
                fetched.append((weights[tower], self.train(order, tower, inputs.pop(tower), weights[tower])))
                update = _flatten(parameters).sub_(start)
                _unflatten(start, parameters)
                kept_buffers = kept_buffers or replica.buffers.copy()
                replica.buffers.assign(start_buffers)
                if self._average:  # in units of one tower's update, so a threshold means the same for any number
                    update *= weights[tower] * len(weights) / sum(weights)
                messages.append(self._encode(accumulators[tower], update, order, tower, weights[tower]))
            replica.buffers.assign(kept_buffers or start_buffers)
            with group.meter.during("exchange"), error_context(f"sharing the updates at step {order.global_step}"):
                total = torch.zeros_like(start)
                for message in group.transport.share_messages(messages):
                    accumulators[group.towers[0]].decode(message, total)
                _unflatten(start.add_(total, alpha=1 / len(weights) if self._average else 1), parameters)
                first = next(tower for tower, weight in enumerate(weights) if weight)
                group.transport.share_buffers(group.placement.rank_of(first))
        replica.seed("update", order.number)  # for the callbacks, whichever tower ran last here
        return replica.result(fetched)

    def _encode(
        self, accumulator: GradientsAccumulator, update: torch.Tensor, order: Order, tower: int, weight: float
    ) -> torch.Tensor:
        with (
            self.group.meter.during("exchange"),
            error_context(f"encoding tower {tower}'s update at step {order.global_step}"),
        ):
            if not update.sum().isfinite():  # a NaN reaches no threshold, so it would stop a weight unnoticed
                raise FloatingPointError("The update is not finite. Lower the learning rate, or check the gradients.")
            message = accumulator.encode(update, order.global_step, order.epoch)
            checks.instance("A message", message, torch.Tensor, "torch")
            self.group.replica.add_scalars(order, tower, weight, accumulator.stats())
        return message

    def export(self, tower: int) -> dict[str, Any]:
        own = [(name, self._numbers[name], each[tower].state_dict()) for name, each in self._accumulators.items()]
        return super().export(tower) | {"accumulators": encoding.encode(own, "The accumulator's state")}

    def load(self, tower: int, saved: dict[str, Any]) -> None:
        super().load(tower, saved)
        device = self.group.replica.device
        for name, numbers, state in encoding.decode(saved["accumulators"]):
            on_device = map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, state)
            self._accumulators_for(name, numbers)[tower].load_state_dict(on_device)


def _flatten(parameters: list[Any]) -> torch.Tensor:
    """In the order of the indices, whatever the memory format."""
    flat = torch.cat([_as_real(parameter).reshape(-1) for parameter in parameters])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _unflatten(flat: torch.Tensor, parameters: list[Any]) -> None:
    targets = [_as_real(parameter) for parameter in parameters]
    pieces = zip(targets, flat.split([target.numel() for target in targets]), strict=True)
    tensors.write_each(targets, [piece.view(target.shape) for target, piece in pieces])


def _as_real(parameter: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(parameter.data) if parameter.is_complex() else parameter.data
