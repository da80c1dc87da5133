"""Shared gradients: every tower takes its own optimizer step, and all apply a compressed form of each one's."""

import copy
from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.device.messages import Batches, StepRequest, StepResult
from towerflow.device.step import DeviceStep
from towerflow.device.worker import DeviceWorker
from towerflow.processes.error_context import error_context
from towerflow.sharing import GradientsAccumulator
from towerflow.strategies.per_tower_optimizer import PerTowerOptimizer
from towerflow.torch_utils import tensors
from towerflow.utils import checks, logger
from towerflow.utils.nested import map_leaves


class CompressedUpdates(PerTowerOptimizer):
    """Each tower's update is encoded by its copy of `accumulator`. None keeps its own, so all have the same weights."""

    name = "sharing"

    def __init__(self, accumulator: GradientsAccumulator, average: bool) -> None:
        self._prototype, self.average = accumulator, average

    def describe(self) -> str:
        return f"sharing through {type(self._prototype).__name__}"

    def setup(self, worker: DeviceWorker) -> None:
        super().setup(worker)
        if any(p.requires_grad and p.element_size() < 4 for p in worker.runner.parameters):
            raise ValueError(
                "Steps as small as a threshold would round away in 16-bit parameters. Keep them in float32, "
                "and set precision='bf16'."
            )
        # For each optimizer: the parameters that its updates cover, and each tower's accumulator.
        self._numbers: dict[str | None, list[int]] = {}
        self._accumulators: dict[str | None, dict[int, GradientsAccumulator]] = {}

    def _accumulators_for(self, name: str | None, numbers: list[int]) -> dict[int, GradientsAccumulator]:
        if self._numbers.get(name) != numbers:
            if name in self._numbers and self.worker.rank == 0:
                logger.warning("Other parameters are trained from here on, so the unsent residuals are dropped.")
            self._numbers[name] = numbers
            self._accumulators[name] = {tower: copy.deepcopy(self._prototype) for tower in self.worker.towers}
        return self._accumulators[name]

    def step(self, request: StepRequest, batches: Batches) -> StepResult:
        worker, step = self.worker, DeviceStep(self.worker, request, batches)
        weights, numbers = step.gather_batch_weights(), self._changing(request)
        accumulators = self._accumulators_for(request.optimizer, numbers)
        parameters = [worker.runner.parameters[number] for number in numbers]
        messages, self._alike = [], False
        if any(weights):
            start = _flatten(parameters)
            for tower in step.take_turns():
                self._train(step, tower)
                update = _flatten(parameters).sub_(start)
                _unflatten(start, parameters)
                worker.runner.parameter_watch.accept(only=numbers)  # what became of those is in the update
                if request.average:  # in units of one tower's update, so a threshold means the same for any number
                    update *= weights[tower] * len(weights) / sum(weights)
                messages.append(self._encode(accumulators[tower], update, request, tower, weights[tower]))
            with worker.meter.during("exchange"), error_context(f"sharing the updates at step {request.step}"):
                total = torch.zeros_like(start)
                for message in worker.comm.all_gather(messages):
                    accumulators[worker.towers[0]].decode(message, total)
                _unflatten(start.add_(total, alpha=1 / len(weights) if request.average else 1), parameters)
                step.end_turns()
        step.reseed()
        return step.finish()

    def _encode(
        self, accumulator: GradientsAccumulator, update: torch.Tensor, request: StepRequest, tower: int, weight: float
    ) -> torch.Tensor:
        with (
            self.worker.meter.during("exchange"),
            error_context(f"encoding tower {tower}'s update at step {request.step}"),
        ):
            if not update.sum().isfinite():  # a NaN reaches no threshold, so it would stop a weight unnoticed
                raise FloatingPointError("The update is not finite. Lower the learning rate, or check the gradients.")
            message = accumulator.encode(update, request.global_step, request.epoch)
            checks.instance("A message", message, torch.Tensor, "torch")
            self.worker.runner.add_scalars(request, tower, weight, accumulator.stats())
        return message

    def _export(self, tower: int) -> dict[str, Any]:
        own = [(name, self._numbers[name], each[tower].state_dict()) for name, each in self._accumulators.items()]
        return super()._export(tower) | {"accumulators": encoding.encode(own, "The accumulator's state")}

    def _load(self, tower: int, saved: dict[str, Any]) -> None:
        super()._load(tower, saved)
        device = self.worker.runner.device
        for name, numbers, state in encoding.decode(saved["accumulators"]):
            on_device = map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, state)
            self._accumulators_for(name, numbers)[tower].load_state_dict(on_device)

    def close(self) -> None:
        super().close()
        self._accumulators = {}


def _flatten(parameters: list[Any]) -> torch.Tensor:
    """The elements are in the order of the indices, whatever the memory format."""
    flat = torch.cat([_as_real(parameter).reshape(-1) for parameter in parameters])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _unflatten(flat: torch.Tensor, parameters: list[Any]) -> None:
    targets = [_as_real(parameter) for parameter in parameters]
    pieces = zip(targets, flat.split([target.numel() for target in targets]), strict=True)
    tensors.write_each(targets, [piece.view(target.shape) for target, piece in pieces])


def _as_real(parameter: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(parameter.data) if parameter.is_complex() else parameter.data
