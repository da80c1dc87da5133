"""Scheduling a callback's action."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towerflow.callbacks.base import Callback, ProxyCallback, RunContext, RunValues, innermost, layers, wants_last_step
from towerflow.utils import checks
from towerflow.utils.patching import patched

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


class PeriodicTrigger(ProxyCallback):
    """Triggers a callback whenever `global_step` or `epoch_num` is a multiple of k, instead of every epoch.

    A validation is also triggered when the run reaches `max_steps`, so that the final weights have a score.
    """

    def __init__(
        self,
        triggerable: Callback,
        every_k_steps: int | None = None,
        every_k_epochs: int | None = None,
        before_train: bool = False,
    ) -> None:
        super().__init__(triggerable)
        if every_k_steps is None and every_k_epochs is None and not before_train:
            raise ValueError("PeriodicTrigger would never trigger. Give every_k_steps, every_k_epochs or before_train.")
        self._steps, self._epochs = _periods(every_k_steps, every_k_epochs)
        self._at_start = before_train

    def _trigger(self) -> None:
        # The action is whichever of the two hooks a subclass defined last.
        owner = next(
            kind for kind in type(innermost(self)).__mro__ if vars(kind).keys() & {"_trigger", "_trigger_epoch"}
        )
        self.cb.trigger() if "_trigger" in vars(owner) and owner is not Callback else self.cb.trigger_epoch()

    def _before_train(self) -> None:
        super()._before_train()
        if self._at_start and not self.trainer.resuming:
            self.trigger()

    def _trigger_step(self) -> None:
        super()._trigger_step()
        if self._steps and self.global_step % self._steps == 0:
            self.trigger()

    def _is_due(self) -> bool:
        return self._epochs is not None and self.epoch_num % self._epochs == 0

    def _trigger_epoch(self) -> None:
        if self._is_due():
            self.trigger()
        elif self._has_missed_last_step():
            with patched(self.trainer.train_loop, "is_in_extra_trigger", True):
                self.trigger()

    def _has_missed_last_step(self) -> bool:
        is_periodic = bool(self._epochs or self._steps) and not (self._steps and self.global_step % self._steps == 0)
        return is_periodic and self.global_step == self.trainer.train_loop.max_steps and wants_last_step(self)

    def works_on_trigger(self) -> bool:
        """Return whether this epoch is due and the wrapped callback's trigger may take long or fail."""
        return (self._is_due() or self._has_missed_last_step()) and super().works_on_trigger()


class EnableCallbackIf(ProxyCallback):
    """Passes the epoch and step hooks on only while `pred(self)` is true."""

    def __init__(self, callback: Callback, pred: Callable[[Any], bool]) -> None:
        super().__init__(callback)
        self._pred = checks.function("pred", pred)

    def _before_epoch(self) -> None:
        if self._pred(self):
            super()._before_epoch()

    def _before_run(self, ctx: RunContext) -> Any:
        self._in_step = self._pred(self)
        return super()._before_run(ctx) if self._in_step else None

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        if self._in_step:
            super()._after_run(ctx, values)

    def _trigger_step(self) -> None:
        if self._pred(self):
            super()._trigger_step()

    def _after_epoch(self) -> None:
        if self._pred(self):
            super()._after_epoch()

    def _trigger_epoch(self) -> None:
        if self._pred(self):
            super()._trigger_epoch()

    def _trigger(self) -> None:
        if self._pred(self):
            super()._trigger()


class PeriodicCallback(EnableCallbackIf):
    """Enables a callback while `global_step` or `epoch_num` is a multiple of k and, with epochs, at the last step."""

    def __init__(self, callback: Callback, every_k_steps: int | None = None, every_k_epochs: int | None = None) -> None:
        super().__init__(callback, PeriodicCallback._is_due)
        if every_k_steps is None and every_k_epochs is None:
            raise ValueError("PeriodicCallback would never be enabled. Give every_k_steps or every_k_epochs.")
        self._steps, self._epochs = _periods(every_k_steps, every_k_epochs)

    def _is_due(self) -> bool:
        if self._steps and self.global_step % self._steps == 0:
            return True
        trainer = self.trainer
        is_last = self.epoch_num == trainer.max_epoch and self.local_step == trainer.steps_per_epoch - 1
        is_last = is_last or trainer.progress.steps_before_epoch + self.local_step + 1 == trainer.train_loop.max_steps
        return self._epochs is not None and (self.epoch_num % self._epochs == 0 or is_last)

    def works_on_trigger(self) -> bool:
        """Return whether it is enabled now and the wrapped callback's trigger may take long or fail."""
        return self._is_due() and super().works_on_trigger()


def warn_of_unseen_stat(callback: Callback, name: str) -> None:
    """Warn that `callback` has not seen the stat `name`, once every other callback has had its turn to log it."""
    if _all_have_had_a_turn(callback.trainer):
        callback.trainer.warn_once(f"{callback} has not yet seen the stat {name!r}. Check its name.")


def _all_have_had_a_turn(trainer: "TowerTrainer") -> bool:
    """Return whether the longest period has passed in an earlier epoch, so that every stat should be logged."""
    done = trainer.epoch_num - trainer.starting_epoch
    wrappers = [layer for callback in trainer.callbacks for layer in layers(callback)]
    periodic = [wrapper for wrapper in wrappers if isinstance(wrapper, (PeriodicTrigger, PeriodicCallback))]
    return done > 0 and all(
        done >= (w._epochs or 0) and done * trainer.steps_per_epoch >= (w._steps or 0) for w in periodic
    )


def _periods(steps: int | None, epochs: int | None) -> list[int | None]:
    named = {"every_k_steps": steps, "every_k_epochs": epochs}
    return [None if k is None else checks.whole_number(name, k) for name, k in named.items()]
