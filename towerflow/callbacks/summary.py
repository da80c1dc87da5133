"""The model's scalars at a finer grain than the epoch's mean, which the trainer logs itself."""

import itertools
from collections.abc import Sequence
from typing import Any

from towerflow.callbacks.base import Callback, RunContext, SavesAttributes
from towerflow.device.messages import Scalars
from towerflow.utils import checks, logger
from towerflow.utils.means import Means


class MovingAverageSummary(SavesAttributes):
    """Logs `<name>/EMA`, a debiased moving average over the steps, for the scalars in `collection` or for all."""

    _needs_towers = True
    _trigger_is_quick = True
    _saved = ("sums",)

    def __init__(
        self, collection: str | Sequence[str] | None = None, train_op: None = None, *, decay: float = 0.95
    ) -> None:
        if train_op is not None:
            raise ValueError("There is no train_op: the averages follow every step. Leave it out.")
        self._names = None if collection is None else checks.names("collection", collection)
        self._decay = checks.fraction("decay", decay)

    def _setup_graph(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}  # the average from zero, and the same average of ones
        self.trainer.scalar_listeners.append(self._update)

    def _update(self, rows: list[Scalars]) -> None:
        for _, towers in itertools.groupby(rows, key=lambda row: row[0]):
            step = Means()
            step.add(towers)
            for name, value in step.current().items():
                total, mass = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = self._decay * total + value, self._decay * mass + 1

    def _trigger(self) -> None:
        self.trainer.read_scalars()
        for name in self._sums if self._names is None or not self._sums else self._names:
            if name not in self._sums:
                raise ValueError(f"forward returns no scalar {name!r}. {checks.suggest(name, self._sums)}")
            total, mass = self._sums[name]
            self.trainer.monitors.put_scalar(f"{name}/EMA", total / mass)


class GradientNormTracker(Callback):
    """Logs `grad_norm`, the norm of the whole gradient before clipping, as if `forward` had returned it."""

    _needs_towers = True

    def _before_run(self, ctx: RunContext) -> None:
        self.trainer.train_session.chief.scalars.norm_wanted_at = self.global_step


class MergeAllSummaries(Callback):
    """Every `period` steps, logs the learning rate, the moving averages, and each scalar's mean since last time."""

    _needs_towers = True

    def __init__(self, period: int = 0, run_alone: bool = False, key: None = None) -> None:
        if key is not None:
            raise ValueError("There are no collections for key to name: every scalar output is logged. Leave it out.")
        if run_alone:
            logger.info("run_alone has no effect: the scalars always come from the training steps.")
        self._period = checks.whole_number("period", period, minimum=0)

    def _setup_graph(self) -> None:
        self._means = Means()
        if self._period:
            self.trainer.scalar_listeners.append(self._means.add)

    def _trigger_step(self) -> None:
        is_last = self.local_step == self.trainer.train_loop.epoch_length - 1  # when the epoch's means take the names
        if self._period and self.global_step % self._period == 0 and not is_last:
            self.trainer.read_scalars()
            self.trainer.log_means(self._means)
            for callback in self.trainer.callbacks:
                if isinstance(callback, MovingAverageSummary):
                    callback.trigger()

    def _after_epoch(self) -> None:
        self._means.take()

    def state_dict(self) -> Any:
        """Return each scalar's sums since it was last logged."""
        return {"sums": self._means.sums}

    def load_state_dict(self, state: Any) -> None:
        """Restore the sums that were not yet logged."""
        self._means.restore(state["sums"])
