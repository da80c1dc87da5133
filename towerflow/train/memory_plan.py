"""Working out, at the launch, how much memory each device will need for all but activations."""

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from towerflow.channels_last import rollback
from towerflow.cluster.pool import WorkerPool
from towerflow.comm.distributed import Distributed, DistributedInBf16
from towerflow.comm.shared_memory import SharedMemory, large_among
from towerflow.comm.summation_tree import bytes_held, subtrees
from towerflow.device.worker import DeviceWorker
from towerflow.processes import memory_advice
from towerflow.processes.memory_advice import Budget, describe_size
from towerflow.strategies.base import Strategy
from towerflow.strategies.compressed_updates import CompressedUpdates
from towerflow.strategies.local_sgd import LocalSGD
from towerflow.torch_utils import tensors
from towerflow.utils import bytecode, logger, nested

# A stand-in's sizes. They are primes, so that the size of its state shows which of them that grows with.
_SIZES = (7, 11, 13, 17, 19)
_TRIAL_STEPS = 2  # some optimizers only prepare in their first
_KERNEL_CHOICES = ("fused", "foreach", "capturable")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
# Copies of the gradient. Buckets in bf16 are half of one, and are converted to a third.
_WITH_BUCKETS: dict[type, float] = {Distributed: 2, DistributedInBf16: 2.5}
_ENCODING_COPIES = 7  # of a flat update: the weights before it, itself, all towers' total, and four in the encoder


class Needs(NamedTuple):
    """One device's bytes. `working` is what its strategy needs on top, to combine or to gather."""

    weights: int
    gradients: int
    state: int
    working: int = 0


def announce(pool: WorkerPool, strategy: Strategy) -> None:
    """Log what the connected devices will need, and tell each of them, for the case that it runs out of memory."""
    plan = MemoryPlan(pool.worker, strategy)
    logger.info("%s", plan.describe())
    pool.create(memory_advice.note, plan.budget())


class MemoryPlan:
    """The `needs` of every device, by rank. `worker` is the chief's, and is connected."""

    def __init__(self, worker: DeviceWorker, strategy: Strategy) -> None:
        self._strategy, self._comm, self._placement = strategy, worker.comm, worker.placement
        self._parameters, self._count = worker.runner.parameters, len(worker.placement.devices)
        self._is_sharded = strategy.is_sharded
        self._weights = sum(parameter.numel() * parameter.dtype.itemsize for parameter in self._parameters)
        self._gradients = [p.numel() * p.dtype.itemsize if p.requires_grad else 0 for p in self._parameters]
        self._states, self._knows_state = [0] * len(self._parameters), False
        with contextlib.suppress(Exception):  # an optimizer that stand-ins cannot serve
            for optimizer in worker.store.optimizers.values():
                for parameter, size in state_sizes(optimizer):
                    self._states[worker.store.numbers_of([parameter])[0]] += size
            self._knows_state = True
        self._shares_weights = isinstance(self._comm, SharedMemory) and self._count > 1
        self.needs = [self._needs_of(rank) for rank in range(self._count)]
        for rank, needs in enumerate(self.needs) if worker.runner.settings.keeps_gradients else ():  # for an own loop
            kept = needs.gradients if self._is_sharded else self._owned(self._gradients, rank)
            self.needs[rank] = needs._replace(gradients=needs.gradients + kept)

    def _owned(self, sizes: list[int], rank: int) -> int:
        owners = self._comm.owners
        return sum(size for number, size in enumerate(sizes) if owners is None or owners[number] == rank)

    def _needs_of(self, rank: int) -> Needs:
        strategy, count, towers = self._strategy, self._count, len(self._placement.towers_of(rank))
        weights, trained, state = self._weights, sum(self._gradients), self._owned(self._states, rank)
        if self._is_sharded:
            shares = (math.ceil(size / count) for size in (weights, trained, sum(self._states)))
            return Needs(*shares)._replace(working=getattr(strategy, "gathered_bytes", 0))
        if strategy.is_asynchronous and count > 1:  # the chief's towers run on a copy, and workers have mailboxes
            mailbox = trained if rank and self._placement.on_cpus else 0
            return Needs(weights if rank else 2 * weights, trained + mailbox, state)
        if isinstance(strategy, LocalSGD):  # the chief also keeps the weights as the round found them
            # Averaging takes each tower's change, and the sums twice. The gradient has gone by then.
            averaging = towers * trained + 2 * (trained + state) - trained
            return Needs(weights + (towers + (rank == 0)) * trained, trained, towers * state, averaging)
        if isinstance(strategy, CompressedUpdates):  # each tower has a residual
            return Needs(weights, trained, towers * state, (towers + _ENCODING_COPIES - 1) * trained)
        if isinstance(self._comm, SharedMemory):
            return Needs(weights, self._in_tree(rank), state)
        return Needs(weights, int(_WITH_BUCKETS.get(type(self._comm), 1) * trained), state)

    def _in_tree(self, rank: int) -> int:
        """Return the most bytes that a device has in its slots and in the partial sums of the summation tree."""
        root, towers = (0, self._placement.towers), self._placement.towers_of(rank)
        trained, owned = sum(self._gradients), self._owned(self._gradients, rank)
        held = [bytes_held(root, towers, tower, trained, owned) for tower in towers]
        slots = len(list(subtrees(root, towers))) * (trained - owned)
        if large_among(self._parameters):  # whose small tensors make no difference
            return slots + max(at_once for at_once, _ in held)
        return slots + max(otherwise for _, otherwise in held) + (trained - owned) * (len(towers) > 1)

    def total(self) -> int:
        """Return the bytes of all devices together, with shared weights counted once."""
        return sum(map(sum, self.needs)) - (self._weights * (self._count - 1) if self._shares_weights else 0)

    def budget(self) -> Budget:
        """Return the figures that decide what to advise when memory runs out."""
        in_place = self._weights + sum(self._gradients) * (2 if self._count > 1 else 1) + sum(self._states)
        spared = self.total() // self._count - in_place if isinstance(self._comm, SharedMemory) else 0
        return Budget(max(map(sum, self.needs)), spared, self._is_sharded)

    def describe(self) -> str:
        """Return the plan in words, for the log."""
        largest = max(self.needs, key=sum)
        parts = [
            f"{describe_size(largest.weights)} for weights{', which all share' if self._shares_weights else ''}",
            f"{describe_size(largest.gradients)} for gradients",
            f"{describe_size(largest.state) if self._knows_state else 'an unknown amount'} for optimizer state",
        ]
        if largest.working:
            purpose = "the units in use" if self._is_sharded else "combining the towers' work"
            parts.append(f"{describe_size(largest.working)} for {purpose}")
        who = "a device" if len(set(self.needs)) == 1 else "the busiest device"
        text = f"Besides activations, {who} needs about {describe_size(sum(largest))}: {'; '.join(parts)}."
        if getattr(self._strategy, "offload", False):
            text += " Only the units in use are on the GPU; the rest is on the host."
        if self._count > 1 and self._placement.on_cpus and not self._placement.is_networked:
            text += f" Together, the {self._count} devices need about {describe_size(self.total())}."
        return text


def state_sizes(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield each trained parameter with the bytes of state that it will get, as steps on small stand-ins show.

    The optimizer itself is not touched. This raises if it cannot be built from its settings, or stepped on its own.
    """
    for group in optimizer.param_groups:
        try_out = functools.cache(functools.partial(_try_out, optimizer, group))
        for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
            shape, size = list(parameter.shape) or [1], 0
            if len(shape) > len(_SIZES):
                shape[len(_SIZES) - 1 :] = [math.prod(shape[len(_SIZES) - 1 :])]
            for nbytes in try_out(len(shape), parameter.dtype):
                size += _scale_up(nbytes, shape)
            yield parameter, size


def _scale_up(nbytes: int, shape: list[int]) -> int:
    factor = 1
    for small, real in zip(_SIZES, shape, strict=False):
        while nbytes and nbytes % small == 0:
            nbytes, factor = nbytes // small, factor * real
    return nbytes * factor


def _try_out(optimizer: torch.optim.Optimizer, group: dict[str, Any], dimensions: int, dtype: torch.dtype) -> list[int]:
    """Return the bytes of each tensor that another optimizer of this kind keeps for a stand-in."""
    kind: Any = type(optimizer)
    is_torchs = bytecode.is_library(kind.__module__)
    if not is_torchs and any(map(vars(sys.modules["torch.optim.optimizer"]).get, _GLOBAL_HOOKS)):
        raise RuntimeError("Its step could run the hooks, through that of its base class.")
    settings = {key: value for key, value in group.items() if nested.is_simple(value) and key != "param_names"}
    settings |= {key: False for key in _KERNEL_CHOICES if key in settings}
    accepted = {key: settings[key] for key in settings.keys() & inspect.signature(kind).parameters.keys()}
    stand_in = torch.nn.Parameter(torch.ones(_SIZES[:dimensions], dtype=dtype, device="cpu"))
    twin = object.__new__(kind)
    with contextlib.nullcontext() if is_torchs else rollback.trial([twin], stand_in.device), torch.no_grad():
        twin.__init__([{**settings, "params": [stand_in]}], **accepted)
        for _ in range(_TRIAL_STEPS):
            gradient = torch.ones_like(stand_in)
            stand_in.grad = gradient.to_sparse() if isinstance(twin, torch.optim.SparseAdam) else gradient
            inspect.unwrap(kind.step)(twin)  # without the wrapper that runs hooks
        kept = nested.leaves(dict(twin.state[stand_in]))
        return [tensors.stored_values(each).nbytes for each in kept if isinstance(each, torch.Tensor)]
