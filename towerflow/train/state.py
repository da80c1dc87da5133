"""A run's whole state. Each component saves and loads its own part, at its own place in the checkpoint."""

import contextlib
import functools
import operator
from typing import Any, Protocol

from towerflow.callbacks.base import innermost
from towerflow.callbacks.ema import WeightEMA
from towerflow.checkpoint import encoding
from towerflow.checkpoint.file import FORMAT_VERSION

# These sections may hold types that `torch.load` refuses, so `encoding` wraps them. Errors name them in these words.
_SECTIONS = {"run": "The run's state", "data": "The dataflow's state", "trainer": "The trainer's state"}


class Stateful(Protocol):
    """A component with state."""

    def state_dict(self) -> Any:
        """Return the state."""

    def load_state_dict(self, state: Any) -> None:
        """Go on from the state."""


class RunState:
    """The components of a run, in the order in which they are restored."""

    def __init__(self) -> None:
        self._components: list[tuple[Stateful, tuple[str, ...], bool]] = []

    def register(self, component: Stateful, *path: str, restore: bool = True) -> None:
        """Keep a component's state at a path of two keys, such as `checkpoint["run"]["history"]`.

        With one key or none, the component shares that dict: its state's keys are added, and it is given all to load.
        """
        self._components.append((component, path, restore))

    def save(self) -> dict[str, Any]:
        """Return a checkpoint, which is a copy that shares nothing with the run."""
        saved: dict[str, Any] = {"format_version": FORMAT_VERSION, "run": {}, "trainer": {}, "callbacks": {}}
        for component, path, _ in self._components:
            part = component.state_dict()
            for key in reversed(path):
                part = {key: part}
            for key, value in part.items():
                saved[key] = saved[key] | value if key in saved else value
        callbacks = {key: encoding.encode(own, f"{key}.state_dict()") for key, own in saved["callbacks"].items()}
        sections = {key: encoding.encode(saved[key], name) for key, name in _SECTIONS.items()}
        return saved | sections | {"callbacks": callbacks}

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Give each component its part of a checkpoint. One that has no part there, as it is new, is left as it is."""
        saved = checkpoint | {key: encoding.decode(checkpoint[key]) for key in checkpoint.keys() & {"run", "trainer"}}
        for component, path, restore in self._components:
            if restore and (len(path) < 2 or path[1] in saved.get(path[0], ())):
                part = functools.reduce(operator.getitem, path, saved)
                component.load_state_dict(_decode_for(component, part) if path[:1] == ("callbacks",) else part)


def _decode_for(callback: Any, state: Any) -> Any:
    """Callbacks' states are decoded one by one, as each may hold the weights. An average reads its own piecemeal."""
    with encoding.keeping_lazy() if isinstance(innermost(callback), WeightEMA) else contextlib.nullcontext():
        return encoding.decode(state)
