"""The training loop. It knows callbacks and counters, and nothing of models or devices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from towerflow.callbacks.base import (
    Callback,
    RunContext,
    RunValues,
    has_built_in_triggers,
    innermost,
    keys_for,
    layers,
    note_first_names,
    step_hooks,
)
from towerflow.callbacks.defaults import DEFAULT_CALLBACKS, DEFAULT_MONITORS
from towerflow.callbacks.monitors import MonitorBase, Monitors
from towerflow.callbacks.trigger import PeriodicTrigger
from towerflow.errors import Interrupted, StopTraining
from towerflow.train.clock import CallbackClock
from towerflow.train.run_folders import RunFolders
from towerflow.train.signals import StopSignals
from towerflow.utils import checks, logger, torchrun_env
from towerflow.utils.hook_names import check_hooks

Listed = Sequence[Any] | None


@dataclass
class Progress:
    """Where the loop stands within an epoch, down to the next callback."""

    stage: str = "between_epochs"  # or "steps", or the hook under way
    steps_done: int = 0
    called: list[str] = field(default_factory=list)


class Trainer:
    steps_per_epoch: int
    max_epoch: int
    _hook_names = ("run_step",)

    def _begin(self, callbacks: Listed, extra_callbacks: Listed, monitors: Listed, starting_epoch: int) -> None:
        note_first_names(self)
        extras = DEFAULT_CALLBACKS() if extra_callbacks is None else extra_callbacks
        self.monitors = Monitors(DEFAULT_MONITORS() if monitors is None else monitors, lambda: self.global_step)
        self.callbacks = [*(callbacks or ()), *extras, *self.monitors.members]
        for holder in (self, *(layer for callback in self.callbacks for layer in layers(callback))):
            check_hooks(holder)
            note_first_names(holder)
        for misplaced in (callback for callback in callbacks or () if isinstance(callback, MonitorBase)):
            logger.warning("%s gets no stats among the callbacks. List it in monitors.", misplaced)
        self.callback_keys = keys_for(self.callbacks)
        self.starting_epoch = starting_epoch
        self.epoch_num, self.global_step, self.local_step = starting_epoch - 1, 0, -1
        self.progress = Progress()
        self.stop_signals = StopSignals()
        self.resuming = False  # while the `before` hooks run a second time for a resumed run
        self._ended = False
        self._warnings: set[str] = set()
        self._fetches: list[str] = []
        self._fetched: dict[str, Any] = {}
        self._put_off: list[Callable[[], None]] | None = None
        self._stop_reason: str | None = None
        self._clock = CallbackClock(dict(zip(self.callback_keys, self.callbacks, strict=True)))
        self._context = RunContext(self)
        self._folders = RunFolders()

    def run_step(self) -> None:
        raise NotImplementedError

    def train_with_defaults(
        self,
        *,
        callbacks: Listed = None,
        monitors: Listed = None,
        session_creator: None = None,
        session_init: Any = None,
        steps_per_epoch: int,
        starting_epoch: int = 1,
        max_epoch: int = 9999999,
        extra_callbacks: Listed = None,
    ) -> None:
        """Only the loop, for a subclass whose `run_step` does all the work. `session_init` gets `self.model`."""
        fix = "Subclass SimpleTrainer instead, and call launch_train_with_config(TrainConfig(...), trainer)."
        if session_creator is not None or type(self)._end_steps is not Trainer._end_steps:
            raise TypeError(f"train_with_defaults knows no devices, so it takes no towers or session_creator. {fix}")
        self.steps_per_epoch = checks.whole_number("steps_per_epoch", steps_per_epoch, minimum=0)
        self.max_epoch = checks.whole_number("max_epoch", max_epoch, minimum=0)
        with logger.launching(), contextlib.ExitStack() as stack:
            self._begin(callbacks, extra_callbacks, monitors, checks.whole_number("starting_epoch", starting_epoch))
            for callback in self.callbacks:
                if innermost(callback)._needs_towers:
                    raise TypeError(f"{callback} needs a trainer with towers. {fix}")
            if not torchrun_env.is_follower():  # under torchrun, every rank runs this loop
                stack.enter_context(self._folders.claiming([]))
            for callback in self.callbacks:
                callback.setup_graph(self)
            if session_init:
                session_init.init(self.model)  # type: ignore[attr-defined]
            with self.stop_signals.handling(), self.looping():
                while self.has_work():
                    self.advance()

    def has_work(self) -> bool:
        return not self._stop_reason and (self.progress.stage != "between_epochs" or self.epoch_num < self.max_epoch)

    def advance(self) -> None:
        """One step, with the hooks around it. They include the epoch's, if it is the first or the last."""
        self.check_in()
        if self._folders.is_check_due():
            self._keep_folders()
        if self.progress.stage == "between_epochs":
            self.epoch_num += 1
            self.progress = Progress("steps")
            logger.info("Epoch %d of %d starts.", self.epoch_num, self.max_epoch)
            self._call_all("before_epoch")
            self.check_in()
        if self.progress.steps_done < self.steps_per_epoch and not self._stop_reason:
            self._step()
        self._run_due_triggers()

    def _run_due_triggers(self) -> None:
        progress = self.progress
        self._trigger("trigger_step", then="steps")
        if progress.stage == "steps" and progress.steps_done >= self.steps_per_epoch:
            self._end_steps()
            progress.stage = "after_epoch"
        if progress.stage in ("after_epoch", "trigger_epoch"):
            self._trigger("after_epoch", then="trigger_epoch")
            self._trigger("trigger_epoch", then="between_epochs")
            self._clock.report()

    def _step(self) -> None:
        self.local_step = self.progress.steps_done
        self._put_off = []
        self._fetches, self._fetched, requests = [], {}, {}
        for key, hook in self._hooks["before_run"]:
            if (names := self._clock.call(key, hook, self._context)) is not None:
                requests[key] = names
                self._fetches += [names] if isinstance(names, str) else names
        self.run_step()
        self._clock.has_stepped = True
        self.global_step += 1
        self.progress.steps_done += 1
        self.progress.stage = "trigger_step"
        self._after_step()
        for key, hook in self._hooks["after_run"]:
            self._clock.call(key, hook, self._context, RunValues.of(requests.get(key), self._fetched))
        self._catch_up()

    def _trigger(self, hook: str, then: str) -> None:
        """If `hook` is due, call it on the callbacks that have not had it. A run can resume between any two."""
        progress = self.progress
        if progress.stage != hook:
            return
        for key, method in self._hooks[hook] if hook == "trigger_step" else self._on_all(hook):
            if key in progress.called:
                continue
            if hook != "trigger_step":
                self.check_in()
                self._keep_folders()
                self.broadcast()
            progress.called.append(key)
            try:
                self._clock.call(key, method)
            except Interrupted:
                progress.called.pop()
                raise
        progress.stage, progress.called = then, []

    def _on_all(self, hook: str) -> list[tuple[str, Callable[[], None]]]:
        return [
            (key, getattr(callback, hook)) for key, callback in zip(self.callback_keys, self.callbacks, strict=True)
        ]

    def _call_all(self, hook: str) -> None:
        self._put_off = []
        for key, method in self._on_all(hook):
            self.broadcast()
            self._clock.call(key, method)
        self.broadcast()
        self._hooks = step_hooks(self.callback_keys, self.callbacks)
        if self.resuming:  # their saves were made the first time round
            self._put_off = None
        self._catch_up()

    def can_repeat(self, callback: Callback) -> bool:
        """Whether the hook under way reaches `callback` through built-in code alone, and so can be begun again."""
        if self._ended or self._put_off is not None or not self.progress.called:
            return False
        outer: Any = self.callbacks[self.callback_keys.index(self.progress.called[-1])]
        while outer is not callback and type(outer) is PeriodicTrigger:
            outer = outer.cb
        return outer is callback and has_built_in_triggers(callback)

    def is_still_to_trigger(self, callback: Callback) -> bool:
        """Whether this epoch's steps are over and the callback's turn has yet to come."""
        progress = self.progress
        key = next(key for key, listed in zip(self.callback_keys, self.callbacks, strict=True) if listed is callback)
        if progress.stage == "trigger_epoch":
            return key not in progress.called
        return progress.stage != "between_epochs" and progress.steps_done >= self.steps_per_epoch

    def when_resumable(self, action: Callable[[], None]) -> None:
        """Run `action` now or, in the middle of a step, a `before` hook or resuming, as soon as that is over."""
        action() if self._put_off is None else self._put_off.append(action)

    @contextlib.contextmanager
    def putting_off_saves(self) -> Iterator[None]:
        """Around a state that no run should resume from."""
        if self._put_off is not None:
            yield
            return
        self._put_off = []
        try:
            yield
        except BaseException:
            self._put_off = None
            raise
        self._catch_up()

    def _catch_up(self) -> None:
        actions, self._put_off = self._put_off, None
        for action in actions or ():
            action()

    @contextlib.contextmanager
    def looping(self, saved: Any = None) -> Iterator[None]:
        """Around the steps: start, or go on from where `saved`, a SavedRun, stood; and end however the block does."""
        if saved:
            saved.begin(self)
        entered = False
        try:
            self._start(saved)
            self._run_due_triggers()
            entered = True
            yield
            self._finish()
        except StopTraining as reason:
            self._finish_work()
            logger.info("Training was stopped at step %d. %s", self.global_step, reason)
        except Interrupted:
            self._put_off = None
            self._finish_on_signal() if self.stop_signals.received else self._finish()
        finally:
            self._put_off, self._ended = None, True
            try:
                self._settle()
            finally:
                self._after_train()
        if not entered:  # a `with` block cannot be skipped, so it runs and finds nothing to do
            self.stop()
            yield

    def _keep_folders(self) -> None:
        """If a folder was lost, so were its checkpoints. Call it only where the run could be resumed from."""
        if self._folders.were_lost(self.callbacks):
            self._save_at_end(always=True)
            self._folders.refuse_if_taken()

    def _finish(self) -> None:
        self._keep_folders()
        self._save_at_end(always=self.progress.stage != "between_epochs")
        self._finish_work()  # after the save, from which the run goes on as if it had not stopped
        logger.info("%s", f"Training has finished at step {self.global_step}. {self._stop_reason or ''}".strip())

    def _finish_on_signal(self) -> None:
        logger.warning("Stopping at step %d on %s.", self.global_step, self.stop_signals.name)
        self._folders.were_lost(self.callbacks)
        if not self._save_at_end(always=True):
            logger.warning("Nothing was saved, as the run has no ModelSaver.")

    def _start(self, saved: Any) -> None:
        self._clock.restart()
        self._call_all("before_train")
        if saved:  # restored after each `before` hook, so that neither can wipe the state
            self._restore(saved)
            if self.progress.stage != "between_epochs":
                self._call_all("before_epoch")
                self._restore(saved)
            saved.release()
        self.resuming = False

    def _restore(self, saved: Any) -> None:
        self._put_off = []
        saved.restore(self)
        self._catch_up()

    def _after_train(self) -> None:
        for callback in self.callbacks:
            try:
                callback.after_train()
            except Exception:
                logger.exception("%s failed after training.", callback)

    def stop(self, reason: str = "") -> None:
        """End training normally, once the triggers that are under way have run. Any thread may call it."""
        self._stop_reason = reason or "A callback asked for it."

    def fail(self, message: str) -> bool:
        """End the run with a TowerError, from any thread. False if it is too late for that."""
        return False

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    def check_in(self) -> None:
        """Raises if the run must end. Called wherever the run could be resumed from."""
        self.stop_signals.check()

    def broadcast(self) -> None:
        """Carry every change made to the model over to all towers."""

    def _end_steps(self) -> None:
        """Runs after an epoch's last step, before its callbacks."""

    def _after_step(self) -> None:
        """Runs after `run_step`, before any callback."""

    def _finish_work(self) -> None:
        """Runs when training ends without a failure or a signal, to bring all the towers' work into the model."""

    def _save_at_end(self, always: bool) -> bool:
        """Returns whether there is anything to save with."""
        return False

    def _settle(self) -> None:
        """Runs when the loop ends for any reason, before `after_train`."""
