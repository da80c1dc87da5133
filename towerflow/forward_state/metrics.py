"""torchmetrics objects in a model. Each tower updates its own state, and callbacks see all of them merged."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from towerflow.forward_state.cells import Path
from towerflow.forward_state.values import copy_state
from towerflow.forward_state.watch import METRIC_COUNTERS, Stamp
from towerflow.torch_utils.tensors import same_values
from towerflow.utils.patching import patched

State = dict[str, Any]
States = dict[Path, State]
_USES = {"compute", "reset", "update", "forward", "clone", "_defaults", "_update_count"}


def _read(metric: Any) -> State:
    own = vars(metric)
    return {name: own[name] for name in (*own["_defaults"], *METRIC_COUNTERS) if name in own}


def _empty(metric: Any) -> State:
    """Return the state that `reset` leaves."""
    own = vars(metric)
    defaults = {name: default for name, default in own["_defaults"].items() if name in own}  # a wrapper's may not be
    state: State = {n: d.to(own["_device"], copy=True) if torch.is_tensor(d) else [] for n, d in defaults.items()}
    return state | dict.fromkeys(METRIC_COUNTERS) | {"_update_count": 0}


def _is_used(metric: Any, state: State) -> bool:
    """Return whether the state has counted anything. A wrapper does not count its updates."""
    if state["_update_count"]:
        return True
    pairs = ((state[name], empty) for name, empty in _empty(metric).items() if name not in METRIC_COUNTERS)
    return any(len(own) if isinstance(own, list) else not same_values(own, empty) for own, empty in pairs)


def _merge(metric: Any, parts: list[State]) -> State:
    """Combine the states as torchmetrics does those of DDP's ranks."""
    parts = [part for part in parts if _is_used(metric, part)] or parts[:1]
    merged = _empty(metric) | {"_update_count": sum(part["_update_count"] for part in parts)}
    for name, reduce in vars(metric)["_reductions"].items() if parts else ():
        if not (each := [part[name] for part in parts if name in part]):
            continue
        if isinstance(each[0], list):
            merged[name] = [item for items in each for item in items]
        elif len(each) == 1:
            merged[name] = copy_state(each[0])
        elif getattr(reduce, "__name__", "") == "dim_zero_cat":
            merged[name] = reduce(each)
        else:
            merged[name] = reduce(torch.stack(each)) if reduce else torch.stack(each)
    return merged


class Metrics:
    """One device's metrics. Between turns each holds its *view*, which in the chief is the last merged state."""

    def __init__(self, is_chief: bool) -> None:
        self._is_chief = is_chief
        self.found: dict[Path, Any] = {}
        self.by_tower: dict[int, States] = {}  # a tower that has no state of a metric has the empty one
        self.from_validation: list[States] = []
        self._views: States = {}
        self._stamp: Stamp | None = None

    def take_stock(self, found: dict[Path, Any]) -> None:
        """Follow these metrics. What a new one has counted so far becomes the first tower's."""
        new, self.found = found.keys() - self.found.keys(), found
        self._keep_views(new if self._is_chief else set())

    def _keep_views(self, paths: set[Path]) -> None:
        self.forget(paths)
        self.by_tower.setdefault(0, {}).update({path: copy_state(_read(self.found[path])) for path in paths})
        self._stamp = Stamp(self._counted) if self._is_chief and self.found else None

    def _counted(self) -> dict[Any, Any]:
        states = ((path, _read(metric)) for path, metric in self.found.items())
        return {(path, name): own[name] for path, own in states for name in own if name not in METRIC_COUNTERS[1:]}

    def follow_views(self) -> set[Path]:
        """Return the metrics that a callback has changed. The first tower goes on from them, and the rest anew."""
        if paths := {path for path, _ in self._stamp.changed()} if self._stamp else set():
            self._keep_views(paths)
        return paths

    def forget(self, paths: set[Path]) -> None:
        """Empty all towers' states of these metrics."""
        for states in (*self.by_tower.values(), *self.from_validation):
            for path in paths:
                states.pop(path, None)
        self.from_validation = list(filter(None, self.from_validation))

    def swap_in(self, states: States) -> None:
        """Give the metrics these states in place of their views."""
        for path, metric in self.found.items():
            self._views[path] = _read(metric)
            vars(metric).update(states.get(path) or _empty(metric))

    def swap_out(self) -> States:
        """Return the metrics' states, and give them their views again."""
        states = {path: _read(metric) for path, metric in self.found.items()}
        for path, metric in self.found.items():
            vars(metric).update(self._views.pop(path))
        return states

    def values_in_views(self) -> list[Any]:
        """Return the tensors and lists of the views."""
        return list(self._counted().values())

    def used(self, states: States) -> States:
        """Return those of the states that have counted anything."""
        return {path: state for path, state in states.items() if _is_used(self.found[path], state)}

    def show_merged(self, towers: list[States]) -> None:
        """Set each view from all towers' states, and from what validation has counted."""
        for path, metric in self.found.items():
            vars(metric).update(_merge(metric, [own[path] for own in (*towers, *self.from_validation) if path in own]))
        self._keep_views(set())


@contextlib.contextmanager
def before_use(function: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, call `function(metric)` before anything reads or changes a metric's state."""

    def get(metric: Any, name: str) -> Any:
        find = functools.partial(object.__getattribute__, metric)
        if name in _USES or name in find("__dict__").get("_defaults", ()):
            function(metric)
        return find(name)

    with patched(sys.modules["torchmetrics.metric"].Metric, "__getattribute__", get):
        yield
