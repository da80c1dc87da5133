"""Turns of three steps, with a save between the last two."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import towerflow as tf
from peers.engines import with_towerflow
from peers.engines.clock import Clock
from peers.work import Work, loss_of

STEPS = 3  # one that warms up, one to compare with, and one after the save


class Stopwatch:
    """Times the gap between two steps, and how much longer the step after it takes than the one before."""

    def __init__(self, clock: Clock, wait_for_file: Callable[[], Path]) -> None:
        self._clock, self._wait_for_file = clock, wait_for_file
        self._marks: list[float] = []

    def mark(self) -> None:
        """Call it at the start and at the end of every step."""
        self._marks.append(time.perf_counter())
        if len(self._marks) == 2 * STEPS:
            before, pause, after = (end - start for start, end in itertools.pairwise(self._marks[-4:]))
            size = self._wait_for_file().stat().st_size
            self._clock.end_turn({"seconds": pause, "lost_seconds": pause + after - before, "file_bytes": size})
            self._marks = []


def is_due(steps_done: int) -> bool:
    return steps_done % STEPS == STEPS - 1


def torch_save(work: Work, clock: Clock) -> None:
    optimizer = work.optimizer(work.net.parameters())
    paths: list[Path] = []
    stopwatch = Stopwatch(clock, lambda: paths[-1])
    for step, (x, y) in enumerate(itertools.cycle(work), start=1):
        stopwatch.mark()
        optimizer.zero_grad()
        loss_of(work.net, x, y).backward()
        optimizer.step()
        stopwatch.mark()
        if is_due(step):
            paths.append(Path(f"model-{step}.pt"))
            torch.save({"model": work.net.state_dict(), "optimizer": optimizer.state_dict()}, paths[-1])
            with open(paths[-1], "rb") as file:
                os.fsync(file)


def model_saver(work: Work, clock: Clock) -> None:
    class Marks(tf.Callback):
        def _before_run(self, context: Any) -> None:
            stopwatch.mark()

        def _after_run(self, context: Any, values: Any) -> None:
            stopwatch.mark()

    class Saver(tf.ModelSaver):
        def _trigger_step(self) -> None:
            if is_due(self.global_step):
                self.save()

    def wait_for_file() -> Path:
        saver.trainer.writer.wait()
        return saver.folder() / (saver.folder() / "checkpoint").read_text().strip()

    saver, stopwatch = Saver(), Stopwatch(clock, wait_for_file)
    with_towerflow.launch(work, [Marks(), saver])
