"""torch's profiler over a few steps."""

from typing import Any

import torch

from towerflow.callbacks.base import Callback, RunContext
from towerflow.folders import locks
from towerflow.utils import checks, logger


class ProfilerWindow(Callback):
    """Profiles the chief's device for `steps` steps, once `skip_steps` are done. Keywords go to torch's profiler.

    It logs the costliest operators, and writes `profile-<first step>-<last step>.json` for Perfetto.
    """

    _needs_towers = True

    def __init__(self, skip_steps: int = 10, steps: int = 5, **keywords: Any) -> None:
        self._start = checks.whole_number("skip_steps", skip_steps, minimum=0)
        self._stop = self._start + checks.whole_number("steps", steps)
        self._keywords = keywords

    def _setup_graph(self) -> None:
        self._folder = self._log_folder()
        self._on_gpu = self.trainer.placement.devices[0].type == "cuda"
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU]
        self._profiler = torch.profiler.profile(**{"activities": activities, **self._keywords})
        self._first: int | None = None

    def _before_run(self, ctx: RunContext) -> None:
        if self._first is None and self._start <= self.global_step < self._stop:
            self._first = self.global_step + 1
            self._profiler.start()

    def _trigger_step(self) -> None:
        if self.global_step >= self._stop:
            self._finish()

    def _after_train(self) -> None:
        self._finish()
        if self.global_step <= self._start:
            logger.warning("Nothing was profiled, as the run ended before step %d.", self._start + 1)

    def _finish(self) -> None:
        if self._first is None:
            return
        first, self._first = self._first, None
        self._profiler.stop()
        path = locks.renewed(self._folder) / f"profile-{first}-{self.global_step}.json"
        self._profiler.export_chrome_trace(str(path))
        order = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        logger.info("Wrote %s.\n%s", path, self._profiler.key_averages().table(sort_by=order, row_limit=10))
