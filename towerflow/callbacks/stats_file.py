"""A JSON list on disk that grows at the cost of its new items, and is whole at every moment."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from towerflow.folders import files
from towerflow.utils import logger

_START, _END = b"[\n", b"\n]\n"


class _Copy(NamedTuple):
    """What is known of one copy of the file: its stamp when it was written, and its number of records."""

    stamp: tuple[int, ...] | None
    records: int


class StatsFile:
    """Writes the list. A kill can cut a write, so a hidden copy is extended, and the two copies then swap names."""

    def __init__(self) -> None:
        self._shown: _Copy | None = None
        self._hidden: _Copy | None = None
        self._sees_readers = False

    def write(self, path: Path, records: Sequence[str]) -> None:
        """Make `path` a JSON list of `records`, which must begin with those of the last call."""
        shown = self._shown if self._shown and self._shown.stamp == _stamp_of(path) else None
        if shown and shown.records == len(records):
            return
        is_unknown = not shown and path.exists() and path.stat().st_size > len(_START + _END)
        if is_unknown and records and records[0] not in read_records(path):
            set_aside(path)
        spare, swapping = files.partial_for(path), files.partial_for(path, ".swap")
        if not self._extend(spare, records):
            spare.unlink(missing_ok=True)
            with open(spare, "wb") as file:
                self._sees_readers = not _is_open_elsewhere(file)  # NFS says so of every file
                file.write(_START + ",\n".join(records).encode() + _END)
        swapping.unlink(missing_ok=True)
        try:
            if shown:
                os.link(path, swapping)
        except OSError:  # without hard links, each write is of the whole list
            shown = None
        os.replace(spare, path)
        self._shown = _Copy(_stamp_of(path), len(records))
        if shown:
            os.replace(swapping, spare)
            self._hidden = shown

    def _extend(self, spare: Path, records: Sequence[str]) -> bool:
        hidden, self._hidden = self._hidden, None
        if not hidden or not hidden.records or hidden.stamp != _stamp_of(spare):
            return False
        with open(spare, "r+b") as file:
            if self._sees_readers and _is_open_elsewhere(file):  # by one who came while this was the shown copy
                return False
            file.seek(-len(_END), os.SEEK_END)
            file.write("".join(f",\n{record}" for record in records[hidden.records :]).encode() + _END)
        return True

    def close(self, path: Path) -> None:
        """Delete the hidden copy of `path`."""
        with contextlib.suppress(OSError):
            files.partial_for(path).unlink()


def read_records(path: Path) -> list[str]:
    """Return each item of the file as JSON text, or none if the file is missing or is no JSON list."""
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except (FileNotFoundError, ValueError):
        return []
    return [json.dumps(record) for record in content] if isinstance(content, list) else []


def set_aside(path: Path) -> None:
    """Rename an earlier run's file to a name that ends in the time, and log that name."""
    logger.info("An earlier run's stats are now in %s.", path.rename(files.stamped(path)))


def _stamp_of(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes if anyone edits or replaces the file, or makes a hard link to it for a backup."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_nlink


def _is_open_elsewhere(file: IO[bytes]) -> bool:
    """Return whether anyone else has the file open, which only Linux tells, by refusing a lease."""
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGWINCH)  # an open() during the lease would send a fatal SIGIO
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
