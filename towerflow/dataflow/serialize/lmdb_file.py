"""LMDB files in Tensorpack's layout: records under 8-digit numbers, and the list of those under `__keys__`."""

import io
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from towerflow.dataflow.base import length_of
from towerflow.dataflow.serialize import codec
from towerflow.dataflow.strings import ByteStrings
from towerflow.folders import files
from towerflow.utils import checks

_KEYS = b"__keys__"
_FIRST_MAP_BYTES = 1 << 26
_MOST_PENDING_BYTES = 1 << 28

# LMDB refuses to open a file twice in one process.
_open: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _lmdb() -> Any:
    return checks.import_extra("lmdb", "lmdb")


def _data_file(path: str | os.PathLike[str]) -> Path:
    whole = Path(path).expanduser().absolute()
    return whole / "data.mdb" if whole.is_dir() else whole


def _environment(path: Path, readahead: bool = True) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no LMDB file {path}. Check the path.")
    status = path.stat()
    with _opening:
        if (known := _open.get((status.st_dev, status.st_ino))) is not None:
            return known
        try:
            environment = _lmdb().open(str(path), subdir=False, readonly=True, lock=False, readahead=readahead)
        except _lmdb().Error as error:
            raise ValueError(f"{path} cannot be opened as LMDB: {error}. Check the path, or write it again.") from error
        # Reading past the end of the mapped file would be a bus error.
        if status.st_size < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
            environment.close()
            raise ValueError(f"{path} is cut short. Copy or write it again.")
        _open[status.st_dev, status.st_ino] = environment
        return environment


class Records:
    """Random access by number. It holds no handle, so it can be sent to other processes.

    `keys` is a list, or a format string for the numbers from 0. For `shuffled` reads, the kernel is told not to read
    ahead: most of what it read would leave the cache unused.
    """

    def __init__(self, path: str | os.PathLike[str], shuffled: bool, keys: Sequence[Any] | str | None = None) -> None:
        self.path, self._shuffled = _data_file(path), shuffled
        self.note = b""  # what follows the pickled keys, where Tensorpack does not look
        environment = _environment(self.path)
        with environment.begin() as reading:
            stored, listed = reading.get(_KEYS), keys
            if isinstance(keys, str):
                listed = map(keys.format, range(environment.stat()["entries"] - (stored is not None)))  # type: ignore[assignment]
            elif keys is None:
                listed = reading.cursor().iternext(values=False) if stored is None else self._read_keys(stored)
            self._keys = ByteStrings(key.encode() if isinstance(key, str) else key for key in listed)  # type: ignore[union-attr]

    def _read_keys(self, stored: bytes) -> Any:
        try:
            if not codec.is_pickle(stored):
                return codec.load(stored)
            keys = codec.unpickle(file := io.BytesIO(stored))
        except codec.NeedsTrust as error:
            raise ValueError(f"The list of keys in {self.path} was not opened: {error}.") from error
        except Exception as error:
            raise codec.explain(f"The list of keys in {self.path}", error) from error
        self.note = file.read()
        return keys

    def __len__(self) -> int:
        return len(self._keys)

    def name(self, number: int) -> str:
        return f"Record {self._keys[number].decode(errors='backslashreplace')} of {self.path}"

    def raw(self, number: int, cache: dict[str, Any]) -> list[bytes]:
        """The key and the value. `cache` keeps the file open."""
        if "lmdb" not in cache:
            cache["lmdb"] = _environment(self.path, readahead=not self._shuffled)
        with cache["lmdb"].begin() as reading:
            value = reading.get(key := self._keys[number])
        if value is None:
            raise LookupError(f"{self.name(number)} is missing. Check `keys`, or write the file again.")
        return [key, value]

    def datapoint(self, number: int, cache: dict[str, Any], trusted: bool = False) -> Any:
        value = self.raw(number, cache)[1]
        try:
            return codec.load(value, trusted)
        except Exception as error:
            raise codec.explain(self.name(number), error) from error


def write_records(
    flow: Iterable[Any],
    path: str | os.PathLike[str],
    encode: Callable[[Any], bytes],
    write_frequency: int = 5000,
    note: bytes = b"",
    needs_records: bool = False,
) -> int:
    """Write one pass, and return its length. The file appears only once it is whole."""
    from tqdm import tqdm  # here, or every data process would pay for it as it starts

    target, library = _data_file(path), _lmdb()
    if target.exists():
        raise FileExistsError(f"{target} exists, and is never overwritten. Delete it, or choose another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    keys: list[bytes] = []
    with (
        files.replacing_by_name(target) as partial,
        library.open(str(partial), _FIRST_MAP_BYTES, subdir=False, lock=False, sync=False) as environment,
    ):
        pending, pending_bytes = [], 0
        for datapoint in tqdm(flow, desc=target.name, total=length_of(flow), mininterval=1):
            keys.append(b"%08d" % len(keys))
            pending.append((keys[-1], value := encode(datapoint)))
            pending_bytes += len(value)
            if len(pending) >= write_frequency or pending_bytes > _MOST_PENDING_BYTES:
                _commit(environment, pending, target)
                pending, pending_bytes = [], 0
        if needs_records and not keys:
            raise ValueError(f"Nothing could be read, so {target} was not written. Check the source.")
        _commit(environment, [*pending, (_KEYS, encode(keys) + note)], target)
    return len(keys)


def _commit(environment: Any, records: list[tuple[bytes, bytes]], target: Path) -> None:
    """A full map undoes the whole transaction, so all of it is written again."""
    while True:
        try:
            with environment.begin(write=True) as writing:
                writing.cursor().putmulti(records)
            return
        except _lmdb().MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])
        except _lmdb().Error as error:
            raise OSError(f"Could not write {target}: {error}. Check that the disk has room.") from error
