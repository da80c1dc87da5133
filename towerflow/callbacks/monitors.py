"""Where stats go: the history, `stats.json` and the log."""

import array
import functools
import json
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from towerflow.callbacks.base import Callback
from towerflow.callbacks.stats_file import StatsFile, read_records, set_aside
from towerflow.folders import locks
from towerflow.utils import checks, logger


class MonitorBase(Callback):
    """A callback that is also told of every stat. Monitors run after all other callbacks."""

    _hook_names = ("process_scalar", "process_image")

    def process_scalar(self, name: str, val: float) -> None:
        """Take the new value `val` of the stat `name`. Any thread may call this."""

    def process_image(self, name: str, val: Any) -> None:
        """Take `val`, an image or a batch of images, under `name`. Any thread may call this."""


class Monitors:
    """The class of `trainer.monitors`, which keeps every stat and passes it to each monitor. It is thread-safe."""

    def __init__(self, members: Sequence[MonitorBase], get_step: Callable[[], int]) -> None:
        self.members = list(members)
        self.listeners: list[Callable[[str, float], None]] = []
        self._get_step = get_step
        self._history: dict[str, tuple[array.array[int], array.array[float]]] = {}
        self._lock = threading.Lock()
        self._warned_of_images = False

    def put_scalar(self, name: str, val: Any) -> None:
        """Record `val`, a number or a one-element array or tensor, as the stat `name` at the current step."""
        try:
            value = float(val.item() if hasattr(val, "item") else val)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"The stat {name!r} must be one number, not {val!r:.60}.") from None
        self.remember(name, value)
        for listener in (*(monitor.process_scalar for monitor in self.members), *self.listeners):
            listener(name, value)

    def remember(self, name: str, value: float) -> None:
        """Add a stat to the history, and tell no monitor of it."""
        with self._lock:
            steps, values = self._history.setdefault(name, (array.array("q"), array.array("d")))
            steps.append(self._get_step())
            values.append(value)

    def put_image(self, name: str, val: Any) -> None:
        """Pass `val`, an image or a batch of them in HW, HWC or CHW, to the monitors that take images."""
        takers = [m for m in self.members if type(m).process_image is not MonitorBase.process_image]
        if not takers and not self._warned_of_images:
            self._warned_of_images = True
            logger.warning(
                "No monitor takes images, so %r is dropped. Add a TFEventWriter, which needs tensorboard.", name
            )
        for monitor in takers:
            monitor.process_image(name, val)

    def __contains__(self, name: str) -> bool:
        return name in self._history

    def get_latest(self, name: str) -> float:
        """Return the newest value of the stat `name`, or raise a KeyError if it has none yet."""
        if name not in self._history:
            raise KeyError(f"There is no stat {name!r} yet. {checks.suggest(name, self._history)}")
        return self._history[name][1][-1]

    def get_history(self, name: str) -> list[tuple[int, float]]:
        """Return each (global_step, value) of the stat `name`, oldest first. An unknown name has none."""
        with self._lock:
            return list(zip(*self._history.get(name, ((), ())), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Return each stat's steps and values as two arrays, by name."""
        with self._lock:
            return {name: (np.array(steps), np.array(values)) for name, (steps, values) in self._history.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the history with `state`, which `state_dict` returned."""
        with self._lock:
            self._history = {
                name: (array.array("q", steps.tolist()), array.array("d", values.tolist()))
                for name, (steps, values) in state.items()
            }


class _Collector(MonitorBase):
    """Gathers stats until a trigger. Those of an epoch's last step join the epoch's."""

    @functools.cached_property
    def _pending(self) -> dict[str, float]:
        return {}  # made on first use, as a callback's set-up may put stats before this monitor's

    def _before_train(self) -> None:
        if self._pending and not self.trainer.resuming:
            self._trigger()

    def process_scalar(self, name: str, val: float) -> None:
        """Keep `val` as the newest value of `name` until the next trigger."""
        self._pending[name] = val

    def _take(self) -> dict[str, float]:
        pending, self._pending = self._pending, {}
        return pending

    def _is_last_step(self) -> bool:
        return self.local_step == self.trainer.train_loop.epoch_length - 1

    def _after_train(self) -> None:
        self._pending = {}

    def state_dict(self) -> Any:
        """Return the stats that wait for a trigger."""
        return {"pending": dict(self._pending)}

    def load_state_dict(self, state: Any) -> None:
        """Restore the stats that wait for a trigger."""
        self._pending = state["pending"]


class JSONWriter(_Collector):
    """Writes `stats.json`: a list with a flat dict for each step or epoch that had stats."""

    FILENAME = "stats.json"
    _MID_EPOCH_SECONDS = 5  # between writes
    _growing_state = ("records",)

    def _setup_graph(self) -> None:
        folder = logger.get_logger_dir()
        self._path = Path(folder, self.FILENAME) if folder else None
        self._records: list[str] = []
        self._file = StatsFile()
        self._written_at = time.monotonic()

    def _before_train(self) -> None:
        if self._path and self._path.exists() and not self.trainer.resuming:
            self._continue_or_set_aside(self._path)
        super()._before_train()

    def _continue_or_set_aside(self, path: Path) -> None:
        try:
            old = json.loads(path.read_text("utf-8-sig"))
            continues = old[-1]["epoch_num"] + 1 == self.trainer.starting_epoch
        except (ValueError, LookupError, TypeError):
            continues = False
        if continues:
            self._records = [json.dumps(record) for record in old]
        else:
            set_aside(path)

    def _record(self) -> None:
        stats = {name: value if math.isfinite(value) else None for name, value in self._take().items()}
        if stats and self._path:
            self._records.append(json.dumps({**stats, "epoch_num": self.epoch_num, "global_step": self.global_step}))

    def _write(self, even_if_empty: bool = False) -> None:
        if self._path and (self._records or even_if_empty):
            self._path = locks.renewed(self._path.parent) / self._path.name
            try:
                self._file.write(self._path, self._records)
            except OSError as error:
                logger.error("Could not write %s: %s. Free some space; it will be tried again.", self._path, error)
            self._written_at = time.monotonic()

    def _trigger_step(self) -> None:
        if self._pending and not self._is_last_step():
            self._record()
            if time.monotonic() - self._written_at > self._MID_EPOCH_SECONDS:
                self._write()

    def _trigger(self) -> None:
        self._record()
        self._write()

    def _after_train(self) -> None:
        JSONWriter._trigger(self)
        if self._path:
            self._file.close(self._path)

    def state_dict(self) -> Any:
        """Return the waiting stats, and the file's records as lines of JSON."""
        return {**super().state_dict(), "records": "\n".join(self._records)}

    def load_state_dict(self, state: Any) -> None:
        """Restore the records, and rewrite `stats.json` with them."""
        super().load_state_dict(state)
        records = state["records"].splitlines()
        # A checkpoint that was parted from its history file has only the newest.
        on_disk = read_records(self._path) if self._path and records else []
        older = on_disk[: on_disk.index(records[0])] if on_disk and records[0] in on_disk else []
        self._records, self._file = [*older, *records], StatsFile()
        self._write(even_if_empty=True)  # drops the stats that came after the checkpoint

    def rewrite_if_missing(self, state: Any) -> None:
        """Write `stats.json` again from a checkpoint's `state` if the file is gone."""
        if self._path and not self._path.exists():
            self.load_state_dict(state)


class ScalarPrinter(_Collector):
    """Logs a table of the stats. `whitelist` and `blacklist` hold regular expressions for their names.

    With `enable_step=None`, the stats of a step within an epoch are logged as one line if the run has `max_steps`.
    """

    def __init__(
        self,
        enable_step: bool | None = False,
        enable_epoch: bool = True,
        whitelist: Sequence[str] | None = None,
        blacklist: Sequence[str] | None = None,
    ) -> None:
        self._enable_step, self._enable_epoch = enable_step, enable_epoch
        self._whitelist, self._blacklist = (
            [re.compile(pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
            for patterns in ([""] if whitelist is None else whitelist, blacklist or [])
        )

    def _trigger_step(self) -> None:
        if self._enable_step and not (self._enable_epoch and self._is_last_step()):
            self._trigger()
        elif self._pending and self._logs_lines() and not self._is_last_step() and (rows := self._take_rows()):
            logger.info("Step %d: %s", self.global_step, ", ".join(map(" ".join, rows)))

    def _logs_lines(self) -> bool:
        return self._enable_step is None and self.trainer.train_loop.max_steps is not None

    def _trigger_epoch(self) -> None:
        if self._enable_epoch:
            self._trigger()

    def _take_rows(self) -> list[tuple[str, str]]:
        return [
            (name, f"{value:.5g}")
            for name, value in sorted(self._take().items())
            if any(p.search(name) for p in self._whitelist) and not any(p.search(name) for p in self._blacklist)
        ]

    def _trigger(self) -> None:
        if rows := self._take_rows():
            table = tabulate(rows, ("stat", "value"), disable_numparse=True)
            logger.info("Epoch %d, step %d:\n%s", self.epoch_num, self.global_step, table)
