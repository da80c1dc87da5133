#!/usr/bin/env python
"""Train a small convnet on Fashion-MNIST, in about a minute on two cores. Run it again to resume."""

import argparse
import os
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from towerflow import logger

BATCH = 128
PEAK_RATE = 4e-3


def convolution(inputs: int, outputs: int, padding: int, pool: bool) -> nn.Module:
    # Pooling first leaves BatchNorm and ReLU a quarter of the values.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Model(tf.ModelDesc):
    """Three convolutions and a hidden layer, with their loss and optimizer."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            convolution(1, 16, padding=1, pool=True),
            convolution(16, 48, padding=0, pool=True),
            convolution(48, 64, padding=1, pool=False),
            nn.Flatten(),
            nn.Linear(64 * 6 * 6, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.ReLU(inplace=True),
            nn.Linear(128, 10),
        )

    def forward(self, image: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.net(image[..., None].permute(0, 3, 1, 2))  # This gives the strides of channels_last.
        wrong = logits.argmax(1) != label
        loss = F.cross_entropy(logits, label, label_smoothing=0.1)
        return {"loss": loss, "wrong-top1": wrong, "train-error-top1": wrong.float().mean()}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=PEAK_RATE, betas=(0.9, 0.99), weight_decay=0.1)


def positive(text: str) -> int:
    """Parse the value of a flag that takes a whole number above 0."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Return the checked flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="the folder of the four idx files (default: an installed copy, or a download)")
    add("--epochs", type=positive, default=3, help="the schedule scales with it (default: 3)")
    add("--towers", type=positive, default=2, help=f"they share a step's {BATCH} images (default: 2)")
    add("--devices", type=positive, help="default: all GPUs, or else all cores, and at most one for each tower")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")
    args = parser.parse_args(argv)
    if args.towers > BATCH // 2:
        parser.error(f"--towers cannot exceed {BATCH // 2}, as BatchNorm needs two images in each")
    if args.data and not args.data.is_dir():
        parser.error(f"there is no folder {args.data}. Check the path, or create the folder to download into it.")
    return args


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    training = tf.BatchData(tf.dataset.FashionMnist("train", dir=args.data), BATCH)
    test = tf.BatchData(tf.dataset.FashionMnist("test", shuffle=False, dir=args.data), BATCH, remainder=True)
    steps = args.epochs * len(training)
    one_cycle = [(0, PEAK_RATE / 10), (steps // 5 + 1, PEAK_RATE), (steps + 1, 0.0)]
    torch.manual_seed(args.seed)
    return tf.AutoResumeTrainConfig(
        model=Model(),
        dataflow=training,
        split_batch=True,
        callbacks=[
            tf.ModelSaver(),
            tf.ScheduledHyperParamSetter("learning_rate", one_cycle, interp="linear", step_based=True),
            tf.DataParallelInferenceRunner(test, [tf.ClassificationError("wrong-top1", "val-error-top1")]),
        ],
        max_epoch=args.epochs,
        seed=args.seed,
        channels_last=True,
    )


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.backends.cudnn.benchmark = True  # cuDNN times its kernels for each shape, and keeps the fastest.
    name = f"fashion-mnist-epochs{args.epochs}-towers{args.towers}-seed{args.seed}"
    if args.data:  # Other data makes another run.
        name += f"-{zlib.crc32(os.fsencode(args.data.resolve())):08x}"
    try:
        logger.set_logger_dir(args.logdir or Path("train_log", name))
        tf.launch_train_with_config(get_config(args), tf.SyncMultiGPUTrainer(args.towers, devices=args.devices))
    except (OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
