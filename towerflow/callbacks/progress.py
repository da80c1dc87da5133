"""How far the run is, and how fast it goes."""

import collections
import statistics
import time
from collections.abc import Sequence
from typing import Any

from towerflow.callbacks.base import Callback, RunContext, RunValues, SavesAttributes
from towerflow.utils import checks, logger
from towerflow.utils.progress import Progress, as_duration


class ProgressBar(Callback):
    """Draws a bar with the named scalars: one for each epoch or, with `max_steps`, one for the whole run.

    Without a terminal, it logs a few plain lines.
    """

    _LINES_PER_EPOCH, _LINES_PER_RUN = 4, 100
    _SECONDS_BETWEEN_LINES = 10

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = [names] if isinstance(names, str) else list(names)
        self._progress: Progress | None = None

    def _before_train(self) -> None:
        self._shown: dict[str, str] = {}
        self._after_train()

    def _before_epoch(self) -> None:
        self._after_epoch()
        self._progress = self._progress or self._begin()

    def _count(self) -> tuple[int, int]:
        """Return the steps that are done and the steps in all, of the epoch or of the run."""
        loop = self.trainer.train_loop
        if loop.max_steps is None:
            return loop.position.steps_done, loop.steps_per_epoch
        return loop.position.global_step, loop.total_steps

    def _begin(self) -> Progress:
        lines = self._LINES_PER_EPOCH if self.trainer.train_loop.max_steps is None else self._LINES_PER_RUN
        return Progress("step", *self._count(), lines, self._SECONDS_BETWEEN_LINES)

    def _before_run(self, ctx: RunContext) -> Any:
        self._progress = self._progress or self._begin()  # a wrapper may have left out `before_epoch`
        return self._names or None

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        for name, value in zip(self._names, values.results or (), strict=True):
            if value is not None:
                self._shown[name] = f"{float(value.mean() if hasattr(value, 'mean') else value):.4g}"
        if self._progress:
            self._progress.show(*self._count(), self._shown)

    def _after_epoch(self) -> None:
        if self.trainer.train_loop.max_steps is None:
            self._after_train()

    def _after_train(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None


class ThroughputTracker(SavesAttributes):
    """Logs steps a second, or samples a second, leaving out the time between epochs."""

    _trigger_is_quick = True
    _saved = ("steps", "seconds")

    def __init__(self, samples_per_step: float | None = None) -> None:
        self._samples = (
            None if samples_per_step is None else checks.positive_number("samples_per_step", samples_per_step)
        )

    def _setup_graph(self) -> None:
        self._steps, self._seconds, self._mark = 0, 0.0, time.perf_counter()

    def _before_epoch(self) -> None:
        self._mark = time.perf_counter()

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        previous, self._mark = self._mark, time.perf_counter()
        self._steps += 1
        self._seconds += self._mark - previous

    def _trigger(self) -> None:
        if self._steps:
            name = f"Throughput ({'samples' if self._samples else 'steps'}/sec)"
            self.trainer.monitors.put_scalar(name, self._steps * (self._samples or 1) / self._seconds)
            self._steps, self._seconds = 0, 0.0


class EstimatedTimeLeft(Callback):
    """Logs the epochs that are left times the median, or the mean, of the last epochs' durations."""

    _trigger_is_quick = True

    def __init__(self, last_k_epochs: int = 5, median: bool = True) -> None:
        self._last_k = checks.whole_number("last_k_epochs", last_k_epochs)
        self._typical = statistics.median if median else statistics.mean

    def _before_train(self) -> None:
        self._durations: collections.deque[float] = collections.deque(maxlen=self._last_k)
        self._mark, self._marked_step = time.monotonic(), self.global_step

    def _trigger(self) -> None:
        steps, per_epoch = self.global_step - self._marked_step, self.trainer.steps_per_epoch
        if not steps:
            return
        now = time.monotonic()
        self._durations.append((now - self._mark) * per_epoch / steps)  # a resumed epoch may be short
        self._mark, self._marked_step = now, self.global_step
        if (left := (self.trainer.train_loop.total_steps - self.global_step) / per_epoch) > 0:
            logger.info("Estimated time left: %s", as_duration(self._typical(self._durations) * left))
