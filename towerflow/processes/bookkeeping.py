"""Telling a module's record of the work that it has done from its settings, by reading its functions' bytecode.

A new interpreter has not done that work. Given a copy of the record, it would skip the work or rely on its results.
"""

import dis
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

from towerflow.utils.bytecode import code_within
from towerflow.utils.nested import is_simple

_ADDS = {"append", "add", "extend", "insert", "setdefault", "update"}
_CONTAINERS = (list, set, dict)


def is_bookkeeping(name: str, value: Any, own: Any, home: Mapping[str, Any], left_behind: set[str]) -> bool:
    """Return whether `name` should stay `own` in this process, although it is `value` in the sender.

    `home` is the namespace of the module, or of the object's class, whose functions may write it.
    `left_behind` names what the sender has beside it and could not send.
    """
    users = [code for code in _codes(home) if name in code.co_names and code.co_name != "__init__"]
    has_grown = type(value) in _CONTAINERS and type(own) is type(value) and len(value) > len(own)
    for code in users:
        reads, assigns, fills = _accesses(code)
        if name in assigns and value is True and any(constant is True for constant in code.co_consts):
            has_results = (assigns | fills) & left_behind
            has_companions = has_results and any(code.co_name in user.co_names for user in users)
            if has_companions or (_tests_first(code, name) and (_calls_anything(code) or len(assigns | fills) > 1)):
                return True  # `if not ready: table = load(); ready = True`, in one function or two
        if name in assigns & reads and value is None and not is_simple(own):
            return True  # this process has made its own on first use
        if name in fills and has_grown and (fills & left_behind or _refuses_repeats(code, name)):
            return True  # `names.append(name); classes[name] = cls`, or a registry that a later import adds to
    return False


def assigns_itself(name: str, home: Mapping[str, Any]) -> bool:
    """Return whether a function in `home`, the namespace of a module or a class, assigns `name`."""
    return any(name in code.co_names and name in _accesses(code)[1] for code in _codes(home))


def set_through_functions(home: Mapping[str, Any]) -> set[str]:
    """Return the variables that the setters in the namespace `home` assign, as `set_backend` does `_backend`."""
    setters = {name: value for name, value in home.items() if name.startswith(("set_", "enable", "disable", "use_"))}
    steps = (step for code in _codes(setters) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "STORE_GLOBAL"}


def _calls_anything(code: types.CodeType) -> bool:
    return any(step.opname.startswith(("CALL", "IMPORT")) for step in dis.get_instructions(code))


def _tests_first(code: types.CodeType, name: str) -> bool:
    return next(step for step in dis.get_instructions(code) if step.argval == name).opname.startswith("LOAD")


def _codes(home: Mapping[str, Any]) -> Iterator[types.CodeType]:
    for value in list(home.values()):
        for _ in range(4):  # through decorators
            if type(value) in (classmethod, staticmethod):
                value = value.__func__
            elif type(value) is types.FunctionType:
                yield from code_within(value.__code__)
                value = vars(value).get("__wrapped__")


def _refuses_repeats(code: types.CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    looks_up = any(one.argval == name and other.opname == "CONTAINS_OP" for one, other in itertools.pairwise(steps))
    return looks_up and any(step.opname == "RAISE_VARARGS" for step in steps)


def _accesses(code: types.CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals and attributes that it reads, that it assigns, and that it adds items to."""
    reads, assigns, fills = set(), set(), set()
    steps = list(dis.get_instructions(code))
    for number, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            assigns.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            reads.add(step.argval)
            following = steps[number + 1 : number + 7]  # enough for a key such as `name.upper()`
            calls_adder = following[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and following[0].argval in _ADDS
            if calls_adder or any(later.opname == "STORE_SUBSCR" for later in following):
                fills.add(step.argval)
    return reads, assigns, fills
