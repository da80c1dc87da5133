#!/usr/bin/env python
"""The training run that soak.py kills. It uses every kind of state that resuming has to restore."""

import argparse
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf

EPOCHS, BATCH = 5, 22


def announce(phase: str) -> None:
    os.write(1, f"PHASE {phase}\n".encode())


class Model(tf.ModelDesc):
    def __init__(self) -> None:
        super().__init__()
        features = [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        self.net = nn.Sequential(*features, nn.Dropout(0.2), nn.Linear(800, 512), nn.ReLU(), nn.Linear(512, 4))
        self.smoothing = 0.2

    def forward(self, image: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(0.002)  # so that kills also land inside towers and validation batches
        if self.training:
            image = image + 0.05 * (np.random.randn() + random.random())
        logits = self.net(image)
        loss = F.cross_entropy(logits, label, label_smoothing=self.smoothing)
        return {"loss": loss, "wrong": logits.argmax(1) != label}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003)


class Stream(tf.RNGDataFlow):
    """It carries its order over from pass to pass, as Tensorpack's flows often do."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.samples = [list(sample) for sample in zip(images, labels, strict=True)]

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Any]:
        self.rng.shuffle(self.samples)  # type: ignore[arg-type]
        yield from self.samples


class Wanderer(tf.Callback):
    """Has state of its own, draws random numbers, and changes the model in a way that must not happen twice."""

    def _before_train(self) -> None:
        self.total = np.float32(0)

    def _before_run(self, ctx: Any) -> list[str]:
        announce("step")
        return ["loss"] if self.global_step % 5 == 0 else []  # in the other steps, the workers run on

    def _after_run(self, ctx: Any, values: Any) -> None:
        self.total += np.float32(sum(values.results))
        if self.global_step % 3 == 0:
            self.trainer.monitors.put_scalar("total", self.total + random.random())

    def _trigger_epoch(self) -> None:
        model: Any = self.trainer.model
        model.smoothing *= 0.5 + 0.1 * np.random.rand()

    def state_dict(self) -> Any:
        return {"total": self.total}

    def load_state_dict(self, state: Any) -> None:
        self.total = state["total"]


class AnnouncedError(tf.ClassificationError):
    def _before_inference(self) -> None:
        super()._before_inference()
        announce("validation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logdir")
    parser.add_argument("--devices", type=int, required=True)
    parser.add_argument("--streamed", type=int, required=True)
    parser.add_argument("--saver-at", type=int, default=0, help="the saver's place among the callbacks")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=320)
    images = (rng.normal(size=(320, 1, 12, 12)) + 0.3 * rng.normal(size=(4, 1, 12, 12))[labels]).astype(np.float32)
    source = (Stream if args.streamed else tf.DataFromArrays)(images[:219], labels[:219])
    noisy = tf.MapDataComponent(source, lambda x: x * np.float32(np.random.uniform(0.9, 1.1)), one_to_one=True)
    validation = tf.BatchData(tf.DataFromArrays(images[219:], labels[219:], shuffle=False), 4, remainder=True)
    callbacks = [
        tf.MinSaver("error"),
        tf.DataParallelInferenceRunner(validation, [AnnouncedError("wrong", "error"), tf.ScalarStats("loss")]),
        tf.ScheduledHyperParamSetter("learning_rate", [(2, 0.001), (4, 0.0003)]),
        Wanderer(),
    ]
    callbacks.insert(args.saver_at, tf.PeriodicTrigger(tf.ModelSaver(2), every_k_steps=4, every_k_epochs=1))
    torch.manual_seed(0)
    tf.logger.set_logger_dir(args.logdir)
    config = tf.AutoResumeTrainConfig(
        model=Model(),
        dataflow=tf.BatchData(noisy, BATCH, remainder=True),
        split_batch=True,
        callbacks=callbacks,
        max_epoch=EPOCHS,
        clip_grad_norm=1.0,
    )
    tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(4, devices=["cpu"] * args.devices, threads=1))


if __name__ == "__main__":
    main()
