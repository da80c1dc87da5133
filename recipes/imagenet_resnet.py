#!/usr/bin/env python
import argparse
from typing import ClassVar

import towerflow as tf
from imagenet import ImageNetRecipe
from rate_schedules import stretched, tenfold_drops, warm_up
from resnet import DEPTHS, ResNet


class Recipe(ImageNetRecipe):
    """Train a ResNet on ImageNet, or on any folder of images."""

    batch, per_tower, epochs = 256, 32, 105
    trainer = "sync"
    default_rate = "0.1 for every 256 images"
    weight_decay = 1e-4
    shape_flags = "--depth"
    full_size: ClassVar = {"depth": 50, "width": 64}
    scaled_down: ClassVar = {"depth": 18, "width": 16, "size": 32, "epochs": 10}

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-d", "--depth", type=int, choices=DEPTHS, help="default: 50")
        super().add_flags(parser)

    def name(self) -> str:
        return f"resnet{self.args.depth}"

    def net(self, classes: int) -> ResNet:
        return ResNet(self.args.depth, classes, self.args.width)

    def schedule(self, steps: int) -> tf.Callback:
        base = self.args.rate or 0.1 * self.args.batch / 256
        return stretched(warm_up(0.1, base, 5) + tenfold_drops(base, 30, 60, 90, 100), self.epochs, steps)


if __name__ == "__main__":
    Recipe().main()
