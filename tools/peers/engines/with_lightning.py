"""Lightning, with its default progress bar and logger. Like the others, it saves no checkpoints."""

import importlib
from typing import Any

import torch

from peers.engines.by_hand import join_ranks
from peers.engines.clock import Clock
from peers.work import Work, loss_of

lightning: Any = importlib.import_module("lightning")


def train(work: Work, clock: Clock) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = work.net

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            loss = loss_of(self.net, *batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(self.parameters())

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            clock.tick()

    join_ranks(work)
    trainer = lightning.Trainer(accelerator="cpu", devices=work.case.devices, max_epochs=-1, enable_checkpointing=False)
    trainer.fit(Module(), work)
