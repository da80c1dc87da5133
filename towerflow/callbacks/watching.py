"""Callbacks that act on how a stat develops."""

import math
import threading
from collections.abc import Callable
from typing import Any

from towerflow.callbacks.base import Callback, is_off_schedule, is_unscheduled
from towerflow.callbacks.param import HyperParam, HyperParamSetter
from towerflow.callbacks.trigger import warn_of_unseen_stat
from towerflow.utils import checks, logger


class StatWatcher:
    """Hands each new value of a stat to `act`, once: at its callback's turn or, if that is past, when it is logged.

    A callback that a wrapper schedules, or whose stat comes from another thread, gets only the newest.
    """

    def __init__(self, callback: Callback, name: str, act: Callable[[float], None]) -> None:
        self._callback, self._name, self._act = callback, name, act
        self._thread = threading.current_thread()
        self.fresh: float | None = None
        callback.trainer.monitors.listeners.append(self._on_stat)

    def _on_stat(self, name: str, value: float) -> None:
        trainer = self._callback.trainer
        if name != self._name or trainer.resuming or is_off_schedule(self._callback):
            return
        at_once = threading.current_thread() is self._thread and is_unscheduled(self._callback)
        if at_once:
            self._take()  # one that was waiting for the callback's turn
        self.fresh = value
        if at_once and not trainer.is_still_to_trigger(self._callback):
            trainer.when_resumable(self._take)  # and so not while an average stands in for the weights

    def _take(self) -> None:
        value, self.fresh = self.fresh, None
        if value is not None:
            self._act(value)

    def restore(self, fresh: float | None) -> None:
        """Take up the value that was waiting when the run was saved."""
        self.fresh = fresh

    def trigger(self) -> None:
        """Act on the value that is waiting, at the callback's turn, or warn if the stat has never been logged."""
        self._take()
        if self._name not in self._callback.trainer.monitors:
            warn_of_unseen_stat(self._callback, self._name)


class EarlyStopping(Callback):
    """Ends training once `patience` values in a row have not beaten the lowest by more than `min_delta`.

    With `reverse`, higher is better. The triggers that are under way still run.
    """

    _trigger_is_quick = True

    def __init__(self, monitor_stat: str, patience: int = 5, min_delta: float = 0.0, reverse: bool = False) -> None:
        self.monitor_stat, self.patience = monitor_stat, checks.whole_number("patience", patience)
        self._min_delta = checks.positive_number("min_delta", min_delta) if min_delta != 0 else 0.0
        checks.one_of("reverse", reverse, (False, True))
        self._sign = -1 if reverse else 1

    def _setup_graph(self) -> None:
        self._lowest, self._misses = math.inf, 0
        self._watcher = StatWatcher(self, self.monitor_stat, self._judge)

    def _judge(self, value: float) -> None:
        if self._sign * value < self._lowest - self._min_delta:
            self._lowest, self._misses = self._sign * value, 0
        else:
            self._misses += 1
        self._stop_if_due()

    def _stop_if_due(self) -> None:
        if self._misses >= self.patience:
            best = self._sign * self._lowest
            self.trainer.stop(f"The last {self._misses} values of {self.monitor_stat} did not beat {best:.5g}.")

    def _trigger(self) -> None:
        self._watcher.trigger()

    def state_dict(self) -> Any:
        """Return the best value, the number of values since, and the one that is still to be judged."""
        return {"lowest": self._lowest, "misses": self._misses, "fresh": self._watcher.fresh}

    def load_state_dict(self, state: Any) -> None:
        """Restore the count, and stop the run again if its patience had run out."""
        self._lowest, self._misses, self._watcher.fresh = state["lowest"], state["misses"], state["fresh"]
        self._stop_if_due()


class StatMonitorParamSetter(HyperParamSetter):
    """Sets `value_func(old)` when the last `last_k` values of a stat fall at most `threshold` below their first.

    With `reverse`, when they rise at most that far. It then waits for `last_k` new values.
    """

    def __init__(
        self,
        param: str | HyperParam,
        stat_name: str,
        value_func: Callable[[Any], Any],
        threshold: float,
        last_k: int,
        reverse: bool = False,
    ) -> None:
        super().__init__(param)
        self.stat_name, self.value_func = stat_name, checks.function("value_func", value_func)
        self.threshold, self.last_k, self.reverse = float(threshold), checks.whole_number("last_k", last_k), reverse

    def _setup_graph(self) -> None:
        self._window: list[float] = []
        self._watcher = StatWatcher(self, self.stat_name, self._collect)

    def _collect(self, value: float) -> None:
        self._window = [*self._window, -value if self.reverse else value][-self.last_k :]
        self._set(self._get_value_to_set())

    def _get_value_to_set(self) -> Any:
        window = self._window
        if len(window) < self.last_k or any(later < window[0] - self.threshold for later in window):
            return None
        logger.info("The last %d values of %s show too little progress.", self.last_k, self.stat_name)
        self._window = []
        return self.value_func(self.get_current_value())

    def _before_train(self) -> None:
        pass

    def _trigger(self) -> None:
        self._watcher.trigger()

    def state_dict(self) -> Any:
        """Return the hyper-parameter's value and the stat's recent values."""
        return {**super().state_dict(), "window": self._window, "fresh": self._watcher.fresh}

    def load_state_dict(self, state: Any) -> None:
        """Restore the hyper-parameter's value and the stat's recent values."""
        super().load_state_dict(state)
        self._window, self._watcher.fresh = state["window"], state["fresh"]
