"""Shards of rows: an "x" and a "y", each an array or several, cut into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints
from towerflow.dataflow.sources import DataFromArrays

Shard = dict[str, Any]


def as_shard(data: Any) -> Shard:
    """Return the shard for `(x, y)` or a dict. A tuple, or a list of arrays, holds several inputs or targets."""
    if not isinstance(data, Mapping):
        if not isinstance(data, (tuple, list)) or len(data) != 2:
            raise TypeError(f'A shard is a dict of arrays, {{"x": ..., "y": ...}}, not {data!r:.80}.')
        data = dict(zip("xy", data, strict=True))
    if "x" not in data:
        raise ValueError(f'A shard needs the key "x", and for training "y". This one has {list(data)}.')
    shard = {key: _as_arrays(data[key]) for key in "xy" if data.get(key) is not None}
    if len(set(counts := [array.shape[:1] for array in _arrays(shard)])) > 1 or not counts[0]:
        shapes = [array.shape for array in _arrays(shard)]
        raise ValueError(f"x and y need one row for each sample, but their shapes are {shapes}.")
    return shard


def _as_arrays(value: Any) -> Any:
    several = isinstance(value, tuple) or (isinstance(value, list) and value and datapoints.is_array(value[0]))
    return [_as_array(part) for part in value] if several else _as_array(value)


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return _stack(array) if array.dtype.hasobject and array.ndim == 1 and len(array) else array


def _stack(column: Iterable[Any]) -> np.ndarray:
    """Return one array from a table's cells, which may be lists, arrays or Spark's vectors."""

    def plain(cell: Any) -> Any:
        if cell is None:
            raise ValueError("The data has a missing value. Drop those rows, or fill them in.")
        is_nested = isinstance(cell, np.ndarray) and cell.dtype.hasobject
        return _stack(cell) if is_nested else cell.toArray() if hasattr(cell, "toArray") else cell

    cells = [plain(cell) for cell in column]
    try:
        return np.asarray(cells)
    except ValueError:
        raise ValueError("The rows of a column differ in their shapes. Pad or resize them to one shape.") from None


def from_columns(table: Mapping[str, Any], features: Sequence[str], labels: Sequence[str]) -> Shard:
    """Return a shard of the named columns. Columns of single numbers make one matrix, and others stay apart."""

    def pick(names: Sequence[str]) -> Any:
        arrays = [_as_array(table[n]) if isinstance(table[n], np.ndarray) else _stack(table[n]) for n in names]
        if len(arrays) > 1 and all(array.ndim == 1 for array in arrays):
            return np.stack(arrays, axis=1)
        return arrays[0] if len(arrays) == 1 else arrays

    return {"x": pick(features), **({"y": pick(labels)} if labels else {})}


def _arrays(shard: Shard) -> list[np.ndarray]:
    return [array for value in shard.values() for array in (value if isinstance(value, list) else [value])]


def _regroup(like: Shard, arrays: Iterator[Any]) -> Shard:
    return {k: [next(arrays) for _ in v] if isinstance(v, list) else next(arrays) for k, v in like.items()}


def count_rows(shard: Shard) -> int:
    """Return the number of rows in `shard`."""
    return len(_arrays(shard)[0])


def take_rows(shard: Shard, rows: slice) -> Shard:
    """Return a shard with the slice `rows` of each array of `shard`."""
    return _regroup(shard, (array[rows] for array in _arrays(shard)))


def join(shards: list[Shard]) -> Shard:
    """Return one shard with the rows of all `shards`, in order."""
    if len(shards) == 1:
        return shards[0]
    try:
        return _regroup(shards[0], iter(list(map(np.concatenate, zip(*map(_arrays, shards), strict=True)))))
    except ValueError as error:
        raise ValueError(f"The shards do not fit together: {error}. Give them the same keys and row shapes.") from None


class Rows(DataFromArrays):
    """A DataFlow of a shard's rows, each as `[x, y]`."""

    def __init__(self, shard: Shard, shuffle: bool) -> None:
        if "y" not in shard:
            raise ValueError('The data has no labels. Give (x, y), or shards with "x" and "y".')
        super().__init__(*_arrays(shard), shuffle=shuffle)
        self._like = {key: [None] * len(value) if isinstance(value, list) else None for key, value in shard.items()}

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        """Return the batch `[x, y]` for these `rows` of a pass, indexing each array once."""
        numbers = self.item_numbers(pass_num, rows)
        return list(_regroup(self._like, (array[numbers] for array in self.arrays)).values())
