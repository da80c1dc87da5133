"""The synchronous step, and the trainers that take it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from towerflow.comm.distributed import Distributed, DistributedInBf16
from towerflow.comm.shared_memory import SharedMemory
from towerflow.device.runner import Order, StepResult
from towerflow.device.worker import Group, Share
from towerflow.processes.error_context import error_context
from towerflow.train.trainers import Choice, TowerTrainer
from towerflow.utils import checks, logger


def synchronous_step(group: Group, order: Order, share: Share, average: bool = True) -> StepResult:
    """Runs on every device: the weighted mean of all towers' gradients, then one update."""
    replica, updater, transport, meter = group.replica, group.updater, group.transport, group.meter
    inputs, own_weights = group.prepare(order, share)
    weights, own, has_peers = group.weights_with_same_buffers(own_weights), list(inputs), group.link.size > 1
    first = next((tower for tower, weight in enumerate(weights) if weight), None)
    if first is None:
        replica.seed("update", order.number)
        return replica.result([])
    chosen = updater.choose(order.optimizer)
    numbers, only = updater.trained_by(chosen), updater.only(chosen)
    if has_peers:
        transport.follow_chief(numbers)
    scale = updater.loss_scale * (1 if average else len(weights)) / sum(weights)
    starting_buffers = replica.buffers.copy() if len(own) > 1 else []
    kept_buffers, added_buffers, fetched = [], {}, []

    def backward(tower: int) -> None:
        meter.switch("compute")
        if tower != own[0]:
            replica.buffers.assign(starting_buffers)
        weight = weights[tower]
        part = weight * scale / updater.loss_scale if len(weights) > 1 else 0
        fetched.append((weight, replica.run_tower(order, tower, inputs.pop(tower), weight, weight * scale, only, part)))
        if order.number == 0:  # before gradients of another shape are exchanged
            group.mirror.check_parameters()
        if starting_buffers and tower == first:
            kept_buffers.extend(replica.buffers.copy())
        if len(weights) > 1 and (added := replica.buffers.added()):
            added_buffers.update(added if tower == first else {})
            replica.buffers.set_added({})
        if has_peers:
            meter.switch("exchange")

    with error_context(f"updating the weights at step {order.global_step}"):
        replica.clear_gradients()
        sparse = transport.sum_gradients(numbers, own, backward)
        if len(weights) > 1:
            if kept_buffers:
                replica.buffers.assign(kept_buffers)
            if added_buffers:
                replica.buffers.set_added(added_buffers)
            transport.share_buffers(group.placement.rank_of(first))
            replica.seed("update", order.number)  # and the callbacks, whichever tower ran last here
            meter.switch("compute")
        updater.update(chosen, transport, sparse)
        if has_peers:
            meter.switch("exchange")
            if updater.sees_all_gradients and transport.owners:  # `before_update` ran only in the chief
                numbers = list(range(len(replica.parameters)))
                transport.share_buffers(0)
            transport.share_updates(numbers)
        if replica.hooks.listed:
            group.link.gather(None)  # other owners may still be writing the weights
            meter.switch("compute")
            replica.finish_hooks(order, own)
            replica.seed("update", order.number)
        replica.clear_gradients()
    return replica.result(fetched)


class SynchronousTrainer(TowerTrainer):
    """Every step is the same as one plain loop over the towers. Subclasses differ only in who updates what."""

    _most_owners = sys.maxsize

    def _step_on_device(self) -> Callable[..., StepResult]:
        return synchronous_step

    @property
    def _can_share_memory(self) -> bool:
        return self.placement.on_cpus and not self.placement.is_networked

    def _with_owners(self, shared: bool) -> Choice:
        owners = self.group.updater.assign_owners(min(len(self.placement.devices), self._most_owners))
        return owners, SharedMemory if shared else Distributed


class SimpleTrainer(SynchronousTrainer):
    """One tower."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(1, **keywords)

    def _choose_transport(self) -> Choice:
        return None, Distributed


class SyncMultiGPUTrainer(SynchronousTrainer):
    """The fastest way for the hardware: owners in shared memory on one machine's CPUs, all-reduce elsewhere."""

    def _choose_transport(self) -> Choice:
        return self._with_owners(shared=True) if self._can_share_memory else (None, Distributed)


class SyncMultiGPUTrainerReplicated(SynchronousTrainer):
    """All-reduce, and every device updates its own copy. `average=False` sums the towers' gradients.

    With `compression="bf16"`, gradients are rounded to half the bytes on their way between devices.
    """

    def __init__(
        self,
        gpus: int | Sequence[int],
        average: bool = True,
        mode: str | None = None,
        *,
        compression: str | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(gpus, **keywords)
        checks.one_of("mode", mode, (None, "nccl", "hierarchical", "cpu", "gpu"))
        if mode is not None:
            logger.info("mode=%r has no effect: GPUs always use NCCL, and CPUs gloo.", mode)
        checks.one_of("compression", compression, (None, "bf16"))
        self.average, self.compression = average, compression

    def _algorithm(self) -> str:
        return "synchronous, with gradients in bf16" if self.compression else "synchronous"

    def _step_on_device(self) -> Callable[..., StepResult]:
        return synchronous_step if self.average else functools.partial(synchronous_step, average=False)

    def _choose_transport(self) -> Choice:
        if self.compression and len(self.placement.devices) == 1:
            logger.info("compression has no effect: on one device no gradient travels.")
        return None, DistributedInBf16 if self.compression else Distributed


class SyncMultiGPUTrainerParameterServer(SynchronousTrainer):
    """Each parameter has one owner, which sums its gradients and updates it.

    CPUs exchange through shared memory, unless `transport="distributed"`.
    """

    def __init__(
        self, gpus: int | Sequence[int], ps_device: str | None = None, *, transport: str | None = None, **keywords: Any
    ) -> None:
        super().__init__(gpus, **keywords)
        checks.one_of("ps_device", ps_device, (None, "cpu", "gpu"))
        checks.one_of("transport", transport, (None, "distributed"))
        if ps_device is not None:
            logger.info("ps_device=%r has no effect: the parameters are spread over the towers' devices.", ps_device)
        self._may_share_memory = transport is None

    def _choose_transport(self) -> Choice:
        return self._with_owners(shared=self._may_share_memory and self._can_share_memory)


SyncMultiGPU = SyncMultiGPUTrainer
