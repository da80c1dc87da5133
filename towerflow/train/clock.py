"""Naming the callbacks that take much of an epoch."""

import time
from collections.abc import Callable
from typing import Any

from towerflow.callbacks.base import Callback
from towerflow.callbacks.trigger import PeriodicCallback, PeriodicTrigger
from towerflow.utils import logger

_LEAST_SECONDS, _LEAST_SHARE = 0.5, 0.1
_ALWAYS_SLOW_SECONDS = 60
_FIX = "PeriodicTrigger or PeriodicCallback runs a callback less often."


class CallbackClock:
    """Times every hook that is called through it."""

    def __init__(self, callbacks: dict[str, Callback]) -> None:
        self._callbacks = callbacks
        self._seconds = dict.fromkeys(self._callbacks, 0.0)
        self._reported_seconds = 0.0
        self._named: set[str] = set()
        self._contexts: dict[str, Callable[[], Any]] = {}  # by callback, what its hooks run inside
        self.restart(0)

    @property
    def total_seconds(self) -> float:
        """The time in all callbacks since the launch."""
        return self._reported_seconds + sum(self._seconds.values())

    def wrap(self, keys: list[str], context: Callable[[], Any]) -> None:
        """Run these callbacks' hooks inside `context()`."""
        self._contexts = dict.fromkeys(keys, context)

    def restart(self, global_step: int) -> None:
        """Begin the span that the next `report` is about."""
        self._since, self._first_step = time.perf_counter(), global_step

    def call(self, key: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Call a hook of the callback with this key, and return its result."""
        started = time.perf_counter()
        if key in self._contexts:
            with self._contexts[key]():
                result = hook(*arguments)
        else:
            result = hook(*arguments)
        self._seconds[key] += time.perf_counter() - started
        return result

    def report(self, global_step: int) -> None:
        """Name each slow callback once. Without steps, as in the rest of a resumed epoch, any would seem slow."""
        elapsed = time.perf_counter() - self._since
        limit = min(max(_LEAST_SECONDS, _LEAST_SHARE * elapsed), _ALWAYS_SLOW_SECONDS)
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        slow = {key: seconds for key, seconds in ranked if seconds >= limit and key not in self._named}
        if slow and global_step > self._first_step:
            self._named.update(slow)
            listed = "; ".join(f"{self._callbacks[key]} took {seconds:.1f} s" for key, seconds in slow.items())
            are_periodic = all(isinstance(self._callbacks[key], (PeriodicTrigger, PeriodicCallback)) for key in slow)
            logger.info(
                "Slow callbacks, in an epoch of %.1f s: %s.%s", elapsed, listed, "" if are_periodic else f" {_FIX}"
            )
        self._reported_seconds = self.total_seconds
        self._seconds = dict.fromkeys(self._callbacks, 0.0)
        self.restart(global_step)
