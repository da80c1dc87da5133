"""Finding a call of `view` that a trial step did not make. In channels_last it could fail at a later step."""

import collections
import contextlib
import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module
from torch.overrides import TorchFunctionMode

from towerflow.channels_last import rollback
from towerflow.utils import bytecode

_VIEWS = ("view", "view_as")
_HOLDERS = {types.CellType: "cell_contents", types.MethodType: "__func__", functools.partial: "func"}
_MOST_ITEMS = 200  # a longer container is data


class ViewCalls(TorchFunctionMode):
    """A mode that records from where `view` is called."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[tuple[types.CodeType, int | None], set[int]] = collections.defaultdict(set)  # by line

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _VIEWS:
            caller = sys._getframe(1)
            while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # of other modes
                caller = caller.f_back
            self._made[caller.f_code, caller.f_lineno].add(caller.f_lasti)
        return function(*args, **(kwargs or {}))

    def first_unreached(self, model: Module) -> str | None:
        """Return the function and line of a `view` that `forward` could call but has not, or None."""
        for code in _code_of_forward(model):
            for line, count in collections.Counter(_lines_of_views(code)).items():
                if len(self._made[code, line]) < count:
                    return f"{code.co_name}, line {line}"
        return None


def _code_of_forward(model: Module) -> Iterator[types.CodeType]:
    """Yield the code of every `forward`, of the functions that the model holds, and of what those name in turn.

    Methods that serve other purposes, such as generating text, are left out.
    """
    by_name = collections.defaultdict(list)
    for function in rollback.functions_reached_from(model):
        by_name[function.__name__].append(function)
    waiting = [*by_name.pop("forward", ()), *by_name.pop("__call__", ())]
    waiting += [function for module in model.modules() for function in _functions_in(vars(module))]
    seen = set()
    while waiting:
        function = waiting.pop()
        if function not in seen and not rollback.is_library(function.__module__ or ""):
            seen.add(function)
            yield from bytecode.code_within(function.__code__)
            waiting += _functions_in(function.__closure__)
            for name in bytecode.names_in(function.__code__):
                waiting += [*by_name.pop(name, ()), *_functions_in(function.__globals__.get(name))]


def _functions_in(value: Any, depth: int = 3) -> Iterator[types.FunctionType]:
    """Yield `value` if it is a function, or else those in a container, a closure's cell, a method or a partial."""
    parts: Iterable[Any] = ()
    if type(value) is types.FunctionType:
        yield value
    elif type(value) in (dict, list, tuple):
        parts = value.values() if type(value) is dict else value
    elif attribute := _HOLDERS.get(type(value)):
        with contextlib.suppress(ValueError):  # an empty cell
            parts = [getattr(value, attribute)]
    for part in itertools.islice(parts, _MOST_ITEMS if depth else 0):
        yield from _functions_in(part, depth - 1)


def _lines_of_views(code: types.CodeType) -> Iterator[int | None]:
    """Yield the line of each call of `view`, but for those that follow `contiguous()`, which cannot fail."""
    if not set(_VIEWS).isdisjoint(code.co_names):
        starts, line, previous = dict(dis.findlinestarts(code)), None, None
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset, line)
            if instruction.opname.startswith("LOAD_"):
                if instruction.opcode in dis.hasname and instruction.argval in _VIEWS and previous != "contiguous":
                    yield line
                previous = instruction.argval
