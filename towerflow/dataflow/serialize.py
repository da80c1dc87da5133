"""Saving a flow's datapoints to a file and reading them back, in Tensorpack's formats.

An LMDB file has its records under 8-digit numbers, which are listed under `__keys__`. An `.npz` file has the whole
flow as an array of objects called `buffer`.
"""

import io
import os
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towerflow.dataflow import codec
from towerflow.dataflow.base import Transient, length_of
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.sources import ByteStrings, DataFromList, Shuffled
from towerflow.folders import files
from towerflow.utils import checks

_KEYS = b"__keys__"
_FIRST_MAP_BYTES = 1 << 26
_MOST_PENDING_BYTES = 1 << 28

# LMDB refuses to open a file twice in one process.
_open: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()
_opening = threading.Lock()
_NPZ_MEMBER = "buffer.npy"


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


class Records(Shuffled):
    """The base class of the flows over an LMDB's records. Each process opens the file when it first reads it."""

    _db_handle = Transient[Any]()

    def _list_records(self, path: str | os.PathLike[str], keys: Sequence[Any] | str | None = None) -> None:
        self._db_path = _data_file(path)
        self._db_note = b""  # what follows the pickled keys, where Tensorpack does not look
        environment = _environment(self._db_path)
        with environment.begin() as reading:
            stored, listed = reading.get(_KEYS), keys
            if isinstance(keys, str):
                listed = map(keys.format, range(environment.stat()["entries"] - (stored is not None)))  # type: ignore[assignment]
            elif keys is None:
                listed = reading.cursor().iternext(values=False) if stored is None else self._read_keys(stored)
            self._db_keys = ByteStrings(key.encode() if isinstance(key, str) else key for key in listed)  # type: ignore[union-attr]

    def _read_keys(self, stored: bytes) -> Any:
        try:
            if not codec.is_pickle(stored):
                return codec.load(stored)
            keys = codec.unpickle(file := io.BytesIO(stored))
        except codec.NeedsTrust as error:
            raise ValueError(f"The list of keys in {self._db_path} was not opened: {error}.") from error
        except Exception as error:
            raise codec.explain(f"The list of keys in {self._db_path}", error) from error
        self._db_note = file.read()
        return keys

    def __len__(self) -> int:
        return len(self._db_keys)

    def name_of(self, number: int) -> str:
        """Return the name of record `number`, for messages."""
        return f"Record {self._db_keys[number].decode(errors='backslashreplace')} of {self._db_path}"

    def _key_and_value(self, number: int) -> list[bytes]:
        if (environment := self._db_handle) is None:
            # Most of what the kernel read ahead of shuffled reads would leave its cache unused.
            environment = self._db_handle = _environment(self._db_path, readahead=not self.shuffle)
        with environment.begin() as reading:
            value = reading.get(key := self._db_keys[number])
        if value is None:
            raise LookupError(f"{self.name_of(number)} is missing. Check `keys`, or write the file again.")
        return [key, value]

    def _datapoint(self, number: int, trusted: bool = False) -> Any:
        value = self._key_and_value(number)[1]
        try:
            return codec.load(value, trusted)
        except Exception as error:
            raise codec.explain(self.name_of(number), error) from error


class LMDBData(Records):
    """Yields `[key, value]` as bytes, from any LMDB.

    `keys` is a list, or a format string such as "{:0>8d}". By default they are the file's own.
    """

    def __init__(
        self, lmdb_path: str | os.PathLike[str], shuffle: bool = True, keys: Sequence[Any] | str | None = None
    ) -> None:
        self._list_records(lmdb_path, keys)
        self.shuffle = shuffle

    def _item(self, number: int) -> Any:
        return self._key_and_value(number)


class _Datapoints(LMDBData):
    """Yields the decoded values of an LMDB."""

    def __init__(self, path: str | os.PathLike[str], shuffle: bool, trusted: bool) -> None:
        super().__init__(path, shuffle)
        self._trusted = trusted

    def _item(self, number: int) -> Any:
        return self._datapoint(number, self._trusted)


class LMDBSerializer:
    """Saves a flow to an LMDB file, and loads it again."""

    @staticmethod
    def save(df: Any, path: str | os.PathLike[str], write_frequency: int = 5000) -> None:
        """Write a pass of `df` to a new file at `path`, or in that folder, `write_frequency` records at a time."""
        encoders = {"pickle": codec.to_pickle, "msgpack": codec.to_msgpack}
        checks.one_of("TENSORPACK_SERIALIZE", choice := os.environ.get("TENSORPACK_SERIALIZE") or "pickle", encoders)
        with fresh_pass(df) as flow:
            write_records(flow, path, encoders[choice], checks.whole_number("write_frequency", write_frequency))

    @staticmethod
    def load(path: str | os.PathLike[str], shuffle: bool = True, *, trusted: bool = False) -> LMDBData:
        """Return an indexed flow of the datapoints at `path`. Only with `trusted` may opening them run code."""
        return _Datapoints(path, shuffle, trusted)


def write_records(
    flow: Iterable[Any],
    path: str | os.PathLike[str],
    encode: Callable[[Any], bytes],
    write_frequency: int = 5000,
    note: bytes = b"",
    needs_records: bool = False,
) -> int:
    """Write a pass of `flow` to `path` through `encode`, and return its length. The file appears only when complete."""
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
    """Write `records` in one transaction. A full map undoes all of it, so it is then written again."""
    while True:
        try:
            with environment.begin(write=True) as writing:
                writing.cursor().putmulti(records)
            return
        except _lmdb().MapFullError:
            environment.set_mapsize(2 * environment.info()["map_size"])
        except _lmdb().Error as error:
            raise OSError(f"Could not write {target}: {error}. Check that the disk has room.") from error


def _with_suffix(path: str | os.PathLike[str]) -> Path:
    return Path(os.fspath(path).removesuffix(".npz") + ".npz").expanduser()


class NumpySerializer:
    """Saves a flow to a `.npz` file, and loads it again."""

    @staticmethod
    def save(df: Any, path: str | os.PathLike[str]) -> None:
        """Write a pass of `df`, which must fit in memory, to `path`. As in NumPy, `.npz` is added if it is missing."""
        with fresh_pass(df) as flow:
            buffer = np.fromiter(map(copy_arrays, flow), object)
        target = _with_suffix(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            files.replacing(target) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open(_NPZ_MEMBER, "w", force_zip64=True) as member,
        ):
            np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(buffer))
            member.write(codec.to_pickle(buffer))

    @staticmethod
    def load(path: str | os.PathLike[str], shuffle: bool = True, *, trusted: bool = False) -> DataFromList:
        """Return an indexed flow of the datapoints at `path`. Only with `trusted` may opening them run code."""
        source = Path(path).expanduser() if Path(path).expanduser().is_file() else _with_suffix(path)
        with open(source, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive, archive.open(_NPZ_MEMBER) as member:
                    np.lib.format.read_magic(member)
                    if np.lib.format.read_array_header_1_0(member)[2].hasobject:
                        buffer = codec.unpickle(member, trusted)
                    else:
                        member.seek(0)
                        buffer = np.lib.format.read_array(member)
            except Exception as error:
                raise codec.explain(str(source), error) from error
        return DataFromList([list(point) if buffer.ndim > 1 else point for point in buffer], shuffle)
