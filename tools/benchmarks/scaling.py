"""The row `scaling`, which estimates from two CPU devices how each trainer would scale to a cluster."""

import argparse
import functools
import time
from typing import Any, NamedTuple
from unittest import mock

import torch

import towerflow as tf
from benchmarks.timing import print_table
from benchmarks.workloads import NETS, OPTIMIZERS, loss_of
from towerflow.comm import control_channel

TRAINERS: dict[str, Any] = {
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "replicated, bf16": functools.partial(tf.SyncMultiGPUTrainerReplicated, compression="bf16"),
    "parameter server": functools.partial(tf.SyncMultiGPUTrainerParameterServer, transport="distributed"),
    "averaging every 5 steps": tf.ParameterAveragingTrainer,
    "averaging every 20, weights only": functools.partial(
        tf.ParameterAveragingTrainer, averaging_frequency=20, average_updaters=False
    ),
    "shared gradients": tf.SharedGradientsTrainer,
}
CLUSTERS = [(devices, gigabits) for devices in (64, 1024) for gigabits in (10, 100)]


class StepCost(NamedTuple):
    """The traffic and the time of an average step."""

    bytes_sent: float  # by each device
    compute_seconds: float
    chief_seconds: float  # of processor time in the chief's main thread


def step_cost(kind: Any, net: str, devices: int, steps: int) -> StepCost:
    """Measure the second of two epochs, by which time the thresholds of shared gradients have adapted."""
    totals, batch = [], 32

    class ReadTotals(tf.Callback):
        """Notes the bytes and the times so far at the end of each epoch."""

        def _after_epoch(self) -> None:
            stats = self.trainer.get_stats()
            totals.append([stats["bytes_sent"] / devices, stats["computation_time_ms"] / 1000, time.thread_time()])

    torch.manual_seed(0)
    build, shape = NETS[net]
    x = torch.randn(32 * batch, *shape)
    flow = tf.BatchData(tf.DataFromArrays(x, x.flatten(1)[:, :10].argmax(1)), batch)
    model = tf.ModelDesc.wrap(build(), loss_of, OPTIMIZERS["sgd"])
    config = tf.TrainConfig(flow, model=model, callbacks=[ReadTotals()], steps_per_epoch=steps, max_epoch=2)
    tf.launch_train_with_config(config, kind(devices, devices=["cpu"] * devices, threads=1))
    return StepCost(*((after - before) / steps for before, after in zip(*totals, strict=True)))


def seconds_for_each_worker(kind: Any) -> float:
    """Return the time that each further worker adds to the chief's step, as the chief serves them one by one."""
    with mock.patch.object(control_channel, "SPIN_SECONDS", 0):  # or waiting would count as work
        few, many = (step_cost(kind, "tiny", devices, 200).chief_seconds for devices in (2, 6))
    return max(many - few, 0) / (6 - 2)


def link_bytes(bytes_on_two: float, devices: int, to_everyone: bool) -> float:
    """Return the bytes through each device's link. A ring carries at most twice what it does for two devices."""
    return bytes_on_two * (devices - 1) * (1 if to_everyone else 2 / devices)


def scaling(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Estimate how each trainer scales, from the bytes and the compute of a step on two CPU devices."""
    parser.add_argument("--net", choices=NETS, default="resnet18")
    parser.add_argument("--steps", type=int, default=40, help="in each of two epochs; a multiple of 20")
    parser.add_argument("--speed-ups", type=float, nargs="+", default=[1, 10], help="of a device over one core here")
    args = parser.parse_args(argv)
    if args.steps < 20 or args.steps % 20:
        parser.error("--steps must be a multiple of 20, so that every epoch holds whole rounds of averaging")
    tf.logger.setLevel("ERROR")
    measured = {
        name: (step_cost(kind, args.net, 2, args.steps), seconds_for_each_worker(kind))
        for name, kind in TRAINERS.items()
    }
    rows: list[list[str]] = [
        [name, f"{step.bytes_sent / 1e6:.2f}", f"{step.compute_seconds * 1e3:.0f}", f"{each * 1e3:.2f}"]
        for name, (step, each) in measured.items()
    ]
    print_table(["Measured", "MB a step and device", "Compute, ms", "The chief's ms for each worker"], rows, "\n\n")
    # The towers do the same arithmetic under every trainer, so the rest is noise, or exchange that shares their cores.
    compute, rows = min(step.compute_seconds for step, _ in measured.values()), []
    for name, (step, each) in measured.items():
        rows.append([name])
        for devices, gigabits in CLUSTERS:
            sent = link_bytes(step.bytes_sent, devices, to_everyone=name == "shared gradients")
            overhead = 8 * sent / (gigabits * 1e9) + each * (devices - 1)
            shares = (compute / (compute + factor * overhead) for factor in args.speed_ups)
            rows[-1].append(", ".join(f"{share:.0%}" for share in shares))
    print_table(["Estimated", *(f"{devices:,} devices, {gigabits} Gbit/s" for devices, gigabits in CLUSTERS)], rows)
