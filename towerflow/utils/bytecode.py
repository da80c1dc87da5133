"""Reading the names that a function's compiled code uses."""

import sys
import types
from collections.abc import Iterator


def is_library(module: str) -> bool:
    """Return whether the named module belongs to towerflow, torch, NumPy or the standard library."""
    package = module.partition(".")[0]
    return package in ("towerflow", "torch", "numpy") or package in sys.stdlib_module_names


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code`, and then the code of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that `code` names, in its comprehensions and inner functions too."""
    return [name for each in code_within(code) for name in each.co_names]
