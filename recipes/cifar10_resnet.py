#!/usr/bin/env python
"""Train a pre-activation ResNet on CIFAR-10, which is downloaded, or on any folder of images at 32 px.

Run it again to resume.
"""

import argparse
import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import image_utils as utils
import towerflow as tf
from resnet import convolution
from towerflow import dataset, imgaug, logger

SIZE = 32
IMAGES_PER_TOWER = 64
EPOCHS = 64  # The schedule is written for this many, and is scaled to --epochs.


def activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class Unit(nn.Module):
    """A residual unit whose shortcut has no weights: where the width doubles, it is pooled and padded with zeros."""

    def __init__(self, inputs: int, outputs: int, is_first: bool) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.body = nn.Sequential(
            nn.Identity() if is_first else activation(inputs),  # The stem ends in an activation.
            convolution(inputs, outputs, 3, stride=outputs // inputs),
            activation(outputs),
            convolution(outputs, outputs, 3),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = F.pad(F.avg_pool2d(x, 2), (0, 0, 0, 0, self.padding, self.padding)) if self.padding else x
        return self.body(x) + shortcut


class PreActResNet(nn.Module):
    """A ResNet of 6n + 2 layers. It takes raw HWC pixels, and its checkpoints carry the mean image."""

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


def loss(net: nn.Module, input: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
    """Return the loss and the errors of `net` on a batch of uint8 HWC images."""
    return utils.loss_and_errors(net(input), label)


def get_model(args: argparse.Namespace, classes: list[str]) -> tf.ModelDesc:
    """Return the network with its loss and optimizer. Wrapping it keeps the names of its parameters."""
    net = PreActResNet(args.num_units, len(classes))
    if not args.fake and not args.load:  # Loaded weights bring their own mean.
        net.mean.copy_(torch.from_numpy(mean_training_image(args, classes)))
    optimizer = functools.partial(utils.sgd, rate=0.1, weight_decay=2e-4, nesterov=False)
    return tf.ModelDesc.wrap(net, loss, optimizer)


def get_images(args: argparse.Namespace, part: str, classes: list[str]) -> tf.DataFlow:
    """Return the "train" or "val" images of --data, or else of CIFAR-10."""
    if args.data:
        return utils.open_images(args.data, part, classes, args.skip_bad)
    return dataset.Cifar10("train" if part == "train" else "test")


def resizing(args: argparse.Namespace) -> list[imgaug.ImageAugmentor]:
    """Return the augmentors that bring the images of --data to CIFAR's size."""
    return [imgaug.ResizeShortestEdge(SIZE), imgaug.CenterCrop(SIZE)] if args.data else []


def mean_training_image(args: argparse.Namespace, classes: list[str]) -> np.ndarray:
    """Return the mean of each pixel over the training images, before augmentation."""
    if not args.data:
        return dataset.Cifar10("train").get_per_pixel_mean(["train"])
    flow = tf.AugmentImageComponent(get_images(args, "train", classes), resizing(args))
    flow.reset_state()
    total, count = np.zeros((SIZE, SIZE, 3)), 0
    for image, _ in flow:
        total, count = total + image, count + 1
    return total / count


def get_training_data(args: argparse.Namespace, classes: list[str]) -> tf.DataFlow:
    """Return batches of augmented training images, each of which is split over the towers."""
    if args.fake:
        return utils.noise(args.batch, SIZE, len(classes))
    augmentors = [*resizing(args), imgaug.CenterPaste(SIZE + 8), imgaug.RandomCrop(SIZE), imgaug.Flip(horiz=True)]
    images = get_images(args, "train", classes)
    utils.check_fills_a_batch(images, args.batch)
    batches = tf.BatchData(tf.AugmentImageComponent(images, augmentors), args.batch)
    return tf.MultiProcessRunner(batches, 4, utils.data_processes())


def get_validation(args: argparse.Namespace, classes: list[str]) -> tf.Callback:
    """Return the callback that logs the top-1 and top-5 errors on the validation images."""
    images = get_images(args, "val", classes)
    per_tower = math.ceil(args.batch / args.towers)
    batches = tf.BatchData(tf.AugmentImageComponent(images, resizing(args)), per_tower, remainder=True)
    errors = [tf.ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
    return tf.DataParallelInferenceRunner(tf.MultiProcessRunner(batches, 4, utils.data_processes()), errors)


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    classes = utils.find_classes(args.data, default_count=10)
    torch.manual_seed(args.seed)
    model = get_model(args, classes)
    weights = utils.load_weights(args, model, len(classes), args.network, head="fc", shape_flags="-n")
    if args.eval:
        return utils.eval_config(args, model, weights, get_validation(args, classes))

    validation = [get_validation(args, classes), tf.MinSaver("val-error-top1")] if utils.can_validate(args) else []
    dataflow = get_training_data(args, classes)
    steps_per_epoch = args.steps_per_epoch or (len(dataflow) if args.fake else 1000)
    rates = [(0, 0.01), (1, 0.1), (32, 0.01), (48, 0.001)]
    schedule = utils.in_steps(rates, EPOCHS, args.epochs * steps_per_epoch)
    config_class = tf.TrainConfig if args.fake else tf.AutoResumeTrainConfig
    return config_class(
        model=model,
        session_init=weights,
        dataflow=dataflow,
        split_batch=True,
        callbacks=[
            tf.ModelSaver(),
            tf.ScheduledHyperParamSetter("learning_rate", schedule, step_based=True),
            *validation,
            utils.DecayLoss(),
            tf.ThroughputTracker(args.batch),
            tf.GPUUtilizationTracker(),
            tf.EstimatedTimeLeft(),
        ],
        steps_per_epoch=steps_per_epoch,
        max_epoch=args.epochs,
        seed=args.seed,
        precision=args.precision,
        channels_last=True,
    )


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    """Return the flags, with every default filled in."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-n", "--num-units", type=utils.positive, default=5, metavar="N", help="for 6N + 2 layers (default: 5)")
    add("--steps-per-epoch", type=utils.positive, metavar="STEPS", help="default: 1000; 100 with --fake")
    utils.add_classifier_flags(parser, batch=128, per_tower=IMAGES_PER_TOWER, epochs=EPOCHS, trainer="parameter-server")
    args = parser.parse_args(argv)
    utils.resolve_classifier_flags(parser, args, IMAGES_PER_TOWER)
    if args.skip_bad and not args.data:
        parser.error("--skip-bad is for the image files in --data")
    args.size, args.epochs = SIZE, args.epochs or EPOCHS
    args.network = f"preact-resnet{6 * args.num_units + 2}"
    args.logdir = args.logdir or utils.default_logdir(args, args.network, default_data="cifar10")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    utils.set_up_gpus(args)
    logger.set_logger_dir(args.logdir)
    with utils.exit_on_bad_input():
        config = get_config(args)
    tf.launch_train_with_config(config, utils.get_trainer(args))


if __name__ == "__main__":
    main()
