"""Pickling arrays and tensors that lie in a memory-mapped file as a reference to that file.

They are recognised by their address, so it does not matter which library mapped the file or how the view was taken.
"""

import bisect
import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import pickle
import socket
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from towerflow.utils import logger

if TYPE_CHECKING:  # data processes need not import torch
    import torch

_DELETED = " (deleted)"
# Memory that processes share and reuse. It has a path, but is no file of the user's.
_NOT_FILES = ("/memfd:", "/SYSV", "/dev/zero", "/dev/shm/torch_", "/dev/shm/plasma")
_MOST_COPIED_BYTES = 32 << 20  # of a file that only this process can still read
_COMPARED_PAGES = 64
_PAGES_AT_ONCE = 1 << 20
_Layout = tuple[tuple[int, ...], Any, tuple[int, ...]]  # a shape, numpy's or torch's dtype, and strides


class MappedFileMissing(OSError):
    """This process cannot open the file that the sender has mapped."""


@dataclass
class _Region:
    """A range of this process's addresses that shows a file, as /proc/self/maps lists it."""

    start: int
    end: int
    permissions: str
    offset: int
    inode: int
    path: str


@dataclass
class _Mapping:
    """What another process needs to map the same bytes."""

    paths: list[str]  # the file's name, then any descriptor that outlasts the name
    offset: int
    size: int
    access: int
    identity: tuple[Any, ...]
    contents: tuple[Any, ...]
    written: list[tuple[int, pickle.PickleBuffer]]  # the parts of a copy-on-write map that the file does not have

    @functools.cached_property
    def memory(self) -> mmap.mmap:
        """The receiver's map of the file, which all views in one pickle share."""
        for path in filter(os.path.isfile, self.paths):  # on another machine, a descriptor's path may lead to a pipe
            with contextlib.suppress(OSError), open(path, "r+b" if self.access == mmap.ACCESS_WRITE else "rb") as file:
                own = _identity(fd := file.fileno())
                if own == self.identity or (own[0] != self.identity[0] and _contents(fd, self.access) == self.contents):
                    memory = mmap.mmap(fd, self.size, access=self.access, offset=self.offset)
                    for start, part in self.written:
                        memory[start : start + memoryview(part).nbytes] = part
                    return memory
        raise MappedFileMissing(
            f"{self.paths[0]} is memory-mapped, but on {socket.gethostname()} that file is missing, unreadable or "
            "different. Keep the same file at that path on every machine, or load it into memory, as np.array(mapped) "
            "does."
        )


class MappedFiles:
    """The files that this process has mapped. Use one for each pickle, whose views of a file then share one map."""

    def __init__(self) -> None:
        self._regions = _read_regions()
        self._mappings: dict[int | None, _Mapping | None] = {}

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """Return a value for `reducer_override`, or None if `obj` is no view of a mapped file."""
        if type(obj) in (np.ndarray, np.memmap, np.recarray):
            return self._reduce_array(obj)
        if torch := sys.modules.get("torch"):
            if isinstance(obj, (torch.nn.Module, torch.nn.Parameter)):
                # Loaders map weights too, but each replica needs its own, on machines that may not have that file.
                weights = [obj] if torch.is_tensor(obj) else [*obj._parameters.values(), *obj._buffers.values()]
                self._mappings.update((self._region_at(_address_of(tensor)), None) for tensor in weights)
            elif type(obj) is torch.Tensor and not obj.requires_grad:
                return self._reduce_tensor(obj)
        return None

    def _region_at(self, address: int) -> int | None:
        number = bisect.bisect_right(self._regions, address, key=lambda region: region.start) - 1
        return number if number >= 0 and address < self._regions[number].end else None

    def _reduce_array(self, array: np.ndarray) -> tuple[Any, ...] | None:
        if array.flags.owndata or not (found := self._find(array.ctypes.data, array.shape, array.strides)):
            return None
        attributes = {name: getattr(array, name) for name in ("filename", "offset", "mode") if type(array) is np.memmap}
        return _array, (
            *found,
            type(array),
            (array.shape, array.dtype, array.strides),
            array.flags.writeable,
            attributes,
        )

    def _reduce_tensor(self, tensor: "torch.Tensor") -> tuple[Any, ...] | None:
        if not (address := _address_of(tensor)) or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            return None
        found = self._find(address, tensor.shape, [stride * tensor.element_size() for stride in tensor.stride()])
        return found and (_tensor, (*found, (tuple(tensor.shape), tensor.dtype, tensor.stride())))

    def _find(self, address: int, shape: Sequence[int], strides: Sequence[int]) -> tuple[_Mapping, int] | None:
        """The mapping that holds a whole view, and the place of the view's first item in it."""
        if (number := self._region_at(address)) is None or 0 in shape:
            return None
        region, reaches = self._regions[number], [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
        lowest, highest = (address + sum(side(reach, 0) for reach in reaches) for side in (min, max))
        if lowest < region.start or highest >= region.end:
            return None
        if number not in self._mappings:
            self._mappings[number] = self._describe(region)
        mapping = self._mappings[number]
        return (mapping, address - region.start) if mapping else None

    def _describe(self, region: _Region) -> _Mapping | None:
        name = region.path.removesuffix(_DELETED)
        by_name = [region.path] if os.path.isfile(region.path) else []
        paths = by_name + self._descriptors.get((region.path, region.inode), [])[:1]
        is_shared, is_writable = "s" in region.permissions, "w" in region.permissions
        access = mmap.ACCESS_READ if not is_writable else mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_COPY
        try:
            if not paths:
                raise FileNotFoundError("it was deleted or replaced")
            with open(paths[0], "rb") as file:
                size = min(region.end - region.start, os.fstat(file.fileno()).st_size - region.offset)
                marks = _identity(file.fileno()), _contents(file.fileno(), access)
            written = _written_parts(region.start, size) if access == mmap.ACCESS_COPY else []
        except OSError as error:
            if region.end - region.start > _MOST_COPIED_BYTES:
                raise pickle.PicklingError(f"other processes cannot map {name}, as {error}") from error
            logger.warning("Other processes cannot map %s (%s), so its arrays are copied into memory.", name, error)
            return None
        return _Mapping([name, *paths[len(by_name) :]], region.offset, size, access, *marks, written)

    @functools.cached_property
    def _descriptors(self) -> dict[tuple[str, int], list[str]]:
        """This process's open files, by path and inode. Python's `mmap` keeps its file open."""
        found: dict[tuple[str, int], list[str]] = {}
        for link in Path("/proc/self").resolve().glob("fd/*"):
            with contextlib.suppress(OSError):  # it was closed meanwhile
                found.setdefault((os.readlink(link), link.stat().st_ino), []).append(str(link))
        return found


def _address_of(tensor: Any) -> int:
    """0 unless it is a dense tensor in the host's memory."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return tensor.data_ptr() if is_plain and tensor.is_cpu and tensor.layout == torch.strided else 0


def _read_regions() -> list[_Region]:
    regions: list[_Region] = []
    with contextlib.suppress(OSError):  # only Linux has the list, and only there are other processes started
        for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
            fields = os.fsdecode(line).split(maxsplit=5)
            if len(fields) < 6 or not fields[5].startswith("/") or fields[5].startswith(_NOT_FILES):
                continue
            start, end = (int(address, 16) for address in fields[0].split("-"))
            new = _Region(start, end, fields[1], int(fields[2], 16), int(fields[4]), fields[5].replace("\\012", "\n"))
            if regions and _continues(regions[-1], new):  # `madvise` cuts a map in several
                regions[-1].end = end
            else:
                regions.append(new)
    return regions


def _continues(first: _Region, second: _Region) -> bool:
    is_alike = (first.path, first.inode, first.permissions) == (second.path, second.inode, second.permissions)
    return is_alike and first.end == second.start and second.offset - first.offset == second.start - first.start


def _written_parts(start: int, size: int) -> list[tuple[int, pickle.PickleBuffer]]:
    """The runs of pages that were copied on writing, and so are in memory or swapped but no longer part of the file."""
    pages, parts = -(-size // mmap.PAGESIZE), []
    with open("/proc/self/pagemap", "rb") as table:
        for first in range(0, pages, _PAGES_AT_ONCE):
            table.seek(8 * (start // mmap.PAGESIZE + first))
            flags = np.frombuffer(table.read(8 * min(_PAGES_AT_ONCE, pages - first)), np.uint64) >> np.uint64(61)
            is_written = (flags == 0b100) | (flags == 0b010)  # the bits mean present, swapped, and part of a file
            edges = np.flatnonzero(np.diff(is_written, prepend=False, append=False)) + first
            for begin, end in (edges * mmap.PAGESIZE).reshape(-1, 2).tolist():
                memory = (ctypes.c_uint8 * (min(end, size) - begin)).from_address(start + begin)
                parts.append((begin, pickle.PickleBuffer(memory)))
    return parts


def _identity(fd: int) -> tuple[Any, ...]:
    """Where this process finds its files, and which of them this is."""
    place = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/mnt")
    return place, (status := os.fstat(fd)).st_dev, status.st_ino


def _contents(fd: int, access: int) -> tuple[Any, ...]:
    """What another machine's file must match. Reading all of it could take hours, so pages are sampled."""
    status, digest = os.fstat(fd), hashlib.blake2b()
    last = max(status.st_size - 4096, 0)
    for offset in sorted({last * number // (_COMPARED_PAGES - 1) for number in range(_COMPARED_PAGES)}):
        digest.update(os.pread(fd, 4096, offset))
    return status.st_size, digest.digest(), status.st_mtime_ns if access == mmap.ACCESS_WRITE else None


def _array(
    mapping: _Mapping, start: int, kind: type[np.ndarray], layout: _Layout, writeable: bool, attributes: dict[str, Any]
) -> np.ndarray:
    shape, dtype, strides = layout
    array = np.ndarray.__new__(kind, shape, dtype, mapping.memory, start, strides)
    if not writeable:
        array.flags.writeable = False
    if attributes:
        vars(array).update(attributes, _mmap=mapping.memory)
    return array


def _tensor(mapping: _Mapping, start: int, layout: _Layout) -> "torch.Tensor":
    import torch

    shape, dtype, strides = layout
    items = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a read-only file is not writable, which the sender was told
        return torch.frombuffer(mapping.memory, dtype=dtype, count=items, offset=start).as_strided(shape, strides)
