#!/usr/bin/env python
"""Train the Fashion-MNIST recipe's config under every trainer on two devices, or time them with one device slowed."""

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import towerflow as tf

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))
import fashion_mnist

DEVICES, SLOWDOWN = 2, 4
AVERAGING = functools.partial(tf.ParameterAveragingTrainer, averaging_frequency=10, average_updaters=False)
OUTER = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)
TRAINERS: dict[str, Any] = {
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "replicated-bf16": functools.partial(tf.SyncMultiGPUTrainerReplicated, compression="bf16"),
    "parameter-server": tf.SyncMultiGPUTrainerParameterServer,
    "async": tf.AsyncMultiGPUTrainer,
    "averaging": tf.ParameterAveragingTrainer,
    "averaging-10": AVERAGING,
    "diloco-10": functools.partial(AVERAGING, outer_optimizer=OUTER),
    "shared-gradients": tf.SharedGradientsTrainer,
}


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    flags = ["--seed", str(args.seed), "--epochs", str(args.epochs), *(["--data", args.data] if args.data else [])]
    recipe = fashion_mnist.get_config(fashion_mnist.parse_arguments(flags))
    callbacks = [callback for callback in recipe.callbacks or () if not isinstance(callback, tf.ModelSaver)]
    kept = {name: getattr(recipe, name) for name in ("model", "split_batch", "max_epoch", "seed", "channels_last")}
    return tf.TrainConfig(recipe.dataflow, callbacks=callbacks, **kept)


def compare(args: argparse.Namespace) -> None:
    rows, sent = [], {}
    for name in dict.fromkeys(["replicated", *args.trainers]):
        started, trainer = time.perf_counter(), TRAINERS[name](DEVICES, devices=args.devices)
        tf.launch_train_with_config(get_config(args), trainer)
        accuracy = 100 - 100 * trainer.monitors.get_latest("val-error-top1")
        sent[name] = trainer.get_stats()["bytes_sent"]
        rows.append([name, accuracy, sent[name] / 1e6, sent[name] / sent["replicated"], time.perf_counter() - started])
    headers = ["trainer", "accuracy, %", "MB sent", "of replicated's", "seconds"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".2f", ".1f", ".4f", ".0f"]))


class Slowed(fashion_mnist.Model):
    """On one device, a sleep after each tower's backward makes the tower last four times as long."""

    def __init__(self, slow_chief: bool) -> None:
        super().__init__()
        self.chief, self.slow_chief = os.getpid(), slow_chief

    def forward(self, image: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        started = time.perf_counter()
        if (os.getpid() == self.chief) == self.slow_chief:
            # The input's gradient comes last in backward.
            image.requires_grad_().register_hook(lambda _: time.sleep((SLOWDOWN - 1) * (time.perf_counter() - started)))
        else:
            image.requires_grad_()  # the same work
        return super().forward(image, label)


def samples_a_second(kind: Any, slow_chief: bool, args: argparse.Namespace) -> float:
    """Of the second epoch, as the first warms up. It includes the wait for the slow device at the epoch's end."""
    tracker = tf.ThroughputTracker(fashion_mnist.BATCH)
    config = get_config(args).replace(
        model=Slowed(slow_chief), callbacks=[tracker], steps_per_epoch=args.steps, max_epoch=2
    )
    tf.launch_train_with_config(config, trainer := kind(DEVICES, devices=["cpu"] * DEVICES, threads=1))
    return trainer.monitors.get_latest("Throughput (samples/sec)")


def compare_slowed(args: argparse.Namespace) -> None:
    rows, kinds = [], [tf.SyncMultiGPUTrainer, tf.AsyncMultiGPUTrainer]
    for slow_chief in (True, False):
        orders = (kinds[:: -1 if number % 2 else 1] for number in range(args.rounds))
        rounds = [{kind: samples_a_second(kind, slow_chief, args) for kind in order} for order in orders]
        ratios = [each[kinds[1]] / each[kinds[0]] for each in rounds]
        rates = [statistics.median(each[kind] for each in rounds) for kind in kinds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append(["the chief's" if slow_chief else "the worker's", *rates, statistics.median(ratios), spread])
    headers = ["slow device", "synchronous samples/s", "asynchronous samples/s", "ratio", "range"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".0f", ".0f", ".2f"]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder of the four idx files")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(epochs=3)
    modes = parser.add_subparsers(dest="mode", required=True)
    accuracy = modes.add_parser("accuracy", help="accuracy and bytes under each trainer")
    accuracy.add_argument("--epochs", type=int, default=3)
    accuracy.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    accuracy.add_argument("--devices", nargs=DEVICES, default=["cpu"] * DEVICES, help="such as cuda:0 cuda:1")
    slowed = modes.add_parser("slowed", help=f"throughput with one CPU device {SLOWDOWN} times as slow")
    slowed.add_argument("--rounds", type=int, default=3)
    slowed.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)
    tf.logger.setLevel("WARNING")
    (compare if args.mode == "accuracy" else compare_slowed)(args)


if __name__ == "__main__":
    main()
