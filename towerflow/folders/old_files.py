"""Clearing an earlier run's files out of a log folder, and out of its store if it is a mirror."""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from towerflow.folders import files, remote
from towerflow.folders.pointer import is_sharded


def _is_real_folder(entry: Path) -> bool:
    return entry.is_dir() and not entry.is_symlink()


def _files_in(entry: Path) -> list[Path]:
    return [file for inner in entry.iterdir() for file in _files_in(inner)] if _is_real_folder(entry) else [entry]


def _stamp(file: Path) -> tuple[int, int] | None:
    """Return what changes when the script writes to `file`. A placeholder has nothing, as a download changes it too."""
    with contextlib.suppress(FileNotFoundError):
        status = file.lstat()
        return (status.st_mtime_ns, status.st_size) if file.is_symlink() or remote.is_here(file) else None
    return None


class OldFiles:
    """The files and folders `entries` as they are now, to be deleted later."""

    def __init__(self, entries: Iterable[Path] = ()) -> None:
        self._entries = list(entries)
        self._stamps = {file: _stamp(file) for entry in self._entries for file in _files_in(entry)}

    def untouched(self) -> list[Path]:
        """Return the entries or, of one that the script has since written to, the rest."""
        return [old for entry in self._entries for old in self._untouched_in(entry)]

    def _untouched_in(self, entry: Path) -> list[Path]:
        if all(file in self._stamps and self._stamps[file] in (None, _stamp(file)) for file in _files_in(entry)):
            return [entry]
        inside = entry.iterdir() if _is_real_folder(entry) else ()
        return [old for inner in inside for old in self._untouched_in(inner)]


def move(entries: Iterable[Path], backup: Path) -> None:
    """Move the files and folders `entries` into the folder `backup`."""
    for entry in entries:
        for file in _files_in(entry) if remote.mirror_of(entry) else ():
            remote.download(file)
        shutil.move(entry, backup)
        remote.discard(entry)


def delete(entries: Iterable[Path]) -> None:
    """Delete the files and folders `entries`."""
    for entry in entries:
        if _is_real_folder(entry) and not is_sharded(entry):
            shutil.rmtree(entry)
        else:
            files.remove(entry)
        remote.discard(entry)  # only now, as an upload keeps whatever it still finds here
