"""A callback training engine for PyTorch.

The public names live in `towerflow.api` and load on first use, so that a data process,
or a program that needs only `towerflow.dataflow`, does not pay for importing torch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from towerflow.api import *
else:

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and importlib.util.find_spec(f"towerflow.{name}"):
            return importlib.import_module(f"towerflow.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("towerflow.api")
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module 'towerflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
