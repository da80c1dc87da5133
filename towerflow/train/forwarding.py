"""Attributes of a trainer whose values live in its latest launch."""

import contextlib
import inspect
import operator
from typing import Any


class _Forwarded:
    """Reads and writes the attribute at a dotted path. Where no launch has it, it is an ordinary attribute."""

    def __init__(self, path: str, *default: Any) -> None:
        self.path, self._default = path, default
        holder, _, self._last = path.rpartition(".")
        self._get, self._get_holder = operator.attrgetter(path), operator.attrgetter(holder)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: object, owner: type | None = None) -> Any:
        try:
            return self._get(trainer)
        except AttributeError:
            own = getattr(trainer, "__dict__", {})
        if self._name not in own and not self._default:
            raise AttributeError(f"The trainer has no {self._name} yet. It exists once a launch has set it.")
        return own.get(self._name, *self._default)

    def __set__(self, trainer: object, value: Any) -> None:
        vars(trainer)[self._name] = value
        with contextlib.suppress(AttributeError):
            setattr(self._get_holder(trainer), self._last, value)


def forwarded(path: str) -> Any:
    """Return a class attribute that stands for the trainer's attribute at `path`, such as "_latest_loop.monitors"."""
    return _Forwarded(path)


class _Shown:
    """Only reads the attribute at a dotted path. A user's own attribute of the same name hides it."""

    def __init__(self, path: str) -> None:
        self._get = operator.attrgetter(path)

    def __get__(self, trainer: object, owner: type | None = None) -> Any:
        return self._get(trainer)


def shown(path: str) -> Any:
    """Return a class attribute as `forwarded` does, for a name that users' trainers may already have for their own."""
    return _Shown(path)


def uncover_forwarded(kind: type) -> None:
    """Make a subclass's `max_epoch = 10`, or a dataclass's field, the default. It would hide the launch's value."""
    ours = {name: own for base in kind.__mro__ for name, own in vars(base).items() if isinstance(own, _Forwarded)}
    for name, hidden in ours.items():
        if not inspect.isdatadescriptor(cover := inspect.getattr_static(kind, name)):
            setattr(kind, name, uncovered := _Forwarded(hidden.path, cover))
            uncovered.__set_name__(kind, name)
