"""The lease that keeps a second run out of a remote folder, as stores have no locks.

It is a small file that its holder rewrites every few seconds. Another run takes it only after watching it stand still,
so no clocks are compared. A holder that finds it taken writes nothing more.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

from towerflow.errors import CheckpointError
from towerflow.folders.stores import Store, log

FILENAME = ".lease"
RENEW_SECONDS = 4.0
EXPIRY_SECONDS = 20.0

_expired: list[dict[str, Any]] = []  # the leases that this process has watched stand still


def _process_space() -> str | None:
    """Return what two processes have in common if they can see each other's ids, where Linux tells."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def _is_known_dead(holder: dict[str, Any]) -> bool:
    if holder.get("space") is None or holder["space"] != _process_space():
        return False
    return holder["pid"] == os.getpid() or not os.path.exists(f"/proc/{holder['pid']}")


class Lease:
    """The lease of the folder at `store.path`. The `mirror` that holds it stays on record after it is released."""

    def __init__(self, store: Store, mirror: str) -> None:
        self._store, self._path = store, store.join(FILENAME)
        self._own = {"host": socket.gethostname(), "pid": os.getpid(), "space": _process_space(), "mirror": mirror}
        self._own |= {"token": secrets.token_hex(8)}
        self._renewing, self._is_released = threading.Lock(), False
        self.renewed_at = time.monotonic()
        self.was_deleted = False  # and so, most likely, was the folder

    def _read(self) -> dict[str, Any]:
        self._store.fs.invalidate_cache(self._path)
        try:
            content = self._store.fs.cat_file(self._path)
        except FileNotFoundError:
            return {}
        with contextlib.suppress(ValueError):
            return dict(json.loads(content))
        return {"host": "an unknown machine", "pid": "unknown"}  # it is being written

    def _write(self, **more: Any) -> None:
        self._store.make_folder(self._store.path)
        self._store.fs.pipe_file(self._path, json.dumps({**self._own, "beat": time.time(), **more}).encode())

    def last_mirror(self) -> str | None:
        """Return the mirror that holds the lease or was the last to, if any has."""
        return self._store.call(self._read).get("mirror")

    def wait_until_free(self) -> None:
        """Return once no live run holds the lease, or raise if one does."""
        holder, began = self._store.call(self._read), time.monotonic()
        if not holder or holder.get("released") or _is_known_dead(holder) or holder in _expired:
            return
        who = f"process {holder.get('pid')} on {holder.get('host')}"
        log.info("Waiting up to %g seconds to see whether %s still uses %s.", EXPIRY_SECONDS, who, self._store.name)
        while time.monotonic() - began < EXPIRY_SECONDS:
            time.sleep(RENEW_SECONDS / 8)
            if not (now := self._store.call(self._read)) or now.get("released"):
                return
            if now != holder:
                raise RuntimeError(
                    f"Another live run, {who}, is using {self._store.name}. Stop it, or give this run another folder."
                )
        _expired.append(holder)

    def take(self) -> None:
        """Become the holder. Of two runs that do so at once, one finds out at its first renewal."""
        self._store.call(self._write)
        self.renewed_at = time.monotonic() - RENEW_SECONDS

    def renew(self, released: bool = False) -> None:
        """Show that this run is alive, or that it has `released` the lease. It raises if another run has taken it."""
        with self._renewing:
            if self._is_released:
                return
            began, holder = time.monotonic(), self._read()
            if holder.get("token", self._own["token"]) != self._own["token"]:
                raise CheckpointError(
                    f"Another run, process {holder.get('pid')} on {holder.get('host')}, has taken over "
                    f"{self._store.name}, so this one has stopped writing there."
                )
            self.was_deleted |= not holder
            self._write(released=released)
            self.renewed_at, self._is_released = began, released

    def renew_if_due(self) -> None:
        """Make sure that the lease is still this run's, before a change to the folder."""
        if time.monotonic() - self.renewed_at >= RENEW_SECONDS:
            self.renew()
