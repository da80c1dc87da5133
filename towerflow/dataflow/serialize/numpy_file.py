"""Storing a whole flow in one `.npz` file, as an array of objects called `buffer`."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.serialize import codec
from towerflow.dataflow.sources import DataFromList
from towerflow.folders import files

_MEMBER = "buffer.npy"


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
            archive.open(_MEMBER, "w", force_zip64=True) as member,
        ):
            np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(buffer))
            member.write(codec.to_pickle(buffer))

    @staticmethod
    def load(path: str | os.PathLike[str], shuffle: bool = True, *, trusted: bool = False) -> DataFromList:
        """Return an indexed flow of the datapoints at `path`. Only with `trusted` may opening them run code."""
        source = Path(path).expanduser() if Path(path).expanduser().is_file() else _with_suffix(path)
        with open(source, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive, archive.open(_MEMBER) as member:
                    np.lib.format.read_magic(member)
                    if np.lib.format.read_array_header_1_0(member)[2].hasobject:
                        buffer = codec.unpickle(member, trusted)
                    else:
                        member.seek(0)
                        buffer = np.lib.format.read_array(member)
            except Exception as error:
                raise codec.explain(str(source), error) from error
        return DataFromList([list(point) if buffer.ndim > 1 else point for point in buffer], shuffle)
