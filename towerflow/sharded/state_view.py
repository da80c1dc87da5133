"""A sharded optimizer's `state` as callbacks and checkpoints see it: whole, lazy, and with fixed entries."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from towerflow.sharded.shards import Key, Sharded, Shards
from towerflow.torch_utils import lazy


def refuse_change(*_: Any, **__: Any) -> NoReturn:
    """Raise the error for a change that would reach only the chief."""
    raise RuntimeError(
        "A sharded optimizer's state is on several devices. Change its moments in place, as with zero_(). For anything "
        "else, edit what trainer.state_dict() returns, and give it to trainer.load_state_dict."
    )


def is_piece(value: Any) -> bool:
    """Return whether a value in a device's state is its piece of a tensor, and not a counter that all have alike."""
    return isinstance(value, torch.Tensor) and value.ndim > 0


class _Counter(lazy.Held):
    """A scalar that can only be read."""

    write = refuse_change


class _Entry(dict[str, Any]):
    """One parameter's state. Copies of it are plain dicts."""

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = refuse_change

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class StateView(Mapping[Any, Any]):
    """The state of the optimizer with this `index`, by the user's `parameters`."""

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = refuse_change

    def __init__(self, shards: Shards, parameters: list[Any], index: int) -> None:
        self._shards, self._parameters, self._index = shards, parameters, index
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}

    def __iter__(self) -> Iterator[Any]:
        state = self._shards.states[self._index] if self._shards.states else {}
        return (self._parameters[n] for n, piece in enumerate(self._shards.weights) if piece in state)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, parameter: object) -> bool:
        return any(parameter is own for own in self)

    def __getitem__(self, parameter: Any) -> dict[str, Any]:
        shards, number = self._shards, self._numbers[id(parameter)]

        def whole(name: str, value: Any) -> Any:
            if not is_piece(value):
                return lazy.Lazy(_Counter(value)) if isinstance(value, torch.Tensor) else value
            return lazy.Lazy(Sharded(shards, Key("state", number, (self._index, name)), parameter.shape, value.dtype))

        own = shards.states[self._index].get(shards.weights[number], {}) if shards.states else {}
        return _Entry({name: whole(name, value) for name, value in own.items()})
