"""AlexNet as a subclass of ImageNetRecipe, exactly as the first release wrote it. Users have files like this."""

from typing import ClassVar

from torch import nn

import towerflow as tf
from dense_head import DenseHeadNet
from imagenet import ImageNetRecipe, lighting
from rate_schedules import stretched, tenfold_drops
from towerflow import imgaug


def alexnet(classes: int, size: int = 224, width: int = 32) -> nn.Module:
    """The network of 2012, whose two GPUs live on as two groups. torchvision's is a later, narrower one."""

    def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, kernel, stride, min(kernel // 2, 2), groups=groups), nn.ReLU(inplace=True)]

    def normalise_and_pool() -> list[nn.Module]:
        return [nn.LocalResponseNorm(5, alpha=5 * 1e-4, k=2), nn.MaxPool2d(3, 2)]  # torch divides alpha by the 5

    layers = [
        *convolution(3, 3 * width, 11, stride=4),
        *normalise_and_pool(),
        *convolution(3 * width, 8 * width, 5, groups=2),
        *normalise_and_pool(),
        *convolution(8 * width, 12 * width, 3),
        *convolution(12 * width, 12 * width, 3, groups=2),
        *convolution(12 * width, 8 * width, 3, groups=2),
        nn.MaxPool2d(3, 2),
    ]
    return DenseHeadNet(layers, 8 * width * ((size - 31) // 32) ** 2, 128 * width, classes)


class Recipe(ImageNetRecipe):
    """Train AlexNet on ImageNet, or on any folder of images."""

    batch, per_tower, epochs = 128, 64, 100
    trainer = "replicated"
    default_rate = "0.01 for every 128 images"
    weight_decay = 5e-4
    head, shape_flags = "classifier.6", "--size"
    smallest_size = 63
    full_size: ClassVar = {"width": 32}
    scaled_down: ClassVar = {"width": 4, "size": 64, "epochs": 10}

    def name(self) -> str:
        return "alexnet"

    def net(self, classes: int) -> nn.Module:
        return alexnet(classes, self.args.size, self.args.width)

    def training_augmentors(self) -> list[imgaug.ImageAugmentor]:
        return [self.resize(), imgaug.RandomCrop(self.args.size), lighting(), imgaug.Flip(horiz=True)]

    def schedule(self, steps: int) -> tf.Callback:
        base = self.args.rate or 0.01 * self.args.batch / 128
        return stretched([(0, base), *tenfold_drops(base, 30, 60, 80)], self.epochs, steps)


if __name__ == "__main__":
    Recipe().main()
