"""Logging where each epoch's time went, and keeping what a report needs."""

import time
from pathlib import Path
from typing import Any

from towerflow import launches
from towerflow.callbacks import run_settings, time_split
from towerflow.callbacks.base import Callback, innermost
from towerflow.callbacks.saver import MinSaver
from towerflow.folders import locks
from towerflow.utils import environment, logger


class RunRecorder(Callback):
    """Logs each epoch's time split and what to change, and writes `launches.jsonl` if there is a log folder.

    It puts no stats and has no state, so `stats.json` does not depend on it.
    """

    _trigger_is_quick = True

    def _setup_graph(self) -> None:
        self._has_towers = hasattr(self.trainer, "placement")
        self._has_started = False

    def _before_train(self) -> None:
        trainer = self.trainer
        self._adviser = time_split.Adviser(trainer) if self._has_towers else None
        self._readings: list[time_split.Reading] = []
        self._best: dict[str, float] = {}
        self._means: set[str] = set()
        self._has_started = True
        self._mark()
        if logger.get_logger_dir():
            ranks = range(len(trainer.placement.devices)) if self._has_towers else ()
            self._record(
                "start",
                resumed=trainer.resuming,
                devices=[trainer.placement.name_of(rank) for rank in ranks],
                config=(run_settings.describe_towers if self._has_towers else run_settings.describe_loop)(trainer),
                environment=environment.describe(),
                **(run_settings.describe_start(trainer) if self._has_towers else {}),
            )

    def _mark(self) -> None:
        self._marked_at, self._marked_step = time.perf_counter(), self.global_step
        self._marked_callback_seconds = self.trainer.train_loop.callbacks.clock.total_seconds

    def _before_epoch(self) -> None:
        if not self._readings and self.global_step == self._marked_step:  # starting up is no part of an epoch
            self._mark()

    def _trigger(self) -> None:
        steps = self.global_step - self._marked_step
        if steps or not self.trainer.steps_per_epoch:  # or else it has resumed after this epoch's last step
            self._account_for(steps)
        self._record_best()

    def _account_for(self, steps: int) -> None:
        devices = self._read_devices() if self._has_towers and steps else []
        seconds = time.perf_counter() - self._marked_at
        if devices:
            parts = time_split.split(devices, seconds)
        elif steps:  # a bare loop knows only `run_step` and the callbacks
            total = self.trainer.train_loop.callbacks.clock.total_seconds
            in_callbacks = min(total - self._marked_callback_seconds, seconds)
            parts = {"compute": seconds - in_callbacks, "callbacks": in_callbacks}
        else:
            parts = {"callbacks": seconds}
        self._mark()
        is_whole = steps == self.trainer.train_loop.epoch_length
        what = f"Epoch {self.epoch_num}" if is_whole else f"The last {steps} step(s)"
        shares = ", ".join(f"{phase} {part / (seconds or 1):.0%}" for phase, part in parts.items())
        logger.info("%s took %.*f s: %s.", what, 1 if seconds >= 1 else 3, seconds, shares)
        if self._adviser and devices:
            self._adviser.consider(devices, seconds, steps)
        by_device = [[round(device[phase], 4) for phase in launches.PHASES] for device in devices]
        rounded = {phase: round(part, 4) for phase, part in parts.items()}
        self._record("epoch", seconds=rounded, devices=by_device, **self._new_means())

    def _new_means(self) -> dict[str, list[str]]:
        """Return the names of the stats that are an epoch's mean, if there are some that the file lacks."""
        names = self.trainer.train_session.chief.scalars.names if self._has_towers else set()
        new, self._means = names - self._means, set(names)
        return {"means": sorted(new)} if new else {}

    def _read_devices(self) -> list[time_split.Reading]:
        """Return each device's times and samples since the last reading."""
        before, self._readings = self._readings, time_split.read_devices(self.trainer)
        return [
            {name: max(total - (before[rank][name] if before else 0), 0) for name, total in reading.items()}
            for rank, reading in enumerate(self._readings)
        ]

    def _record_best(self) -> None:
        for saver in map(innermost, self.trainer.callbacks):
            if isinstance(saver, MinSaver) and saver.best is not None and saver.best != self._best.get(saver.filename):
                self._best[saver.filename] = saver.best
                history = self.trainer.monitors.get_history(saver.monitor_stat)
                step = next((step for step, value in history if value == saver.best), None)
                self._record("best", file=saver.filename, stat=saver.monitor_stat, value=str(saver.best), saved_at=step)

    def _after_train(self) -> None:
        if self._has_started:
            self._record_best()
            self._record("end", how=self._ending())

    def _ending(self) -> str:
        signal, failure, is_complete = self.trainer.train_loop.ending
        if signal:
            return f"interrupted by {signal}"
        if failure:
            return f"failed with {failure.__name__}"  # its message may hold a secret
        return "finished" if is_complete else "stopped early"

    def _record(self, kind: str, **fields: Any) -> None:
        if folder := logger.get_logger_dir():
            try:
                launches.append(
                    locks.renewed(Path(folder)), kind, epoch=self.epoch_num, step=self.global_step, **fields
                )
            except OSError as error:
                self.trainer.warn_once(f"Could not write {launches.FILENAME}, so reports will have gaps: {error}")
