"""The interface of a strategy, which says how the towers' work is combined."""

import contextlib
from typing import Any

import torch

from towerflow.chief.chief import Chief
from towerflow.comm.base import CommPlan
from towerflow.comm.distributed import Distributed
from towerflow.device.messages import Batches, StepRequest, StepResult
from towerflow.device.worker import DeviceWorker
from towerflow.placement import Placement
from towerflow.sharded.saving import ShardSaver


class Strategy:
    """How towers combine. Every device gets a copy, and `step` is the one method that a subclass must define.

    `setup` and `step` run on every device, and use `self.worker`. The other methods run only in the chief, which can
    call any method on all copies with `self.chief.pool.run(self.method)`.
    """

    # A subclass's method with nearly one of these names is reported as a misspelling.
    _hook_names = ("setup", "step", "after_step", "end_epoch", "finish", "state_dict", "load_state_dict")
    average = True  # False if the towers' work is summed. It may change in the chief, so `step` reads the request's.
    live_settings: tuple[str, ...] = ("average",)  # what callbacks may change, and checkpoints then keep
    has_common_gradient = True  # whether there is one gradient that a user's own loop can ask for
    runs_in_lockstep = False  # whether `step` runs its towers as ranks, and leaves CUDA graphs' gradients alone
    can_skip_steps = False  # whether `step` makes its update with `DeviceStep.update`, as on_nonfinite="skip" needs
    can_run_on = False  # whether `step` may be left unanswered, as it tells all devices of a loss that is not finite
    is_asynchronous = False  # if so, the chief reads all the data, and scalars come with each gradient
    is_sharded = False  # whether the devices divide the weights among them
    shard_saver: ShardSaver | None = None  # which then has them write their shares of a checkpoint

    @property
    def name(self) -> str:
        """The key of its state in checkpoints."""
        return type(self).__name__

    def describe(self) -> str:
        """Return the algorithm in words, for reports. A resumed run warns if it has changed."""
        return self.name

    def borrowing(self, model: torch.nn.Module, placement: Placement) -> contextlib.AbstractContextManager[None]:
        """Return the context, in the chief, within which the devices are started with the model and ended again."""
        return contextlib.nullcontext()

    def make_worker(self, *arguments: Any) -> DeviceWorker:
        """Return one device's worker, given the arguments of `DeviceWorker`."""
        return DeviceWorker(*arguments)

    def choose_comm(self, worker: DeviceWorker) -> CommPlan:
        """Return how to connect the devices. `worker` is the chief's."""
        return CommPlan(Distributed)

    def open_on_device(self, worker: DeviceWorker) -> None:
        """Give this copy its `worker`, and call `setup`."""
        self.worker = worker
        self.setup(worker)

    def open_in_chief(self, chief: Chief) -> None:
        """Give the chief's copy its `chief`, and call `start`."""
        self.chief = chief
        self.start(chief)

    def setup(self, worker: DeviceWorker) -> None:
        """Get ready on one device, once the devices are connected."""

    def step(self, request: StepRequest, batches: Batches) -> StepResult:
        """Run this device's towers, combine their work with the other devices', and update the weights."""
        raise NotImplementedError

    def start(self, chief: Chief) -> None:
        """Get ready in the chief, after `setup`."""

    def run_step(self, request: StepRequest) -> list[StepResult]:
        """Deal out the data, have every device run `step`, and return their results."""
        return self.chief.pool.run(self.step, request, each=self.chief.deal(request), is_answered=request.is_answered)

    def after_step(self, global_step: int, ends_epoch: bool) -> None:
        """Act after a step of the loop, which may have made several requests, and before its callbacks."""

    def end_epoch(self) -> None:
        """Act after an epoch's last step, and before the epoch's callbacks."""

    def finish(self) -> None:
        """Bring all of the towers' work into the model, when training ends without a failure or a signal."""

    def after_load(self, weights: bool, optimizer: bool) -> None:
        """Act after `trainer.load_state_dict` has replaced the weights, or it or a resume the optimizer's state."""

    def whole_model(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the chief's model has whole, ordinary parameters."""
        return contextlib.nullcontext()

    def read_meters(self) -> list[dict[str, Any]]:
        """Return each device's entry of `trainer.get_stats`."""
        return self.chief.pool.read_meters()

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs besides the model and the optimizer. Key it by tower, never by device."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any number of devices."""
        if state:
            raise TypeError(f"{self.name} has state_dict() but no load_state_dict(state). Add it, and resume again.")

    def close(self) -> None:
        """Free the chief's memory and threads, however the run has ended."""
