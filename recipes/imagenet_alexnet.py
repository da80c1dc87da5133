#!/usr/bin/env python
"""Train AlexNet on ImageNet, or on any folder of images. Run it again to resume."""

import argparse
import functools
import math

import torch
from torch import nn

import image_utils as utils
import towerflow as tf
from dense_head import DenseHeadNet
from towerflow import imgaug, logger

IMAGES_PER_TOWER = 64
EPOCHS = 100  # The schedule is written for this many, and is scaled to --epochs.
# These fill in what no flag gives. The second set is for the drawn patterns, which stand in for missing data.
FULL_SIZE = {"width": 32, "size": 224, "epochs": EPOCHS}
SCALED_DOWN = {"width": 4, "size": 64, "epochs": 10}


def alexnet(classes: int, size: int = 224, width: int = 32) -> nn.Module:
    """Return the network of 2012, whose two GPUs live on as two groups. torchvision's is a later, narrower one."""

    def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, kernel, stride, min(kernel // 2, 2), groups=groups), nn.ReLU(inplace=True)]

    def normalise_and_pool() -> list[nn.Module]:
        return [nn.LocalResponseNorm(5, alpha=5 * 1e-4, k=2), nn.MaxPool2d(3, 2)]  # torch divides alpha by the 5.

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


def get_model(args: argparse.Namespace, classes: list[str]) -> tf.ModelDesc:
    """Return the network with its loss and optimizer. Wrapping it keeps the names of its parameters."""
    net = alexnet(len(classes), args.size, args.width)
    optimizer = functools.partial(utils.sgd, rate=args.rate, weight_decay=5e-4, nesterov=True)
    return tf.ModelDesc.wrap(net, utils.imagenet_loss, optimizer)


def get_training_data(args: argparse.Namespace, classes: list[str]) -> tf.DataFlow:
    """Return batches of augmented training images, each of which is split over the towers."""
    if args.fake:
        return utils.noise(args.batch, args.size, len(classes))
    augmentors = [
        imgaug.ResizeShortestEdge(round(args.size * 256 / 224), utils.CUBIC),
        imgaug.RandomCrop(args.size),
        utils.lighting(),
        imgaug.Flip(horiz=True),
    ]
    images = utils.open_images(args.data, "train", classes, args.skip_bad)
    utils.check_fills_a_batch(images, args.batch)
    batches = tf.BatchData(tf.AugmentImageComponent(images, augmentors), args.batch)
    return tf.MultiProcessRunner(batches, 4, utils.data_processes())


def get_validation(args: argparse.Namespace, classes: list[str]) -> tf.Callback:
    """Return the callback that logs the top-1 and top-5 errors on the centres of the validation images."""
    augmentors = [imgaug.ResizeShortestEdge(round(args.size * 256 / 224), utils.CUBIC), imgaug.CenterCrop(args.size)]
    images = utils.open_images(args.data, "val", classes, args.skip_bad)
    per_tower = math.ceil(args.batch / args.towers)
    batches = tf.BatchData(tf.AugmentImageComponent(images, augmentors), per_tower, remainder=True)
    errors = [tf.ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
    return tf.DataParallelInferenceRunner(tf.MultiProcessRunner(batches, 4, utils.data_processes()), errors)


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    classes = utils.find_classes(args.data)
    torch.manual_seed(args.seed)
    model = get_model(args, classes)
    weights = utils.load_weights(args, model, len(classes), args.network, head="classifier.6", shape_flags="--size")
    if args.eval:
        return utils.eval_config(args, model, weights, get_validation(args, classes))

    validation = [get_validation(args, classes), tf.MinSaver("val-error-top1")] if utils.can_validate(args) else []
    dataflow = get_training_data(args, classes)
    steps_per_epoch = len(dataflow)
    rates = [(0, args.rate), *utils.tenfold_drops(args.rate, 30, 60, 80)]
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
    utils.add_imagenet_flags(parser, rate="0.01 for every 128 images")
    utils.add_classifier_flags(parser, batch=128, per_tower=IMAGES_PER_TOWER, epochs=EPOCHS, trainer="replicated")
    args = parser.parse_args(argv)
    utils.resolve_imagenet_flags(parser, args, IMAGES_PER_TOWER, FULL_SIZE, SCALED_DOWN, smallest_size=63)
    args.rate = args.rate or 0.01 * args.batch / 128
    args.network = "alexnet"
    args.logdir = args.logdir or utils.default_logdir(args, args.network)
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    utils.set_up_gpus(args)
    logger.set_logger_dir(args.logdir)
    with utils.patterns_if_no_data(args):
        with utils.exit_on_bad_input():
            config = get_config(args)
        tf.launch_train_with_config(config, utils.get_trainer(args))


if __name__ == "__main__":
    main()
