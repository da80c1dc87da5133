#!/usr/bin/env python
import argparse
from typing import ClassVar

from torch import nn

import towerflow as tf
from dense_head import DenseHeadNet
from imagenet import ImageNetRecipe
from rate_schedules import stretched, tenfold_drops, warm_up


def vgg16(norm: str, classes: int, size: int = 224, width: int = 64) -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for count, factor in ((2, 1), (2, 2), (3, 4), (3, 8), (3, 8)):
        for _ in range(count):
            layers.append(nn.Conv2d(channels, channels := factor * width, 3, padding=1))
            if norm != "none":
                layers.append(nn.BatchNorm2d(channels) if norm == "bn" else nn.GroupNorm(width // 2, channels))
            layers.append(nn.ReLU(inplace=True))
        layers.append(nn.MaxPool2d(2))
    return DenseHeadNet(layers, channels * (size // 32) ** 2, 64 * width, classes)


class Recipe(ImageNetRecipe):
    """Train VGG-16 on ImageNet, or on any folder of images."""

    batch, per_tower, epochs = 256, 32, 100
    trainer = "replicated"
    default_rate = "0.01 for every 256 images"
    weight_decay = 5e-4
    head, shape_flags = "classifier.6", "--norm and --size"
    smallest_size = 32
    full_size: ClassVar = {"width": 64}
    scaled_down: ClassVar = {"width": 8, "size": 32, "epochs": 20}

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        meaning = "after each convolution: nothing, BatchNorm or GroupNorm (default: none)"
        parser.add_argument("--norm", choices=("none", "bn", "gn"), default="none", help=meaning)
        super().add_flags(parser)

    def name(self) -> str:
        return f"vgg16-{self.args.norm}"

    def net(self, classes: int) -> nn.Module:
        return vgg16(self.args.norm, classes, self.args.size, self.args.width)

    def schedule(self, steps: int) -> tf.Callback:
        base = self.args.rate or 0.01 * self.args.batch / 256
        return stretched(warm_up(0.01, base, 3) + tenfold_drops(base, 30, 60, 80), self.epochs, steps)


if __name__ == "__main__":
    Recipe().main()
