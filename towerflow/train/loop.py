"""The training loop: epochs, steps and the hooks around them. It knows nothing of models or devices."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from towerflow.callbacks.base import Callback, Ending, has_built_in_triggers
from towerflow.callbacks.monitors import MonitorBase, Monitors
from towerflow.callbacks.saver import savers_among
from towerflow.callbacks.trigger import PeriodicTrigger
from towerflow.chief.signals import StopSignals
from towerflow.errors import Interrupted, StopTraining
from towerflow.train.callback_runner import CallbackRunner
from towerflow.train.position import Position
from towerflow.train.run_folders import RunFolders
from towerflow.utils import logger

if TYPE_CHECKING:
    from towerflow.train.base import Trainer


class Engine:
    """What the loop tells a launch. `Session` overrides it all; a trainer without towers has this one."""

    def check(self) -> None:
        """Raise if the run has failed in another thread or process."""

    def fail(self, message: str) -> bool:
        """End the run with a TowerError, from any thread, and return whether that is possible."""
        return False

    def wake(self) -> None:
        """Make the training thread notice a request to stop, if it is waiting for data."""

    def after_step(self) -> None:
        """Act after `run_step`, and before any callback."""

    def end_epoch(self) -> None:
        """Act after an epoch's last step, and before the epoch's callbacks."""

    def save_now(self, always: bool) -> None:
        """Bring a checkpoint of this step up to date, and with `always` write one even if there is none."""

    def finish(self) -> None:
        """Bring all of the towers' work into the model, when training ends without a failure or a signal."""

    def wait_for_saves(self) -> None:
        """Wait for the files that are being written, however the loop has ended."""


class Loop:
    """Inside `running`, call `advance` for as long as the loop `has_work`."""

    def __init__(
        self,
        trainer: "Trainer",
        callbacks: CallbackRunner,
        monitors: list[MonitorBase],
        engine: Engine,
        starting_epoch: int,
    ) -> None:
        self._trainer = trainer  # for the three methods that a subclass may override: run_step, check_in and broadcast
        self.callbacks, self._engine = callbacks, engine
        self.starting_epoch, self.max_epoch, self.steps_per_epoch = starting_epoch, 0, 0
        self.max_steps: int | None = None
        self.position = Position(starting_epoch - 1)
        self.announces = True  # whether it logs its epochs and its end
        self.monitors = Monitors(monitors, lambda: self.position.global_step)
        self.signals, self.folders = StopSignals(), RunFolders()
        self.resuming = False  # while the `before` hooks run a second time, for a resumed run
        self.has_ended = self.is_in_extra_trigger = False
        self._warnings: set[str] = set()
        self._failure: type[BaseException] | None = None

    def plan(self, steps_per_epoch: int, max_epoch: int | None = None) -> None:
        """Set the length of an epoch, which the data may correct as it goes, and the number of the last."""
        self.steps_per_epoch, self.max_epoch = steps_per_epoch, self.max_epoch if max_epoch is None else max_epoch

    def has_work(self) -> bool:
        """Return whether there is a step or a trigger left."""
        return not self.signals.reason and not self.position.is_final(self.max_epoch, self.max_steps)

    @property
    def epoch_length(self) -> int:
        """The number of steps after which this epoch's triggers run. `max_steps` may cut it short."""
        if self.max_steps is None:
            return self.steps_per_epoch
        return min(self.steps_per_epoch, self.max_steps - self.position.steps_before_epoch)

    @property
    def total_steps(self) -> int:
        """The `global_step` at which the run will end, if the later epochs are as long as this one."""
        by_epochs = self.position.step_at_end_of(self.max_epoch, self.steps_per_epoch)
        return by_epochs if self.max_steps is None else min(by_epochs, self.max_steps)

    def advance(self) -> None:
        """Take one step, with the hooks around it. They include the epoch's, if it is the first or the last."""
        position = self.position
        self._trainer.check_in()
        if self.folders.is_check_due():
            self._recover_lost_folders()
        if position.stage == "between_epochs":
            position.begin_epoch()
            self._announce_epoch()
            self._call_before("before_epoch")
            self._trainer.check_in()
        if position.steps_done < self.epoch_length and not self.signals.reason:
            position.local_step = position.steps_done
            self.callbacks.before_step()
            self._trainer.run_step()
            position.global_step, position.steps_done = position.global_step + 1, position.steps_done + 1
            position.stage = "trigger_step"
            self._engine.after_step()
            self.callbacks.after_step()
        self._run_due_triggers()

    def _announce_epoch(self) -> None:
        epoch, step = self.position.epoch_num, self.position.global_step
        if self.max_steps is not None:
            logger.info("Epoch %d starts, with %d of %d steps done.", epoch, step, self.total_steps)
        elif self.announces:
            logger.info("Epoch %d of %d starts.", epoch, self.max_epoch)

    def _call_before(self, name: str) -> None:
        # A resumed run made these hooks' saves the first time round.
        self.callbacks.call_all(name, self._trainer.broadcast, drop_saves=self.resuming)

    def _run_due_triggers(self) -> None:
        position = self.position
        self._trigger("trigger_step", then="steps")
        if position.stage == "steps" and position.steps_done >= self.epoch_length:
            position.is_cut = position.steps_done < self.steps_per_epoch
            self._engine.end_epoch()
            position.stage = "after_epoch"
        if position.stage in ("after_epoch", "trigger_epoch"):
            self._trigger("after_epoch", then="trigger_epoch")
            self._trigger("trigger_epoch", then="between_epochs")
            self.callbacks.clock.report(position.global_step)

    def _trigger(self, name: str, then: str) -> None:
        """If this hook is due, call it on the callbacks that have not had it. A run can resume between any two."""
        position = self.position
        if position.stage != name:
            return
        for key, hook in self.callbacks.hooks(name):
            if key in position.called:
                continue
            if name != "trigger_step":
                self._trainer.check_in()
                self._recover_lost_folders()
                self._trainer.broadcast()
            position.called.append(key)
            try:
                self.callbacks.clock.call(key, hook)
            except Interrupted:
                position.called.pop()
                raise
        position.stage, position.called = then, []

    def check_in(self) -> None:
        """Raise if the run must end. It is called wherever the run could be resumed from."""
        self._engine.check()
        self.signals.check()

    def _recover_lost_folders(self) -> None:
        """If a folder was deleted, so were its checkpoints, and a new one is written at once."""
        if self.folders.recover_lost(self.callbacks.listed):
            self._engine.save_now(always=True)
            self.folders.refuse_if_taken()
        if failure := self.folders.store_failure():
            self._engine.save_now(always=True)
            raise failure

    @contextlib.contextmanager
    def running(self, restore: Callable[[], None] | None = None) -> Iterator[None]:
        """Call the hooks that begin a run, and those that end it however the block is left.

        A resumed run passes `restore`, which is called after each `before` hook so that neither can wipe the state.
        """
        entered = False
        self.callbacks.clock.restart(self.position.global_step)
        with self._ending():
            self._call_before("before_train")
            if restore:
                self._restore(restore)
                if self.position.is_in_epoch:
                    self._call_before("before_epoch")
                    self._restore(restore)
            self.resuming = False
            self._run_due_triggers()
            if self.position.is_cut and self.has_work():  # it has had its `before_epoch` just now
                self.position.begin_epoch()
            entered = True
            yield
        if not entered:  # `_ending` has caught a stop in those hooks, but the caller's block cannot be skipped
            self.signals.stop("It ended before its first step.")
            yield

    def _restore(self, restore: Callable[[], None]) -> None:
        with self.callbacks.deferring():
            restore()

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """A run that is complete, or was asked to `stop`, saves and finishes. `StopTraining` only finishes, as it may
        come in mid-step. A signal only saves. An error does neither. All wait for the writes, and call `after_train`.
        """
        try:
            try:
                yield
                self._finish()
            except StopTraining as reason:
                self._engine.finish()
                logger.info("Training was stopped at step %d. %s", self.position.global_step, reason)
            except Interrupted:
                self.callbacks.catch_up(drop=True)
                if self.signals.received:
                    self._finish_on_signal()
                else:
                    self._finish()
            finally:
                self.callbacks.catch_up(drop=True)
                self.has_ended = True
                self._engine.wait_for_saves()
        except BaseException as error:
            self._failure = type(error)
            raise
        finally:
            self.callbacks.after_train()
            self._engine.wait_for_saves()  # again, as that hook may save

    def _finish(self) -> None:
        self._recover_lost_folders()
        self._engine.save_now(always=self.position.is_in_epoch or self.position.global_step == self.max_steps != 0)
        self._engine.finish()  # after the save, from which the run goes on as if it had not stopped
        why = f" {self.signals.reason}" if self.signals.reason else ""
        if self.announces:
            logger.info("Training has finished at step %d.%s", self.position.global_step, why)

    def _finish_on_signal(self) -> None:
        logger.warning("Stopping at step %d on %s.", self.position.global_step, self.signals.name)
        self.folders.recover_lost(self.callbacks.listed)
        self._engine.save_now(always=True)
        if self.announces and not savers_among(self.callbacks.listed):
            logger.warning("Nothing was saved, as the run has no ModelSaver.")

    def stop(self, reason: str) -> None:
        """End the run normally, after the triggers that are under way. Any thread may call it."""
        self.signals.stop(reason)
        self._engine.wake()

    def fail(self, message: str) -> bool:
        """End the run with a TowerError, from any thread. Return False if it is too late for that."""
        return not self.has_ended and self._engine.fail(message)

    def warn_once(self, message: str) -> None:
        """Log a warning, unless this launch has logged the same already."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    @property
    def ending(self) -> Ending:
        """How the run has ended, for `after_train`."""
        is_complete = self.position.is_final(self.max_epoch, self.max_steps)
        return Ending(self.signals.name if self.signals.received else None, self._failure, is_complete)

    @property
    def is_about_to_end(self) -> bool:
        """Whether the run will take no further step."""
        is_last = self.position.epoch_num >= self.max_epoch and self.position.steps_done >= self.steps_per_epoch
        is_last = is_last or self.position.global_step == self.max_steps
        return not self.has_ended and (is_last or bool(self.signals.reason))

    def can_repeat(self, callback: Callback) -> bool:
        """Return whether the hook under way reaches `callback` through built-in code alone, so it can begin again."""
        if self.has_ended or self.callbacks.is_deferring or not self.position.called:
            return False
        outer: Any = self.callbacks.by_key[self.position.called[-1]]
        while outer is not callback and type(outer) is PeriodicTrigger:
            outer = outer.cb
        return outer is callback and has_built_in_triggers(callback)

    def is_still_to_trigger(self, callback: Callback) -> bool:
        """Return whether this epoch's steps are over, and the callback's turn has yet to come."""
        position = self.position
        if position.stage == "trigger_epoch":
            return next(key for key, own in self.callbacks.by_key.items() if own is callback) not in position.called
        return position.stage != "between_epochs" and position.steps_done >= self.epoch_length

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as a checkpoint holds it."""
        run = {**self.position.as_saved(), "steps_this_epoch": self.steps_per_epoch}
        return {"global_step": self.position.global_step, "run": run}

    def begin_resuming(self, global_step: int, run: dict[str, Any]) -> None:
        """Show `before_train` the saved step and stats, and the saved epoch as the first."""
        self.resuming, self.steps_per_epoch = True, run.get("steps_this_epoch", self.steps_per_epoch)
        saved = Position.from_saved(global_step, run)
        self.starting_epoch = saved.epoch_num + (saved.stage not in ("steps", "trigger_step") and not saved.is_cut)
        self.stand_at(Position(self.starting_epoch - 1, global_step), run["history"])

    def stand_at(self, position: Position, history: dict[str, Any]) -> None:
        """Take over another launch's position, and the history of its stats."""
        self.position = position
        self.monitors.load_state_dict(history)

    def follow_stat(self, global_step: int, name: str, value: float) -> None:
        """Add a stat of a loop that runs elsewhere to the history. The monitors there have written it already."""
        self.position.global_step = global_step
        self.monitors.remember(name, value)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go to the position in a checkpoint."""
        self.position = Position.from_saved(saved["global_step"], saved["run"])
