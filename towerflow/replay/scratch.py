"""Temporary folders that stand in for a run's own, so that a replay changes nothing in those."""

import builtins
import contextlib
import fnmatch
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from towerflow import launches
from towerflow.folders import files, remote, transfers
from towerflow.folders.pointer import POINTER
from towerflow.utils.patching import patched

# The script may read its own files in the log folder, so they are copied. The run's are read where they are.
_NOT_COPIED = ("model-*", "events.out.*", "log.log", POINTER, launches.FILENAME, ".*")
_MOST_BYTES_COPIED = 256 << 20  # of one file
# Python's audit events that change a file, with the number of their first arguments that are such files.
_CHANGES = {"os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "os.rename": 2, "shutil.rmtree": 1, "open": 1}
_WRITES = os.O_WRONLY | os.O_RDWR


class Scratch:
    """Keeps a stand-in below `root` for each log or checkpoint folder that the script names."""

    def __init__(self, root: Path) -> None:
        self._root, self._is_active = root, False
        self._names: list[str] = []  # absolute paths and URLs. The stand-in of each is `root/<index>/run`.
        self._originals: list[Path] = []
        self._written: dict[str, Path] = {}  # by the path that the script has used

    def folder_for(self, name: str | os.PathLike[str]) -> Path:
        """Return the stand-in for a path or a URL. A new one begins with copies of the user's own files."""
        is_url = files.is_url(name)
        name = files.url_or_path(name).rstrip("/") if is_url else str(files.local_path(name).resolve())
        if Path(name).is_relative_to(self._root):
            return Path(name)
        for index, known in enumerate(self._names):
            if f"{name}/".startswith(f"{known}/"):
                return Path(self._root, str(index), "run", name[len(known) + 1 :])
        folder, original = Path(self._root, str(len(self._names)), "run"), transfers.fetched(name)
        self._names.append(name)
        self._originals.append(original)
        if original.is_dir():
            shutil.copytree(original, folder, ignore=self._not_copied, ignore_dangling_symlinks=True)
        return folder

    def _not_copied(self, folder: str, names: list[str]) -> list[str]:
        def is_copied(path: Path) -> bool:
            is_small = path.is_file() and path.stat().st_size <= _MOST_BYTES_COPIED and remote.is_here(path)
            is_wanted = path.is_dir() and not path.is_symlink() and path != self._root
            return (is_small or is_wanted) and not any(fnmatch.fnmatch(path.name, each) for each in _NOT_COPIED)

        return [name for name in names if not is_copied(Path(folder, name))]

    def original_of(self, folder: Path) -> Path:
        """Return the local folder that `folder` stands in for, which is only to be read."""
        index, _, *rest = folder.relative_to(self._root).parts
        return Path(self._originals[int(index)], *rest)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Within the block, whatever would be written to a log folder goes to its stand-in, or else is refused."""
        sys.addaudithook(self._refuse_changes)
        redirected_open = functools.partial(self._open, open)
        with (
            patched(remote, "stand_in", self.folder_for),
            patched(builtins, "open", redirected_open),
            patched(io, "open", redirected_open),
            patched(os, "mkdir", functools.partial(self._mkdir, os.mkdir)),
            patched(torch, "save", functools.partial(self._save, torch.save)),
            patched(self, "_is_active", True),
        ):
            yield

    def _protected_folder(self, path: Any) -> Path | None:
        """Return the log folder that `path` lies in. The script may touch one before it has named it to the logger."""
        if not isinstance(path, (str, os.PathLike)) or (place := Path(path).resolve()).is_relative_to(self._root):
            return None
        if remote.mirror_of(place):  # a temporary view of a URL, into which files are downloaded
            return None
        folders = (place, *place.parents)
        return next((f for f in folders if str(f) in self._names or os.path.exists(f / launches.FILENAME)), None)

    def _for_writing(self, path: Any) -> Any:
        if (folder := self._protected_folder(path)) is None:
            return path
        self.folder_for(folder)
        (own := self.folder_for(path)).parent.mkdir(parents=True, exist_ok=True)
        self._written[os.path.abspath(path)] = own
        return own

    def _open(self, plain: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            file = self._for_writing(file)
        elif self._written and isinstance(file, (str, os.PathLike)):
            file = self._written.get(os.path.abspath(file), file)
        return plain(file, mode, *args, **kwargs)

    def _mkdir(self, plain: Callable[..., None], /, path: Any, *args: Any, **kwargs: Any) -> None:
        if (own := self._for_writing(path)) is path:
            plain(path, *args, **kwargs)
        else:
            own.mkdir(exist_ok=True)

    def _save(self, plain: Callable[..., None], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        plain(obj, self._for_writing(f), *args, **kwargs)

    def _refuse_changes(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or not self._is_active or (event == "open" and not arguments[2] & _WRITES):
            return
        for path in (each for each in arguments[: _CHANGES[event]] if isinstance(each, (str, os.PathLike))):
            is_above = event in ("shutil.rmtree", "os.rename") and not Path(path).resolve().is_relative_to(self._root)
            if self._protected_folder(path) or (is_above and any(Path(path).glob(f"**/{launches.FILENAME}"))):
                raise PermissionError(
                    f"A replay changes nothing in a log folder, so it refuses the script's {event} of {path}. Build "
                    "the path from logger.get_logger_dir(), which in a replay is a temporary copy."
                )
