"""Tensors as bytes: hashing them, and reading them from open files on demand.

Files are read and never mapped, as mapped pages count as the process's memory and against its limits.
"""

import ctypes
import hashlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from towerflow.errors import CheckpointError
from towerflow.torch_utils.lazy import Source, fetched

_CHUNK = 1 << 22


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous CPU tensor. Going through `numpy()` would forbid resizing it for good."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def chunks_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield a dense tensor's bytes in row order, each chunk valid until the next. A plain CPU one is not copied."""
    if tensor.numel():
        values = fetched(tensor).detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = _memory_of(values)
        yield from (memory[start : start + _CHUNK] for start in range(0, len(memory), _CHUNK))


def digest(tensor: torch.Tensor) -> str:
    """Return the SHA-256 of the type, the shape and the values in row order, whatever the device and the strides."""
    if tensor.is_meta:
        raise ValueError("A tensor on the meta device has no values to hash. Load or initialise it first.")
    result, parts = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode()), [tensor]
    if tensor.is_quantized:
        parts = [tensor.dequantize()]
    elif tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        parts = [entries.indices(), entries.values()]
    for part in parts:
        for chunk in chunks_of(part):
            result.update(chunk)
    return result.hexdigest()


class OpenFile:
    """A file that stays open while a tensor needs it, and so stays readable if it is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self.file, self._lock = path, open(path, "rb"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._stamp = self._stamp_now()
        self.size = self._stamp[0]

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def read_into(self, memory: memoryview, start: int) -> None:
        """Fill `memory` with the bytes from `start` on, or raise if the file is no longer what was opened."""
        with self._lock:
            self.file.seek(start)
            if self.file.readinto(memory) != len(memory) or self._stamp_now() != self._stamp:
                raise CheckpointError(f"{self.path} was changed while it was being loaded. Leave it be, and run again.")

    def sha256(self, size: int) -> str:
        """Return the digest of the first `size` bytes."""
        result, memory = hashlib.sha256(), memoryview(bytearray(min(size, _CHUNK)))
        for start in range(0, size, _CHUNK):
            self.read_into(chunk := memory[: size - start], start)
            result.update(chunk)
        return result.hexdigest()


class Extent(NamedTuple):
    """Consecutive bytes of a file."""

    file: OpenFile
    start: int
    size: int


class Saved(Source):
    """The values of a tensor whose bytes are those of `extents`, one after the other."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, extents: Sequence[Extent]) -> None:
        super().__init__(shape, dtype)
        self._extents = [extent for extent in extents if extent.size]
        if (found := sum(extent.size for extent in extents)) != (needed := self.shape.numel() * dtype.itemsize):
            raise ValueError(f"it has {found} bytes, and the shape {list(shape)} in {dtype} needs {needed}")

    def read(self) -> torch.Tensor:
        """Return the values in a new tensor on the CPU."""
        values, done = torch.empty(self.shape, dtype=self.dtype, device="cpu"), 0
        for file, start, size in self._extents:
            file.read_into(_memory_of(values)[done : done + size], start)
            done += size
        return values
