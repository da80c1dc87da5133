"""Ignite's supervised trainer. It has no progress bar by default, and one would be drawn at every step."""

import importlib
import sys

import torch.nn.functional as F

from peers.engines.by_hand import join_ranks
from peers.engines.clock import Clock
from peers.work import Work

ignite = importlib.import_module("ignite")


def train(work: Work, clock: Clock) -> None:
    join_ranks(work)
    model = ignite.distributed.auto_model(work.net)
    trainer = ignite.engine.create_supervised_trainer(model, work.optimizer(model.parameters()), F.cross_entropy)
    trainer.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, clock.tick)
    trainer.run(work, max_epochs=sys.maxsize)
