"""Locking the folders that a live run writes to. One that is deleted, moved or replaced is made and locked again."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from towerflow.errors import CheckpointError
from towerflow.folders import files

_LOCK_NAME = ".lock"
_locks: set[IO[bytes]] = set()
_claims: dict[Path, "Claim"] = {}


class FolderLock:
    """A lock that keeps other runs out of a folder, and dies with its process. Forked children let go of it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.works = folder, True
        self.file = open(folder / _LOCK_NAME, "ab")  # noqa: SIM115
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
        """Delete the partial files that a killed run left, unless the file system has no locks to prove it dead."""
        if self.works:
            files.tidy(self._folder)

    def close(self) -> None:
        """Release the lock."""
        _locks.discard(self.file)
        with contextlib.suppress(OSError):  # NFS complains about a file that another machine has deleted
            self.file.close()


def _let_go_of_locks() -> None:
    while _locks:
        _locks.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_locks)


class Claim:
    """A run's hold on one folder: its lock, and a count of how often the folder has been lost."""

    def __init__(self, folder: Path) -> None:
        self.wanted = self.folder = folder  # they differ once something else has taken the wanted one
        self.losses = 0
        self._retaking = threading.Lock()
        self._take(folder)

    def _take(self, folder: Path) -> None:
        folder.resolve().mkdir(parents=True, exist_ok=True)
        self.lock, self.folder = FolderLock(folder), folder

    def renew(self) -> None:
        """If the folder was lost, make and lock it again, or a new one beside it if its place is taken."""
        with self._retaking:
            old = self.lock
            if old.file.closed or files.is_still_at(old.file, self.folder / _LOCK_NAME):  # closed after a fork
                return
            try:
                self._take(self.folder)
            except (RuntimeError, OSError) as error:
                try:
                    self._take(files.stamped(self.folder))
                except (RuntimeError, OSError):
                    raise CheckpointError(
                        f"{self.folder} was deleted, moved or replaced during the run, and cannot be made again: "
                        f"{error}"
                    ) from error
                _claims[self.folder] = self
            self.losses += 1
            old.close()


@contextlib.contextmanager
def claiming(folders: Iterable[Path]) -> Iterator[list[Claim]]:
    """Create and lock `folders` for the block, and yield their claims. Paths to the same folder share one."""
    own: dict[Path, Claim] = {}
    try:
        for folder in folders:
            if (real := folder.resolve()) not in own:
                own[real] = Claim(folder)
                own[real].lock.remove_leftovers()
            _claims[folder] = own[real]
        yield list(own.values())
    finally:
        for folder in [folder for folder, claim in _claims.items() if claim in own.values()]:
            del _claims[folder]
        for claim in own.values():
            claim.lock.close()


def renewed(folder: Path) -> Path:
    """Return where the files of `folder` go now, making it again if need be. Any thread calls it before a write."""
    if (claim := _claims.get(folder)) is None:
        return folder
    claim.renew()
    return folder if claim.folder == claim.wanted else claim.folder


def losses(folder: Path) -> int:
    """Return how often the run has found that the files of `folder` were gone."""
    return claim.losses if (claim := _claims.get(folder)) else 0


def note_loss(folder: Path) -> None:
    """Count a loss of `folder` that its lock cannot show, as when all but the hidden files were deleted."""
    if claim := _claims.get(folder):
        claim.losses += 1
