"""Counting the rows (samples) of a batch and splitting it along them, however its arrays are nested.

A list of arrays may be rows, as ragged images are, or several batches, as two views of each sample are. The code
that made it can say which, with `Rows` or `Batches`. Otherwise the lengths of the other components decide.
"""

import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from towerflow.utils import nested, notices

Columns = dict[str, list[int]]  # by name, the row counts that each could have; a list's own length comes first


class Rows(list[Any]):
    """A list with an item for each row."""


class Batches(list[Any]):
    """A list whose items each have all the rows."""


def is_array(value: Any) -> bool:
    """Return whether `value` is a NumPy array or a tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return (torch is not None and isinstance(value, torch.Tensor)) or isinstance(value, np.ndarray)


def _is_shared(value: Any) -> bool:
    """Return whether each part of a split batch gets all of `value`. An int does not, as it may count the rows."""
    is_torchs = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    return value is None or isinstance(value, (str, bytes, bool, float, enum.Enum)) or is_torchs


def _is_packed(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.utils.rnn.PackedSequence)


def as_components(datapoint: Any) -> Any:
    """Return `datapoint` as a sequence or a mapping of components. A bare array or object becomes a list of one."""
    if isinstance(datapoint, (list, tuple, Mapping)):
        return [datapoint] if type(datapoint) is not list and _is_packed(datapoint) else datapoint
    if is_array(datapoint) or nested.is_record(datapoint):
        return [datapoint]
    raise TypeError(
        f"A datapoint must be a list or a dict of components, but the dataflow gave {type(datapoint).__name__}. "
        "Yield, for example, [images, labels]."
    )


def has_fields(value: Any) -> bool:
    """Return whether `value` is a container whose items are known to be parts of a batch, and not rows."""
    if isinstance(value, tuple) and (hasattr(value, "_fields") or hasattr(value, "n_fields")):
        return not _is_packed(value) and any(is_array(item) or nested.children(item) is not None for item in value)
    return isinstance(value, (Mapping, Batches)) or nested.is_record(value)


def _holds_arrays(value: Any) -> bool:
    if is_array(value):
        return True
    items = list((nested.children(value) or {}).values())
    is_uniform = isinstance(value, (list, tuple)) and len(items) > 16  # then it is data, and too long to search
    return any(map(_holds_arrays, items[:1] if is_uniform else items))


def _counts_its_fields(value: Any) -> bool:
    """Return whether the length of `value` counts its fields, while its arrays agree on another length."""
    fields = nested.children(value) or {}
    lengths = {counts[0] for _, counts in _columns(fields, "") if counts}
    return len(value) == len(fields) and len(lengths) == 1


def _columns(value: Any, name: str) -> Iterator[tuple[str, list[int]]]:
    if nested.is_record(value) and hasattr(value, "__len__") and not _counts_its_fields(value):
        yield name, [len(value)]
    elif has_fields(value):
        for key, item in (nested.children(value) or {}).items():
            if not _is_shared(item):
                yield from _columns(item, f"{name}.{key}")
    else:
        yield name, _readings(value)


def _readings(value: Any) -> list[int]:
    if is_array(value):
        return [len(value) if isinstance(value, np.ndarray) else value.size(0)] if value.ndim else []
    if _is_packed(value):
        return [int(value.batch_sizes[0])]
    if not isinstance(value, (list, tuple)):
        return []
    if isinstance(value, Rows) or not _holds_arrays(value):
        return [len(value)]
    common: list[int] | None = None
    for _, counts in (column for item in value if item is not None for column in _columns(item, "")):
        if not (common := counts if common is None else [count for count in common if count in counts]):
            break
    return [len(value), *(common or ())]


def _columns_of(datapoint: Any) -> Columns:
    components = (nested.children(as_components(datapoint)) or {}).items()
    wanted = ((key, value) for key, value in components if not _is_shared(value))
    return dict(column for key, value in wanted for column in _columns(value, str(key)))


def _decide(columns: Columns, quietly: bool) -> int | None:
    """Return the row count that most columns share, among those that the first column with rows could have."""
    name, counts = next(((name, counts) for name, counts in columns.items() if counts), ("", []))
    votes = {count: sum(count in other for other in columns.values()) for count in counts}
    best = [count for count in votes if votes[count] == max(votes.values())]
    if len(best) > 1 and not quietly:
        _say_what_is_assumed(name)
    return best[0] if best else None


def _say_what_is_assumed(name: str) -> None:
    notices.warn_once(
        f"Component {name} is a list of arrays, and nothing shows whether they are rows or whole batches, such as "
        "views of the same samples. They are taken for rows. If they are batches, define batch_weight to count "
        "their rows and, with split_batch=True, put them in a dict or give each a component of its own."
    )


def count_rows(datapoint: Any, quietly: bool = False) -> int:
    """Return the rows in the first component that has any, or 1, or 0 if most are empty. `quietly` stops warnings."""
    components = as_components(datapoint)
    first: Any = next(iter(_values(components)), None)
    if is_array(first) and first.ndim and (rows := _readings(first)[0]):  # the common case, which needs no walking
        return rows
    columns = _columns_of(components)
    filled = {name: counts for name, counts in columns.items() if counts and counts[0]}
    if (empty := sum(counts[:1] == [0] for counts in columns.values())) > len(filled):
        if filled and not quietly:
            notices.warn_once(
                f"A batch whose component {next(iter(filled))} has rows is skipped, as {empty} others "
                "have none. If it is still data, define batch_weight to count its rows."
            )
        return 0
    if (decided := _decide(filled, quietly)) is None and not quietly and not all(map(_is_plain, _values(components))):
        notices.warn_once(
            "The rows of a batch cannot be counted, so all batches weigh the same in means and "
            "gradients. If their sizes differ, define batch_weight to count their rows."
        )
    return 1 if decided is None else decided


def _values(components: Any) -> Any:
    return components if isinstance(components, (list, tuple)) else components.values()


def _is_plain(value: Any) -> bool:
    return is_array(value) or nested.is_simple(value)


def has_no_rows(component: Any) -> bool:
    """Return whether `component` is an empty batch. A value that is no batch at all, such as a number, is not."""
    if is_array(component):
        return _readings(component) == [0]
    return next((counts[0] for _, counts in _columns(component, "") if counts), None) == 0


def part_range(total: int, part: int, parts: int) -> range:
    """Return range number `part` of the `parts` that divide `total` items as evenly as possible, larger first."""
    size, larger = divmod(total, parts)
    start = part * size + min(part, larger)
    return range(start, start + size + (part < larger))


def split(datapoint: Any, wanted: range, parts: int, quietly: bool = False) -> list[Any]:
    """Cut `datapoint` into `parts` along axis 0, and return the `wanted` ones. A part with no rows is None."""
    if parts == 1:
        return [datapoint]
    columns = _columns_of(datapoint)
    rows = _decide(columns, quietly)
    if rows is None or not all(rows in counts for counts in columns.values()):
        raise _uneven(columns)
    for name, counts in () if quietly else columns.items():
        if counts.count(rows) > 1:  # as many batches as rows
            _say_what_is_assumed(name)

    def cut_all(span: range) -> Any:
        if (components := as_components(datapoint)) is not datapoint:
            return _cut(datapoint, rows, span)
        items = [_cut(value, rows, span) for value in (nested.children(components) or {}).values()]
        return items if type(components) is tuple else nested.rebuild(components, items)

    spans = (part_range(rows, part, parts) for part in wanted)
    return [cut_all(span) if span else None for span in spans]


def _uneven(columns: Columns) -> ValueError:
    found = ", ".join(f"component {name} has {counts[0] if counts else 'none'}" for name, counts in columns.items())
    return ValueError(
        f"split_batch=True needs the same number of rows in every component, but {found:.500}. "
        "Batch the data with BatchData, pass a number that all parts share as a float, or use "
        "split_batch=False to give each tower a whole datapoint."
    )


def _cut(value: Any, rows: int, span: range) -> Any:
    if _is_shared(value):
        return value
    if isinstance(value, np.ndarray):
        return value[span.start : span.stop]
    if is_array(value):
        return _cut_tensor(value, span)
    if _is_packed(value):
        return _cut_packed(value, span)
    is_list = isinstance(value, (list, tuple)) and not has_fields(value)
    if is_list and len(value) == rows:
        items = list(value[span.start : span.stop])
        return tuple(items) if isinstance(value, tuple) else nested.rebuild(value, items)
    fields = nested.children(value)
    if fields is None or (nested.is_record(value) and not _can_be_cut(fields, rows)):
        raise _uneven({type(value).__name__: [rows], **_columns_of(fields or {})})
    items = [_cut(item, rows, span) for item in fields.values()]
    return Batches(items) if type(value) is list else nested.rebuild(value, items)


def _can_be_cut(fields: dict[Any, Any], rows: int) -> bool:
    """Return whether all `fields` have `rows` rows. Those of a batch of graphs, for example, do not."""
    return all(rows in counts for _, counts in _columns(fields, ""))


def _cut_tensor(tensor: Any, span: range) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_nested:
        return torch.nested.as_nested_tensor(list(tensor.unbind()[span.start : span.stop]), layout=tensor.layout)
    if tensor.layout is not torch.strided:
        part = tensor.to_sparse_coo().narrow_copy(0, span.start, len(span)).coalesce()
        return part if tensor.is_sparse else part.to_sparse(layout=tensor.layout)
    part = tensor[span.start : span.stop]
    if type(part) is not type(tensor) and not isinstance(tensor, torch.nn.Parameter):  # torchvision's boxes, say
        vars(part := part.as_subclass(type(tensor))).update(vars(tensor))
    return part


def _cut_packed(packed: Any, span: range) -> Any:
    rnn = sys.modules["torch"].nn.utils.rnn
    sequences = rnn.unpack_sequence(packed)[span.start : span.stop]
    return rnn.pack_sequence(sequences, enforce_sorted=packed.sorted_indices is None)


def as_collated_by(collate_fn: Any, batch: Any) -> Any:
    """Return the `batch` that `collate_fn` has made, marked as `mark_collated` does if that is torch's default."""
    torch_data = sys.modules.get("torch.utils.data")
    return mark_collated(batch) if torch_data is not None and collate_fn is torch_data.default_collate else batch


def mark_collated(datapoint: Any) -> Any:
    """Return `datapoint`, a result of torch's default collation, with its lists (except of strings) as `Batches`."""

    def mark(value: Any, is_component: bool = True) -> Any:
        if is_array(value) or not (fields := nested.children(value)):
            return value
        if isinstance(value, (list, tuple)) and isinstance(value[0], (str, bytes)):
            return value
        items = [mark(item) for item in fields.values()]
        return Batches(items) if is_component and type(value) is list else nested.rebuild(value, items)

    return mark(datapoint, is_component=False)


def unmarked(value: Any) -> Any:
    """Return `value` with plain lists instead of `Rows` and `Batches`, as `forward` expects."""
    if is_array(value) or (fields := nested.children(value)) is None:
        return value
    items = [unmarked(item) for item in fields.values()]
    if isinstance(value, (Rows, Batches)):
        return items
    is_same = all(new is old for new, old in zip(items, fields.values(), strict=True))
    return value if is_same else nested.rebuild(value, items)
