"""The chief's processor time for a step, and how it grows with the devices. This is a part of the row `scaling`."""

import functools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import towerflow as tf
from benchmarks.reports import NOT_MEASURED, column, verdict
from benchmarks.spares import spare_workers
from benchmarks.specs import TrainingSpec
from benchmarks.timers import StepTimer
from benchmarks.timing import median_and_range, print_table
from benchmarks.turns import take_turns
from benchmarks.workloads import Workload, loss_of
from towerflow.comm import control_channel

TRAINERS: dict[str, Any] = {
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "replicated-bf16": functools.partial(tf.SyncMultiGPUTrainerReplicated, compression="bf16"),
    "parameter-server": functools.partial(tf.SyncMultiGPUTrainerParameterServer, transport="distributed"),
    "averaging-5": tf.ParameterAveragingTrainer,
    "averaging-20-weights-only": functools.partial(
        tf.ParameterAveragingTrainer, averaging_frequency=20, average_updaters=False
    ),
    "shared-gradients": tf.SharedGradientsTrainer,
    "shared-memory": tf.SyncMultiGPUTrainer,
}
DEVICES = (2, 4, 8)
TARGET_MS = 0.03  # for each further worker, under the replicated trainer

Times = Mapping[int, Sequence[float]]  # for each number of devices, the chief's ms for a step in every round


def run(name: str, work: Workload, timer: StepTimer) -> None:
    """Train without end. A turn is an epoch, and its time is the processor time of the chief's main thread."""
    spec = work.spec

    class ReadClock(tf.Callback):
        """Ends a turn after each epoch."""

        def _trigger(self) -> None:
            timer.tick(spec.timed_steps)

    timer.use_clock(time.thread_time)
    tf.logger.setLevel("ERROR")
    config = tf.TrainConfig(
        tf.BatchData(tf.DataFromArrays(work.x, work.y), spec.batch),
        model=tf.ModelDesc.wrap(work.net, loss_of, work.optimizer),
        callbacks=[ReadClock()],
        steps_per_epoch=spec.timed_steps,
    )
    trainer = TRAINERS[spec.trainer](spec.devices, devices=["cpu"] * spec.devices, threads=1)
    # With spinning, the chief's waiting would count as work.
    with mock.patch.object(control_channel, "SPIN_SECONDS", 0), spare_workers(spec.devices - 1):
        tf.launch_train_with_config(config, trainer)


def spec_for(trainer: str, devices: int, steps: int) -> TrainingSpec:
    return TrainingSpec("tiny", "sgd", 32, 32, steps, 0, devices, devices, trainer=trainer, module="chief_time")


def measure(trainer: str, steps: int, rounds: int) -> Times:
    """Start one run for each number of devices, and let the runs take turns."""
    specs = {f"towerflow on {devices} devices": spec_for(trainer, devices, steps) for devices in DEVICES}
    results = take_turns(specs, rounds)
    return {specs[name].devices: [1e3 * each for each in column(own, "seconds")] for name, own in results.items()}


def slopes(times: Times) -> list[float]:
    """Return each round's ms for a further worker, which is the slope of the least-squares line."""
    return [statistics.linear_regression(list(times), each).slope for each in zip(*times.values(), strict=True)]


def report(measured: Mapping[str, Times]) -> None:
    """Print each trainer's medians, and then the target."""
    rows = [
        [name, *(f"{statistics.median(own):.3f}" for own in times.values()), median_and_range(slopes(times), 3)]
        for name, times in measured.items()
    ]
    headers = ["The chief's ms for a step", *(f"{devices} devices" for devices in DEVICES), "For each further worker"]
    print_table(headers, rows, "\n\n")
    cells = verdict(slopes(measured["replicated"]), TARGET_MS, digits=3) if "replicated" in measured else NOT_MEASURED
    claim = f"at most {TARGET_MS} ms for each further worker, under the replicated trainer"
    print_table(["Target", "Measured", "Verdict"], [[claim, *cells]], "\n\n")
