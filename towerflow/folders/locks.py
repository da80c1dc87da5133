"""The folders that a live run writes to. One that is deleted, moved or replaced is made and locked again."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from towerflow.errors import CheckpointError
from towerflow.folders import files

_claims: dict[Path, "Claim"] = {}


class Claim:
    def __init__(self, folder: Path) -> None:
        self.wanted = self.folder = folder  # they differ once something else has taken the wanted one
        self.losses = 0
        self._retaking = threading.Lock()
        self._take(folder)

    def _take(self, folder: Path) -> None:
        folder.resolve().mkdir(parents=True, exist_ok=True)
        self.lock, self.folder = files.FolderLock(folder), folder

    def renew(self) -> None:
        with self._retaking:
            old = self.lock
            if old.file.closed or files.is_still_at(old.file, self.folder / files.LOCK_NAME):  # closed after a fork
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
            old.release()


@contextlib.contextmanager
def claiming(folders: Iterable[Path]) -> Iterator[list[Claim]]:
    """Create and lock the folders. Paths that lead to the same folder share a claim."""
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
            claim.lock.release()


def renewed(folder: Path) -> Path:
    """Where to write the files of `folder` now. Call it before each write, from any thread."""
    if (claim := _claims.get(folder)) is None:
        return folder
    claim.renew()
    return folder if claim.folder == claim.wanted else claim.folder


def losses(folder: Path) -> int:
    """How often the run has found that the folder's files were gone."""
    return claim.losses if (claim := _claims.get(folder)) else 0


def note_loss(folder: Path) -> None:
    """For a folder that was emptied of all but its hidden lock."""
    if claim := _claims.get(folder):
        claim.losses += 1
