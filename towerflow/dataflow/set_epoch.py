"""Calling `set_epoch` on samplers, datasets and loaders before each of their passes, as a DDP loop does."""

import contextlib
import inspect
import numbers
import threading
from collections.abc import Iterator
from typing import Any

from towerflow.dataflow.base import DataFlow, set_pass_listener, stages
from towerflow.dataflow.position import EpochNumbers
from towerflow.dataflow.stage import Stage
from towerflow.utils import logger, seeding

# Where loaders, samplers and datasets such as Subset keep the one that they wrap. ConcatDataset has `datasets`.
_WRAPPED = ("source", "ds", "loader", "dataloader", "batch_sampler", "sampler", "dataset")
_NEVER = 2**62
_lock = threading.RLock()  # a thread must not read while another is still in `set_epoch`
_in_thread = threading.local()


class _SetEpoch:
    """Stands in for the `set_epoch` of one object during a launch, to notice if the user's code calls it too."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.epoch: int | None = None  # what towerflow last gave it
        self.is_users = False
        self.users_epoch: int | None = None

    @classmethod
    def of(cls, target: Any) -> "_SetEpoch":
        """Return the stand-in for `target`, after installing it if the object allows that."""
        own = getattr(target, "__dict__", None)
        if own is not None and "set_epoch" not in own and inspect.isfunction(getattr(type(target), "set_epoch", None)):
            own["set_epoch"] = cls(target)
        return target.set_epoch if isinstance(target.set_epoch, cls) else cls(target)

    @property
    def _is_in_place(self) -> bool:
        return getattr(self.target, "__dict__", {}).get("set_epoch") is self

    @property
    def _original(self) -> Any:
        if self._is_in_place:
            return inspect.getattr_static(type(self.target), "set_epoch").__get__(self.target, type(self.target))
        return self.target.set_epoch

    def remove(self) -> None:
        """Give the object its own method back."""
        if self._is_in_place:
            del vars(self.target)["set_epoch"]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        announced = getattr(_in_thread, "epoch", None)
        if announced is None:
            given = [*arguments, *keywords.values()]
            self.is_users = True
            self.users_epoch = int(given[0]) if len(given) == 1 and isinstance(given[0], numbers.Integral) else None
        elif self.is_users:  # a loader is passing towerflow's number on
            return None
        result = self._original(*arguments, **keywords)
        self.epoch = announced
        return result


class Announcer:
    """Calls the `set_epoch` methods that one stage holds. It goes with the stage to other processes."""

    def __init__(self, methods: list[_SetEpoch], seed: int) -> None:
        self.methods, self._seed = methods, seed
        self.first = self.offset = 0

    def announce(self, pass_num: int) -> None:
        """Call each method with the epoch of pass `pass_num`, unless it has that already or the user calls it."""
        epoch = pass_num + self.offset
        with _lock:
            for method in self.methods if pass_num >= self.first else ():
                if method.epoch != epoch and not method.is_users:
                    seeding.seed_globals(seeding.derive(self._seed, "set_epoch", epoch))
                    _in_thread.epoch = epoch
                    try:
                        method(epoch)
                    finally:
                        _in_thread.epoch = None


def set_epoch_targets(flow: DataFlow) -> list[Any]:
    """Return the objects in the pipeline `flow` that have a `set_epoch`."""
    return [target for stage in stages(flow) for target in _receivers_in(stage)]


def _receivers_in(stage: DataFlow) -> list[Any]:
    """Return those of one stage, outermost first, so that none is called both by its wrapper and by us."""
    found, seen, waiting = {}, {id(stage)}, [stage]
    for holder in waiting:
        with contextlib.suppress(Exception):  # a wrapper's `__getattr__` may raise anything
            if callable(method := holder.set_epoch):  # type: ignore[attr-defined]
                target = method.target if isinstance(method, _SetEpoch) else holder
                if inspect.ismethod(method) and method.__name__ == "set_epoch":  # perhaps that of what it wraps
                    target = method.__self__
                found[id(target)] = target
        own = getattr(holder, "__dict__", {})
        listed = own.get("datasets")
        several = listed.values() if isinstance(listed, dict) else listed if isinstance(listed, (list, tuple)) else ()
        for held in (*(own[name] for name in _WRAPPED if name in own), *several):
            if id(held) not in seen and not isinstance(held, (DataFlow, type)):
                seen.add(id(held))
                waiting.append(held)
    return list(found.values())


class EpochSetter:
    """Calls `set_epoch` before each pass of a training flow until `close`, except on objects where the user does."""

    def __init__(self, flow: DataFlow, seed: int, first_epoch: int = 0) -> None:
        self._flow = flow
        self._announcers: list[Announcer] = []
        for stage in stages(flow):
            if targets := _receivers_in(stage):
                self._announcers.append(Announcer([_SetEpoch.of(target) for target in targets], seed))
                set_pass_listener(stage, self._announcers[-1].announce)
        self._methods = [method for announcer in self._announcers for method in announcer.methods]
        self._number_from(0, first_epoch)
        self._calls: list[tuple[int, list[int | None]]] = []  # the user's numbers, from which datapoint on
        self._is_replaying = False

    def __bool__(self) -> bool:
        return bool(self._methods)

    def close(self) -> None:
        """Undo every change to the flow and to the objects that it holds."""
        for stage in stages(self._flow):
            set_pass_listener(stage, None)
        for method in self._methods:
            method.remove()

    @property
    def has_users_calls(self) -> bool:
        """Whether the user's code has called any of the methods."""
        return any(method.is_users for method in self._methods)

    def users_epochs(self) -> list[int | None]:
        """Return the number that the user last gave to each method, or None for one that got none."""
        return [method.users_epoch for method in self._methods]

    def _number_from(self, first: int, offset: int) -> None:
        self._first, self._offset = first, offset
        for announcer in self._announcers:
            announcer.first, announcer.offset = first, offset

    def restart_after(self, passes: int) -> None:
        """Keep the epochs counting up when the flow goes back to its first pass after that many `passes`."""
        self._number_from(0, self._offset + passes)
        self._calls = []

    def before_datapoint(self, number: int) -> None:
        """Record the user's numbers before datapoint `number` or, in a replay, give it the recorded ones."""
        if self._is_replaying:
            self.give(next((epochs for start, epochs in reversed(self._calls) if start <= number), []))
        elif self.has_users_calls and [self.users_epochs()] != [epochs for _, epochs in self._calls[-1:]]:
            self._calls = [*self._calls, (number, self.users_epochs())]

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Return a context in which the user's recorded calls are repeated. It restores the latest numbers."""
        current, self._is_replaying = self.users_epochs(), True
        if self._calls:  # what was read before the user's first call is announced again
            for method, epoch in zip(self._methods, current, strict=True):
                if epoch is not None:
                    method.is_users, method.users_epoch = False, None
        try:
            yield
        finally:
            self._is_replaying = False
            self.give(current)

    def give(self, epochs: list[int | None]) -> None:
        """Call the methods on the user's behalf with `epochs`, which `users_epochs` returned."""
        for method, epoch in zip(self._methods, epochs, strict=False):
            if epoch is not None and epoch != method.users_epoch:
                method(epoch)

    def state_dict(self) -> EpochNumbers:
        """Return the numbers that a resumed run needs."""
        return {"first": self._first, "offset": self._offset, "calls": self._calls, "latest": self.users_epochs()}

    def load_state_dict(self, state: EpochNumbers | None, passes_begun: int) -> None:
        """Take the numbers in `state`. A run without any called nothing, so its `passes_begun` must end that way."""
        if state is not None:
            self._number_from(state["first"], state["offset"])
            self._calls = state["calls"]
            if not self.has_users_calls:
                self.give(state["latest"])
        elif self and passes_begun:
            is_known = all(isinstance(stage, Stage) and stage.keeps_passes for stage in stages(self._flow))
            self._number_from(passes_begun if is_known else _NEVER, 0)
            logger.info(
                "The run that wrote this checkpoint did not call set_epoch, so %s.",
                "it is first called for the next pass" if is_known else "this one does not either",
            )
