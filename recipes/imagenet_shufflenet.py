#!/usr/bin/env python
"""Train ShuffleNet v1 or v2 on ImageNet, or on any folder of images. Run it again to resume."""

import argparse
import functools
import math

import torch

import image_utils as utils
import towerflow as tf
from shufflenet import V1_WIDTHS, V2_WIDTHS, shufflenet_v1, shufflenet_v2
from towerflow import imgaug, logger

STEPS, IMAGES_PER_EPOCH = 300_000, 1_280_000
IMAGES_PER_TOWER = 128
# These fill in what no flag gives. The second set is for the drawn patterns, which stand in for missing data.
FULL_SIZE = {"rate": 0.5, "size": 224}
SCALED_DOWN = {"rate": 0.1, "size": 32, "epochs": 20}


def longest_epoch(batch: int) -> int:
    """Return the most steps that an epoch may have."""
    return max(IMAGES_PER_EPOCH // batch, 1)


def get_model(args: argparse.Namespace, classes: list[str]) -> tf.ModelDesc:
    """Return the network with its loss and optimizer. Wrapping it keeps the names of its parameters."""
    net = shufflenet_v2(args.ratio, len(classes)) if args.v2 else shufflenet_v1(args.ratio, args.group, len(classes))
    optimizer = functools.partial(utils.sgd, rate=args.rate, weight_decay=4e-5, nesterov=True)
    return tf.ModelDesc.wrap(net, utils.imagenet_loss, optimizer)


def get_training_data(args: argparse.Namespace, classes: list[str]) -> tf.DataFlow:
    """Return batches of augmented training images, each of which is split over the towers."""
    if args.fake:
        return utils.noise(args.batch, args.size, len(classes))
    smallest_crop = 0.49 if args.ratio < 1 else 0.08  # Narrow networks underfit, so they get milder crops.
    jitter = [
        imgaug.BrightnessScale((0.6, 1.4)),
        imgaug.Contrast((0.6, 1.4), rgb=True),
        imgaug.Saturation(0.4),
        utils.lighting(),
    ]
    augmentors = [
        imgaug.GoogleNetRandomCropAndResize((smallest_crop, 1.0), target_shape=args.size, interp=utils.CUBIC),
        imgaug.RandomOrderAug(jitter),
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
    weights = utils.load_weights(
        args, model, len(classes), args.network, head="fc", shape_flags="--v2, --group and --ratio"
    )
    if args.eval:
        return utils.eval_config(args, model, weights, get_validation(args, classes))

    validation = [get_validation(args, classes), tf.MinSaver("val-error-top1")] if utils.can_validate(args) else []
    dataflow = get_training_data(args, classes)
    steps_per_epoch = min(len(dataflow), longest_epoch(args.batch))
    schedule = [(0, args.rate), (args.epochs * steps_per_epoch, 0.0)]
    config_class = tf.TrainConfig if args.fake else tf.AutoResumeTrainConfig
    return config_class(
        model=model,
        session_init=weights,
        dataflow=dataflow,
        split_batch=True,
        callbacks=[
            tf.ModelSaver(),
            tf.ScheduledHyperParamSetter("learning_rate", schedule, interp="linear", step_based=True),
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
    version = parser.add_mutually_exclusive_group().add_argument
    version("--v2", action="store_true", help="ShuffleNet v2, which has no groups")
    version("--group", type=int, choices=V1_WIDTHS, help="groups in v1's 1x1 convolutions (default: 8)")
    parser.add_argument("-r", "--ratio", type=float, choices=V2_WIDTHS, default=0.5, help="width (default: 0.5)")
    utils.add_imagenet_flags(parser, rate="0.5, whatever the batch")
    epochs = f"as many as make {STEPS:,} steps on ImageNet"
    utils.add_classifier_flags(
        parser, batch=1024, per_tower=IMAGES_PER_TOWER, epochs=epochs, trainer="parameter-server"
    )
    args = parser.parse_args(argv)
    utils.resolve_imagenet_flags(parser, args, IMAGES_PER_TOWER, FULL_SIZE, SCALED_DOWN)
    args.epochs = args.epochs or math.ceil(STEPS / longest_epoch(args.batch))
    args.group = args.group or 8
    args.network = f"shufflenet-{'v2' if args.v2 else f'v1-group{args.group}'}-{args.ratio:g}x"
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
