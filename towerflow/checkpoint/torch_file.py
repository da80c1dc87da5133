"""Opening a file of `torch.save` with its large tensors left in it."""

import contextlib
import struct
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from towerflow.checkpoint.tensor_bytes import Extent, OpenFile, Saved
from towerflow.torch_utils.lazy import Lazy
from towerflow.utils.nested import map_leaves, rebuild

LEAST_LAZY_BYTES = 1 << 20
WEIGHT_KEYS = ("model", "state_dict", "model_state_dict")  # where programs keep the weights in their checkpoints


def load(file: OpenFile, lazily: bool) -> Any:
    """Return the file's content, running no code. With `lazily`, the large tensors of a run's state are `Lazy`."""
    if lazily:
        # An old or compressed file, or one with sparse or quantised tensors, is loaded whole.
        with contextlib.suppress(Exception):
            return _load_lazily(file)
    file.file.seek(0)
    return torch.load(file.file, map_location="cpu", weights_only=True)


def _stored_records(file: OpenFile) -> dict[int, int]:
    """Return the size of each uncompressed record of the zip archive, by the position of its first byte."""
    records = {}
    with zipfile.ZipFile(file.file) as archive:
        for record in archive.infolist():
            if record.filename.endswith("/byteorder") and archive.read(record).decode() != sys.byteorder:
                raise ValueError("The bytes must be swapped.")
            if record.compress_type == zipfile.ZIP_STORED:
                file.read_into(header := memoryview(bytearray(30)), record.header_offset)
                name_and_extra = sum(struct.unpack("<HH", header[26:]))
                records[record.header_offset + len(header) + name_and_extra] = record.file_size
    return records


def _load_lazily(file: OpenFile) -> Any:
    records, found = _stored_records(file), {}
    file.file.seek(0)
    state = torch.load(file.file, map_location="meta", weights_only=True)

    def with_values(meta: Any, may_be_lazy: bool) -> Any:
        if not isinstance(meta, torch.Tensor):
            return meta
        if type(meta) not in (torch.Tensor, torch.nn.Parameter) or meta.is_conj() or meta.is_neg() or meta.is_quantized:
            raise ValueError("It is more than its bytes.")
        storage: Any = meta.untyped_storage()
        if records[storage._checkpoint_offset] != storage.nbytes():  # torch works out the position without looking
            raise ValueError("Another program has packed the archive.")
        start = storage._checkpoint_offset + meta.storage_offset() * meta.itemsize
        key = start, meta.dtype, meta.shape, meta.stride(), may_be_lazy
        if key not in found:  # tied weights stay one tensor
            lazy = _lazy_like(meta, file, start)
            found[key] = lazy if may_be_lazy and meta.nbytes >= LEAST_LAZY_BYTES else lazy.fetch()
        return found[key]

    def section(key: Any, value: Any) -> Any:
        may_be_lazy = key in (*WEIGHT_KEYS, "optimizer", "trainer", "callbacks") or isinstance(value, torch.Tensor)
        return map_leaves(lambda leaf: with_values(leaf, may_be_lazy), value)

    if not isinstance(state, Mapping):
        return section(None, state)
    return rebuild(state, [section(key, value) for key, value in state.items()])


def _lazy_like(meta: torch.Tensor, file: OpenFile, start: int) -> Lazy:
    view = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="meta")
    size = view.untyped_storage().nbytes()
    shape = meta.shape if meta.is_contiguous() else [size // meta.itemsize]
    return Lazy(Saved(shape, meta.dtype, [Extent(file, start, size)]), view)
