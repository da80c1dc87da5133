"""Checking paths, writing files so that a kill or a full disk never leaves half of one, and locking folders."""

import contextlib
import errno
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

LOCK_NAME = ".lock"
_PARTIAL_SUFFIX = ".partial"
_locks: set[IO[bytes]] = set()
# A Path keeps only one of the two slashes. A single letter is a drive, and fsspec chains schemes with "::".
_URL = re.compile(r"\s*([a-z][\w+.-]+::)*[a-z][\w+.-]+:[/\\]", re.IGNORECASE)
_SCHEMES = {f"{name}:" for name in ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hdfs", "hf", "http", "https")}


def local_path(name: str | os.PathLike[str]) -> Path:
    """The absolute path for a name that a user gave. A URL is refused, as it would become a folder such as `s3:`."""
    path = Path(name).expanduser().absolute()
    was_made_absolute = any(folder.name in _SCHEMES and not folder.exists() for folder in path.parents)
    if was_made_absolute or _URL.match(os.fspath(name)):
        raise ValueError(
            f"{os.fspath(name)} is a URL, and towerflow reads and writes only local paths. "
            "Mount the storage and give the path there, or use a local folder and copy the files."
        )
    return path


def partial_for(path: Path, mark: str = "") -> Path:
    """A hidden name beside `path`. The next run to lock the folder deletes what a kill has left under it."""
    return path.with_name(f".{path.name}{mark}{_PARTIAL_SUFFIX}")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, contended: bool = False) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is whole. If `contended`, others may be writing it too."""
    with replacing_by_name(path, durable, contended) as partial, open(partial, "w+b") as file:
        yield file


@contextlib.contextmanager
def replacing_by_name(path: Path, durable: bool = True, contended: bool = False) -> Iterator[Path]:
    """The same, for a writer that opens the file itself."""
    partial = partial_for(path, f".{secrets.token_hex(4)}" if contended else "")
    partial.unlink(missing_ok=True)  # left by a kill
    try:
        yield partial
        if durable:
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if durable and sys.platform != "win32":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(folder)


def stamped(path: Path) -> Path:
    """An unused name beside `path` that ends in the time."""
    base = f"{path.name}.{time.strftime('%m%d-%H%M%S')}"
    candidate, count = path.with_name(base), 1
    while candidate.exists():
        count += 1
        candidate = path.with_name(f"{base}-{count}")
    return candidate


def is_still_at(file: IO[bytes], path: Path) -> bool:
    """Whether `path` leads to this open file. A passing fault of the file system does not count as a no."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class FolderLock:
    """Keeps other runs out. The lock is the kernel's and forked children let go of it, so it dies with its holder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.works = folder, True
        self.file = open(folder / LOCK_NAME, "ab")  # noqa: SIM115
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self.file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self.file.close()
            raise RuntimeError(
                f"Another live run is using {folder}. Stop it, or give this run another folder."
            ) from None
        except OSError:  # the file system has no locks
            self.works = False
        _locks.add(self.file)

    def remove_leftovers(self) -> None:
        for leftover in self._folder.glob(f".*{_PARTIAL_SUFFIX}") if self.works else ():
            leftover.unlink()

    def release(self) -> None:
        _locks.discard(self.file)
        with contextlib.suppress(OSError):  # NFS complains about a file that another machine has deleted
            self.file.close()


@contextlib.contextmanager
def locking(folder: Path) -> Iterator[bool]:
    """Keep other runs out of `folder`. Yields False on a file system that has no locks."""
    lock = FolderLock(folder)
    try:
        lock.remove_leftovers()
        yield lock.works
    finally:
        lock.release()


def _let_go_of_locks() -> None:
    while _locks:
        _locks.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_locks)
