"""Models as people write them for DDP, and what real DDP makes of them on four gloo processes."""

import copy
import functools
import multiprocessing
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support import warm_start

RANKS, ROWS, STEPS = 4, 3, 6


def batches(rows=RANKS * ROWS):
    generator = torch.Generator().manual_seed(1)
    firsts = torch.randn(STEPS, rows, 6, generator=generator)
    return [[a, a + 0.3 * torch.randn(a.shape, generator=generator)] for a in firsts]


class Encoder(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))

    def optimizer(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, 0.9)


def contrast(own, everyones, first):
    return F.cross_entropy(own @ everyones.T * 5, torch.arange(len(own), device=own.device) + first)


@torch.no_grad()
def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


class GatherWithGradients(Encoder):
    def forward(self, a, b):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            others = torch.cat(torch.distributed.nn.all_gather(F.normalize(self.net(b))))
        return contrast(F.normalize(self.net(a)), others, dist.get_rank() * len(a))


class GatherWithoutGradients(Encoder):
    def forward(self, a, b):
        parts = gathered(own := F.normalize(self.net(b)))
        parts[dist.get_rank()] = own
        return contrast(F.normalize(self.net(a)), torch.cat(parts), dist.get_rank() * len(a))


class FunctionalGather(Encoder):
    def forward(self, a, b):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            others = functional.all_gather_tensor_autograd(F.normalize(self.net(b)), 0, dist.group.WORLD)
        return contrast(F.normalize(self.net(a)), others, dist.get_rank() * len(a))


class Normaliser(Encoder):
    """Divides by the mean number of positives over all ranks, as detectors do."""

    def forward(self, a, b):
        positives = (b[:, :4] > 0.5).float()
        dist.all_reduce(count := positives.sum())
        errors = F.binary_cross_entropy_with_logits(self.net(a), positives, reduction="sum")
        return errors / (count / dist.get_world_size()).clamp(min=1) / 4


class MomentumQueue(Encoder):
    """The teacher moves before the first collective, in both of the usual ways, and its BatchNorm has buffers."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(16))
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(3 * RANKS * ROWS, 4)))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def forward(self, a, b):
        for number, (own, student) in enumerate(zip(self.teacher.parameters(), self.net.parameters(), strict=True)):
            if number % 2:
                own.data = own.data * 0.7 + student.data * 0.3
            else:
                own.data.lerp_(student.data, 0.3)
        with torch.no_grad():
            order = torch.arange(RANKS * ROWS, device=a.device).roll(1 + dist.get_rank())
            dist.broadcast(order, src=0)
            shuffled = torch.cat(gathered(b))[order.view(RANKS, -1)[dist.get_rank()]]
            keys = torch.cat(gathered(F.normalize(self.teacher(shuffled))))[order.argsort()]
        own = keys.chunk(RANKS)[dist.get_rank()]
        loss = contrast(F.normalize(self.net(a)), torch.cat([own, self.queue]), 0)
        start = int(self.pointer)
        self.queue[start : start + len(keys)] = keys
        self.pointer.fill_((start + len(keys)) % len(self.queue))
        return loss


class Recurrent(Encoder):
    """Keeps a pair of tensors, a list and a tensor that it writes to, all of which differ by rank."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.recent, self.trace = nn.RNNCell(4, 4), None, [], torch.zeros(4)

    def forward(self, a, b):
        hidden = self.cell(self.net(a), None if self.hidden is None else self.hidden[0] + self.hidden[1])
        self.hidden = (hidden.detach(), b[:, :4] / 2)
        self.recent.append(float(b.mean()))
        del self.recent[:-3]
        self.trace.mul_(0.5).add_(a[0, :4].cpu())
        return F.mse_loss(hidden, b[:, :4] + self.trace.to(b.device) + sum(self.recent))


class EveryCollective(Recurrent):
    """Its state changes on both sides of the collectives, so it has to go along with each switch of tower."""

    def forward(self, a, b):
        rank, size, own, got = dist.get_rank(), dist.get_world_size(), a[0].cpu(), []
        loss = super().forward(a, b)
        for operation in (dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT):
            dist.all_reduce(value := own.clone(), operation, async_op=True).wait()
            got.append(value)
        dist.reduce(value := own.clone(), 2)
        got.append(value * (rank == 2))
        dist.gather(own, parts := [torch.zeros(6) for _ in range(size)] if rank == 1 else None, 1)
        dist.scatter(value := torch.zeros(6), parts and parts[::-1], 1)
        dist.barrier()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            dist.all_gather_into_tensor(joined := torch.zeros(size * 6), own)
            dist.reduce_scatter_tensor(part := torch.zeros(6), joined * rank)
            total = torch.distributed.nn.all_reduce(self.net(a).mean())
            first = torch.distributed.nn.broadcast(self.net(b).mean(), 3)
        dist.all_to_all_single(swapped := torch.zeros(size), own[:size].clone())
        dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
        dist.broadcast_object_list(chosen := [float(own[0])], 2)
        self.trace.add_(sum([*got, value, part])[:4] / 20 + swapped / 5)
        return loss + total * first * (len(objects[rank - 1]["rank"]) + chosen[0] + float(self.trace.sum())) / 10


MODELS = [
    GatherWithGradients,
    GatherWithoutGradients,
    FunctionalGather,
    Normaliser,
    MomentumQueue,
    Recurrent,
    EveryCollective,
]
each_model = [kind.__name__ for kind in MODELS]


def _train_as_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    results = {}
    for kind in (*MODELS, Everything):
        model = kind()
        optimizer, wrapped = model.optimizer(), nn.parallel.DistributedDataParallel(model)
        for batch in batches():
            optimizer.zero_grad()
            wrapped(*(tensor.chunk(RANKS)[rank] for tensor in batch)).backward()
            optimizer.step()
        results[kind.__name__] = model.state_dict()
    if rank == 0:
        torch.save(results, Path(folder, "results.pt"))
    dist.barrier()
    dist.destroy_process_group()


@functools.cache
def under_ddp():
    """Return each model's final state on rank 0, by its class's name."""
    warm_start.start_server()
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_train_as_rank, args=(rank, folder), daemon=True) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
            rank.kill()
        return torch.load(Path(folder, "results.pt"))


def on_towers(model, trainer, *callbacks, kind=tf.TrainConfig, data=None, **fields):
    """Train as `under_ddp` does, in three epochs, and return the model."""
    fields = {
        "dataflow": data or batches(),
        "split_batch": True,
        "steps_per_epoch": 2,
        "max_epoch": STEPS // 2,
        **fields,
    }
    tf.launch_train_with_config(kind(model=model, callbacks=list(callbacks), **fields), trainer)
    return model


class Normalised(tf.ModelDesc):
    """Has batch norm in every form, and a loss that is a mean over rows, so that any split gives the joined batch's."""

    def __init__(self, synchronised=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Unflatten(1, (1, 2, 3)),
            nn.BatchNorm2d(1, affine=False),
            nn.Conv2d(1, 4, 2, padding=1, bias=False),
            nn.BatchNorm2d(4, momentum=None),
            nn.Tanh(),
            nn.Flatten(2),
            nn.BatchNorm1d(4, track_running_stats=False),
            nn.Flatten(),
            nn.Linear(48, 6, bias=False),
            nn.BatchNorm1d(6, eps=0.1, momentum=0.3),
        )
        self.net = nn.SyncBatchNorm.convert_sync_batchnorm(self.net) if synchronised else self.net

    def forward(self, a, b):
        return F.mse_loss(self.net(3 * a + 5), b.square())

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.05, 0.9)


class Contrastive(Encoder):
    def forward(self, a, b):
        za, zb = (tf.gather_rows(F.normalize(self.net(x))) for x in (a, b))
        return contrast(za, zb, 0)


class WideGather(Contrastive):
    """A tower's part is over the size from which tensors take the engine's process group, or else under it."""

    def __init__(self):
        super().__init__()
        self.net[2] = nn.Linear(16, 12_000)


class Everything(Encoder):
    """The models above and any `more`, in one launch. The simulated GPU cannot run a functional collective."""

    def __init__(self, *more):
        super().__init__()
        self.net = None
        self.parts = nn.ModuleList(kind() for kind in (*MODELS, *more) if kind is not FunctionalGather)

    def forward(self, a, b):
        return sum(part(a, b) for part in self.parts)


def on_joined_batches(model, data):
    optimizer = model.optimizer()
    for batch in data:
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
    return model


def unequal_batches():
    """Over four towers, these leave parts of unequal sizes, and towers and whole devices with nothing."""
    return [[tensor[:rows] for tensor in batch] for batch, rows in zip(batches(), (12, 7, 3, 2, 9, 5), strict=True)]
