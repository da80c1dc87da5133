"""A whole Fashion-MNIST job in two processes. Its arguments are the engine, the epochs and the steps in each epoch."""

import importlib
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import towerflow as tf
from benchmarks.specs import write_result
from benchmarks.workloads import convnet
from towerflow.dataflow.dataset import FashionMnist

BATCH, VALIDATION_BATCH = 64, 250  # for each process
RATE, LAST_RATE, EPOCHS_AT_RATE = 1e-3, 1e-4, 2  # the lower rate steadies the final accuracy


def with_towerflow(epochs: int, steps: int) -> None:
    class Model(tf.ModelDesc):
        """The convnet, with its loss and its optimizer."""

        def __init__(self) -> None:
            super().__init__()
            self.net = convnet(channels=16)

        def forward(self, image: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
            logits = self.net(image[:, None])
            return {"loss": F.cross_entropy(logits, label), "wrong": logits.argmax(1) != label}

        def optimizer(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), RATE)

    tf.logger.set_logger_dir("log")
    test = tf.BatchData(FashionMnist("test", shuffle=False), VALIDATION_BATCH)
    torch.manual_seed(0)
    config = tf.TrainConfig(
        model=Model(),
        dataflow=tf.BatchData(FashionMnist("train"), BATCH),
        callbacks=[
            tf.ModelSaver(),
            tf.ScheduledHyperParamSetter("learning_rate", [(EPOCHS_AT_RATE, LAST_RATE)]),
            tf.DataParallelInferenceRunner(test, [tf.ClassificationError("wrong", "val-error")]),
        ],
        steps_per_epoch=steps,
        max_epoch=epochs,
    )
    tf.launch_train_with_config(config, trainer := tf.SyncMultiGPUTrainer(2, devices=2))
    write_result(accuracy=1 - trainer.monitors.get_latest("val-error"))


def with_lightning(epochs: int, steps: int) -> None:
    """Lightning starts the second process itself, and by default saves a checkpoint in every epoch."""
    lightning = importlib.import_module("lightning")

    class Images(Dataset[Any]):
        """Gives a DataLoader whole batches, which is several times as fast as collating samples."""

        def __init__(self, part: str) -> None:
            self.images, self.labels = (torch.tensor(array) for array in FashionMnist(part).arrays)

        def __len__(self) -> int:
            return len(self.labels)

        def __getitems__(self, numbers: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
            rows = torch.tensor(numbers)
            return self.images[rows][:, None] / 255, self.labels[rows].long()

    class Module(lightning.LightningModule):  # type: ignore[name-defined]
        """The convnet, with its loss, its optimizer and its learning rate schedule."""

        def __init__(self) -> None:
            super().__init__()
            self.net = convnet(channels=16)

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch: Any, index: int) -> None:
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.Adam(self.parameters(), RATE)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [EPOCHS_AT_RATE], LAST_RATE / RATE)]

    length = {"max_epochs": epochs, "limit_train_batches": steps}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **length)
    torch.manual_seed(0)
    trainer.fit(
        Module(),
        DataLoader(Images("train"), BATCH, shuffle=True, drop_last=True, collate_fn=tuple),
        DataLoader(Images("test"), VALIDATION_BATCH, collate_fn=tuple),
    )
    if trainer.is_global_zero:
        write_result(accuracy=float(trainer.callback_metrics["accuracy"]))


{"towerflow": with_towerflow, "lightning": with_lightning}[sys.argv[1]](*map(int, sys.argv[2:]))
