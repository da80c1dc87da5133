"""Fashion-MNIST under Lightning, which starts the second process itself, and by default saves every epoch."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

from peers.case import write_result
from peers.programs import job
from towerflow.dataflow.dataset import FashionMnist

lightning: Any = importlib.import_module("lightning")


class Images(Dataset[Any]):
    """Gives a DataLoader whole batches, which is several times as fast as collating samples."""

    def __init__(self, part: str) -> None:
        self.images, self.labels = (torch.tensor(array) for array in FashionMnist(part).arrays)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, numbers: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.tensor(numbers)
        return self.images[rows][:, None] / 255, self.labels[rows].long()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = job.network()

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: Any, index: int) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), job.RATE)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [job.EPOCHS_AT_RATE], job.LAST_RATE / job.RATE)
        return [optimizer], [schedule]


epochs, steps = job.length()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, limit_train_batches=steps)
trainer.fit(
    Module(),
    DataLoader(Images("train"), job.BATCH, shuffle=True, drop_last=True, collate_fn=tuple),
    DataLoader(Images("test"), job.VALIDATION_BATCH, collate_fn=tuple),
)
if trainer.is_global_zero:
    write_result(accuracy=float(trainer.callback_metrics["accuracy"]))
