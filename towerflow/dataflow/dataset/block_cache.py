"""Decoded blocks, which the processes of a machine share, so that each is fetched and decoded only once there.

They are Arrow files in a temporary folder. Deleting one is always safe: a reader that has mapped it keeps its memory,
and any other makes it again.
"""

import contextlib
import glob
import itertools
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towerflow.dataflow.dataset.data_files import pyarrow
from towerflow.folders import files

if sys.platform != "win32":
    import fcntl

_PREFIX = "towerflow-blocks-"
_LOCKS = 256
BATCH_BYTES = 8 << 20  # about the most in one Arrow record batch

Decode = Callable[[], Iterable[Any]]  # gives a block as Arrow record batches


def batches_of(records: Iterable[bytes], as_text: bool = False) -> Iterator[Any]:
    """Yield `records` as Arrow record batches of one column."""
    pa, source = pyarrow(), iter(records)
    for first in source:
        parts, size = [first], len(first)
        while size < BATCH_BYTES and (record := next(source, None)) is not None:
            parts.append(record)
            size += len(record)
        # From buffers, as `pyarrow.array` would import pandas.
        ends = np.fromiter(itertools.accumulate(map(len, parts), initial=0), np.int64)
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(parts))]
        column = pa.Array.from_buffers(pa.large_string() if as_text else pa.large_binary(), len(parts), buffers)
        yield pa.RecordBatch.from_arrays([column], ["record"])


def _lock(descriptor: int, shared: bool = False, wait: bool = True) -> None:
    if sys.platform != "win32":  # where there are no data processes
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with open(path, "ab") as file:
        _lock(file.fileno())
        try:
            yield
        finally:
            if sys.platform != "win32":  # closing is not enough if a process was forked meanwhile
                fcntl.flock(file, fcntl.LOCK_UN)


def _sweep(own: Sequence[Path] = (), holds: Sequence[Any] = ()) -> None:
    """Let go of the `own` folder, if any, and delete all that no process holds, which includes those of killed runs."""
    for hold in holds:
        hold.close()
    others = glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*"))
    for folder in own if sys.platform == "win32" else map(Path, others):
        with contextlib.suppress(OSError), open(folder / "hold", "ab") as hold:
            _lock(hold.fileno(), wait=False)
            shutil.rmtree(folder, ignore_errors=True)


class BlockCache:
    """The blocks of one dataset, by number. Its copies in other processes use the same folder."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name or _PREFIX + secrets.token_hex(8)
        self._folder = Path(tempfile.gettempdir(), self._name)
        self._holds: list[Any] = []
        weakref.finalize(self, _sweep, [self._folder], self._holds)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._name,)

    def _hold_folder(self) -> None:
        if not self._holds:
            _sweep()
        while not self._holds or not files.is_still_at(self._holds[-1], self._folder / "hold"):
            with contextlib.suppress(FileNotFoundError):  # swept away in between
                os.makedirs(self._folder, 0o700, exist_ok=True)
                _lock((hold := open(self._folder / "hold", "ab")).fileno(), shared=True)  # noqa: SIM115
                self._holds.append(hold)

    def fill(self, number: int, decode: Decode) -> Path:
        """Return the file of block `number`, after writing it if no process has."""
        self._hold_folder()
        path = self._folder / f"{number}.arrow"
        if not path.exists():
            with _locked(self._folder / f"lock-{number % _LOCKS}"):
                if not path.exists():
                    self._write(path, decode())
        return path

    def _write(self, path: Path, batches: Iterable[Any]) -> None:
        with files.replacing(path, durable=False, contended=True) as file, contextlib.ExitStack() as stack:
            writer = None
            for batch in batches:
                try:
                    writer = writer or stack.enter_context(pyarrow().ipc.new_stream(file, batch.schema))
                    writer.write_batch(batch)
                except OSError as error:
                    raise RuntimeError(
                        f"A block of the dataset cannot be written to {self._folder} ({error}). "
                        "Free some space, or set TMPDIR to a larger local disk."
                    ) from error

    def table(self, number: int, decode: Decode) -> Any:
        """Return block `number` as an Arrow table in shared memory."""
        pa = pyarrow()
        while True:
            path = self.fill(number, decode)
            with contextlib.suppress(FileNotFoundError), pa.memory_map(str(path)) as mapped:
                return pa.ipc.open_stream(mapped).read_all()

    def trim(self, needed: Sequence[int], most: int) -> None:
        """Mark the `needed` blocks as the latest in use, and delete all but the `most` latest."""
        if not self._holds:
            return
        for number in needed:
            with contextlib.suppress(OSError):
                os.utime(self._folder / f"{number}.arrow")
        if len(paths := list(self._folder.glob("*.arrow"))) > most:
            with contextlib.suppress(OSError):  # another process is at it
                for path in sorted(paths, key=os.path.getmtime)[:-most]:
                    path.unlink()
