"""Synchronous training with the weights, the gradients and the optimizer's state divided among the devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from towerflow.chief.chief import Chief
from towerflow.comm.base import CommPlan
from towerflow.device.messages import Batches, StepRequest, StepResult
from towerflow.device.step import DeviceStep
from towerflow.device.switching import ModelSwitcher
from towerflow.device.worker import DeviceWorker
from towerflow.errors import TowerError
from towerflow.placement import Placement
from towerflow.processes.error_context import error_context
from towerflow.processes.memory_advice import describe_size
from towerflow.sharded import units
from towerflow.sharded.comm import ShardComm
from towerflow.sharded.lending import Loan
from towerflow.sharded.saving import ShardSaver
from towerflow.sharded.whole import ChiefAccess
from towerflow.sharded.worker import ShardedWorker
from towerflow.strategies.base import Strategy
from towerflow.utils import linux, logger

_NEEDS_OWN_DEVICES = (
    "under the sharded trainer, towers that share a device cannot meet, as each would free the weights that another "
    "is using. Use as many devices as towers, or use SyncMultiGPUTrainer."
)


class _NoSwitching(ModelSwitcher):
    """Refuses to interrupt a tower."""

    def suspend(self, with_gradients: bool = True) -> Any:
        raise TowerError(f"forward calls a collective, such as all_gather or gather_rows, but {_NEEDS_OWN_DEVICES}")


class _Step(DeviceStep):
    """A step in which towers that share a device only take turns."""

    switcher = _NoSwitching


class FullySharded(Strategy):
    """The synchronous step on `fully_shard`. `gathered_bytes` is about what a device needs for the units in use."""

    name = "synchronous"
    runs_in_lockstep = can_skip_steps = is_sharded = True
    worker: ShardedWorker

    def __init__(self, wanted: units.Wanted, offload: bool) -> None:
        self._wanted, self.offload = wanted, offload

    def __getstate__(self) -> dict[str, Any]:
        return {"_units": self._units, "offload": self.offload}

    @contextlib.contextmanager
    def borrowing(self, model: torch.nn.Module, placement: Placement) -> Iterator[None]:
        if not hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):  # the newest of the calls that it needs
            raise ImportError(f"The sharded trainer needs a newer torch than {torch.__version__}. Install torch 2.14.")
        if placement.towers > len(placement.devices) and any(
            type(m) is torch.nn.SyncBatchNorm for m in model.modules()
        ):
            raise ValueError(f"The model has SyncBatchNorm, but {_NEEDS_OWN_DEVICES}")
        if self.offload and placement.on_cpus:
            logger.info("offload=True has no effect: the devices are CPUs, so the shards are on the host anyway.")
            self.offload = False
        units.check_model(model)
        self._units, parameters = units.choose(model, self._wanted), list(model.parameters())
        root, *others = (sum(parameters[number].nbytes for number in own) for own in self._units.values())
        self.gathered_bytes = 3 * root + 5 * max(others, default=0)
        logger.info(
            "The model is sharded in %d unit(s) of up to %s, beside %s that are whole throughout a tower.",
            *(len(others), describe_size(max(others, default=0)), describe_size(root)),
        )
        self._loan = Loan(model)
        try:
            yield
        finally:
            self._loan.end()

    def make_worker(self, *arguments: Any) -> DeviceWorker:
        return ShardedWorker(self._units, *arguments)

    def choose_comm(self, worker: DeviceWorker) -> CommPlan:
        return CommPlan(ShardComm)

    def setup(self, worker: DeviceWorker) -> None:
        with error_context(f"sharding the model on device {worker.rank}"):
            self.worker.shard(self.offload)

    def start(self, chief: Chief) -> None:
        worker = self.worker
        self._access = worker.shards.access = ChiefAccess(chief.pool, worker.shards, worker.runner.parameters)
        self.shard_saver = ShardSaver(chief.pool, worker.writer)
        chief.pool.before_each_run(self._access.shard_again)
        self._loan.deal(self._access)

    def run_step(self, request: StepRequest) -> list[StepResult]:
        self._access.free_unused()
        results = super().run_step(request)
        self._loan.after_step()
        return results

    def step(self, request: StepRequest, batches: Batches) -> StepResult:
        worker, step = self.worker, _Step(self.worker, request, batches)
        runner, batch_weights = worker.runner, step.gather_batch_weights()
        if not any(batch_weights):
            step.reseed()
            return step.finish()
        first = next(tower for tower, weight in enumerate(batch_weights) if weight)
        with error_context(f"updating the weights at step {request.step}"):
            with runner.in_use(first):
                for tower in step.take_turns():
                    step.run_as_rank(tower, 1 / sum(batch_weights)) if len(batch_weights) > 1 else step.run_tower(tower)
            runner.gatherer.collect_gradients()
            if worker.placement.on_cpus:
                worker.comm.has_bad_loss = any(worker.control.gather_plain(worker.comm.has_bad_loss))
            step.update(sparse=False)
            return step.finish()

    def whole_model(self) -> contextlib.AbstractContextManager[None]:
        return self._access.whole_model()

    def close(self) -> None:
        """Bring a model that came whole back to the chief, with the optimizer's state if the machine has room."""
        if not hasattr(self, "_access") or not self._loan.came_whole or self.chief.pool.supervisor.failure:
            return
        shards = self.worker.shards
        entries = (entry for state in shards.states for entry in state.values())
        size = shards.size * sum(getattr(value, "nbytes", 0) for entry in entries for value in entry.values())
        with contextlib.suppress(TowerError):  # the log has it
            self._loan.bring_home(self._access)
            if not linux.is_linux() or size < linux.available_memory() / 2:
                self.worker.store.bring_home()
