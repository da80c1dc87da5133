"""Running code around the import of chosen modules, before the importer sees them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """The body of each watched module runs inside `around(name)`, once."""

    def __init__(self, around: Callable[[str], AbstractContextManager[None]]) -> None:
        self.around = around
        self.names: set[str] = set()

    def watch(self, name: str) -> None:
        """Watch for the import of the module `name`."""
        self.names.add(name)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec that another finder has for `name`, with its loader wrapped, or None if it is not watched."""
        for finder in sys.meta_path if name in self.names else ():
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(name, spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's real `loader` until the module has run."""

    def __init__(self, name: str, loader: Any, watcher: ImportWatcher) -> None:
        self._name, self._loader, self._watcher = name, loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Run the body of `module` inside the watcher's context."""
        if module.__spec__ and module.__spec__.loader is self:  # the module is left with its real loader
            module.__spec__.loader = module.__loader__ = self._loader
        with self._watcher.around(self._name):
            self._loader.exec_module(module)
        self._watcher.names.discard(self._name)
