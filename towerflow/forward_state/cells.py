"""The places in which state can change. Each remembers its *baseline*, the value that it had when last accepted."""

import functools
import pickle
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from towerflow.forward_state import data_uses, values
from towerflow.torch_utils import private_torch, tensors
from towerflow.utils import checks, notices

# The keys that lead to a cell. The last is None for one whose object changes in place.
Path = tuple[Any, ...]
OUTSIDE = "$"  # begins the path of a module that the model's code reaches, but that is no part of it
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_KEPT_ON_HOST_BYTES = 1 << 24


def describe(path: Path) -> str:
    """Return a cell's name for a message."""
    return ".".join(str(key) for key in path if key not in (None, "")).removeprefix(OUTSIDE)


def is_hook_table(path: Path) -> bool:
    """Return whether the cell holds a module's hooks."""
    return path[-1] is None and path[-2] in HOOK_TABLES


def is_hook_flag(name: Any, value: Any) -> bool:
    """Return whether an attribute seems to say that hooks were registered, and so must go wherever they cannot."""
    return value is True and "hook" in str(name).lower()


def warn_of_late_find(names: Iterable[str]) -> None:
    """Warn of writes that only a comparison after the steps has shown."""
    notices.warn_once(
        f"{checks.abridge(sorted(names))} changed during the last steps, by a write that leaves no trace, as one "
        "through NumPy or `.data` may. If forward made it, the towers on a device have shared the value until now. "
        "Keep it in a tensor, and write to that itself under torch.no_grad()."
    )


class Cell:
    """One such place. `live` is the object that is there now."""

    path: Path
    live: Any

    def read(self) -> Any:
        """Return the value, in a form that `write` takes, and that outlasts a `reset`."""
        raise NotImplementedError

    def write(self, value: Any) -> None:
        """Put a value in the place."""
        raise NotImplementedError

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether it may differ from the baseline. Some changes show only if it looks `closely`."""
        raise NotImplementedError

    def reset(self) -> None:
        """Put the baseline back."""
        raise NotImplementedError

    def accept(self) -> None:
        """Make the value that is there the baseline."""
        raise NotImplementedError


class Attribute(Cell):
    """One name in an object's namespace, of which `baseline` is a shallow copy. `...` stands for an absent one."""

    def __init__(self, path: Path, namespace: dict[Any, Any], baseline: dict[Any, Any]) -> None:
        self.path, self.namespace, self._baseline = path, namespace, baseline

    @property
    def live(self) -> Any:  # type: ignore[override]
        return self.namespace.get(self.path[-1], ...)

    def read(self) -> Any:
        return self.live

    def _set(self, namespace: dict[Any, Any], value: Any) -> None:
        if value is ...:
            namespace.pop(self.path[-1], None)
        else:
            namespace[self.path[-1]] = value

    def write(self, value: Any) -> None:
        self._set(self.namespace, value)

    def reset(self) -> None:
        self.write(self._baseline.get(self.path[-1], ...))

    def accept(self) -> None:
        self._set(self._baseline, self.live)

    def has_changed(self, closely: bool = False) -> bool:
        return self.live is not self._baseline.get(self.path[-1], ...)


class Contents(Cell):
    """A container's items. The container itself stays, as a hook's closure may hold it."""

    def __init__(self, path: Path, container: Any) -> None:
        self.path, self.live = path, container
        self.baseline: Any = next(base for base in values.CONTAINERS if isinstance(container, base))()
        self.accept()

    def read(self) -> Any:
        return values.contents(self.live)

    def write(self, value: Any) -> None:
        values.fill(self.live, value)

    def reset(self) -> None:
        self.write(values.contents(self.baseline))

    def accept(self) -> None:
        values.fill(self.baseline, self.read())

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether any item is another object than it was."""
        if len(self.live) != len(self.baseline):
            return True
        if isinstance(self.live, set):
            return self.live != self.baseline
        if isinstance(self.live, dict):
            pairs = zip(self.read(), self.baseline.items(), strict=True)
            return any(key is not old_key or item is not old for (key, item), (old_key, old) in pairs)
        return any(item is not old for item, old in zip(self.live, self.baseline, strict=True))


class Length(Cell):
    """A container that is too long to keep a copy of, and so cannot be reset."""

    def __init__(self, path: Path, container: Any) -> None:
        self.path, self.live, self._length = path, container, len(container)

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether it has grown or shrunk."""
        return len(self.live) != self._length


class Slots(Cell):
    """The attributes of an object that has `__slots__`."""

    def __init__(self, path: Path, holder: Any) -> None:
        self.path, self.live = path, holder
        self.accept()

    def read(self) -> Any:
        return values.fields(self.live)

    def write(self, value: Any) -> None:
        values.set_fields(self.live, value)

    def reset(self) -> None:
        self.write(self._baseline)

    def accept(self) -> None:
        self._baseline = self.read()

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether any attribute is another object than it was."""
        now = self.read()
        return now.keys() != self._baseline.keys() or any(now[name] is not old for name, old in self._baseline.items())


class Opaque(Cell):
    """An array's elements or a generator's state, whose changes show only in a comparison."""

    def __init__(self, path: Path, holder: Any, is_cheap: bool) -> None:
        self.path, self.live, self._is_array, self._is_cheap = path, holder, isinstance(holder, np.ndarray), is_cheap
        self.accept()

    def read(self) -> Any:
        return self.live.copy() if self._is_array else values.generator_state(self.live)

    def write(self, value: Any) -> None:
        setter: Callable[[Any, Any], None] = np.copyto if self._is_array else values.set_generator_state
        setter(self.live, value)

    def reset(self) -> None:
        self.write(self._baseline)

    def accept(self) -> None:
        self._baseline = self.read()

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether it differs from the baseline. Unless that `is_cheap` to tell, it is only told `closely`."""
        if not self._is_array:
            return pickle.dumps(self.read()) != pickle.dumps(self._baseline)
        return (closely or self._is_cheap) and self.live.tobytes() != self._baseline.tobytes()


class Versioned(Cell):
    """A tensor that is too large to keep a copy of, and so cannot be reset."""

    def __init__(self, path: Path, tensor: torch.Tensor) -> None:
        self.path, self.live, self._version = path, tensor, private_torch.version_of(tensor)

    def read(self) -> Any:
        return self.live.detach()

    def write(self, value: Any) -> None:
        tensors.write(self.live, value)

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether autograd has seen a write."""
        return private_torch.version_of(self.live) != self._version


class Elements(Cell):
    """A strided tensor's values. If it `may_move`, and nothing has a view of it, they are swapped with their memory.

    Its version goes along with the values, or one tower's write would make another's backward refuse the tensor.
    """

    def __init__(self, path: Path, tensor: torch.Tensor, may_move: bool = True, is_cheap: bool = False) -> None:
        self.path, self.live, self._is_cheap = path, tensor, is_cheap
        self._moves: bool | None = None if may_move else False  # None until it has been tried
        self._home: torch.Tensor | None = None  # memory with the baseline in it, while a written value has the tensor
        if isinstance(tensor, torch.nn.Parameter):
            self._listener = functools.partial(setattr, weakref.proxy(self), "was_touched", True)
            data_uses.listen(tensor, self._listener)
        self.accept()

    def read(self) -> Any:
        value = self.live.data if self._moves else self.live.data.clone()
        value._version_as_read = private_torch.version_of(self.live)
        return value

    def write(self, value: Any) -> None:
        tensor, own = self.live, value.to(self.live.device)
        if self._moves or (own.shape, own.dtype) != (tensor.shape, tensor.dtype):
            self._home = tensor.data if self._home is None else self._home
            tensor.data = own
        else:
            tensors.write(tensor.data, own)
        private_torch.set_version(tensor, getattr(value, "_version_as_read", self._version))
        self.was_touched = True

    def reset(self) -> None:
        tensor = self.live
        if self._home is not None:
            tensor.data, self._home = self._home, None
        elif self._moves or (tensor.data_ptr(), tensor.shape) != self._place:  # its new memory may be another's
            tensor.data = self._baseline.to(tensor.device, copy=True)
        else:
            tensors.write(tensor.data, self._baseline)
            if self._moves is None:
                self._moves = tensors.is_dense(tensor) and tensors.relocate(tensor, tensor.data.clone())
        private_torch.set_version(tensor, self._version)
        self._note_place()

    def accept(self) -> None:
        tensor = self.live
        stays = not self.path or tensor.nbytes < _KEPT_ON_HOST_BYTES
        self._baseline = tensor.detach().to(tensor.device if stays else "cpu", copy=True)
        self._home, self._version = None, private_torch.version_of(tensor)
        self._note_place()

    def _note_place(self) -> None:
        self._place, self.was_touched = (self.live.data_ptr(), self.live.shape), False

    def has_changed(self, closely: bool = False) -> bool:
        """Return whether it may differ from the baseline. A write through `.data` may show only `closely`."""
        if self.was_touched or private_torch.version_of(self.live) != self._version:
            return True
        if self.live.data_ptr() != self._place[0]:  # compiled code assigns to `.data` unheard
            return True
        return (closely or self._is_cheap) and self.differs()

    def differs(self) -> bool:
        """Return whether it does differ from the baseline."""
        return not tensors.same_values(self._baseline, self.live.detach())
