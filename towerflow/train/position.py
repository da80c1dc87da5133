"""Where the training loop stands."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Position:
    """Where the loop stands, down to the next callback."""

    epoch_num: int
    global_step: int = 0
    local_step: int = -1
    steps_done: int = 0  # in this epoch
    stage: str = "between_epochs"  # or "steps", or the name of the trigger hook that is under way
    called: list[str] = field(default_factory=list)  # the keys of the callbacks that have had that hook
    is_cut: bool = False  # whether `max_steps` has ended the epoch early. A longer run takes its remaining steps.

    @property
    def steps_before_epoch(self) -> int:
        """The number of steps in the earlier epochs."""
        return self.global_step - self.steps_done

    @property
    def is_in_epoch(self) -> bool:
        """Whether an epoch has begun and still has steps or triggers left."""
        return self.stage != "between_epochs" or self.is_cut

    def step_at_end_of(self, epoch: int, steps_per_epoch: int) -> int:
        """Return the `global_step` after `epoch`, if this epoch and the later ones have that many steps."""
        after_this = self.steps_before_epoch + steps_per_epoch if self.is_in_epoch else self.global_step
        return after_this + max(epoch - self.epoch_num, 0) * steps_per_epoch

    def begin_epoch(self) -> None:
        """Go on to the steps of the next epoch, or to the rest of one that was cut."""
        if not self.is_cut:
            self.epoch_num, self.steps_done = self.epoch_num + 1, 0
        self.stage, self.is_cut = "steps", False

    def is_final(self, max_epoch: int, max_steps: int | None) -> bool:
        """Return whether a run with these limits has nothing left to do here."""
        if self.stage != "between_epochs":
            return False
        is_out_of_steps = max_steps is not None and self.global_step >= max_steps
        return is_out_of_steps or self.epoch_num - self.is_cut >= max_epoch

    def as_saved(self) -> dict[str, Any]:
        """Return the position's entries in a checkpoint's section "run"."""
        progress = {"stage": self.stage, "steps_done": self.steps_done, "called": self.called}
        return {"epoch_num": self.epoch_num, "local_step": self.local_step, "progress": progress, "is_cut": self.is_cut}

    @classmethod
    def from_saved(cls, global_step: int, run: dict[str, Any]) -> "Position":
        """Return the position that `as_saved` has described."""
        return cls(run["epoch_num"], global_step, run["local_step"], **run["progress"], is_cut=run.get("is_cut", False))
