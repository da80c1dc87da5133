"""Flows to and from LMDB."""

import os
from collections.abc import Sequence
from typing import Any

from towerflow.dataflow.base import place_of
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.serialize import codec
from towerflow.dataflow.serialize.lmdb_file import Records, write_records
from towerflow.dataflow.sources import Shuffled
from towerflow.utils import checks


class LMDBData(Shuffled):
    """Yields `[key, value]` as bytes, from any LMDB.

    `keys` is a list, or a format string such as "{:0>8d}". By default they are the file's own.
    """

    def __init__(
        self, lmdb_path: str | os.PathLike[str], shuffle: bool = True, keys: Sequence[Any] | str | None = None
    ) -> None:
        self._records = Records(lmdb_path, shuffle, keys)
        self.shuffle = shuffle

    def __len__(self) -> int:
        return len(self._records)

    def _item(self, number: int) -> Any:
        return self._records.raw(number, place_of(self).cache)


class _Datapoints(LMDBData):
    def __init__(self, path: str | os.PathLike[str], shuffle: bool, trusted: bool) -> None:
        super().__init__(path, shuffle)
        self._trusted = trusted

    def _item(self, number: int) -> Any:
        return self._records.datapoint(number, place_of(self).cache, self._trusted)


class LMDBSerializer:
    @staticmethod
    def save(df: Any, path: str | os.PathLike[str], write_frequency: int = 5000) -> None:
        """Write one pass to a new file, or into `path` if that is a folder. It commits every `write_frequency`."""
        encoders = {"pickle": codec.to_pickle, "msgpack": codec.to_msgpack}
        checks.one_of("TENSORPACK_SERIALIZE", choice := os.environ.get("TENSORPACK_SERIALIZE") or "pickle", encoders)
        with fresh_pass(df) as flow:
            write_records(flow, path, encoders[choice], checks.whole_number("write_frequency", write_frequency))

    @staticmethod
    def load(path: str | os.PathLike[str], shuffle: bool = True, *, trusted: bool = False) -> LMDBData:
        """An indexed flow of the datapoints. Only with `trusted` may they hold objects that run code when opened."""
        return _Datapoints(path, shuffle, trusted)
