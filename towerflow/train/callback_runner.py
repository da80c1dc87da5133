"""Calling the hooks of a launch's callbacks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from towerflow.callbacks.base import Callback, RunContext, RunValues, keys_for, step_hooks
from towerflow.train.clock import CallbackClock
from towerflow.utils import logger

Hook = tuple[str, Callable[..., Any]]  # a callback's key, and one of its methods


class CallbackRunner:
    """The callbacks in their order, each with the key of its state. It also holds back saves that come too early."""

    def __init__(self, callbacks: list[Callback], context: RunContext) -> None:
        self.listed, self.keys, self._context = callbacks, keys_for(callbacks), context
        self.by_key = dict(zip(self.keys, callbacks, strict=True))
        self.clock = CallbackClock(self.by_key)
        self.fetches: list[str] = []  # the names that this step's `before_run` hooks have asked for
        self.fetched: dict[str, Any] = {}
        self._asked: dict[str, str | Sequence[str]] = {}
        self._step_hooks: dict[str, list[Hook]] = {}
        self._deferred: list[Callable[[], None]] | None = None  # None where the run could be resumed from

    def set_up(self, callbacks: Sequence[Callback]) -> None:
        """Hand these callbacks the trainer."""
        for callback in callbacks:
            callback.setup_graph(self._context.trainer)

    def hooks(self, name: str) -> list[Hook]:
        """Return every callback's hook of that name. Around a step, only those that do something are returned."""
        if name in self._step_hooks:
            return self._step_hooks[name]
        return [(key, getattr(callback, name)) for key, callback in self.by_key.items()]

    def call_all(self, name: str, mark_model_changed: Callable[[], None], drop_saves: bool) -> None:
        """Call a `before` hook on every callback. Any of them may change the model."""
        self.defer()
        for key, hook in self.hooks(name):
            mark_model_changed()
            self.clock.call(key, hook)
        mark_model_changed()
        self._step_hooks = step_hooks(self.keys, self.listed)
        self.catch_up(drop=drop_saves)

    def before_step(self) -> None:
        """Call `before_run`, and collect the `fetches`."""
        self._deferred, self.fetches, self.fetched, self._asked = [], [], {}, {}
        for key, hook in self._step_hooks["before_run"]:
            if (names := self.clock.call(key, hook, self._context)) is not None:
                self._asked[key] = names
                self.fetches += [names] if isinstance(names, str) else names

    def after_step(self) -> None:
        """Call `after_run` with what was `fetched`."""
        for key, hook in self._step_hooks["after_run"]:
            self.clock.call(key, hook, self._context, RunValues.of(self._asked.get(key), self.fetched))
        self.catch_up()

    def after_train(self) -> None:
        """Call `after_train` on every callback, even if some fail."""
        for callback in self.listed:
            try:
                callback.after_train()
            except Exception:
                logger.exception("%s failed after training.", callback)

    @property
    def is_deferring(self) -> bool:
        """Whether the run is in a state that it could not be resumed from."""
        return self._deferred is not None

    def when_resumable(self, action: Callable[[], None]) -> None:
        """Run `action` now, or at the next `catch_up` if actions are being deferred."""
        if self._deferred is None:
            action()
        else:
            self._deferred.append(action)

    def defer(self) -> None:
        """Hold back what `when_resumable` is given."""
        self._deferred = []

    def catch_up(self, drop: bool = False) -> None:
        """Stop deferring, and run the actions that were held back, or `drop` them."""
        actions, self._deferred = self._deferred, None
        if actions and not drop:
            for action in actions:
                action()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Defer actions for the length of a block. If it raises, they are dropped."""
        if self.is_deferring:
            yield
            return
        self.defer()
        try:
            yield
        except BaseException:
            self.catch_up(drop=True)
            raise
        self.catch_up()
