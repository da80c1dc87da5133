#!/usr/bin/env python
import argparse
from typing import ClassVar

from torch import nn

import towerflow as tf
from imagenet import ImageNetRecipe
from shufflenet import V1_WIDTHS, V2_WIDTHS, shufflenet_v1, shufflenet_v2

STEPS, IMAGES_PER_EPOCH = 300_000, 1_280_000


class Recipe(ImageNetRecipe):
    """Train ShuffleNet v1 or v2 on ImageNet, or on any folder of images."""

    batch, per_tower = 1024, 128
    trainer = "parameter-server"
    weight_decay = 4e-5
    shape_flags = "--v2, --group and --ratio"
    default_rate = "0.5, whatever the batch"
    full_size: ClassVar = {"rate": 0.5}
    scaled_down: ClassVar = {"rate": 0.1, "size": 32, "epochs": 20}

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        version = parser.add_mutually_exclusive_group().add_argument
        version("--v2", action="store_true", help="ShuffleNet v2, which has no groups")
        version("--group", type=int, choices=V1_WIDTHS, help="groups in v1's 1x1 convolutions (default: 8)")
        parser.add_argument("-r", "--ratio", type=float, choices=V2_WIDTHS, default=0.5, help="width (default: 0.5)")
        super().add_flags(parser)

    def settle_flags(self, parser: argparse.ArgumentParser) -> None:
        super().settle_flags(parser)
        self.args.group = self.args.group or 8

    def name(self) -> str:
        return f"shufflenet-{'v2' if self.args.v2 else f'v1-group{self.args.group}'}-{self.args.ratio:g}x"

    def net(self, classes: int) -> nn.Module:
        args = self.args
        return shufflenet_v2(args.ratio, classes) if args.v2 else shufflenet_v1(args.ratio, args.group, classes)

    def smallest_crop(self) -> float:
        return 0.49 if self.args.ratio < 1 else super().smallest_crop()  # small nets underfit

    def longest_epoch(self) -> int:
        return max(IMAGES_PER_EPOCH // self.args.batch, 1)

    def steps_per_epoch(self, flow: tf.DataFlow) -> int:
        return min(len(flow), self.longest_epoch())

    def default_epochs(self) -> int:
        return -(-STEPS // self.longest_epoch())

    def describe_epochs(self) -> str:
        return f"as many as make {STEPS:,} steps on ImageNet"

    def schedule(self, steps: int) -> tf.Callback:
        points = [(0, self.args.rate), (steps, 0.0)]
        return tf.ScheduledHyperParamSetter("learning_rate", points, "linear", step_based=True)


if __name__ == "__main__":
    Recipe().main()
