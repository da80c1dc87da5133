"""How far the run is, and how fast it goes."""

import collections
import datetime
import statistics
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from towerflow.callbacks.base import Callback, RunContext, RunValues, SavesAttributes
from towerflow.utils import checks, console, logger


class ProgressBar(Callback):
    """Draws a bar for each epoch, with the named scalars. Without a terminal, it logs a few plain lines."""

    _LINES_PER_EPOCH = 4
    _SECONDS_BETWEEN_LINES = 10

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = [names] if isinstance(names, str) else list(names)
        self._bar: tqdm[Any] | None = None

    def _before_train(self) -> None:
        self._shown: dict[str, str] = {}
        self._started = self._last_line = time.monotonic()
        self._first_step = self.trainer.progress.steps_done

    def _before_epoch(self) -> None:
        self._after_epoch()
        self._before_train()
        if console.can_draw_bar() and self._first_step < self.trainer.steps_per_epoch:
            total = self.trainer.steps_per_epoch
            self._bar = tqdm(total=total, initial=self._first_step, unit="step", dynamic_ncols=True)

    def _before_run(self, ctx: RunContext) -> Any:
        return self._names or None

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        for name, value in zip(self._names, values.results or (), strict=True):
            if value is not None:
                self._shown[name] = f"{float(value.mean() if hasattr(value, 'mean') else value):.4g}"
        if self._bar is not None:
            if self._shown:
                self._bar.set_postfix(self._shown, refresh=False)
            self._bar.update()
            return
        done, total = self.local_step + 1, self.trainer.steps_per_epoch
        due = done % -(-total // self._LINES_PER_EPOCH) == 0 and done < total
        if due and (now := time.monotonic()) - self._last_line >= self._SECONDS_BETWEEN_LINES:
            self._last_line = now
            rate = (done - self._first_step) / (now - self._started)
            shown = "".join(f", {name} {value}" for name, value in self._shown.items())
            logger.info("Step %d of %d, %.3g steps a second%s.", done, total, rate, shown)

    def _after_epoch(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    _after_train = _after_epoch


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
        if left := self.trainer.max_epoch - self.epoch_num:
            seconds = round(self._typical(self._durations) * left)
            logger.info("Estimated time left: %s", datetime.timedelta(seconds=min(seconds, 10**12)))
