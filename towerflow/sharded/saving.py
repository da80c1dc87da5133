"""Writing a sharded checkpoint: each device writes its share in the background, and the chief then commits them."""

import copy
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from towerflow.checkpoint import shards as shard_files
from towerflow.checkpoint.file import explaining_failure
from towerflow.checkpoint.snapshot import Snapshot
from towerflow.checkpoint.writer import BackgroundWriter
from towerflow.cluster.pool import WorkerPool
from towerflow.cluster.supervisor import Supervisor
from towerflow.errors import CheckpointError
from towerflow.processes import process
from towerflow.sharded.shards import Key, Shards, source_of
from towerflow.torch_utils import lazy, tensors
from towerflow.utils import logger

# A larger share on the host is written from where it is, and the next update waits for that.
MOST_COPIED_BYTES = 128 << 20
_GRACE_SECONDS = 20  # for the shares that are being written when a tower fails


class Entry(NamedTuple):
    """One tensor of a checkpoint."""

    key: Key
    shape: tuple[int, ...]
    must_be_finite: bool


class Outcome(NamedTuple):
    """How a device's write has ended: with a share, with an error, or with the names of tensors that are ruined."""

    share: shard_files.Share | None = None
    error: str | None = None
    ruined: tuple[str, ...] = ()


class ShareWriter:
    """Writes one device's shares. `report` gets each save's number, the rank and the outcome, from another thread."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._writer, self._is_reading = shards, BackgroundWriter(), False
        self.report: Callable[[Any], None] = lambda detail: process.report("share", detail)

    def can_see(self, partial: Path) -> bool:
        """Return whether this device has the folder that the chief has made."""
        return partial.is_dir()

    def start(self, number: int, partial: Path, entries: dict[str, Entry]) -> None:
        """Begin to write this device's pieces of `entries`, with the values that they have now."""
        pieces = {name: self._shards.values(entry.key, entry.shape) for name, entry in entries.items()}
        if sum(piece.nbytes for piece in pieces.values() if piece.is_cpu) > MOST_COPIED_BYTES:
            self._is_reading = True
        else:
            pieces = {name: piece.to("cpu", copy=True) for name, piece in pieces.items()}

        def write() -> None:
            ruined = tuple(
                n for n, entry in entries.items() if entry.must_be_finite and not tensors.is_finite(pieces[n])
            )
            try:
                outcome = Outcome(
                    None if ruined else shard_files.write_share(partial, self._shards.rank, pieces), None, ruined
                )
            except Exception as error:
                outcome = Outcome(error=f"{error} (on device {self._shards.rank})")
            pieces.clear()
            self.report((number, self._shards.rank, outcome))

        self._writer.submit(write)

    def wait_until_read(self) -> None:
        """Return once the pieces may be changed."""
        if self._is_reading:
            self.wait()

    def wait(self) -> None:
        """Return once all shares are written."""
        self._writer.wait()
        self._is_reading = False


class ShardedSnapshot(Snapshot):
    """A state whose sharded tensors are on their way to the hidden folder `partial`, which goes when this does."""

    def __init__(self, state: dict[str, Any], finite: Collection[str], partial: Path, supervisor: Supervisor) -> None:
        super().__init__(state, finite)
        self.partial, self._supervisor = partial, supervisor
        self.outcomes: dict[int, Outcome] = {}
        self.arrived = threading.Event()
        weakref.finalize(self, shard_files.discard, partial)

    def _ruined(self) -> list[str]:
        in_shares = (name.removeprefix("model/") for outcome in self.outcomes.values() for name in outcome.ruined)
        return [*dict.fromkeys(in_shares), *super()._ruined()]

    def is_ready(self, path: Path) -> bool:
        while not self.arrived.wait(0.1):
            if self._supervisor.is_over and not self.arrived.is_set():
                logger.warning("%s was not written, as a device was lost before it had written its share.", path)
                return False
        if not self.partial.is_dir():  # the loop saves again when it finds the folder gone
            logger.warning("%s was not written, as its folder was deleted or moved meanwhile.", path)
            return False
        with explaining_failure(path):
            if error := next((outcome.error for outcome in self.outcomes.values() if outcome.error), None):
                raise OSError(error)
        return super().is_ready(path)

    def write(self, state: dict[str, Any], path: Path, point_to: bool) -> None:
        shares = [outcome.share for _, outcome in sorted(self.outcomes.items()) if outcome.share]
        shard_files.commit(state, self.partial, shares, path, point_to)


class ShardSaver:
    """The chief's side. `writer` is its own device's."""

    def __init__(self, pool: WorkerPool, writer: ShareWriter) -> None:
        self._pool, self._writer, self._numbers = pool, writer, itertools.count()
        self._pending: dict[int, ShardedSnapshot] = {}
        writer.report = pool.supervisor.on_share = self._hear
        pool.supervisor.before_stopping = self._wait_for_shares

    def check_folder(self, folder: Path) -> None:
        """Raise unless every device can write to `folder`."""
        seen = self._pool.ask(self._writer.can_see, partial := shard_files.start(folder))
        shard_files.discard(partial)
        if not all(seen):
            raise CheckpointError(
                f"{self._pool.placement.name_of(seen.index(False))} cannot see {folder}, where it must write its share "
                "of each checkpoint. Use a folder that every machine mounts."
            )

    def start(self, state: Any, folder: Path, finite: Collection[str]) -> Snapshot:
        """Have the devices write the sharded tensors in `state`, and return it with references in their places."""
        names: dict[Key, str] = {}
        entries: dict[str, Entry] = {}

        def refer(value: Any, path: tuple[Any, ...]) -> Any:
            if source := source_of(value):
                if source.key not in names:
                    name = "/".join(map(str, path))
                    names[source.key] = name = f"{name}/{len(names)}" if name in entries else name
                    entries[name] = Entry(source.key, tuple(value.shape), path[0] == "model" and path[1] in finite)
                return shard_files.reference(names[source.key], value.shape, value.dtype)
            if isinstance(value, dict):
                result = copy.copy(value)
                for key, item in value.items():
                    result[key] = refer(item, (*path, key))
                return result
            if type(value) in (list, tuple):
                return type(value)(refer(item, (*path, index)) for index, item in enumerate(value))
            return lazy.fetched(value)

        outline, number = refer({"model": None} | state, ()), next(self._numbers)  # so that weights name their pieces
        if not entries:
            return Snapshot(outline, finite)
        folder.mkdir(parents=True, exist_ok=True)
        pending = ShardedSnapshot(outline, finite, shard_files.start(folder), self._pool.supervisor)
        self._pending[number] = pending
        self._pool.ask(self._writer.start, number, pending.partial, entries)
        return pending

    def _hear(self, detail: tuple[int, int, Outcome]) -> None:
        number, rank, outcome = detail
        pending = self._pending[number]
        pending.outcomes[rank] = outcome
        if len(pending.outcomes) == self._pool.count:
            self._pending.pop(number, None)
            pending.arrived.set()

    def _wait_for_shares(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for pending in list(self._pending.values()):
            pending.arrived.wait(deadline - time.monotonic())
