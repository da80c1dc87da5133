"""Running a user's code as a trial: afterwards, whatever it changed is as it was."""

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from towerflow.torch_utils import tensors
from towerflow.utils import bytecode, seeding

_MOST_ITEMS = 100_000  # a longer container is data
_MOST_BYTES = 1 << 24  # a larger constant is copied only if something writes to it
_DEEPEST = 8
_ATOMS = {type(None), bool, int, float, str, bytes}


@contextlib.contextmanager
def trial(roots: Iterable[Any], device: torch.device) -> Iterator[TorchFunctionMode]:
    """When the block ends, restore all state that `roots` reach, and the generators. Breakpoints are skipped.

    Frozen weights are not copied. Run the user's code under the mode that this yields, which copies one just
    before it is written to.
    """
    record, tracer, on_breakpoint = _Record(), sys.gettrace(), sys.breakpointhook
    for root in roots:
        record.visit(root, _DEEPEST)
    sys.breakpointhook = lambda *args, **kwargs: None
    sys.settrace(None)
    try:
        gpus = [device] if device.type == "cuda" else []
        with seeding.preserved_globals(), torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
            yield record
    finally:
        record.undo()
        sys.breakpointhook = on_breakpoint
        sys.settrace(tracer)


def functions_reached_from(root: Any) -> list[types.FunctionType]:
    """Return the methods of `root` and of what it holds, and the functions that they name, run or not."""
    record = _Record(copies=False)
    record.visit(root, _DEEPEST)
    return record.functions


class _Record(TorchFunctionMode):
    """A record of objects' state that restores them in place, so that closures and other holders see no change."""

    def __init__(self, copies: bool = True) -> None:
        super().__init__()
        self.functions: list[types.FunctionType] = []
        self._copies = copies
        self._seen: dict[int, Any] = {}
        self._steps: list[Callable[[], Any]] = []
        self._uncopied: dict[int, list[torch.Tensor]] = collections.defaultdict(list)  # by storage

    def undo(self) -> None:
        """Restore every object that was visited, in reverse order."""
        with torch.no_grad():
            while self._steps:
                self._steps.pop()()
        self._seen.clear()
        self._uncopied.clear()

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors.written_by(function, args, kwargs):
            for data in self._uncopied.pop(tensor.untyped_storage().data_ptr(), ()):
                self._steps.append(functools.partial(tensors.write, data, data.clone()))
        return function(*args, **kwargs)

    def visit(self, value: Any, depth: int) -> None:
        """Record the state of `value`, and of what it holds down to `depth` levels."""
        if type(value) in _ATOMS or id(value) in self._seen or depth < 0:
            return
        self._seen[id(value)] = value
        if issubclass(type(value), torch.nn.Module):
            depth = _DEEPEST
        for held in self._keep(value):
            self.visit(held, depth - 1)

    def _keep(self, value: Any) -> Iterable[Any]:
        """Record one object's own state, and return what it holds."""
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._keep_tensor(value) if self._copies else ()
        if issubclass(kind, (dict, list, set, collections.deque, tuple)):
            return [*self._keep_container(value), getattr(value, "__dict__", None)]
        if kind is types.FunctionType:
            return self._keep_function(value)
        if kind is types.MethodType:
            return value.__self__, value.__func__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if kind is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_BYTES:
            self._steps.append(functools.partial(np.copyto, value, value.copy()))
        elif issubclass(kind, (torch.Generator, np.random.RandomState)):
            self._steps.append(functools.partial(value.set_state, value.get_state()))
        elif kind is np.random.Generator:
            self._steps.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif kind is random.Random:
            self._steps.append(functools.partial(value.setstate, value.getstate()))
        elif issubclass(kind, (torch.nn.Module, types.SimpleNamespace)) or not _is_machinery(kind):
            own = (
                base for base in kind.__mro__ if not _is_machinery(base) and not base.__module__.startswith("torch.")
            )
            methods = [member for base in own for member in vars(base).values() if type(member) is types.FunctionType]
            return getattr(value, "__dict__", None), *methods
        return ()

    def _keep_tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        if tensor.is_meta or tensor.is_inference():
            return ()
        if tensor.is_leaf:
            gradient, requires_grad = tensor.grad, tensor.requires_grad
            self._steps.append(lambda: setattr(tensor.requires_grad_(requires_grad), "grad", gradient))
        if not tensors.is_strided(tensor):
            if tensor.requires_grad and tensor.is_leaf:
                self._steps.append(functools.partial(tensors.write, tensor, tensor.detach().clone()))
            return ()
        data = tensor.data
        if tensor.is_leaf:
            self._steps.append(functools.partial(setattr, tensor, "data", data))
        if not tensor.requires_grad and (isinstance(tensor, torch.nn.Parameter) or data.nbytes > _MOST_BYTES):
            self._uncopied[data.untyped_storage().data_ptr()].append(data)
        elif tensor.is_leaf:
            self._steps.append(functools.partial(_put_back, data, data.clone()))
        return (vars(tensor),)

    def _keep_container(self, container: Any) -> list[Any]:
        base: Any = next(b for b in (dict, list, set, collections.deque, tuple) if isinstance(container, b))
        if base.__len__(container) > _MOST_ITEMS:
            return []
        if base is dict and isinstance(container, collections.OrderedDict):
            base = collections.OrderedDict
        is_dict = issubclass(base, dict)

        def contents() -> list[Any]:
            return [part for pair in base.items(container) for part in pair] if is_dict else list(container)

        def put_back() -> None:
            if list(map(id, contents())) != list(map(id, before)):
                base.clear(container)
                if is_dict:
                    for key, item in zip(before[::2], before[1::2], strict=True):
                        base.__setitem__(container, key, item)
                else:
                    (set.update if base is set else base.extend)(container, before)

        before = contents()
        if base is not tuple:
            self._steps.append(put_back)
        return before

    def _keep_function(self, function: types.FunctionType) -> list[Any]:
        """Record and return the variables of the function's closure, and the globals that it names."""
        held: list[Any] = []
        self.functions.append(function)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                held.append(cell.cell_contents)
                self._steps.append(functools.partial(setattr, cell, "cell_contents", held[-1]))
        home = function.__globals__
        if not bytecode.is_library(home.get("__name__", "")):
            named = {name: home[name] for name in bytecode.names_in(function.__code__) if name in home}
            self._steps.append(functools.partial(home.update, named))
            held += named.values()
        return held


def _put_back(data: torch.Tensor, values: torch.Tensor) -> None:
    if not tensors.same_values(data, values):  # it may be memory that cannot be written to
        tensors.write(data, values)


def _is_machinery(kind: type) -> bool:
    """Return whether `kind` is like a queue, a lock or the trainer, which other threads use and no trial restores."""
    package = str(kind.__module__).partition(".")[0]
    return issubclass(kind, (type, types.ModuleType)) or package == "towerflow" or package in sys.stdlib_module_names
