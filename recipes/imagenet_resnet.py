#!/usr/bin/env python
"""Train a ResNet on ImageNet, or on any folder of images. Run it again to resume."""

import argparse
import functools
import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch

import imagenet
import towerflow as tf
from drawn_patterns import draw_dataset
from resnet import DEPTHS, ResNet
from towerflow import logger
from towerflow.dataflow.dataset.folders import default_folder
from towerflow.sessinit import read_weights, without_wrappers
from towerflow.utils.linux import usable_cores

TRAINERS: dict[str, Any] = {
    "sync": tf.SyncMultiGPUTrainer,
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "parameter-server": tf.SyncMultiGPUTrainerParameterServer,
    "simple": lambda towers, **keywords: tf.SimpleTrainer(**keywords),
}
FULL_SIZE = {"depth": 50, "size": 224, "epochs": 105, "width": 64}
SCALED_DOWN = {"depth": 18, "size": 32, "epochs": 10, "width": 16}
NOT_IMAGENET = (
    "This is NOT ImageNet. No --data was given and %s holds no ilsvrc12 folder, so this run uses a "
    "scaled-down ResNet and ten classes of drawn patterns. Its error says nothing about ImageNet."
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--batch", type=positive, default=256, help="images in a step, over all towers (default: 256)")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, help="holds train/<class>/ and val/<class>/, or is what pack_images.py wrote")
    source("--fake", action="store_true", help="train on noise, 100 steps an epoch, to measure speed")
    add("--skip-bad", action="store_true", help='leave unreadable images out, as on_error="skip" does')
    add("-d", "--depth", type=int, choices=DEPTHS, help="default: 50")
    add("--size", type=positive, help="side of the input in pixels (default: 224)")
    add("--epochs", type=positive, help="the schedule scales with it (default: 105; 1 with --fake)")
    add("--towers", type=positive, help="default: one for every 32 images")
    add("--devices", type=positive, help="default: all GPUs, or else all cores")
    add("--gpu", metavar="IDS", help="the GPUs to use, such as 0,1")
    add("--trainer", choices=TRAINERS, default="sync", help="default: sync")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    add("--load", metavar="FILE", help="start from these weights: .pt, .safetensors, or a log folder")
    add("--eval", action="store_true", help="only validate the weights that --load names")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")
    args = parser.parse_args(argv)
    if args.eval and (args.fake or not args.load):
        parser.error("--eval needs --load, and real data")
    if args.skip_bad and args.fake:
        parser.error("--skip-bad needs real data")
    if args.trainer == "simple" and (args.towers or 1) > 1:
        parser.error("--trainer simple has one tower")
    args.towers = args.towers or (1 if args.trainer == "simple" else -(-args.batch // 32))
    if args.towers > args.batch:
        parser.error("--towers cannot exceed --batch")
    if not args.fake:
        args.data = args.data or imagenet.find_imagenet()
    if args.data and (args.data / "data.mdb").is_file():  # a pack that was written into a folder
        args.data /= "data.mdb"
    args.drawn = not args.fake and args.data is None
    args.epochs = args.epochs or (1 if args.fake else None)
    for name, value in (SCALED_DOWN if args.drawn else FULL_SIZE).items():
        setattr(args, name, getattr(args, name, None) or value)
    return args


def schedule(batch: int, epochs: int, steps_per_epoch: int) -> list[tuple[int, float]]:
    """Steps and rates: 0.1 for each 256 images, a tenth as much after epochs 30, 60, 90 and 100 of 105.

    A batch above 256 starts at 0.1 and warms up over five epochs.
    """
    base = 0.1 * batch / 256
    start = min(base, 0.1)
    points = [(epoch, start + (base - start) * epoch / 5) for epoch in range(6 if base > start else 1)]
    points += [(epoch, base / 10**drops) for drops, epoch in enumerate((30, 60, 90, 100), 1)]
    return [(-(-epoch * epochs * steps_per_epoch // 105), rate) for epoch, rate in points]


def last_logged_epoch() -> int:
    try:
        return json.loads(Path(str(logger.get_logger_dir()), "stats.json").read_text())[-1]["epoch_num"]
    except (OSError, ValueError, LookupError):
        return 0


def load_weights(net: ResNet, args: argparse.Namespace) -> tf.SessionInit:
    """Every weight must be there. For training, the head may have been made for other classes."""
    weights = dict(without_wrappers(read_weights(args.load), net.state_dict()))
    if not args.eval and len(weights.get("fc.bias", ())) != net.fc.out_features:
        logger.warning("%s has no head for %d classes, so that starts afresh.", args.load, net.fc.out_features)
        weights |= net.fc.state_dict(prefix="fc.")
    shapes, needed = ({k: v.shape for k, v in w.items() if "num_batches" not in k} for w in (weights, net.state_dict()))
    if odd := sorted(name for name in shapes.keys() | needed.keys() if shapes.get(name) != needed.get(name)):
        raise ValueError(
            f"{args.load} does not fit a ResNet-{args.depth} for {net.fc.out_features} classes: see {odd[0]}. "
            "Check --depth, and list all the classes that it was trained on in synsets.txt."
        )
    return tf.SmartInit(args.load, ignore_mismatch=not args.eval)


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    classes = [str(label) for label in range(1000)] if args.fake else imagenet.find_classes(args.data)
    torch.manual_seed(args.seed)
    net = ResNet(args.depth, len(classes), args.width)
    common: dict[str, Any] = {
        "model": imagenet.classifier(net),
        "session_init": load_weights(net, args) if args.load else None,
        "seed": args.seed,
        "precision": args.precision,
        "channels_last": True,
    }
    images = functools.partial(imagenet.open_images, args.data, classes=classes, skip_bad=args.skip_bad)
    callbacks: list[tf.Callback] = []
    # CPU towers keep every core busy, and then one data process only hides the wait for the disk.
    processes = max(usable_cores() - tf.get_num_gpu(), 1) if torch.cuda.is_available() else 1
    if args.fake:
        shapes = [[args.batch, args.size, args.size, 3], [args.batch]]
        flow: tf.DataFlow = tf.FakeData(shapes, 100, False, ["uint8", "int32"], [(0, 256), (0, 1000)])
    elif args.data.is_file() and not args.eval:
        logger.warning("%s is a single pack, so nothing is validated. Pack a folder with train/ and val/.", args.data)
        flow = imagenet.training_flow(images("train"), args.size, args.batch, processes)
    else:
        errors = [tf.ClassificationError(f"wrong-top{k}", f"val-error-top{k}") for k in (1, 5)]
        batch = -(-args.batch // args.towers)
        validation = imagenet.validation_flow(images("val"), args.size, batch, processes)
        callbacks.append(tf.DataParallelInferenceRunner(validation, errors))
        if args.eval:
            epoch = last_logged_epoch() + 1  # so that a training run's stats.json is added to, not set aside
            return tf.TrainConfig(
                callbacks=callbacks, steps_per_epoch=0, starting_epoch=epoch, max_epoch=epoch, **common
            )
        callbacks.append(tf.MinSaver("val-error-top1"))
        flow = imagenet.training_flow(images("train"), args.size, args.batch, processes)
    callbacks = [
        tf.ModelSaver(),
        tf.ScheduledHyperParamSetter("learning_rate", schedule(args.batch, args.epochs, len(flow)), step_based=True),
        *callbacks,
        imagenet.DecayLoss(),
        tf.ThroughputTracker(args.batch),
        tf.GPUUtilizationTracker(),
        tf.EstimatedTimeLeft(),
    ]
    kind = tf.TrainConfig if args.fake else tf.AutoResumeTrainConfig
    return kind(dataflow=flow, split_batch=True, callbacks=callbacks, max_epoch=args.epochs, **common)


def main() -> None:
    args = parse_arguments()
    if args.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = args.gpu
    data_name = "fake" if args.fake else "drawn-patterns" if args.drawn else args.data.resolve().name
    name = f"{data_name}-resnet{args.depth}-{args.size}px-batch{args.batch}-seed{args.seed}"
    if paths := [str(Path(path).resolve()) for path in (args.data, args.load) if path]:
        name += f"-{zlib.crc32(os.fsencode(' '.join(paths))):08x}"  # other data or weights make another run
    logger.set_logger_dir(args.logdir or Path("train_log", name + "-eval" * args.eval))
    if args.drawn:
        logger.warning(NOT_IMAGENET, default_folder())
        args.data = draw_dataset(Path(str(logger.get_logger_dir()), "drawn-patterns"))
    try:
        config = get_config(args)
    except (OSError, ValueError, tf.CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None
    tf.launch_train_with_config(config, TRAINERS[args.trainer](args.towers, devices=args.devices))
    if args.drawn:
        logger.warning(NOT_IMAGENET, default_folder())


if __name__ == "__main__":
    main()
