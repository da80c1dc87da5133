"""A base class for writing an ImageNet recipe as a subclass. It adapts image_utils.py, and no recipe here uses it."""

import argparse
import contextlib
import functools
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

import image_data
import image_utils as utils
import towerflow as tf
from image_utils import CUBIC, DEVIATION, MEAN, find_imagenet, lighting
from towerflow import imgaug, logger

__all__ = ["CUBIC", "DEVIATION", "MEAN", "ImageNetRecipe", "find_imagenet", "lighting"]


class ImageNetRecipe(ABC):
    """A subclass gives the settings, `name`, `net` and `schedule`, and may override any other method.

    Its docstring heads `--help`, and `Subclass().main()` runs it.
    """

    # These are the defaults of the flags, and the description of the default --rate in --help.
    batch: ClassVar[int]
    per_tower: ClassVar[int]
    epochs: ClassVar[int]
    trainer: ClassVar[str]
    default_rate: ClassVar[str]
    # These fill in `args` where no flag gave a value: on real data, and on the drawn patterns.
    full_size: ClassVar[dict[str, float]] = {}
    scaled_down: ClassVar[dict[str, float]]

    weight_decay: ClassVar[float]
    nesterov: ClassVar[bool] = True
    smallest_size: ClassVar[int] = 1
    fake_classes: ClassVar[int] = 1000
    head: ClassVar[str] = "fc"  # This layer depends on the number of classes.
    shape_flags: ClassVar[str]  # The error for weights that do not fit names these flags.
    schedule_flags: ClassVar[tuple[str, ...]] = ("epochs", "rate")  # --eval warns of these.

    loss = staticmethod(utils.imagenet_loss)

    def __init__(self, argv: list[str] | None = None) -> None:
        parser = argparse.ArgumentParser(description=f"{self.__doc__} Run it again to resume.")
        self.add_flags(parser)
        utils.add_classifier_flags(parser, self.batch, self.per_tower, self.describe_epochs(), self.trainer)
        self.args = parser.parse_args(argv)
        self.given_schedule_flags = [name for name in self.schedule_flags if getattr(self.args, name)]
        self.settle_flags(parser)
        self.args.given_schedule_flags = self.given_schedule_flags

    @abstractmethod
    def name(self) -> str:
        """Return a name for the log folder that differs for each network that the flags can ask for."""

    @abstractmethod
    def net(self, classes: int) -> nn.Module:
        """Return the network for this many classes."""

    @abstractmethod
    def schedule(self, steps: int) -> tf.Callback:
        """Return the callback that sets the learning rate over a run of this many steps."""

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        """Add the recipe's own flags to `parser`."""
        utils.add_imagenet_flags(parser, self.default_rate)

    def settle_flags(self, parser: argparse.ArgumentParser) -> None:
        """Check `self.args`, and fill in what no flag gave."""
        args, full_size = self.args, {"size": 224, **self.full_size}
        utils.resolve_imagenet_flags(parser, args, self.per_tower, full_size, self.scaled_down, self.smallest_size)
        self.drawn = utils.needs_patterns(args)
        args.epochs = args.epochs or self.default_epochs()

    def default_epochs(self) -> int:
        """Return the default of --epochs."""
        return self.epochs

    def describe_epochs(self) -> str:
        """Return the default of --epochs as --help shows it."""
        return str(self.epochs)

    def steps_per_epoch(self, flow: tf.DataFlow) -> int:
        """Return the length of an epoch over the training batches in `flow`."""
        return len(flow)

    def smallest_crop(self) -> float:
        """Return the least fraction of a training image's area that a crop covers."""
        return 0.08

    def resize(self) -> imgaug.ImageAugmentor:
        """Return the augmentor that scales an image before it is cropped to --size."""
        return imgaug.ResizeShortestEdge(round(self.args.size * 256 / 224), CUBIC)

    def training_augmentors(self) -> list[imgaug.ImageAugmentor]:
        """Return a random crop, colour jitter and a flip."""
        jitter = [imgaug.BrightnessScale((0.6, 1.4)), imgaug.Contrast((0.6, 1.4), rgb=True), imgaug.Saturation(0.4)]
        return [
            imgaug.GoogleNetRandomCropAndResize((self.smallest_crop(), 1.0), target_shape=self.args.size, interp=CUBIC),
            imgaug.RandomOrderAug([*jitter, lighting()]),
            imgaug.Flip(horiz=True),
        ]

    def validation_augmentors(self) -> list[imgaug.ImageAugmentor]:
        """Return the augmentors that take an image's centre."""
        return [self.resize(), imgaug.CenterCrop(self.args.size)]

    @functools.cached_property
    def classes(self) -> list[str]:
        """These are the names of the classes, in label order."""
        return utils.find_classes(self.args.data, self.fake_classes)

    def images(self, part: str) -> tf.DataFlow:
        """Return the "train" or "val" images."""
        return utils.open_images(self.args.data, part, self.classes, self.args.skip_bad)

    def training_flow(self) -> tf.DataFlow:
        """Return the training batches."""
        if self.args.fake:
            return utils.noise(self.args.batch, self.args.size, len(self.classes))
        return image_data.batches(self.images("train"), self.training_augmentors(), self.args.batch, remainder=False)

    def validation(self) -> tf.Callback:
        """Return the callback that logs the validation errors."""
        batch = math.ceil(self.args.batch / self.args.towers)
        flow = image_data.batches(self.images("val"), self.validation_augmentors(), batch, remainder=True)
        errors = [tf.ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
        return tf.DataParallelInferenceRunner(flow, errors)

    def load_weights(self, net: nn.Module) -> tf.SessionInit | None:
        """Return the initialiser for --load, whose weights must fit `net`."""
        return utils.load_weights(self.args, net, len(self.classes), self.name(), self.head, self.shape_flags)

    def get_config(self) -> tf.TrainConfig:
        """Return the config that the other methods describe."""
        args = self.args
        torch.manual_seed(args.seed)
        net = self.net(len(self.classes))
        rate = args.rate or 0.1
        optimizer = functools.partial(utils.sgd, rate=rate, weight_decay=self.weight_decay, nesterov=self.nesterov)
        model = tf.ModelDesc.wrap(net, self.loss, optimizer)
        weights = self.load_weights(net) if args.load else None
        if args.eval:
            return utils.eval_config(args, model, weights, self.validation())
        validation = [self.validation(), tf.MinSaver("val-error-top1")] if utils.can_validate(args) else []
        flow = self.training_flow()
        steps = self.steps_per_epoch(flow)
        trackers = [tf.ThroughputTracker(args.batch), tf.GPUUtilizationTracker(), tf.EstimatedTimeLeft()]
        return (tf.TrainConfig if args.fake else tf.AutoResumeTrainConfig)(
            model=model,
            session_init=weights,
            dataflow=flow,
            split_batch=True,
            callbacks=[tf.ModelSaver(), self.schedule(args.epochs * steps), *validation, utils.DecayLoss(), *trackers],
            steps_per_epoch=steps,
            max_epoch=args.epochs,
            seed=args.seed,
            precision=args.precision,
            channels_last=True,
        )

    def default_data_name(self) -> str:
        """Return the data's name in the log folder of a run without --data."""
        return "drawn-patterns"

    def default_logdir(self) -> Path:
        """Return the log folder of a run without --logdir."""
        return utils.default_logdir(self.args, self.name(), self.default_data_name())

    def launch(self) -> None:
        """Build the config and train, once the log folder is set."""
        with utils.patterns_if_no_data(self.args) if self.drawn else contextlib.nullcontext():
            with utils.exit_on_bad_input():
                config = self.get_config()
            tf.launch_train_with_config(config, utils.get_trainer(self.args))

    def main(self) -> None:
        """Run the recipe."""
        utils.set_up_gpus(self.args)
        logger.set_logger_dir(self.args.logdir or self.default_logdir())
        self.launch()
