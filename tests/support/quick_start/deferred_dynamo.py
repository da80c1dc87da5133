"""Puts off importing torch's compiler until something compiles.

torch's optimizers import it only to tell it to keep out of them, and that is half of a short program's time. Tests
marked `fresh_workers` go without this, as do the GPU tests and the test of the wheel.
"""

import importlib
import sys
import types

VARIABLE = "TOWERFLOW_TEST_DEFERS_DYNAMO"
_NAME = "torch._dynamo"


class _Deferred(types.ModuleType):
    def disable(self, function=None, *arguments, **keywords):
        return function or self.disable

    def graph_break(self, *arguments):
        pass

    def __getattr__(self, name):
        if name.startswith("__") and name != "__path__":  # a scan of all modules, as `inspect` makes
            raise AttributeError(name)
        if sys.modules.get(_NAME) is self:
            del sys.modules[_NAME]
        return getattr(importlib.import_module(_NAME), name)


def install():
    sys.modules[_NAME] = _Deferred(_NAME)
