"""torch's and timm's learning-rate schedulers as a callback."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from towerflow.callbacks.base import Callback, is_off_schedule
from towerflow.callbacks.watching import StatWatcher


class LRSchedulerCallback(Callback):
    """Builds `make_scheduler(optimizer)`, and steps it on each trigger or, if `step_based`, after each step.

    With `monitor_stat`, it steps with each new value of that stat, as ReduceLROnPlateau needs.
    `optimizer` names one of several. The scheduler may be one of torch's, or one of timm's that needs no stat.
    """

    _needs_towers = True
    _trigger_is_quick = True

    def __init__(
        self,
        make_scheduler: Callable[[torch.optim.Optimizer], Any],
        step_based: bool = False,
        monitor_stat: str | None = None,
        optimizer: str | None = None,
    ) -> None:
        if not callable(make_scheduler):
            raise TypeError(
                "The trainer builds the optimizer, so pass a function: lambda optimizer: StepLR(optimizer, 30)."
            )
        if step_based and monitor_stat:
            raise ValueError("With monitor_stat the scheduler steps when the stat is logged. Leave step_based out.")
        self._make, self._step_based = make_scheduler, step_based
        self._monitor_stat, self._optimizer = monitor_stat, optimizer

    def _setup_graph(self) -> None:
        store = self.trainer.train_session.pool.worker.store
        if self._optimizer is None and len(store.optimizers) > 1:
            raise ValueError(f"The model has the optimizers {list(store.optimizers)}. Give {self} one as optimizer=...")
        # Checkpoints hold every scheduler that is an attribute of a callback.
        self.scheduler = self._make(store.choose(self._optimizer)[0])
        # timm's are functions of the count that they are given, and so have no state. Its plateau wraps one of torch's.
        self._is_timms = hasattr(self.scheduler, "t_in_epochs") and not hasattr(self.scheduler, "lr_scheduler")
        if not self._is_timms and not isinstance(self.scheduler, torch.optim.lr_scheduler.LRScheduler):
            raise TypeError(
                f"The function has returned a {type(self.scheduler).__name__}, which {self} cannot step and resume. "
                "Return one of torch.optim.lr_scheduler's classes, or one of timm's that follows epochs or steps."
            )
        if self._is_timms and bool(self.scheduler.t_in_epochs) == bool(self._step_based):
            raise ValueError(
                "timm's scheduler would never act. Pass step_based=True exactly if it has t_in_epochs=False."
            )
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) != bool(self._monitor_stat):
            raise ValueError("ReduceLROnPlateau needs monitor_stat, such as 'val-error', and no other takes it.")
        self._watcher = StatWatcher(self, self._monitor_stat, self._step) if self._monitor_stat else None

    def _step(self, *value: float) -> None:
        if self._is_timms:
            steps = self._earlier_steps + self.global_step
            return self.scheduler.step_update(steps) if self._step_based else self.scheduler.step(self.epoch_num)
        with warnings.catch_warnings():  # torch expects to have seen an update, which a resumed run may not have made
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step", UserWarning)
            self.scheduler.step(*value)

    def _before_train(self) -> None:
        self._earlier_steps = (self.trainer.config.starting_epoch - 1) * self.trainer.steps_per_epoch
        if not self.trainer.resuming and not self._watcher:  # a run that starts late skips ahead
            for _ in range(self.epoch_num * (self.trainer.steps_per_epoch if self._step_based else 1)):
                self._step()

    def _trigger_step(self) -> None:
        if self._step_based:
            self._step()

    def _trigger(self) -> None:
        if self._watcher:
            self._watcher.trigger()
        elif not self._step_based and not is_off_schedule(self):
            self._step()

    def state_dict(self) -> Any:
        """Return the stat's value that is still to be acted on. The trainer saves the scheduler itself."""
        return {"fresh": self._watcher.fresh} if self._watcher else {}

    def load_state_dict(self, state: Any) -> None:
        """Restore the stat's value that is still to be acted on."""
        if self._watcher:
            self._watcher.restore(state.get("fresh"))
