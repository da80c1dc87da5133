"""Holding a launch's folders, and noticing when one is deleted, moved or replaced."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from towerflow.callbacks.base import Callback, innermost
from towerflow.callbacks.saver import Saver
from towerflow.errors import CheckpointError
from towerflow.folders import locks, remote
from towerflow.folders.uploader import Uploader
from towerflow.utils import logger

_SECONDS_BETWEEN_CHECKS = 1  # within an epoch, as a network file system is slow to answer


class RunFolders:
    """The locks on a launch's folders, and the leases on those that are remote."""

    def __init__(self) -> None:
        self._losses: dict[locks.Claim, int] = {}
        self._uploaders: list[Uploader] = []
        self._next_check = 0.0

    @contextlib.contextmanager
    def claiming(self, folders: Sequence[Path]) -> Iterator[None]:
        """Lock these folders and the log folder for the length of the block."""
        log_dir = logger.get_logger_dir()
        every = [*([Path(log_dir)] if log_dir else []), *folders]
        with locks.claiming(every) as own, remote.holding(every) as self._uploaders:
            logger.keep_log_file()
            self._losses = {claim: claim.losses for claim in own}
            for folder in (claim.folder for claim in own if not claim.lock.works):
                logger.warning("The file system of %s has no locks, so nothing keeps a second run out of it.", folder)
            try:
                yield
            finally:
                self._losses, self._uploaders = {}, []

    def store_failure(self) -> Exception | None:
        """Return the error that must end the run, if a remote folder cannot be written any more."""
        return next(filter(None, (uploader.failure() for uploader in self._uploaders)), None)

    def is_check_due(self) -> bool:
        """Return whether it is time to call `recover_lost` again."""
        return time.monotonic() >= self._next_check

    def recover_lost(self, callbacks: Sequence[Callback]) -> bool:
        """Make again any folder that was lost, tell the log and the savers, and return whether there was one."""
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        logger.keep_log_file()
        for claim in self._losses:
            claim.renew()
        lost = [claim for claim, known in self._losses.items() if claim.losses != known]
        for claim in lost:
            self._losses[claim] = claim.losses
            logger.warning(
                "%s was deleted, moved, emptied or replaced during the run, so earlier checkpoints may be gone. "
                "The run has locked %s and writes its files there anew.",
                claim.wanted,
                "it again" if claim.folder == claim.wanted else claim.folder,
            )
        for saver in map(innermost, callbacks) if lost else ():
            if isinstance(saver, Saver):
                saver.follow_folder()
        return bool(lost)

    def refuse_if_taken(self) -> None:
        """Raise if another run holds a lost folder's place, as a callback might write among its files."""
        for claim in (claim for claim in self._losses if claim.folder != claim.wanted):
            raise CheckpointError(
                f"{claim.wanted} was replaced during the run, and another run or a file now holds its place. "
                f"This run has stopped, and its files are in {claim.folder}. To resume it, give it that folder."
            )
