"""The clocks inside a measured process, which end its turns."""

import itertools
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.specs import Measurement
from benchmarks.workloads import Workload


class StepTimer:
    """Times the steps of a turn, sends the result to the command, and blocks until the next turn."""

    def __init__(self, work: Workload, pipe: Connection) -> None:
        self._work, self._pipe = work, pipe
        self.loss: float | None = None  # if the loop computes the one to report
        self._steps = -work.spec.warm_up_steps  # timed ones, in this turn
        self._started = time.perf_counter()

    def tick(self, steps: int = 1) -> None:
        """Count steps that have just ended."""
        self._steps += steps
        if self._steps == 0:
            self._started = time.perf_counter()
        elif self._steps == self._work.spec.timed_steps:
            self.end_turn({"seconds": (time.perf_counter() - self._started) / self._steps})

    def end_turn(self, measurement: Measurement) -> None:
        self._pipe.send(measurement)
        while self._pipe.recv() == "loss":
            self._pipe.send({"loss": self._work.loss_now() if self.loss is None else self.loss})
        self._steps, self._started = -self._work.spec.warm_up_steps, time.perf_counter()


class SaveTimer:
    """Times the pause for a save, and how much longer the step after the save takes than the one before it."""

    STEPS = 3  # in a turn: one that warms up, one to compare with, and one after the save

    def __init__(self, timer: StepTimer, wait_for_file: Callable[[], Path]) -> None:
        self._timer, self._wait_for_file = timer, wait_for_file
        self._marks: list[float] = []

    def is_due(self, steps_done: int) -> bool:
        return steps_done % self.STEPS == self.STEPS - 1

    def mark(self) -> None:
        """Note the start or the end of a step."""
        self._marks.append(time.perf_counter())
        if len(self._marks) == 2 * self.STEPS:
            before, pause, after = (end - start for start, end in itertools.pairwise(self._marks[-4:]))
            size = self._wait_for_file().stat().st_size
            self._timer.end_turn({"seconds": pause, "lost_seconds": pause + after - before, "file_bytes": size})
            self._marks = []
