"""Writing files so that a kill or a full disk never leaves half of one, and locking folders."""

import contextlib
import errno
import os
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

LOCK_NAME = ".lock"
_PARTIAL_SUFFIX = ".partial"
_locks: set[IO[bytes]] = set()


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, contended: bool = False) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is whole. If `contended`, others may be writing it too."""
    with replacing_by_name(path, durable, contended) as partial, open(partial, "w+b") as file:
        yield file


@contextlib.contextmanager
def replacing_by_name(path: Path, durable: bool = True, contended: bool = False) -> Iterator[Path]:
    """The same, for a writer that opens the file itself."""
    own = f".{secrets.token_hex(4)}" if contended else ""
    partial = path.with_name(f".{path.name}{own}{_PARTIAL_SUFFIX}")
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


@contextlib.contextmanager
def locking(folder: Path) -> Iterator[bool]:
    """Keep other runs out of `folder`. Yields False on a file system that has no locks.

    The lock is the kernel's and forked children let go of it, so it dies with its holder.
    """
    with open(folder / LOCK_NAME, "ab") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except (BlockingIOError, PermissionError):
            raise RuntimeError(
                f"Another live run is using {folder}. Stop it, or give this run another folder."
            ) from None
        except OSError:
            locked = False
        _locks.add(file)
        try:
            for leftover in folder.glob(f".*{_PARTIAL_SUFFIX}") if locked else ():
                leftover.unlink()
            yield locked
        finally:
            _locks.discard(file)


def _let_go_of_locks() -> None:
    while _locks:
        _locks.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_locks)
