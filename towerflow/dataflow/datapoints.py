"""Stacking, copying and comparing datapoints."""

import collections
import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from towerflow.dataflow.rows import Rows, as_components, count_rows, is_array, part_range, split  # noqa: F401
from towerflow.utils import nested, notices
from towerflow.utils.nested import map_leaves, map_values

_MOST_DENSE = 1 << 24  # elements of a sparse tensor that is hashed as its dense form


class UnevenSamples(ValueError):
    """Samples cannot be stacked. `odd_one` is the place of the first whose layout is the rarest."""

    odd_one = 0

    @classmethod
    def among(cls, layouts: Sequence[Any], message: str) -> "UnevenSamples":
        """Return the error for samples that have these `layouts`."""
        error, counts = cls(message), collections.Counter(layouts)
        error.odd_one = min(range(len(layouts)), key=lambda place: counts[layouts[place]])
        return error


def stack(samples: Sequence[Any], use_list: bool = False) -> Any:
    """Return one datapoint whose components have a row for each of `samples`: arrays, or lists with `use_list`."""
    join = (lambda name, column: Rows(column)) if use_list else _stack_column
    if nested.is_record(samples[0]) and not nested.is_opaque(samples[0]):
        return nested.rebuild(samples[0], list(_by_column(list(map(nested.children, samples)), join, "").values()))
    samples = [as_components(sample) for sample in samples]
    return _by_column(samples, join, "")


def _by_column(samples: Sequence[Any], join: Any, prefix: str) -> Any:
    named = isinstance(samples[0], Mapping)
    layouts = [frozenset(map(str, s)) if isinstance(s, Mapping) else None if s is None else len(s) for s in samples]
    if len(set(layouts)) > 1:
        found = " and ".join(str(sorted(k) if isinstance(k, frozenset) else k) for k in dict.fromkeys(layouts))
        message = f"The samples of a batch must have the same components, but they have {found}."
        raise UnevenSamples.among(layouts, message)
    keys = list(samples[0]) if named else range(len(samples[0]))
    columns = [join(f"{prefix}{key}", [sample[key] for sample in samples]) for key in keys]
    return dict(zip(keys, columns, strict=True)) if named else columns


def _stack_column(name: str, column: list[Any]) -> Any:
    first = column[0]
    if isinstance(first, Mapping):
        return _by_column(column, _stack_column, f"{name}.")
    if not is_array(first) and not isinstance(first, (int, float, list, tuple, np.number, np.bool_)):
        if first is None and any(isinstance(value, (int, float)) for value in column):
            _warn_of_mixture(name)
        return column
    try:
        if is_array(first) and not isinstance(first, np.ndarray):
            return sys.modules["torch"].stack(column)
        batch = np.asarray(column)
    except (ValueError, RuntimeError) as error:
        shapes = list(map(_shape_of, column))
        raise UnevenSamples.among(
            shapes,
            f"Component {name} cannot be stacked: its samples have the shapes {', '.join(dict.fromkeys(shapes))}. "
            "Resize or pad them to one shape, or keep them as a list with BatchData(..., use_list=True).",
        ) from error
    if type(first) in (int, float):
        if batch.dtype.kind == "f":
            return batch if loses_whole_units(batch) else batch.astype(np.float32)
        if batch.dtype.kind == "i" and np.abs(batch).max() < 2**31:
            return batch.astype(np.int32)
        if batch.dtype.kind in "OU":
            _warn_of_mixture(name)
    return batch


def _shape_of(value: Any) -> str:
    try:
        return str(tuple(value.shape) if is_array(value) else np.shape(value))
    except (ValueError, RuntimeError):
        return "ragged"


def _warn_of_mixture(name: str) -> None:
    notices.warn_once(
        f"Component {name} has None or text among its numbers, so such a batch of it is no array of numbers. pandas "
        "stores NaN as None. If the model uses it, fill or drop those samples with MapData."
    )


def loses_whole_units(values: Any) -> bool:
    """Return whether float32 is too coarse for the float64 array or tensor `values`, as it is for Unix times."""
    if not (abs(values) > 2**24).any():
        return False
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32) if isinstance(values, np.ndarray) else values.float()
        return bool((abs(rounded - values) >= 1).any())


def copy_arrays(datapoint: Any) -> Any:
    """Return `datapoint` with its arrays and tensors copied, so that its source may reuse its buffers."""

    def copy(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone() if is_array(leaf) else leaf

    return map_leaves(copy, datapoint)


def copy_components(datapoint: Any) -> Any:
    """Return a copy of `datapoint` as `copy_arrays` does, but save the cost of looking inside lists."""
    components = as_components(datapoint)

    def copy(value: Any) -> Any:
        return value if isinstance(value, (list, tuple)) else copy_arrays(value)

    return map_values(copy, components) if isinstance(components, Mapping) else [copy(value) for value in components]


def first_length(datapoint: Any) -> int:
    """Return the length of the first array or list in `datapoint`, or 1. Checkpoints hold it, so the rule is fixed."""

    def lengths(values: Any) -> Iterator[int]:
        for value in values.values() if isinstance(values, Mapping) else values:
            if isinstance(value, Mapping):
                yield from lengths(value)
            elif isinstance(value, (list, tuple)) or (is_array(value) and value.ndim):
                yield len(value) if isinstance(value, (list, tuple, np.ndarray)) else value.size(0)

    return next(lengths(datapoint if isinstance(datapoint, tuple) else as_components(datapoint)), 1)


def fingerprint(datapoint: Any) -> str:
    """Return a hash of the values in `datapoint`. Checkpoints hold it, so the rule is fixed."""
    digest = hashlib.blake2b(digest_size=16)

    def add(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            digest.update(b"" if leaf.dtype.hasobject else leaf.tobytes())
        elif is_array(leaf):
            digest.update(_tensor_bytes(leaf))
        elif isinstance(leaf, (int, float, str, bytes, np.generic)):
            digest.update(str(leaf).encode(errors="replace"))
        return leaf

    map_leaves(add, datapoint, whole=nested.is_record)
    return digest.hexdigest()


def component(datapoint: Any, index: Any) -> Any:
    """Return `datapoint[index]`, or raise an error that lists the components."""
    try:
        return datapoint[index]
    except (LookupError, TypeError):
        known = list(datapoint) if isinstance(datapoint, Mapping) else list(range(len(as_components(datapoint))))
        raise LookupError(f"The datapoint has no component {index!r}. Use one of {known}.") from None


def _tensor_bytes(tensor: Any) -> bytes:
    torch = sys.modules["torch"]
    if tensor.is_nested:
        return b"".join(map(_tensor_bytes, tensor.unbind()))
    if tensor.layout is not torch.strided and tensor.numel() > _MOST_DENSE:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return _tensor_bytes(entries.indices()) + _tensor_bytes(entries.values())
    dense = tensor.detach().to_dense()
    # NumPy has no bfloat16. And `numpy()` makes a tensor's memory fixed in size for good, so it gets a copy.
    return dense.to("cpu", torch.float32 if dense.is_floating_point() else dense.dtype, copy=True).numpy().tobytes()
