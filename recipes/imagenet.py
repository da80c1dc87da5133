"""What the ImageNet recipes share: where the images are, how they are prepared, and what stands in for them."""

import argparse
import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from classifier import loss_and_errors
from drawn_patterns import draw_dataset
from flags import positive
from image_recipe import ImageRecipe
from towerflow import imgaug, logger
from towerflow.dataflow.dataset.folders import default_folder

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CUBIC = 2  # cv2.INTER_CUBIC
# The principal components of ImageNet's RGB values.
EIGENVALUES = 255 * np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
NOT_IMAGENET = (
    "This is NOT ImageNet. No --data was given and %s holds no ilsvrc12 folder, so this run uses a "
    "scaled-down network and ten classes of drawn patterns. Its error says nothing about ImageNet."
)


def find_imagenet() -> Path | None:
    folders = (default_folder(name) for name in ("ilsvrc12", "ILSVRC12", "imagenet", "ImageNet"))
    return next((folder for folder in folders if (folder / "val").is_dir() or (folder / "val.lmdb").exists()), None)


def lighting() -> imgaug.ImageAugmentor:
    return imgaug.Lighting(0.1, EIGENVALUES, EIGENVECTORS)


class ImageNetRecipe(ImageRecipe):
    nesterov = True
    fake_classes = 1000
    schedule_flags = ("epochs", "rate")
    default_rate: ClassVar[str]  # for --help
    smallest_size: ClassVar[int] = 1
    # Values for `args` where no flag gave one: on real data, and on the drawn patterns.
    full_size: ClassVar[dict[str, float]] = {}
    scaled_down: ClassVar[dict[str, float]]

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--size", type=positive, help="side of the input in pixels (default: 224)")
        parser.add_argument("--rate", type=float, help=f"the highest learning rate (default: {self.default_rate})")

    def settle_flags(self, parser: argparse.ArgumentParser) -> None:
        args = self.args
        if args.rate is not None and not 0 < args.rate < math.inf:
            parser.error("--rate must be a number above 0")
        if not args.fake:
            args.data = args.data or find_imagenet()
        super().settle_flags(parser)
        self.drawn = not args.fake and args.data is None
        defaults = self.scaled_down if self.drawn else {"size": 224, "epochs": self.default_epochs(), **self.full_size}
        for name, value in defaults.items():
            setattr(args, name, getattr(args, name, None) or value)
        if args.size < self.smallest_size:
            parser.error(f"--size must be at least {self.smallest_size}, or the last pooling has nothing left")

    def default_epochs(self) -> int:
        return self.epochs

    def default_data_name(self) -> str:
        return "drawn-patterns"

    @staticmethod
    def loss(net: torch.nn.Module, input: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
        pixels = input.float()  # images stay uint8 until they are on the device
        for channel, (mean, deviation) in enumerate(zip(MEAN, DEVIATION, strict=True)):
            pixels[..., channel].sub_(255 * mean).div_(255 * deviation)
        return loss_and_errors(net(pixels.permute(0, 3, 1, 2)), label)

    def smallest_crop(self) -> float:
        """As a share of the image's area."""
        return 0.08

    def training_augmentors(self) -> list[imgaug.ImageAugmentor]:
        jitter = [
            imgaug.BrightnessScale((0.6, 1.4)),
            imgaug.Contrast((0.6, 1.4), rgb=True),
            imgaug.Saturation(0.4),
            lighting(),
        ]
        return [
            imgaug.GoogleNetRandomCropAndResize((self.smallest_crop(), 1.0), target_shape=self.args.size, interp=CUBIC),
            imgaug.RandomOrderAug(jitter),
            imgaug.Flip(horiz=True),
        ]

    def resize(self) -> imgaug.ImageAugmentor:
        return imgaug.ResizeShortestEdge(round(self.args.size * 256 / 224), CUBIC)

    def validation_augmentors(self) -> list[imgaug.ImageAugmentor]:
        return [self.resize(), imgaug.CenterCrop(self.args.size)]

    def launch(self) -> None:
        if self.drawn:
            logger.warning(NOT_IMAGENET, default_folder())
            self.args.data = draw_dataset(Path(str(logger.get_logger_dir()), "drawn-patterns"))
        super().launch()
        if self.drawn:
            logger.warning(NOT_IMAGENET, default_folder())
