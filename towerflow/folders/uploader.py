"""The two threads that serve a remote folder while a run holds it: one renews the lease, and one uploads."""

import threading
import time
from collections.abc import Callable

from towerflow.errors import CheckpointError, StoreError
from towerflow.folders import lease, stores
from towerflow.folders.mirror import Mirror

ROUND_SECONDS = 30.0  # between uploads of the logs; a checkpoint goes at once
_QUIET_SECONDS = 2.0
_SILENCE_SECONDS = 60.0  # beyond the timeout, for a request that neither ends nor fails


class Uploader:
    """Keeps the store up to date with a `mirror` whose `held` lease has been taken, until `finish` or `abandon`."""

    def __init__(self, mirror: Mirror, held: lease.Lease) -> None:
        self._mirror, self._lease = mirror, held
        self._failure: Exception | None = None
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._is_ending = self._is_pushing = False
        self._start(self._renew)
        self._pusher = self._start(self._push)

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._failure = self._failure or error

        thread = threading.Thread(target=run, name="towerflow-uploader", daemon=True)
        thread.start()
        return thread

    def _guard(self) -> None:
        if self._stopped.is_set():
            raise CheckpointError("The run has ended.")
        self._lease.renew_if_due()

    def _renew(self) -> None:
        while not self._stopped.wait(lease.RENEW_SECONDS / 4):
            self._mirror.store.call(lambda: None if self._stopped.is_set() else self._lease.renew_if_due())

    def _push(self) -> None:
        mirror, due = self._mirror, 0.0
        while not self._stopped.is_set():
            is_woken, is_last = self._wake.is_set(), self._is_ending
            self._wake.clear()
            mirror.moved_at, self._is_pushing = (began := time.monotonic()), True
            mirror.fetch_watched()
            if is_last:
                mirror.store.call(self._lease.renew)
            if self._lease.was_deleted:
                self._lease.was_deleted, is_woken = False, True
                stores.log.warning("%s was emptied during the run, so it is uploaded again.", mirror.store.name)
                mirror.forget_missing()
            if is_woken or is_last or began >= due:
                mirror.push(self._guard, is_last)
                due = time.monotonic() + max(ROUND_SECONDS, 0 if is_woken else 10 * (time.monotonic() - began))
            if is_last:
                mirror.push(self._guard)  # the lines that the last round has logged
                self._stopped.set()
                return mirror.store.call(self._lease.renew, released=True)
            self._is_pushing = False
            self._wake.wait(lease.RENEW_SECONDS)

    def wake(self) -> None:
        """Upload now, or as soon as the upload in progress is over."""
        self._wake.set()

    def failure(self) -> Exception | None:
        """Return the error that must end the run, if the store has stayed away or another run has taken it."""
        heard = min(self._lease.renewed_at, self._mirror.moved_at if self._is_pushing else time.monotonic())
        is_silent = time.monotonic() - max(heard, self._mirror.moved_at if self._is_ending else 0) > (
            stores.timeout_seconds() + _SILENCE_SECONDS
        )
        if self._failure is None and is_silent:
            self._failure = self._mirror.store.gave_up("they get no answer")
        if self._failure is None:
            return None
        kind = CheckpointError if isinstance(self._failure, CheckpointError) else StoreError
        return kind(
            f"{self._failure} This run's files are kept in {self._mirror.folder}. The same command on this machine "
            "goes on from them, unless another run has written to the store in between."
        )

    def finish(self) -> None:
        """Upload what is left and release the lease, or raise `failure`."""
        self._is_ending = True
        self._wake.set()
        self._pusher.join(_QUIET_SECONDS)
        if self._pusher.is_alive() and not self.failure():
            stores.log.info("Waiting for the last upload to %s.", self._mirror.store.name)
        while self._pusher.is_alive() and not self.failure():
            self._pusher.join(0.1)
        if failure := self.failure():
            raise failure

    def abandon(self) -> None:
        """Have the threads make no further change to the store."""
        self._stopped.set()
        self._wake.set()
