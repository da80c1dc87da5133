"""The row `scaling`, which estimates from a few CPU devices how each trainer would scale to a cluster."""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

import towerflow as tf
from benchmarks import chief_time
from benchmarks.chief_time import TRAINERS
from benchmarks.timing import print_table
from benchmarks.turns import keeping_templates
from benchmarks.workloads import NETS, OPTIMIZERS, loss_of, make_data

CLUSTERS = [(devices, gigabits) for devices in (64, 1024) for gigabits in (10, 100)]


class StepCost(NamedTuple):
    """The traffic and the time of an average step."""

    bytes_sent: float  # by each device
    compute_seconds: float


def step_cost(trainer: str, net: str, steps: int) -> StepCost:
    """Measure an epoch on two devices. Shared gradients get one more before it, in which their thresholds adapt."""
    totals, batch, devices = [[0.0, 0.0]], 32, 2

    class ReadTotals(tf.Callback):
        """Notes the bytes and the time so far at the end of each epoch."""

        def _after_epoch(self) -> None:
            stats = self.trainer.get_stats()
            totals.append([stats["bytes_sent"] / devices, stats["computation_time_ms"] / 1000])

    torch.manual_seed(0)
    flow = tf.BatchData(tf.DataFromArrays(*make_data(net, 32 * batch)), batch)
    model = tf.ModelDesc.wrap(NETS[net][0](), loss_of, OPTIMIZERS["sgd"])
    epochs = 2 if trainer == "shared-gradients" else 1
    config = tf.TrainConfig(flow, model=model, callbacks=[ReadTotals()], steps_per_epoch=steps, max_epoch=epochs)
    tf.launch_train_with_config(config, TRAINERS[trainer](devices, devices=["cpu"] * devices, threads=1))
    return StepCost(*((after - before) / steps for before, after in zip(*totals[-2:], strict=True)))


def link_bytes(bytes_on_two: float, devices: int, to_everyone: bool) -> float:
    """Return the bytes through each device's link. A ring carries at most twice what it does for two devices."""
    return bytes_on_two * (devices - 1) * (1 if to_everyone else 2 / devices)


def estimate(costs: Mapping[str, StepCost], times: Mapping[str, chief_time.Times], speed_ups: Sequence[float]) -> None:
    """Print the measured costs, and the share of a step that each cluster would spend on computation."""
    rows = [[name, f"{cost.bytes_sent / 1e6:.2f}", f"{cost.compute_seconds * 1e3:.0f}"] for name, cost in costs.items()]
    print_table(["Measured", "MB a step and device", "Compute, ms"], rows, "\n\n")
    # The towers do the same arithmetic under every trainer, so the rest is noise, or exchange that shares their cores.
    compute, rows = min(cost.compute_seconds for cost in costs.values()), []
    for name, cost in costs.items():
        each_worker = max(statistics.median(chief_time.late_slopes(times[name])), 0) / 1000
        rows.append([name])
        for devices, gigabits in CLUSTERS:
            sent = link_bytes(cost.bytes_sent, devices, to_everyone=name == "shared-gradients")
            overhead = 8 * sent / (gigabits * 1e9) + each_worker * (devices - 1)
            shares = (compute / (compute + factor * overhead) for factor in speed_ups)
            rows[-1].append(", ".join(f"{share:.0%}" for share in shares))
    print_table(["Estimated", *(f"{devices:,} devices, {gigabits} Gbit/s" for devices, gigabits in CLUSTERS)], rows)


def scaling(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Estimate how each trainer scales, from the chief's time on 2, 4 and 8 devices and the bytes of a step on two."""
    only = f"measure only the chief's time, and only under these of: {', '.join(TRAINERS)}"
    parser.add_argument("--chief-only", nargs="+", choices=TRAINERS, metavar="TRAINER", help=only)
    parser.add_argument("--rounds", type=int, help="for the chief's time; by default 5 if it has a target, else 3")
    parser.add_argument("--chief-steps", type=int, default=200, help="in a round; a multiple of 20")
    parser.add_argument("--net", choices=NETS, default="resnet18", help="for the bytes and the compute")
    parser.add_argument("--steps", type=int, default=40, help="for the bytes and the compute; a multiple of 20")
    parser.add_argument("--speed-ups", type=float, nargs="+", default=[1, 10], help="of a device over one core here")
    args = parser.parse_args(argv)
    for flag, steps in (("--steps", args.steps), ("--chief-steps", args.chief_steps)):
        if steps < 20 or steps % 20:
            parser.error(f"{flag} must be a multiple of 20, so that every epoch holds whole rounds of averaging")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = {name: args.rounds or (5 if name == "replicated" else 3) for name in args.chief_only or TRAINERS}
    with keeping_templates():
        times = {name: chief_time.measure(name, args.chief_steps, count) for name, count in rounds.items()}
    chief_time.report(times)
    if not args.chief_only:
        tf.logger.setLevel("ERROR")
        beyond_a_worker = {name: both.difference() for name, both in times.items()}
        on_clusters = [name for name in TRAINERS if name != "shared-memory"]
        estimate({name: step_cost(name, args.net, args.steps) for name in on_clusters}, beyond_a_worker, args.speed_ups)
