"""Scheduling a callback's action."""

from towerflow.callbacks.base import Callback, ProxyCallback, innermost
from towerflow.utils import checks


class PeriodicTrigger(ProxyCallback):
    """Triggers a callback whenever `global_step` or `epoch_num` is a multiple of k, instead of every epoch."""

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
        self._steps = None if every_k_steps is None else checks.whole_number("every_k_steps", every_k_steps)
        self._epochs = None if every_k_epochs is None else checks.whole_number("every_k_epochs", every_k_epochs)
        self._at_start = before_train

    def _trigger(self) -> None:
        # A callback that defines only `_trigger_epoch` has that as its action.
        has_action = type(innermost(self))._trigger is not Callback._trigger
        self.cb.trigger() if has_action else self.cb.trigger_epoch()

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

    def works_on_trigger(self) -> bool:
        return self._is_due() and super().works_on_trigger()

    def __str__(self) -> str:
        return f"PeriodicTrigger({self.cb})"
