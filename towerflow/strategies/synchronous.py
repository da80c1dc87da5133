"""Synchronous training: every step takes the weighted mean of all towers' gradients, and makes one update."""

from towerflow.comm.base import CommPlan
from towerflow.comm.distributed import Distributed, DistributedInBf16
from towerflow.comm.shared_memory import SharedMemory
from towerflow.device.messages import Batches, StepRequest, StepResult
from towerflow.device.step import DeviceStep
from towerflow.device.worker import DeviceWorker
from towerflow.processes.error_context import error_context
from towerflow.strategies.base import Strategy
from towerflow.utils import logger


class Synchronous(Strategy):
    """Gradients are all-reduced, and every device updates its own copy of the weights, as in DDP."""

    name = "synchronous"
    runs_in_lockstep = can_skip_steps = can_run_on = True

    def __init__(self, average: bool = True, in_bf16: bool = False) -> None:
        self.average, self._in_bf16 = average, in_bf16

    def describe(self) -> str:
        return "synchronous, with gradients in bf16" if self._in_bf16 else "synchronous"

    def choose_comm(self, worker: DeviceWorker) -> CommPlan:
        if self._in_bf16 and worker.control.size == 1:
            logger.info("compression has no effect: on one device no gradient travels.")
        return CommPlan(DistributedInBf16 if self._in_bf16 else Distributed)

    def step(self, request: StepRequest, batches: Batches) -> StepResult:
        worker, step = self.worker, DeviceStep(self.worker, request, batches)
        comm, has_peers = worker.comm, worker.control.size > 1
        batch_weights = step.gather_batch_weights()
        if not any(batch_weights):
            step.reseed()
            return step.finish()
        towers, trained = len(batch_weights), worker.store.trained_by(request.optimizer)
        share_of_a_sample = (1 if request.average else towers) / sum(batch_weights)
        if has_peers:
            comm.copy_chiefs_writes(trained)
        with error_context(f"updating the weights at step {request.step}"):
            worker.runner.clear_gradients()
            comm.start_reduce(trained, step.towers)
            for tower in step.take_turns():
                comm.before_tower(tower)
                step.run_as_rank(tower, share_of_a_sample) if towers > 1 else step.run_tower(tower)
                if has_peers:
                    worker.meter.switch("exchange")
                comm.after_tower(tower)
            step.update(sparse=comm.finish_reduce())
            if has_peers and comm.owners:
                self._broadcast_updates(trained)
            result = step.finish()
        if has_peers and comm.owners and not request.is_answered:
            worker.control.report_to_chief()  # whose callbacks may read the weights that other owners write
        return result

    def _broadcast_updates(self, changed: list[int]) -> None:
        """Each owner has updated only its own parameters, which the other devices now need."""
        worker = self.worker
        worker.meter.switch("exchange")
        if worker.store.has_before_update:  # it ran only in the chief, and may have changed anything
            worker.comm.broadcast_buffers(worker.runner.buffers, 0)
            changed = list(range(len(worker.runner.parameters)))
        worker.comm.broadcast_updates(changed)
        if worker.runner.hooks.listed:
            worker.control.barrier()  # the hooks read weights that other owners may still be writing


class ParameterServer(Synchronous):
    """The same step, but each parameter has one *owner* among the first `most_owners` devices, which updates it.

    One machine's CPUs exchange through shared memory if they `may_share_memory`. With `only_if_shared`, devices that
    do not are run as `Synchronous` runs them.
    """

    def __init__(self, most_owners: int, may_share_memory: bool = True, only_if_shared: bool = False) -> None:
        super().__init__()
        self._most_owners, self._may_share_memory, self._only_if_shared = most_owners, may_share_memory, only_if_shared

    def choose_comm(self, worker: DeviceWorker) -> CommPlan:
        is_shared = self._may_share_memory and worker.placement.on_cpus and not worker.placement.is_networked
        if self._only_if_shared and not is_shared:
            return CommPlan(Distributed)
        owners = worker.store.assign_owners(min(worker.control.size, self._most_owners))
        return CommPlan(SharedMemory if is_shared else Distributed, owners)
