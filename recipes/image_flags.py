"""The command line that all image recipes share."""

import argparse
from pathlib import Path
from typing import Any

import towerflow as tf
from flags import add_common, positive

TRAINERS: dict[str, Any] = {
    "sync": tf.SyncMultiGPUTrainer,
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "parameter-server": tf.SyncMultiGPUTrainerParameterServer,
    "async": tf.AsyncMultiGPUTrainer,
    "averaging": tf.ParameterAveragingTrainer,
    "shared-gradients": tf.SharedGradientsTrainer,
    "simple": lambda towers, **keywords: tf.SimpleTrainer(**keywords),
}


def add_shared(parser: argparse.ArgumentParser, batch: int, per_tower: int, epochs: str, trainer: str) -> None:
    add = parser.add_argument
    add("--batch", type=positive, default=batch, help=f"images in a step, over all towers (default: {batch})")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, help="holds train/<class>/ and val/<class>/, or only <class>/, or their packs")
    source("--fake", action="store_true", help="train on noise, 100 steps an epoch, to measure speed")
    add("--skip-bad", action="store_true", help='leave unreadable images out, as on_error="skip" does')
    add("--epochs", type=positive, help=f"the schedule scales with it (default: {epochs}; 1 with --fake)")
    add("--towers", type=positive, help=f"default: one for every {per_tower} images")
    add("--gpu", metavar="IDS", help="the GPUs to use, such as 0,1")
    add("--trainer", choices=TRAINERS, default=trainer, help=f"default: {trainer}")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    add("--load", metavar="FILE", help="start from these weights: .pt, .safetensors, or a log folder")
    add("--eval", action="store_true", help="only validate the weights that --load names")
    add_common(parser)


def settle_shared(parser: argparse.ArgumentParser, args: argparse.Namespace, per_tower: int) -> None:
    """Refuse flags that contradict each other, and fill in those that follow from others."""
    if args.eval and (args.fake or not args.load):
        parser.error("--eval needs --load, and real data")
    if args.skip_bad and args.fake:
        parser.error("--skip-bad needs real data")
    if args.trainer == "simple" and (args.towers or 1) > 1:
        parser.error("--trainer simple has one tower")
    args.towers = args.towers or (1 if args.trainer == "simple" else -(-args.batch // per_tower))
    if args.towers > args.batch:
        parser.error("--towers cannot exceed --batch")
    if args.data and (args.data / "data.mdb").is_file():  # a pack that was written into a folder
        args.data /= "data.mdb"
    args.epochs = args.epochs or (1 if args.fake else None)
