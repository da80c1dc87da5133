#!/usr/bin/env python
import argparse
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from classifier import loss_and_errors
from flags import positive
from image_recipe import ImageRecipe
from rate_schedules import stretched
from resnet import convolution
from towerflow import dataset, imgaug

SIZE = 32


def activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class Unit(nn.Module):
    """Its shortcut has no weights: where the width doubles, it is pooled and padded with zeros."""

    def __init__(self, inputs: int, outputs: int, is_first: bool) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.body = nn.Sequential(
            nn.Identity() if is_first else activation(inputs),  # the stem ends in one
            convolution(inputs, outputs, 3, stride=outputs // inputs),
            activation(outputs),
            convolution(outputs, outputs, 3),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = F.pad(F.avg_pool2d(x, 2), (0, 0, 0, 0, self.padding, self.padding)) if self.padding else x
        return self.body(x) + shortcut


class PreActResNet(nn.Module):
    """6n + 2 layers deep. It takes raw HWC pixels, and its checkpoints carry the mean image."""

    mean: torch.Tensor

    def __init__(self, n: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(SIZE, SIZE, 3))
        widths = [16] * (n + 1) + [32] * n + [64] * n
        units = [Unit(widths[index], widths[index + 1], is_first=index == 0) for index in range(3 * n)]
        self.features = nn.Sequential(convolution(3, 16, 3), activation(16), *units, activation(64))
        self.fc = nn.Linear(64, classes)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.fc(self.features(((pixels - self.mean) / 128).permute(0, 3, 1, 2)).mean((2, 3)))


class Recipe(ImageRecipe):
    """Train a pre-activation ResNet on CIFAR-10, which is downloaded, or on any folder of images at 32 px."""

    batch, per_tower, epochs = 128, 64, 64
    trainer = "parameter-server"
    weight_decay, nesterov = 2e-4, False
    shape_flags = "-n"
    schedule_flags = ("epochs", "steps_per_epoch")
    fake_classes = 10

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("-n", "--num-units", type=positive, default=5, metavar="N", help="for 6N + 2 layers (default: 5)")
        add("--steps-per-epoch", type=positive, metavar="STEPS", help="default: 1000; 100 with --fake")
        parser.set_defaults(size=SIZE)

    def settle_flags(self, parser: argparse.ArgumentParser) -> None:
        super().settle_flags(parser)
        if self.args.skip_bad and not self.args.data:
            parser.error("--skip-bad is for the image files in --data")
        self.args.epochs = self.args.epochs or self.epochs

    def name(self) -> str:
        return f"preact-resnet{6 * self.args.num_units + 2}"

    def default_data_name(self) -> str:
        return "cifar10"

    def net(self, classes: int) -> nn.Module:
        net = PreActResNet(self.args.num_units, classes)
        if not self.args.fake and not self.args.load:  # loaded weights bring their own
            net.mean.copy_(torch.from_numpy(self.mean_training_image()))
        return net

    def mean_training_image(self) -> np.ndarray:
        if not self.args.data:
            return dataset.Cifar10("train").get_per_pixel_mean(["train"])
        flow = tf.AugmentImageComponent(self.images("train"), self.validation_augmentors())
        flow.reset_state()
        total, count = np.zeros((SIZE, SIZE, 3)), 0
        for image, _ in flow:
            total, count = total + image, count + 1
        return total / count

    @staticmethod
    def loss(net: nn.Module, input: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
        return loss_and_errors(net(input), label)

    def images(self, part: str) -> tf.DataFlow:
        return super().images(part) if self.args.data else dataset.Cifar10("train" if part == "train" else "test")

    def validation_augmentors(self) -> list[imgaug.ImageAugmentor]:
        return [imgaug.ResizeShortestEdge(SIZE), imgaug.CenterCrop(SIZE)] if self.args.data else []

    def training_augmentors(self) -> list[imgaug.ImageAugmentor]:
        shift = [imgaug.CenterPaste(SIZE + 8), imgaug.RandomCrop(SIZE)]
        return [*self.validation_augmentors(), *shift, imgaug.Flip(horiz=True)]

    def steps_per_epoch(self, flow: tf.DataFlow) -> int:
        return self.args.steps_per_epoch or (len(flow) if self.args.fake else 1000)

    def schedule(self, steps: int) -> tf.Callback:
        return stretched([(0, 0.01), (1, 0.1), (32, 0.01), (48, 0.001)], self.epochs, steps)


if __name__ == "__main__":
    Recipe().main()
