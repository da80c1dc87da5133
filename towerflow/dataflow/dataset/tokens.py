"""Flat files of token ids, as nanoGPT writes them."""

import io
from typing import Any

import numpy as np

from towerflow.dataflow.dataset.data_files import DataFile, Paths
from towerflow.dataflow.dataset.file_index import BLOCK_BYTES, BadData, FileIndex
from towerflow.dataflow.dataset.file_source import MAX_RECORD_BYTES, Options, SpanSource
from towerflow.utils import checks

_DEFAULT_DTYPE = "uint16"
_LONGEST_HEADER = 4096
_NOT_FLAT = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip, as .npz and .pt files are"}


def _layout(file: DataFile, dtype: np.dtype[Any]) -> tuple[int, np.dtype[Any]]:
    """Return the offset of the first token in `file`, and the type of its tokens."""
    head = file.read(0, min(file.size, _LONGEST_HEADER)) if file.size else b""
    for magic in filter(head.startswith, _NOT_FLAT):
        raise BadData(f"{file.name} is packed with {_NOT_FLAT[magic]}. Write the tokens with np.save or array.tofile.")
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        if file.size % dtype.itemsize:
            raise BadData(
                f"{file.name} has {file.size:,} bytes, which is no whole number of {dtype} tokens. "
                "It is cut short, or needs another dtype."
            )
        return 0, dtype
    try:
        major, _ = np.lib.format.read_magic(stream := io.BytesIO(head))
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, stored = read_header(stream)
    except ValueError as error:
        raise BadData(f"{file.name} has a damaged header ({checks.shorten(str(error))}). Replace it.") from None
    if len(shape) != 1 or stored.kind not in "iu":
        raise BadData(f"{file.name} holds {stored} of shape {shape}. Save one flat array of integers.")
    if dtype not in (stored, _DEFAULT_DTYPE):
        raise ValueError(f"{file.name} holds {stored}, not {dtype}. Leave dtype out, as a .npy file states its own.")
    if (expected := stream.tell() + shape[0] * stored.itemsize) != file.size:
        raise BadData(f"{file.name} has {file.size:,} bytes, but its header makes it {expected:,}. Replace it.")
    return stream.tell(), stored


class Tokens(SpanSource):
    """Yields `[inputs, targets]`: `length` tokens of a flat file as int64, and the token after each.

    The file holds raw numbers of `dtype`, or is a .npy file. The windows do not overlap, and what is left of a file
    after its last whole window is not used. `path` may also be a folder, a glob, a URL, or a list of them.
    """

    suffixes = ((".bin", ".npy"),)

    def __init__(
        self,
        path: Paths,
        length: int,
        dtype: Any = _DEFAULT_DTYPE,
        shuffle: bool = True,
        *,
        storage_options: Options = None,
    ) -> None:
        self.length = checks.whole_number("length", length)
        if np.dtype(dtype).kind not in "iu":
            raise ValueError(f"dtype must be an integer type, such as 'uint16' or 'uint32', not {checks.quote(dtype)}.")
        super().__init__(path, shuffle, "raise", MAX_RECORD_BYTES, storage_options)
        self._layouts = [_layout(file, np.dtype(dtype)) for file in self._files]
        self._adopt([self._index_of(file, *layout) for file, layout in zip(self._files, self._layouts, strict=True)])
        if not len(self):
            raise ValueError(f"{self._files[0].name} has too few tokens for one window, which takes {length + 1}.")

    def _index_of(self, file: DataFile, offset: int, dtype: np.dtype[Any]) -> FileIndex:
        size = self.length * dtype.itemsize  # of a window, without its last target
        windows, in_block = max(file.size - offset - dtype.itemsize, 0) // size, -(-BLOCK_BYTES // size)
        firsts = np.arange(0, windows, in_block)
        counts, starts = np.minimum(windows - firsts, in_block), offset + firsts * size
        blocks: Any = np.stack([starts, starts + counts * size + dtype.itemsize, firsts, counts, counts * size], 1)
        return FileIndex(blocks)

    def describe_order(self) -> dict[str, Any]:
        return {"length of a window of tokens": self.length, **super().describe_order()}

    def _span(self, block: int, place: int) -> tuple[int, int]:
        width = self._layouts[self._file_of_block[block]][1].itemsize
        start = int(self._blocks[block, 0]) + place * self.length * width
        return start, start + (self.length + 1) * width

    def _parse(self, content: bytes, file: int) -> Any:
        tokens = np.frombuffer(content, self._layouts[file][1])
        return [tokens[:-1].astype(np.int64), tokens[1:].astype(np.int64)]
