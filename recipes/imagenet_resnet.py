#!/usr/bin/env python
"""Train a ResNet on ImageNet, or on any folder of images. Run it again to resume."""

import argparse
import functools
import math

import torch

import image_utils as utils
import towerflow as tf
from resnet import DEPTHS, ResNet
from towerflow import imgaug, logger

IMAGES_PER_TOWER = 32
EPOCHS = 105  # The schedule is written for this many, and is scaled to --epochs.
# These fill in what no flag gives. The second set trains a small net on synthetic images, if there is no data.
FULL_SIZE = {"depth": 50, "width": 64, "size": 224, "epochs": EPOCHS}
SCALED_DOWN = {"depth": 18, "width": 16, "size": 32, "epochs": 10}


def get_model(args: argparse.Namespace, classes: list[str]) -> tf.ModelDesc:
    """Return the network with its loss and optimizer. Wrapping it keeps the names of its parameters."""
    net = ResNet(args.depth, len(classes), args.width)
    optimizer = functools.partial(utils.sgd, rate=args.rate, weight_decay=1e-4, nesterov=True)
    return tf.ModelDesc.wrap(net, utils.imagenet_loss, optimizer)


def get_training_data(args: argparse.Namespace, classes: list[str]) -> tf.DataFlow:
    """Return batches of augmented training images, each of which is split over the towers."""
    if args.fake:
        return utils.noise(args.batch, args.size, len(classes))
    jitter = [
        imgaug.BrightnessScale((0.6, 1.4)),
        imgaug.Contrast((0.6, 1.4), rgb=True),
        imgaug.Saturation(0.4),
        utils.lighting(),
    ]
    augmentors = [
        imgaug.GoogleNetRandomCropAndResize((0.08, 1.0), target_shape=args.size, interp=utils.CUBIC),
        imgaug.RandomOrderAug(jitter),
        imgaug.Flip(horiz=True),
    ]
    images = utils.open_images(args.data, "train", classes, args.skip_bad)
    utils.check_fills_a_batch(images, args.batch)
    batches = tf.BatchData(tf.AugmentImageComponent(images, augmentors), args.batch)
    return tf.MultiProcessRunner(batches, num_prefetch=4, num_proc=utils.data_processes())


def get_validation(args: argparse.Namespace, classes: list[str]) -> tf.Callback:
    """Return the callback that logs the top-1 and top-5 errors on the centres of the validation images."""
    augmentors = [imgaug.ResizeShortestEdge(round(args.size * 256 / 224), utils.CUBIC), imgaug.CenterCrop(args.size)]
    images = utils.open_images(args.data, "val", classes, args.skip_bad)
    per_tower = math.ceil(args.batch / args.towers)
    batches: tf.DataFlow = tf.BatchData(tf.AugmentImageComponent(images, augmentors), per_tower, remainder=True)
    errors = [tf.ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
    batches = tf.MultiProcessRunner(batches, num_prefetch=4, num_proc=utils.data_processes())
    return tf.DataParallelInferenceRunner(batches, errors)


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    classes = utils.find_classes(args.data)
    torch.manual_seed(args.seed)
    model = get_model(args, classes)
    start = utils.load_weights(args, model, len(classes), args.network, head="fc", shape_flags="--depth")
    if args.eval:
        return utils.eval_config(args, model, start, get_validation(args, classes))

    validation = [get_validation(args, classes), tf.MinSaver("val-error-top1")] if utils.can_validate(args) else []
    dataflow = get_training_data(args, classes)
    steps_per_epoch = len(dataflow)
    rates = utils.warm_up(0.1, args.rate, epochs=5) + utils.tenfold_drops(args.rate, 30, 60, 90, 100)
    schedule = utils.in_steps(rates, EPOCHS, args.epochs * steps_per_epoch)
    config_class = tf.TrainConfig if args.fake else tf.AutoResumeTrainConfig
    return config_class(
        model=model,
        session_init=start,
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
    parser.add_argument("-d", "--depth", type=int, choices=DEPTHS, help="default: 50")
    utils.add_imagenet_flags(parser, rate="0.1 for every 256 images")
    utils.add_classifier_flags(parser, batch=256, per_tower=IMAGES_PER_TOWER, epochs=EPOCHS, trainer="sync")
    args = parser.parse_args(argv)
    utils.resolve_imagenet_flags(parser, args, IMAGES_PER_TOWER, FULL_SIZE, SCALED_DOWN)
    args.rate = args.rate or 0.1 * args.batch / 256
    args.network = f"resnet{args.depth}"
    args.logdir = args.logdir or utils.default_logdir(args, args.network)
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    utils.set_up_gpus(args)
    logger.set_logger_dir(args.logdir)
    with utils.patterns_if_no_data(args):
        with utils.exit_on_bad_input():
            config = get_config(args)
        tf.launch_train_with_config(config, utils.get_trainer(args))  # a SyncMultiGPUTrainer, unless --trainer is given


if __name__ == "__main__":
    main()
