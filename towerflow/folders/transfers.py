"""Reading and writing single files and folders behind URLs, by way of a temporary local copy."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from towerflow.folders import files, remote
from towerflow.folders.mirror import Mirror
from towerflow.folders.pointer import INDEX, POINTER
from towerflow.folders.stores import Store


class _View(Mirror):
    """Mirrors what one URL names, as `path`. Unless it is `whole`, only the files that describe it are fetched."""

    def __init__(self, url: str, whole: bool = False) -> None:
        store = Store(url)
        self._temporary, self._is_whole = tempfile.TemporaryDirectory(prefix="towerflow-"), whole
        super().__init__(store, Path(self._temporary.name).resolve())
        is_web = bool(store.protocols & {"http", "https"})
        self._parent, name = posixpath.split(store.path.partition("?")[0] if is_web else store.path.rstrip("/"))
        self._entry, self._paths = name or "root", dict[str, str]()
        self.path = self.folder / self._entry
        self.shown_as = files.redact(url).partition("?")[0].rstrip("/").rpartition("/")[0]
        self._target = store.path
        if name in (POINTER, INDEX) and not is_web:  # it means nothing without its neighbours
            self._target, (self._parent, self._entry) = self._parent, posixpath.split(self._parent)
            self.path, self.shown_as = self.folder / self._entry / name, self.shown_as.rpartition("/")[0]
        remote.register(self)
        self.pull()

    def _list_remote(self) -> dict[str, dict[str, Any]]:
        for suffix in ("", ".pt"):
            with contextlib.suppress(FileNotFoundError):
                if (info := self.store.info(self._target + suffix))["type"] != "directory":
                    self._paths[self._entry + suffix] = self._target + suffix
                    return {self._entry + suffix: info}
                inside = self.store.files_under(self._target + suffix, None if self._is_whole else 2)
                return {f"{self._entry}{suffix}/{name}": info for name, info in inside.items()}
        return {}

    def _remote_path(self, name: str) -> str:
        return self._paths.get(name) or posixpath.join(self._parent, name)

    def _is_lazy(self, name: str, listed: Container[str]) -> bool:
        is_description = name.endswith((".json", "launches.jsonl", f"/{POINTER}")) and name.count("/") == 1
        return not self._is_whole and not is_description

    def _confirm_empty(self) -> None:
        """Nothing is lost with a view, and its store may be read-only."""

    def deliver(self) -> None:
        """Make the store have what the local copy has."""
        for name in [name for name in self._there if not (self.folder / name).exists()]:
            self.discard(self.folder / name)
        self.push()


def _as_given(name: str | os.PathLike[str]) -> Path:
    files.local_path(name)  # which refuses a URL that has been made absolute
    return Path(files.url_or_path(name)).expanduser()


def fetched(name: str | os.PathLike[str], whole: bool = False) -> Path:
    """Return the local path for a path or a URL, which lasts as long as the process.

    Unless it is `whole`, its large files must be asked for with `remote.download`.
    """
    return _View(files.url_or_path(name), whole).path if files.is_url(name) else _as_given(name)


@contextlib.contextmanager
def delivering(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the local path at which to write the file or folder `name`. For a URL, it is uploaded after the block."""
    if not files.is_url(name):
        yield _as_given(name)
        return
    yield (view := _View(files.url_or_path(name))).path
    view.deliver()
    files.remove(view.path)
