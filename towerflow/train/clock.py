"""Naming the callbacks that take much of an epoch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from towerflow.callbacks.base import Callback
from towerflow.utils import logger

_LEAST_SECONDS, _LEAST_SHARE = 0.5, 0.1
_ALWAYS_SLOW_SECONDS = 60


class CallbackClock:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = {id(callback): callback for callback in callbacks}
        self._seconds = dict.fromkeys(self._callbacks, 0.0)
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()

    def call(self, callback: Callback, hook: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = hook(*arguments)
        self._seconds[id(callback)] += time.perf_counter() - started
        return result

    def report(self) -> None:
        elapsed = time.perf_counter() - self._since
        limit = min(max(_LEAST_SECONDS, _LEAST_SHARE * elapsed), _ALWAYS_SLOW_SECONDS)
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        if slow := [f"{self._callbacks[key]} took {seconds:.1f} s" for key, seconds in ranked if seconds >= limit]:
            logger.info("Slow callbacks, in an epoch of %.1f s: %s.", elapsed, "; ".join(slow))
        self._seconds = dict.fromkeys(self._callbacks, 0.0)
        self.restart()
