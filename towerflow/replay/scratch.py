"""Temporary folders that stand in for a run's own, so that a replay changes nothing in those."""

import contextlib
import fnmatch
import os
import shutil
from pathlib import Path
from typing import Any

from towerflow import launches
from towerflow.checkpoint.file import point_at
from towerflow.folders import files, remote, transfers
from towerflow.folders.pointer import POINTER
from towerflow.utils import linux

# The script may read its own files in the log folder, so they are copied. The run's are read where they are.
_NOT_COPIED = ("model-*", "events.out.*", "log.log", POINTER, launches.FILENAME, ".*")
_MOST_BYTES_COPIED = 256 << 20  # of one file


class Scratch:
    """Keeps a stand-in below `root` for each log or checkpoint folder that the script names.

    If the process has mounts of its own, pass `mounts`. The real folders are then read-only until that stack closes.
    """

    def __init__(self, root: Path, mounts: contextlib.ExitStack | None) -> None:
        self.root, self._mounts = root, mounts
        self._names: list[str] = []  # absolute paths and URLs. The stand-in of each is `root/<index>/run`.
        self._originals: list[Path] = []

    def folder_for(self, name: str | os.PathLike[str]) -> Path:
        """Return the stand-in for a path or a URL. A new one begins with copies of the user's own files."""
        is_url = files.is_url(name)
        name = files.url_or_path(name).rstrip("/") if is_url else str(files.local_path(name).resolve())
        if Path(name).is_relative_to(self.root):
            return Path(name)
        for index, known in enumerate(self._names):
            if f"{name}/".startswith(f"{known}/"):
                return Path(self.root, str(index), "run", name[len(known) + 1 :])
        folder, original = Path(self.root, str(len(self._names)), "run"), transfers.fetched(name)
        self._names.append(name)
        self._originals.append(original)
        if original.is_dir():
            shutil.copytree(original, folder, ignore=self._not_copied, ignore_dangling_symlinks=True)
            if self._mounts and not is_url and not self.root.is_relative_to(original):
                self._mounts.enter_context(linux.read_only(original))
        return folder

    def _not_copied(self, folder: str, names: list[str]) -> list[str]:
        def is_copied(path: Path) -> bool:
            is_small = path.is_file() and path.stat().st_size <= _MOST_BYTES_COPIED and remote.is_here(path)
            is_wanted = path.is_dir() and not path.is_symlink() and path != self.root
            return (is_small or is_wanted) and not any(fnmatch.fnmatch(path.name, each) for each in _NOT_COPIED)

        return [name for name in names if not is_copied(Path(folder, name))]

    def original_of(self, folder: Path) -> Path:
        """Return the local folder that `folder` stands in for, which is only to be read."""
        index, _, *rest = folder.relative_to(self.root).parts
        return Path(self._originals[int(index)], *rest)

    def copy_checkpoint(self, path: Path, folder: Path) -> None:
        """Put the checkpoint `path` into the stand-in `folder` as its newest, for a script that goes on to load it."""
        folder.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
        point_at(folder / path.name)

    def log_folder_of(self, path: Any) -> Path | None:
        """Return the real log folder that `path` lies in. A script may touch one before it names it to the logger."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        place = Path(os.path.realpath(os.fsdecode(path)))
        if place.is_relative_to(self.root) or remote.mirror_of(place):  # the latter is a temporary view of a URL
            return None
        folders = (place, *place.parents)
        return next((f for f in folders if str(f) in self._names or os.access(f / launches.FILENAME, os.F_OK)), None)
