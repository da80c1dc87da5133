"""The base class of callbacks, and helpers for looking through a list of them."""

import collections
import contextlib
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from towerflow.utils import logger

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


class RunContext(NamedTuple):
    """What `_before_run` and `_after_run` are told of a step: the trainer that runs it."""

    trainer: "TowerTrainer"


class RunValues(NamedTuple):
    """What `_after_run` gets. `results` has the values that `_before_run` named, in the same order."""

    results: Any

    @classmethod
    def of(cls, names: str | Sequence[str] | None, fetched: dict[str, Any]) -> "RunValues":
        """Return the values for the `names` that one callback asked for, out of all that the step `fetched`."""
        if names is None:
            return _NOTHING
        if not fetched and names:
            raise RuntimeError(f"A callback asks for {names!r}, but run_step() did not call minimize().")
        return cls(fetched[names] if isinstance(names, str) else [fetched[name] for name in names])


_NOTHING = RunValues(None)


class Ending(NamedTuple):
    """How a run has ended."""

    signal: str | None  # the name of the one that interrupted it
    failure: type[BaseException] | None
    is_complete: bool  # whether it got to the end of its last epoch


class InRun:
    """What callbacks and inferencers know of the run, from its set-up on."""

    trainer: "TowerTrainer"

    @property
    def epoch_num(self) -> int:
        """Return the number of the current epoch, counted from 1."""
        return self.trainer.epoch_num

    @property
    def global_step(self) -> int:
        """Return the number of steps that the run has finished."""
        return self.trainer.global_step

    @property
    def local_step(self) -> int:
        """Return the index of the current step in its epoch, counted from 0."""
        return self.trainer.local_step


class Callback(InRun):
    """Override the hooks whose names start with an underscore. They run only in the chief, in this order:

        _setup_graph, _before_train
        for each epoch:
            _before_epoch
            for each step: _before_run, (the step), _after_run, _trigger_step
            _after_epoch, _trigger_epoch (which by default calls _trigger)
        _after_train

    There is no `__init__` to call.
    """

    _hook_names: tuple[str, ...] = (
        *("_setup_graph", "_before_train", "_before_epoch", "_before_run", "_after_run"),
        *("_trigger_step", "_after_epoch", "_trigger_epoch", "_trigger", "_after_train"),
        *("state_dict", "load_state_dict"),
    )
    _chief_only = True
    _needs_towers = False
    _changes_model_at_start = False
    _wants_last_step = False  # whether a PeriodicTrigger also triggers it at `max_steps`
    _trigger_is_quick = False  # see `works_on_trigger`
    # Keys of `state_dict()` whose lists, or lines of text, grow with the run. Training must not depend on their start.
    _growing_state: tuple[str, ...] = ()

    @property
    def chief_only(self) -> bool:
        """Return the flag of `set_chief_only`, which has no effect."""
        return self._chief_only

    @chief_only.setter
    def chief_only(self, value: bool) -> None:
        """Set the flag, as `set_chief_only` does."""
        self._chief_only = value

    def set_chief_only(self, v: bool = True) -> "Callback":
        """Set Tensorpack's flag and return this callback. It has no effect, as the one chief runs every callback."""
        self._chief_only = v
        return self

    def setup_graph(self, trainer: "TowerTrainer") -> None:
        """Attach this callback to `trainer`, and call `_setup_graph`."""
        self.trainer = trainer
        if _overrides(self, "state_dict") and not _overrides(self, "load_state_dict"):
            raise TypeError(
                f"{self} has state_dict() but no load_state_dict(state). Add it, or resuming would lose the state."
            )
        end_run_if_it_fails(self, trainer)
        self._setup_graph()

    def _log_folder(self) -> Path:
        if (folder := logger.get_logger_dir()) is None:
            raise ValueError(f"{self} needs a log folder. Call logger.set_logger_dir(path) first.")
        return Path(folder)

    def before_train(self) -> None:
        """Call the hook `_before_train`."""
        self._before_train()

    def before_epoch(self) -> None:
        """Call the hook `_before_epoch`."""
        self._before_epoch()

    def before_run(self, ctx: RunContext) -> Any:
        """Call the hook `_before_run`, and return the names that it asks for."""
        return self._before_run(ctx)

    def after_run(self, ctx: RunContext, values: RunValues) -> None:
        """Call the hook `_after_run` with the fetched `values`."""
        self._after_run(ctx, values)

    def trigger_step(self) -> None:
        """Call the hook `_trigger_step`."""
        self._trigger_step()

    def after_epoch(self) -> None:
        """Call the hook `_after_epoch`."""
        self._after_epoch()

    def trigger_epoch(self) -> None:
        """Call the hook `_trigger_epoch`."""
        self._trigger_epoch()

    def trigger(self) -> None:
        """Call the hook `_trigger`."""
        self._trigger()

    def after_train(self) -> None:
        """Call the hook `_after_train`."""
        self._after_train()

    def _setup_graph(self) -> None:
        """Prepare for a launch. `self.trainer` is set by now."""

    def _before_train(self) -> None:
        """Act once before the first step of a launch, whether it is new or resumes."""

    def _before_epoch(self) -> None:
        """Act before an epoch's first step."""

    def _before_run(self, ctx: RunContext) -> Any:
        """Act before a step, and optionally return the names of inputs and outputs for `_after_run` to get."""

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        """Act right after a step. `values.results` has what `_before_run` named."""

    def _trigger_step(self) -> None:
        """Act after a step, once every callback's `_after_run` has run."""

    def _after_epoch(self) -> None:
        """Act after an epoch's last step, before any callback's trigger."""

    def _trigger_epoch(self) -> None:
        self.trigger()

    def _trigger(self) -> None:
        """Do the callback's main action: after each epoch, or whenever a PeriodicTrigger says."""

    def _after_train(self) -> None:
        """Clean up when the launch ends, even if it has failed."""

    def state_dict(self) -> Any:
        """Return what goes into checkpoints: tensors, arrays, numbers, strings, and containers of them."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        """Restore `state`, which `state_dict` returned, when a run resumes."""

    def works_on_trigger(self) -> bool:
        """Return whether this epoch's trigger may take long or fail, so that a later ModelSaver saves first too."""
        return not self._trigger_is_quick and (_overrides(self, "_trigger") or _overrides(self, "_trigger_epoch"))

    def __str__(self) -> str:
        return type(self).__name__


class SavesAttributes(Callback):
    """A callback whose state is some of its attributes: `self._x` goes under the key "x" for each name in `_saved`."""

    _saved: tuple[str, ...] = ()

    def state_dict(self) -> Any:
        """Return the attributes that `_saved` names."""
        return {name: getattr(self, f"_{name}") for name in self._saved}

    def load_state_dict(self, state: Any) -> None:
        """Restore the attributes that `_saved` names. A subclass may have left some out of `state`."""
        for name in state.keys() & self._saved:
            setattr(self, f"_{name}", state[name])


class ProxyCallback(Callback):
    """A callback that passes every hook on to the callback `cb`."""

    def __init__(self, cb: Callback) -> None:
        if not isinstance(cb, Callback):
            raise TypeError(f"{type(self).__name__} wraps an instance of a Callback, not {cb!r}.")
        self.cb = cb

    def _setup_graph(self) -> None:
        self.cb.setup_graph(self.trainer)

    def _before_train(self) -> None:
        self.cb.before_train()

    def _before_epoch(self) -> None:
        self.cb.before_epoch()

    def _before_run(self, ctx: RunContext) -> Any:
        return self.cb.before_run(ctx)

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        self.cb.after_run(ctx, values)

    def _trigger_step(self) -> None:
        self.cb.trigger_step()

    def _after_epoch(self) -> None:
        self.cb.after_epoch()

    def _trigger_epoch(self) -> None:
        self.cb.trigger_epoch()

    def _trigger(self) -> None:
        self.cb.trigger()

    def _after_train(self) -> None:
        self.cb.after_train()

    def state_dict(self) -> Any:
        """Return the wrapped callback's state."""
        return self.cb.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Restore the wrapped callback's state."""
        self.cb.load_state_dict(state)

    def works_on_trigger(self) -> bool:
        """Return whether the wrapped callback's trigger may take long or fail."""
        return self.cb.works_on_trigger()

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.cb})"


def end_run_if_it_fails(thread: Any, trainer: "TowerTrainer") -> None:
    """Make an error in an unstarted `thread` end the run, which could otherwise wait forever on its queue."""
    if not isinstance(thread, threading.Thread) or not hasattr(thread, "_started") or thread.ident is not None:
        return
    name = thread.name if type(thread) is threading.Thread else type(thread).__name__

    def run() -> None:
        try:
            type(thread).run(thread)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not error.code:
                return
            if not trainer.fail(f"The thread {name} failed:\n{traceback.format_exc()}"):
                raise

    thread.run = run  # type: ignore[method-assign]


def note_first_names(holder: Any) -> None:
    """Record which attributes `holder` has before its first launch. Only those go along to a cluster."""
    vars(holder).setdefault("_first_names", frozenset(vars(holder)))


@contextlib.contextmanager
def as_before_any_launch(holders: list[Any]) -> Iterator[None]:
    """Inside the block, these objects have only the attributes that `note_first_names` found."""
    states = [vars(holder) for holder in holders]
    added = [{key: own.pop(key) for key in own.keys() - own.get("_first_names", own)} for own in states]
    try:
        yield
    finally:
        for own, values in zip(states, added, strict=True):
            own.update(values)


def may_change_model_at_start(callback: Callback) -> bool:
    """Return whether its `before` hooks or its `load_state_dict` could touch the model, as any user's might."""
    names = ("before_train", "_before_train", "before_epoch", "_before_epoch", "load_state_dict")
    hooks = (getattr(layer, name) for layer in layers(callback) for name in names)
    is_built_in = all(str(getattr(hook, "__module__", "")).startswith("towerflow.") for hook in hooks)
    return not is_built_in or innermost(callback)._changes_model_at_start


def is_off_schedule(callback: Callback) -> bool:
    """Return whether the trigger under way comes only because the run has reached `max_steps`.

    Schedules then stand still, so that a run that is given more steps later equals one that always had them.
    """
    return callback.trainer.progress.is_cut or callback.trainer.train_loop.is_in_extra_trigger


def acts_after_epochs(callback: Callback) -> bool:
    """Return whether the callback defines any of the hooks that follow an epoch's last step."""
    return any(_overrides(innermost(callback), name) for name in ("_after_epoch", "_trigger_epoch", "_trigger"))


def wants_last_step(callback: Callback) -> bool:
    """Return whether the callback should be triggered at `max_steps`, whatever its period."""
    return innermost(callback)._wants_last_step


def needs_towers(callback: Callback) -> bool:
    """Return whether the callback works only with a `TowerTrainer`."""
    return innermost(callback)._needs_towers


def growing_state(callback: Callback) -> tuple[str, ...]:
    """Return the keys of the callback's state that grow with the run."""
    return innermost(callback)._growing_state


def has_built_in_triggers(callback: Callback) -> bool:
    """Return whether the callback's class overrides none of towerflow's trigger hooks."""
    hooks = (getattr(type(callback), name) for name in ("_trigger", "_trigger_epoch", "_trigger_step"))
    return all(hook.__module__.startswith("towerflow.") for hook in hooks)


def is_unscheduled(callback: Callback) -> bool:
    """Return whether neither a wrapper nor a subclass limits when the callback may act."""
    return any(listed is callback for listed in callback.trainer.callbacks) and has_built_in_triggers(callback)


def layers(callback: Callback) -> list[Callback]:
    """Return the callback and each one that it wraps, from the outside in."""
    return [callback, *layers(callback.cb)] if isinstance(callback, ProxyCallback) else [callback]


def innermost(callback: Callback) -> Callback:
    """Return the callback inside all of its wrappers."""
    return layers(callback)[-1]


def keys_for(callbacks: Sequence[Callback]) -> list[str]:
    """Return a checkpoint key for each callback, which survives adding or removing callbacks of other classes."""
    seen: collections.Counter[str] = collections.Counter()
    keys = []
    for callback in callbacks:
        name = type(innermost(callback)).__name__
        seen[name] += 1
        keys.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return keys


def step_hooks(keys: Sequence[str], callbacks: Sequence[Callback]) -> dict[str, list[tuple[str, Any]]]:
    """Return, for each hook around a step, the keys and methods of the callbacks that define it."""
    hooks: dict[str, list[tuple[str, Any]]] = {"before_run": [], "after_run": [], "trigger_step": []}
    for name, defined in hooks.items():
        for key, callback in zip(keys, callbacks, strict=True):
            if own := next((each for each in (name, f"_{name}") if _overrides(callback, each)), None):
                defined.append((key, getattr(callback, own)))
    return hooks


def _overrides(callback: Callback, name: str) -> bool:
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
