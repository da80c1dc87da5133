"""Checking paths, and writing files so that a kill or a full disk never leaves half of one."""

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

PARTIAL_SUFFIX = ".partial"
# A Path keeps only one of the two slashes. A single letter is a drive, and fsspec chains schemes with "::".
_URL = re.compile(r"\s*([a-z][\w+.-]+::)*[a-z][\w+.-]+:[/\\]", re.IGNORECASE)
_SCHEMES = {f"{name}:" for name in ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hdfs", "hf", "http", "https")}


def local_path(name: str | os.PathLike[str]) -> Path:
    """Return the absolute path for a user's `name`. A URL is refused, as it would become a folder such as `s3:`."""
    path = Path(name).expanduser().absolute()
    was_made_absolute = any(folder.name in _SCHEMES and not folder.exists() for folder in path.parents)
    if was_made_absolute or _URL.match(os.fspath(name)):
        raise ValueError(
            f"{os.fspath(name)} is a URL, and towerflow reads and writes only local paths. "
            "Mount the storage and give the path there, or use a local folder and copy the files."
        )
    return path


def partial_for(path: Path, mark: str = "") -> Path:
    """Return a hidden name beside `path`, with `mark` in it. The next run to lock the folder deletes such files."""
    return path.with_name(f".{path.name}{mark}{PARTIAL_SUFFIX}")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, contended: bool = False) -> Iterator[IO[bytes]]:
    """Yield an open file that atomically takes the place of `path` when the block ends without an error.

    With `durable`, it is synced to the disk first. Pass `contended` if other processes may write `path` too.
    """
    with replacing_by_name(path, durable, contended) as partial, open(partial, "w+b") as file:
        yield file


@contextlib.contextmanager
def replacing_by_name(path: Path, durable: bool = True, contended: bool = False) -> Iterator[Path]:
    """Do as `replacing` does, but yield a temporary path, for a writer that opens the file itself."""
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
    """Return an unused name beside `path` that ends in the date and time."""
    base = f"{path.name}.{time.strftime('%m%d-%H%M%S')}"
    candidate, count = path.with_name(base), 1
    while candidate.exists():
        count += 1
        candidate = path.with_name(f"{base}-{count}")
    return candidate


def is_still_at(file: IO[bytes], path: Path) -> bool:
    """Return whether `path` leads to the open `file`. A passing fault of the file system counts as a yes."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
