"""Flat files of token ids, as nanoGPT writes them."""

import io
import re
import struct
from typing import Any

import numpy as np

from towerflow.dataflow.dataset.data_files import DataFile, Paths, codec_of
from towerflow.dataflow.dataset.file_index import BLOCK_BYTES, BadData, FileIndex
from towerflow.dataflow.dataset.file_source import MAX_RECORD_BYTES, Options, SpanSource
from towerflow.utils import checks

_DEFAULT_DTYPE = "uint16"
_LONGEST_HEADER = 4096
_LLM_C_TYPES, _LLM_C_HEADER = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}, 1024
_LEAST_TO_JUDGE = 32  # tokens


def _check_raw(file: DataFile, head: bytes, dtype: np.dtype[Any]) -> None:
    """Raise if a file without a header plainly does not hold tokens of `dtype`."""
    if file.size % dtype.itemsize:
        raise BadData(
            f"{file.name} has {file.size:,} bytes, which is no whole number of {dtype} tokens. "
            "It is cut short, or needs another dtype."
        )
    if len(tokens := np.frombuffer(head, dtype)) < _LEAST_TO_JUDGE:
        return
    if dtype.itemsize > 1 and re.fullmatch(rb"[\s -~]+", head) and len(set(head)) > dtype.itemsize:
        raise BadData(f"{file.name} holds text. Write the tokens with np.save or array.tofile.")
    # The upper half of a wider id is 0, or else at most 3 for the largest vocabularies.
    low, high = int(tokens[::2].max()), int(tokens[1::2].max())
    if dtype.itemsize < 8 and low > 0 and high <= (3 if low > 30_000 and dtype.itemsize == 2 else 0):
        raise BadData(
            f"{file.name} seems to hold wider numbers than {dtype}, as it begins with {tokens[:8].tolist()}. "
            "Pass its dtype, or write it with np.save, which records that."
        )


def _layout(file: DataFile, dtype: np.dtype[Any]) -> tuple[int, np.dtype[Any]]:
    """Return the offset of the first token in `file`, and the type of its tokens."""
    head = file.read(0, min(file.size, _LONGEST_HEADER)) if file.size else b""
    if codec := codec_of(head):
        raise BadData(f"{file.name} is packed with {codec}. Write the tokens with np.save or array.tofile.")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        offset, count, stored = _npy_header(file, head)
    elif head[:4] in _LLM_C_TYPES and len(head) >= _LLM_C_HEADER:
        offset, count, stored = _LLM_C_HEADER, struct.unpack_from("<i", head, 8)[0], np.dtype(_LLM_C_TYPES[head[:4]])
    else:
        _check_raw(file, head, dtype)
        return 0, dtype
    if dtype not in (stored, _DEFAULT_DTYPE):
        raise ValueError(f"{file.name} holds {stored}, not {dtype}. Leave dtype out, as the file states its own.")
    if (expected := offset + count * stored.itemsize) != file.size:
        raise BadData(f"{file.name} has {file.size:,} bytes, but its header makes it {expected:,}. Replace it.")
    return offset, stored


def _npy_header(file: DataFile, head: bytes) -> tuple[int, int, np.dtype[Any]]:
    """Return the offset of the first token, the number of tokens and their type."""
    try:
        major, _ = np.lib.format.read_magic(stream := io.BytesIO(head))
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, stored = read_header(stream)
    except ValueError as error:
        raise BadData(f"{file.name} has a damaged header ({checks.shorten(str(error))}). Replace it.") from None
    if len(shape) != 1 or stored.kind not in "iu":
        raise BadData(f"{file.name} holds {stored} of shape {shape}. Save one flat array of integers.")
    return stream.tell(), shape[0], stored


class Tokens(SpanSource):
    """Yields `[inputs, targets]`: `length` tokens of a flat file as int64, and the token after each.

    The file holds raw numbers of `dtype`, or has NumPy's or llm.c's header. The windows do not overlap, and what is
    left of a file after its last whole window is not used. `path` may also be a folder, a glob, a URL, or a list.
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
