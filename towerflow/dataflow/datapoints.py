"""Counting, cutting, stacking and comparing datapoints."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towerflow.utils.nested import map_leaves, map_values, same_sequence


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return (torch is not None and isinstance(value, torch.Tensor)) or isinstance(value, np.ndarray)


def as_components(datapoint: Any) -> Any:
    """A datapoint is a list or a mapping of components. A bare array counts as a list of one."""
    if isinstance(datapoint, (list, tuple, Mapping)):
        return datapoint
    if is_array(datapoint):
        return [datapoint]
    raise TypeError(
        f"A datapoint must be a list or a dict of components, but the dataflow gave {type(datapoint).__name__}. "
        "Yield, for example, [images, labels]."
    )


def rows_in(component: Any) -> int | None:
    """Its length or, for a mapping, that of its first value that has one."""
    if is_array(component):
        shape = component.shape
        return shape[0] if shape else None
    if isinstance(component, (list, tuple)):
        return len(component)
    if isinstance(component, Mapping):
        return next((rows for rows in map(rows_in, component.values()) if rows is not None), None)
    return None


def _row_counts(components: Any, prefix: str = "") -> dict[str, int | None]:
    counts: dict[str, int | None] = {}
    for key, value in components.items() if isinstance(components, Mapping) else enumerate(components):
        if isinstance(value, Mapping):
            counts.update(_row_counts(value, f"{prefix}{key}."))
        elif value is not None:
            counts[f"{prefix}{key}"] = rows_in(value)
    return counts


def count_rows(datapoint: Any) -> int:
    """The length of the first component that has one, or else 1."""
    components = as_components(datapoint)
    for component in components if isinstance(components, (list, tuple)) else components.values():
        if (rows := rows_in(component)) is not None:
            return rows
    return 1


def part_range(total: int, part: int, parts: int) -> range:
    """One of `parts` consecutive ranges whose sizes differ by at most one, larger first."""
    size, larger = divmod(total, parts)
    start = part * size + min(part, larger)
    return range(start, start + size + (part < larger))


def split(datapoint: Any, wanted: range, parts: int) -> list[Any]:
    """Cut a datapoint along axis 0 and return the wanted parts. A part with no rows is None."""
    if parts == 1:
        return [datapoint]
    datapoint = as_components(datapoint)
    counts = _row_counts(datapoint)
    rows = next(iter(counts.values()), None)
    if rows is None or set(counts.values()) != {rows}:
        found = ", ".join(f"component {name} has {count or 'none'}" for name, count in counts.items())
        raise ValueError(
            f"split_batch=True needs the same number of rows in every component, but {found}. "
            "Batch the data with BatchData, or use split_batch=False to give each tower a whole datapoint."
        )

    def cut(value: Any, span: range) -> Any:
        if isinstance(value, Mapping):
            return map_values(lambda item: cut(item, span), value)
        return None if value is None else value[span.start : span.stop]

    def cut_all(span: range) -> Any:
        return cut(datapoint, span) if isinstance(datapoint, Mapping) else [cut(c, span) for c in datapoint]

    spans = (part_range(rows, part, parts) for part in wanted)
    return [cut_all(span) if span else None for span in spans]


def stack(samples: Sequence[Any], use_list: bool = False) -> Any:
    """Make one datapoint whose components have a row for each sample."""
    samples = [as_components(sample) for sample in samples]
    join = (lambda name, column: column) if use_list else _stack_column
    return _by_column(samples, join, "")


def _by_column(samples: Sequence[Any], join: Any, prefix: str) -> Any:
    named = isinstance(samples[0], Mapping)
    layouts = {frozenset(map(str, s)) if isinstance(s, Mapping) else len(s) for s in samples}
    if len(layouts) > 1:
        found = " and ".join(str(sorted(k) if isinstance(k, frozenset) else k) for k in layouts)
        raise ValueError(f"The samples of a batch must have the same components, but they have {found}.")
    keys = list(samples[0]) if named else range(len(samples[0]))
    columns = [join(f"{prefix}{key}", [sample[key] for sample in samples]) for key in keys]
    return dict(zip(keys, columns, strict=True)) if named else columns


def _stack_column(name: str, column: list[Any]) -> Any:
    first = column[0]
    if isinstance(first, Mapping):
        return _by_column(column, _stack_column, f"{name}.")
    if not is_array(first) and not isinstance(first, (int, float, list, tuple, np.number, np.bool_)):
        return column
    try:
        if is_array(first) and not isinstance(first, np.ndarray):
            return sys.modules["torch"].stack(column)
        batch = np.asarray(column)
    except (ValueError, RuntimeError) as error:
        shapes = dict.fromkeys(tuple(x.shape) if is_array(x) else np.asarray(x, object).shape for x in column)
        raise ValueError(
            f"Component {name} cannot be stacked: its samples have the shapes {', '.join(map(str, shapes))}. "
            "Resize or pad them to one shape, or keep them as a list with BatchData(..., use_list=True)."
        ) from error
    if type(first) in (int, float):
        if batch.dtype.kind == "f":
            return batch.astype(np.float32)
        if batch.dtype.kind == "i" and np.abs(batch).max() < 2**31:
            return batch.astype(np.int32)
    return batch


def copy_arrays(datapoint: Any) -> Any:
    """For a datapoint that is kept while its source, which may reuse its buffers, moves on."""

    def copy(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone() if is_array(leaf) else leaf

    return map_leaves(copy, datapoint)


def copy_components(datapoint: Any) -> Any:
    """Like `copy_arrays`, without the cost of looking inside components that are lists."""
    components = as_components(datapoint)

    def copy(value: Any) -> Any:
        return value if isinstance(value, (list, tuple)) else copy_arrays(value)

    return map_values(copy, components) if isinstance(components, Mapping) else [copy(value) for value in components]


def fingerprint(datapoint: Any) -> str:
    digest = hashlib.blake2b(digest_size=16)

    def add(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            digest.update(b"" if leaf.dtype.hasobject else leaf.tobytes())
        elif is_array(leaf):
            digest.update(_tensor_bytes(leaf))
        elif isinstance(leaf, (int, float, str, bytes, np.generic)):
            digest.update(str(leaf).encode(errors="replace"))
        return leaf

    map_leaves(add, datapoint)
    return digest.hexdigest()


def component(datapoint: Any, index: Any) -> Any:
    try:
        return datapoint[index]
    except (LookupError, TypeError):
        known = list(datapoint) if isinstance(datapoint, Mapping) else list(range(len(as_components(datapoint))))
        raise LookupError(f"The datapoint has no component {index!r}. Use one of {known}.") from None


def replace_component(datapoint: Any, index: Any, value: Any) -> Any:
    if isinstance(datapoint, Mapping):
        return {**datapoint, index: value}
    items = list(datapoint)
    items[index] = value
    return same_sequence(datapoint, items)


def _tensor_bytes(tensor: Any) -> bytes:
    dense = tensor.detach().cpu().to_dense()
    return (dense.float() if dense.is_floating_point() else dense).numpy().tobytes()  # NumPy has no bfloat16
