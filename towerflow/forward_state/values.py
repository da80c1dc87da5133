"""Which objects count as a model's own state, and copying and storing them."""

import collections
import copy
import functools
import io
import random
import sys
import types
from typing import Any

import numpy as np
import torch

from towerflow.checkpoint import encoding
from towerflow.errors import CheckpointError
from towerflow.utils import nested
from towerflow.utils.bytecode import is_library

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
CONTAINERS = (dict, list, set, collections.deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONCURRENT = {"_thread", "threading", "queue", "_queue", "socket", "multiprocessing", "concurrent", "logging"}
_TAG = "__tower_state__"


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _slots_of(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member.__name__ for member in members if type(member) is types.MemberDescriptorType]


def has_slots(helper: Any) -> bool:
    """Return whether some of an object's attributes are outside its `__dict__`."""
    return bool(_slots_of(type(helper)))


def fields(helper: Any) -> dict[str, Any]:
    """Return an object's attributes, with those in slots."""
    in_slots = {name: getattr(helper, name) for name in _slots_of(type(helper)) if hasattr(helper, name)}
    return in_slots | (vars(helper) if type(helper).__dictoffset__ else {})


def set_fields(helper: Any, wanted: dict[str, Any]) -> None:
    """Give an object these attributes and no others, even if it is frozen."""
    for name in fields(helper).keys() - wanted.keys():
        object.__delattr__(helper, name)
    slots = _slots_of(type(helper))
    for name, value in wanted.items():
        object.__setattr__(helper, name, value) if name in slots else vars(helper).update({name: value})


@functools.lru_cache(maxsize=1024)
def _is_helper_class(kind: type) -> bool:
    if issubclass(kind, types.SimpleNamespace) or (kind.__module__, kind.__name__) == ("argparse", "Namespace"):
        return True
    bases = (base for base in kind.__mro__ if base.__module__ not in ("abc", "typing") and base is not object)
    return bool(kind.__dictoffset__ or _slots_of(kind)) and not any(is_library(str(base.__module__)) for base in bases)


def is_helper(value: Any) -> bool:
    """Return whether `value` is an object that is nothing but its attributes, unlike a callback or a log's client."""
    kind: type = type(value)
    return _is_helper_class(kind) and not any(
        _package(type(held)) in _CONCURRENT or issubclass(type(held), io.IOBase) for held in fields(value).values()
    )


def copy_state(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Return a deep copy without autograd's history. Modules, parameters and unknown objects are shared."""
    if (kind := type(value)) in ATOMS:
        return value
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if issubclass(kind, torch.Tensor) and not issubclass(kind, torch.nn.Parameter):
        memo[id(value)] = value.detach().clone()
    elif (kind is np.ndarray and value.flags.writeable) or issubclass(kind, GENERATORS):
        memo[id(value)] = copy.deepcopy(value)
    elif issubclass(kind, tuple):
        memo[id(value)] = nested.rebuild(value, [copy_state(item, memo) for item in value])
    elif issubclass(kind, CONTAINERS):
        memo[id(value)] = twin = copy.copy(value)
        if issubclass(kind, dict):
            fill(twin, [(key, copy_state(item, memo)) for key, item in contents(value)])
        else:
            fill(twin, [copy_state(item, memo) for item in value])
    elif is_helper(value):
        memo[id(value)] = twin = copy.copy(value)
        set_fields(twin, {name: copy_state(held, memo) for name, held in fields(value).items()})
    return memo.get(id(value), value)


def _base_of(container: Any) -> Any:
    return next(base for base in (collections.OrderedDict, *CONTAINERS) if isinstance(container, base))


def contents(container: Any) -> list[Any]:
    """Return a dict's pairs, or another container's items."""
    base = _base_of(container)
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def fill(container: Any, items: list[Any]) -> None:
    """Replace a container's `contents`, past any methods of a subclass."""
    base = _base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (set.update if base is set else base.extend)(container, items)


def generator_state(generator: Any) -> Any:
    """Return the state of one of the `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    state = generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    return state.numpy() if isinstance(state, torch.Tensor) else state


def set_generator_state(generator: Any, state: Any) -> None:
    """Put back what `generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(torch.tensor(state) if isinstance(generator, torch.Generator) else state)


def to_stored(value: Any, depth: int = 12) -> Any:
    """Return a copy that `encoding` takes, with tensors' places and objects' classes, or raise a CheckpointError."""
    kind, within = type(value), functools.partial(to_stored, depth=depth - 1)
    if value is ...:
        return {_TAG: "absent"}
    if depth < 0 or issubclass(kind, torch.nn.Parameter):
        raise CheckpointError("It refers to the model, or to itself.")
    if issubclass(kind, torch.Tensor):
        return {_TAG: "tensor", "value": value.detach().to("cpu", copy=True), "on_host": value.is_cpu}
    if kind is torch.device and value.type == "cuda":
        return {_TAG: "card"}
    if hasattr(kind, "_fields") or is_helper(value):
        held = within(list(value) if isinstance(value, tuple) else fields(value))
        return {_TAG: "object", "module": kind.__module__, "name": kind.__qualname__, "value": held}
    if kind in (list, tuple, collections.deque) or issubclass(kind, dict):
        encoding.encode(list(value) if issubclass(kind, dict) else None, "A key")
        return nested.rebuild(value, [within(item) for item in (nested.children(value) or {}).values()])
    encoding.encode(value, "It")
    return copy_state(value)


def from_stored(stored: Any, device: torch.device, from_cpu: bool) -> Any:
    """Return what `to_stored` was given. A run `from_cpu` cannot tell what belongs on the host, so all tensors move."""
    within = functools.partial(from_stored, device=device, from_cpu=from_cpu)
    if not isinstance(stored, dict) or _TAG not in stored:
        items = nested.children(stored)
        return stored if items is None else nested.rebuild(stored, list(map(within, items.values())))
    if stored[_TAG] == "absent":
        return ...
    if stored[_TAG] == "card":  # whichever the tower now has
        return torch.device(device.type)
    if stored[_TAG] == "tensor":
        return stored["value"].to("cpu" if stored["on_host"] and not from_cpu else device)
    kind: Any = sys.modules.get(stored["module"])
    for name in stored["name"].split("."):
        kind = vars(kind).get(name) if kind else None
    if isinstance(kind, type) and issubclass(kind, tuple):
        return tuple.__new__(kind, within(stored["value"]))
    if not isinstance(kind, type) or not _is_helper_class(kind):
        raise CheckpointError(f"There is no class {stored['name']} at the top level of {stored['module']}.")
    result = types.SimpleNamespace.__new__(kind) if issubclass(kind, types.SimpleNamespace) else object.__new__(kind)
    set_fields(result, within(stored["value"]))
    return result
