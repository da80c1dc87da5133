"""The chief's processor time for a step, and how it grows with the devices. This is a part of the row `scaling`."""

import functools
import operator
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import towerflow as tf
from benchmarks.reports import column, verdict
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

Times = Mapping[int, Sequence[float]]  # for each number of devices, the ms for a step in every round


class Measured(NamedTuple):
    """The times of the chief and of the last worker, which serves no other.

    Both grow where the devices outnumber the cores, as each then finds its caches emptied. So the work that the chief
    does for the workers shows in the difference.
    """

    chief: Times
    worker: Times

    def difference(self) -> Times:
        return {n: list(map(operator.sub, self.chief[n], self.worker[n])) for n in self.chief}


class Clock:
    """Times the main thread of a device."""

    def __init__(self) -> None:
        self._since = time.thread_time()

    def lap(self) -> float:
        earlier, self._since = self._since, time.thread_time()
        return self._since - earlier


def run(name: str, work: Workload, timer: StepTimer) -> None:
    """Train without end. A turn is an epoch, and its time is the processor time of the chief's main thread."""
    spec = work.spec

    class ReadClocks(tf.Callback):
        """Ends a turn after each epoch."""

        def _before_train(self) -> None:
            self._pool = self.trainer.train_session.pool
            self._clock = self._pool.create(Clock)

        def _before_epoch(self) -> None:
            self._pool.run(self._clock.lap)

        def _after_epoch(self) -> None:
            chief, *_, worker = (seconds / spec.timed_steps for seconds in self._pool.run(self._clock.lap))
            timer.end_turn({"seconds": chief, "worker_seconds": worker})

    tf.logger.setLevel("ERROR")
    config = tf.TrainConfig(
        tf.BatchData(tf.DataFromArrays(work.x, work.y), spec.batch),
        model=tf.ModelDesc.wrap(work.net, loss_of, work.optimizer),
        callbacks=[ReadClocks()],
        steps_per_epoch=spec.timed_steps,
    )
    trainer = TRAINERS[spec.trainer](spec.devices, devices=["cpu"] * spec.devices, threads=1)
    # With spinning, the chief's waiting would count as work.
    with mock.patch.object(control_channel, "SPIN_SECONDS", 0), spare_workers(spec.devices - 1):
        tf.launch_train_with_config(config, trainer)


def spec_for(trainer: str, devices: int, steps: int) -> TrainingSpec:
    return TrainingSpec("tiny", "sgd", 32, 32, steps, 0, devices, devices, trainer=trainer, module="chief_time")


def measure(trainer: str, steps: int, rounds: int) -> Measured:
    """Start one run for each number of devices, and let the runs take turns."""
    specs = {f"towerflow on {devices} devices": spec_for(trainer, devices, steps) for devices in DEVICES}
    results = take_turns(specs, rounds)

    def times(key: str) -> Times:
        return {specs[name].devices: [1e3 * each for each in column(own, key)] for name, own in results.items()}

    return Measured(times("seconds"), times("worker_seconds"))


def slopes(times: Times) -> list[float]:
    """Return each round's ms for a further worker, which is the slope of the least-squares line."""
    return [statistics.linear_regression(list(times), each).slope for each in zip(*times.values(), strict=True)]


def late_slopes(times: Times) -> list[float]:
    """Return the slopes without the fewest devices. From three on, the chief has all the neighbours it will get."""
    return slopes(dict(list(times.items())[-2:]))


def report(measured: Mapping[str, Measured]) -> None:
    """Print each trainer's medians, and then the target."""
    rows = []
    for name, both in measured.items():
        for who, times in {
            "the chief": both.chief,
            "the last worker": both.worker,
            "the difference": both.difference(),
        }.items():
            growth = (median_and_range(each(times), 3) for each in (slopes, late_slopes))
            rows.append([name, who, *(f"{statistics.median(own):.3f}" for own in times.values()), *growth])
    counts = [f"{devices} devices" for devices in DEVICES]
    print_table(["Trainer", "ms for a step", *counts, "For each further worker", f"From {counts[-2]} on"], rows, "\n\n")
    if "replicated" in measured:
        cells = verdict(slopes(measured["replicated"].difference()), TARGET_MS, digits=3)
        claim = f"the difference grows by at most {TARGET_MS} ms for each further worker, under the replicated trainer"
        print_table(["Target", "Measured", "Verdict"], [[claim, *cells]], "\n\n")
