"""Pickling for other processes: code by value where it must be, large arrays in shared memory."""

import contextlib
import copyreg
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from towerflow.processes.memory_maps import MappedFiles
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.utils.linux import SharedBlock, aligned

_SHARE_FROM_BYTES = 128 * 1024
_LONGEST_TEXT_BYTES = 16 << 20
Allocate = Callable[[int], np.ndarray]  # gives an array of that many bytes


@dataclass
class Serialized:
    """A value pickled once, to be opened by any number of processes."""

    payload: bytes
    blocks: list[SharedBlock]
    spans: list[tuple[int, int]]  # where each large array lies in the last block

    @classmethod
    def pack(cls, value: Any, known: Sequence[Any] = ()) -> "Serialized":
        """`known` lists objects that are sent by position, because the receiver has its own."""
        large: list[memoryview] = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _SHARE_FROM_BYTES:
                return True
            large.append(buffer.raw())
            return False

        payload, blocks = _Pickler.dumps(value, known, keep_inline)
        if not large:
            return cls(payload, blocks, [])
        try:
            block, spans = _share(large)
        except OSError:  # no shared memory to be had: the arrays travel in the message
            return cls(*_Pickler.dumps(value, known, None), [])
        return cls(payload, [*blocks, block], spans)

    @classmethod
    def pack_or_explain(cls, value: Any, problem: str, fix: str, known: Sequence[Any] = ()) -> "Serialized":
        """For users' objects, which may hold what cannot be pickled."""
        try:
            return cls.pack(value, known)
        except Exception as error:
            raise TypeError(f"{problem}: {error}. {fix}") from error

    @property
    def size(self) -> int:
        return len(self.payload) + sum(block.size for block in self.blocks)

    def open(self, known: Sequence[Any] = (), share: bool = False, allocate: Allocate | None = None) -> Any:
        """With `share`, large arrays stay in the one shared copy until they are written to.

        Otherwise they are read into new memory, which is `allocate`'s if that is given.
        """
        buffers: list[Any]
        if share and self.spans:
            memory = memoryview(self.blocks[-1].map(copy_on_write=True))
            buffers = [memory[start : start + size] for start, size in self.spans]
        else:
            buffers = [_read(self.blocks[-1], start, (allocate or _aligned_bytes)(size)) for start, size in self.spans]
        unpickler = _Unpickler(io.BytesIO(self.payload), buffers=buffers)
        unpickler.tables = {"_known": known, "_block": self.blocks}
        return unpickler.load()


def is_copied_with(value: Any, target: Any, known: Sequence[Any] = ()) -> bool:
    """Whether a process that is sent `value` gets its own copy of `target`."""
    found = []

    class Spy(_Pickler):
        files = MappedFiles()

        def persistent_id(self, obj: Any) -> None:
            if obj is target:
                found.append(obj)

    with contextlib.suppress(Exception):  # what cannot be pickled is not sent anywhere
        Spy.dumps(value, known, lambda buffer: False)
    return bool(found)


def module_state(module: Any) -> Any:
    """What pickling a torch module would keep. torch itself refuses parametrized ones."""
    return dict(vars(module)) if "parametrizations" in module._modules else module.__getstate__()


def _share(buffers: list[memoryview]) -> tuple[SharedBlock, list[tuple[int, int]]]:
    block = SharedBlock.allocate(sum(aligned(buffer.nbytes) for buffer in buffers))
    spans, start = [], 0
    for buffer in buffers:
        done = 0
        while done < buffer.nbytes:
            done += os.pwrite(block.fd, buffer[done:], start + done)
        spans.append((start, done))
        start += aligned(done)
    return block, spans


def _aligned_bytes(size: int) -> np.ndarray:
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


def _read(block: SharedBlock, start: int, result: np.ndarray) -> np.ndarray:
    done = 0
    while done < len(result):
        done += os.preadv(block.fd, [result[done:].data], start + done)
    return result


def _known(index: int) -> Any:
    """Stands in a pickle for the receiver's own object; `_Unpickler` resolves it."""


def _block(index: int) -> Any:
    """Stands in a pickle for a shared block; `_Unpickler` resolves it."""


def _tensor(raw: np.ndarray, dtype: Any, shape: tuple[int, ...], device_type: str, requires_grad: bool) -> Any:
    import torch

    usable = raw.flags.writeable and raw.ctypes.data % 64 == 0
    tensor = torch.from_numpy(raw) if usable else torch.tensor(raw)
    return tensor.view(dtype).view(shape).to(device_type).requires_grad_(requires_grad)


@functools.cache
def _is_importable(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


def _survives_as_string(file: io.TextIOWrapper) -> bool:
    """cloudpickle sends an open text file as a StringIO, whose offsets count characters and not bytes."""
    if file.closed or not file.readable() or not file.seekable():
        return True  # cloudpickle deals with these
    text = os.pread(file.fileno(), _LONGEST_TEXT_BYTES, 0)
    return len(text) < _LONGEST_TEXT_BYTES and text.isascii() and b"\r" not in text


class _Pickler(cloudpickle.Pickler):
    known: dict[int, int]
    blocks: list[SharedBlock]
    studied: dict[int, Any]
    recipes: dict[int, Any]
    files: MappedFiles | None = None

    @classmethod
    def dumps(cls, value: Any, known: Sequence[Any], keep_inline: Any) -> tuple[bytes, list[SharedBlock]]:
        file = io.BytesIO()
        pickler = cls(file, protocol=5, buffer_callback=keep_inline)
        pickler.known = {id(item): index for index, item in enumerate(known)}
        pickler.blocks, pickler.studied, pickler.recipes = [], {}, {}
        pickler.dump(value)
        return file.getvalue(), pickler.blocks

    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, torch.nn.Module) and id(obj) not in self.studied:
            self._study(obj)
        if id(obj) in self.known:
            return _known, (self.known[id(obj)],)
        if id(obj) in self.recipes:
            return self.recipes[id(obj)]
        if isinstance(obj, SharedBlock):
            self.blocks.append(obj)
            return _block, (len(self.blocks) - 1,)
        if isinstance(obj, WithUserGlobals):  # it stays for the run, unlike a datapoint, whose buffer may be reused
            self.files = MappedFiles()
        if self.files and (by_reference := self.files.reduce(obj)):
            return by_reference
        if isinstance(obj, io.TextIOWrapper) and not _survives_as_string(obj):
            raise pickle.PicklingError(f"cannot pickle the open file {obj.name!r}")
        if isinstance(obj, types.CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            if sys.modules.get(obj.__name__) is obj:  # such as torch.backends.cudnn, which cloudpickle refuses
                return importlib.import_module, (obj.__name__,)
        elif isinstance(obj, (type, types.FunctionType)):
            # A file loaded by its path is in sys.modules here, but a new interpreter cannot import it.
            module = sys.modules.get(obj.__module__)
            if module and module.__name__ != "__main__" and not _is_importable(module.__name__.split(".")[0]):
                cloudpickle.register_pickle_by_value(module)
        elif torch:
            if type(obj) is torch.Tensor and (reduced := _reduce_tensor(obj)):
                return reduced
            if isinstance(obj, torch.nn.Module) and "parametrizations" in obj._modules:
                return copyreg._reconstructor, (type(obj), object, None), module_state(obj)  # type: ignore[attr-defined]
        return super().reducer_override(obj)

    def _study(self, model: Any) -> None:
        """Learn which of a model's tensors need care, before any of them is reached."""
        from towerflow.torch_utils import model_tensors

        self.studied.update((id(module), module) for module in model.modules())
        self.recipes.update(model_tensors.recipes_for_sending(model))


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own pickling is slow, copies twice, names one particular GPU, and keeps each sparse tensor for good."""
    import torch

    if tensor.layout is not torch.strided:
        from towerflow.torch_utils import tensors

        if not tensors.is_sparse(tensor) or tensor.requires_grad:
            return None
        layout, coalesced = str(tensor.layout).removeprefix("torch."), tensor.is_sparse and tensor.is_coalesced()
        return tensors.from_sparse_parts, (tensors.sparse_parts(tensor), layout, tuple(tensor.shape), coalesced)
    if tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return None
    if not tensor.numel():
        where = {"dtype": tensor.dtype, "device": tensor.device.type, "requires_grad": tensor.requires_grad}
        return functools.partial(torch.empty, **where), (tuple(tensor.shape),)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    raw = np.from_dlpack(flat.view(torch.uint8))  # `numpy()` would leave the user's tensor unable to be resized
    return _tensor, (raw, tensor.dtype, tuple(tensor.shape), tensor.device.type, tensor.requires_grad)


class _Unpickler(pickle.Unpickler):
    tables: dict[str, Sequence[Any]]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self.tables:
            return self.tables[name].__getitem__
        return super().find_class(module, name)
