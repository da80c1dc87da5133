"""Accelerate, with its progress bar."""

import importlib

from peers.engines.by_hand import join_ranks
from peers.engines.clock import Clock
from peers.work import Work, loss_of

accelerate = importlib.import_module("accelerate")


def train(work: Work, clock: Clock) -> None:
    join_ranks(work)
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(work.net, work.optimizer(work.net.parameters()))
    while True:
        for x, y in accelerate.utils.tqdm(work):
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, x, y))
            optimizer.step()
            clock.tick()
