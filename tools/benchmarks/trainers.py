"""The row `trainers`, which compares towerflow's trainers with each other on the Fashion-MNIST recipe."""

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

import towerflow as tf
from benchmarks.timing import interleave, median_and_range, print_table, ratios

sys.path.insert(0, str(Path(__file__).parents[2] / "recipes"))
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


def compare_accuracy(args: argparse.Namespace) -> None:
    rows, sent = [], {}
    for name in dict.fromkeys(["replicated", *args.trainers]):
        started, trainer = time.perf_counter(), TRAINERS[name](DEVICES, devices=args.devices)
        tf.launch_train_with_config(get_config(args), trainer)
        accuracy = 100 - 100 * trainer.monitors.get_latest("val-error-top1")
        sent[name] = trainer.get_stats()["bytes_sent"]
        traffic = [f"{sent[name] / 1e6:.1f}", f"{sent[name] / sent['replicated']:.4f}"]
        rows.append([name, f"{accuracy:.2f}", *traffic, f"{time.perf_counter() - started:.0f}"])
    print_table(["Trainer", "Accuracy, %", "MB sent", "Of replicated's", "Seconds"], rows)


class Slowed(fashion_mnist.Model):
    """The recipe's model, which on one device sleeps after backward, so that a tower takes four times as long."""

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


def samples_a_second(args: argparse.Namespace, slow_chief: bool, name: str) -> float:
    """Return the throughput of the second epoch, which includes the wait for the slow device at its end."""
    kind = {"sync": tf.SyncMultiGPUTrainer, "async": tf.AsyncMultiGPUTrainer}[name]
    tracker = tf.ThroughputTracker(fashion_mnist.BATCH)
    config = get_config(args).replace(
        model=Slowed(slow_chief), callbacks=[tracker], steps_per_epoch=args.steps, max_epoch=2
    )
    tf.launch_train_with_config(config, trainer := kind(DEVICES, devices=["cpu"] * DEVICES, threads=1))
    return trainer.monitors.get_latest("Throughput (samples/sec)")


def compare_slowed(args: argparse.Namespace) -> None:
    rows = []
    for device, slow_chief in (("the chief's", True), ("the worker's", False)):
        rates = interleave(["sync", "async"], functools.partial(samples_a_second, args, slow_chief), args.rounds)
        medians = (f"{statistics.median(own):.0f}" for own in rates.values())
        rows.append([device, *medians, median_and_range(ratios(rates["async"], rates["sync"]))])
    print_table(["Slow device", "Synchronous, samples a second", "Asynchronous", "Ratio"], rows)


def trainers(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Train the Fashion-MNIST recipe under every trainer on two devices, or time two with one device slowed."""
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
    (compare_accuracy if args.mode == "accuracy" else compare_slowed)(args)
