"""Loops in plain torch."""

import contextlib
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from peers.engines.clock import Clock
from peers.work import Work, loss_of


def join_ranks(work: Work) -> None:
    """They meet through a file. Lightning, Accelerate and Ignite all adopt a group that is already there."""
    if (size := work.case.devices) > 1:
        dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=work.rank, world_size=size)


def bare(work: Work, clock: Clock) -> None:
    _train(work, clock, work.net, work.optimizer(work.net.parameters()))


def ddp(work: Work, clock: Clock) -> None:
    join_ranks(work)
    _train(work, clock, DistributedDataParallel(work.net), work.optimizer(work.net.parameters()))


def tuned(work: Work, clock: Clock) -> None:
    join_ranks(work)
    optimizer = _tune(work)
    _train(work, clock, DistributedDataParallel(work.net, gradient_as_bucket_view=True), optimizer)


def no_exchange(work: Work, clock: Clock) -> None:
    _train(work, clock, work.net, _tune(work))


def _tune(work: Work) -> torch.optim.Optimizer:
    if work.x.ndim == 4:
        work.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        work.x = work.x.to(memory_format=torch.channels_last)  # and so are the batches that indexing takes from it
    return work.optimizer(work.net.parameters(), fused=True)


def _train(work: Work, clock: Clock, model: Any, optimizer: torch.optim.Optimizer) -> None:
    if (accumulated := work.case.towers // work.case.devices) > 1:
        _accumulate(work, clock, model, optimizer, accumulated)
    while True:
        for x, y in work:
            optimizer.zero_grad()
            loss_of(model, x, y).backward()
            optimizer.step()
            clock.tick()


def _accumulate(work: Work, clock: Clock, model: Any, optimizer: torch.optim.Optimizer, batches: int) -> NoReturn:
    while True:
        for number, (x, y) in enumerate(work, start=1):
            is_last = number % batches == 0
            with contextlib.nullcontext() if is_last else model.no_sync():
                (loss_of(model, x, y) / batches).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
                clock.tick()
