"""Puts off importing torch's compiler until something compiles.

torch's optimizers import it only to tell it to keep out of them, and that is half of a short program's time. Tests
marked `fresh_workers` go without this, as do the GPU tests and the test of the wheel.
"""

import contextlib
import importlib
import sys
import types

VARIABLE = "TOWERFLOW_TEST_DEFERS_DYNAMO"
_NAME = "torch._dynamo"


class _Deferred(types.ModuleType):
    """Has the given members, and imports the real module for any other."""

    def __init__(self, name, **members):
        super().__init__(name)
        vars(self).update(members)

    def __getattr__(self, name):
        if name.startswith("__") and name != "__path__":  # a scan of all modules, as `inspect` makes
            raise AttributeError(name)
        if isinstance(sys.modules.get(_NAME), _Deferred):
            del sys.modules[_NAME]
        return getattr(importlib.import_module(self.__name__), name)


def _disable(function=None, *arguments, **keywords):
    return function or _disable


def _do_nothing(*arguments):
    pass


def _no_stance(*arguments, **keywords):
    return contextlib.nullcontext()


def install():
    rules = _Deferred(f"{_NAME}.trace_rules", clear_lru_cache=_do_nothing)  # for `init_process_group`
    members = {"disable": _disable, "graph_break": _do_nothing, "set_stance": _no_stance, "trace_rules": rules}
    sys.modules[_NAME] = _Deferred(_NAME, **members)
