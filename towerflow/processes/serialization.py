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
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from towerflow.processes.memory_maps import MappedFiles
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.utils import seeding
from towerflow.utils.linux import SharedBlock, aligned

if TYPE_CHECKING:  # data processes need not import torch
    import torch

_SHARE_FROM_BYTES = 128 * 1024
_LONGEST_TEXT_BYTES = 16 << 20
# Once a Hugging Face model has returned hidden states, it has hooks that must share a ContextVar with this module.
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"
Allocate = Callable[[int], np.ndarray]  # gives an array of that many bytes
_KeepInline = Callable[[pickle.PickleBuffer], bool]
Known = Sequence[Any] | Mapping[int, Any]  # the receiver's own objects, by their position in the sender's list


@dataclass
class Serialized:
    """A value pickled once, to be opened by any number of processes."""

    payload: bytes
    blocks: list[SharedBlock]
    spans: list[tuple[int, int]]  # where each large array lies in the last block

    @classmethod
    def pack(cls, value: Any, known: Sequence[Any] = ()) -> "Serialized":
        """Return `value` pickled. The objects in `known` are sent by their position, as the receiver has its own."""
        large: list[memoryview] = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _SHARE_FROM_BYTES:
                return True
            large.append(buffer.raw())
            return False

        payload, blocks = _Pickler(known, keep_inline).dumps(value)
        if not large:
            return cls(payload, blocks, [])
        try:
            block, spans = _share(large)
        except OSError:  # no shared memory to be had: the arrays travel in the message
            return cls(*_Pickler(known, None).dumps(value), [])
        return cls(payload, [*blocks, block], spans)

    @classmethod
    def pack_or_explain(cls, value: Any, problem: str, fix: str, known: Sequence[Any] = ()) -> "Serialized":
        """Return `pack(value, known)`. If a user's object cannot be pickled, a TypeError names `problem` and `fix`."""
        try:
            return cls.pack(value, known)
        except Exception as error:
            raise TypeError(f"{problem}: {error}. {fix}") from error

    @property
    def size(self) -> int:
        """The number of bytes, those in shared memory included."""
        return len(self.payload) + sum(block.size for block in self.blocks)

    def open(self, known: Known = (), share: bool = False, allocate: Allocate | None = None) -> Any:
        """Return a copy of the value, with the receiver's `known` objects in the places of the sender's.

        With `share`, large arrays stay in the one shared copy until they are written to. Otherwise they are read into
        new memory, which comes from `allocate` if that is given.
        """
        buffers: list[Any]
        if share and self.spans:
            memory = memoryview(self.blocks[-1].map(copy_on_write=True))
            buffers = [memory[start : start + size] for start, size in self.spans]
        else:
            buffers = [_read(self.blocks[-1], start, (allocate or _aligned_bytes)(size)) for start, size in self.spans]
        unpickler = _Unpickler(io.BytesIO(self.payload), buffers=buffers)
        unpickler.known, unpickler.blocks = known, self.blocks
        return unpickler.load()


class Call:
    """Pickles as a call of `function`, so whoever unpickles it runs that and gets its result."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


def is_copied_with(value: Any, target: Any, known: Sequence[Any] = ()) -> bool:
    """Return whether a process that is sent `Serialized.pack(value, known)` gets its own copy of `target`."""
    pickler = _Pickler(known, lambda buffer: False, MappedFiles())
    with contextlib.suppress(Exception):  # what cannot be pickled is not sent anywhere
        pickler.dumps(value)
    return id(target) in pickler.memo.copy()


def objects_in(value: Any) -> list[Any]:
    """Return the objects that pickling `value` reaches, other than numbers, or raise if it cannot be pickled."""
    pickler = _Pickler((), lambda buffer: False, MappedFiles())
    pickler.dumps(value)
    return [held for _, held in pickler.memo.copy().values()]


def checksum_of(value: Any) -> int:
    """Return a checksum of `value` as it would be sent to another process, without copying its arrays."""
    checksum = 0

    def add(buffer: pickle.PickleBuffer) -> bool:
        nonlocal checksum
        checksum = zlib.crc32(buffer.raw(), checksum)
        return False

    payload, _ = _Pickler((), add, MappedFiles()).dumps(value)
    return zlib.crc32(payload, checksum)


def module_state(module: "torch.nn.Module") -> Any:
    """Return the state that pickling `module` would keep. torch itself refuses a parametrized module."""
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


def _look_up(is_block: bool, index: int) -> Any:
    """Stands in a pickle for a shared block or for the receiver's own object. `_Unpickler` replaces it."""


def _tensor(raw: np.ndarray, dtype: "torch.dtype", shape: tuple[int, ...], device: str, grad: bool) -> "torch.Tensor":
    import torch

    usable = raw.flags.writeable and raw.ctypes.data % 64 == 0
    tensor = torch.from_numpy(raw) if usable else torch.tensor(raw)
    return tensor.view(dtype).view(shape).to(device).requires_grad_(grad)


@functools.cache
def _is_importable(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


def _global_name(obj: Any) -> str | None:
    """Return the name under which the module of the object's class keeps it, if there is one."""
    return next((name for name, value in vars(sys.modules[type(obj).__module__]).items() if value is obj), None)


def _survives_as_string(file: io.TextIOWrapper) -> bool:
    """cloudpickle sends an open text file as a StringIO, whose offsets count characters and not bytes."""
    if file.closed or not file.readable() or not file.seekable():
        return True  # cloudpickle deals with these
    text = os.pread(file.fileno(), _LONGEST_TEXT_BYTES, 0)
    return len(text) < _LONGEST_TEXT_BYTES and text.isascii() and b"\r" not in text


class _Pickler(cloudpickle.Pickler):
    """Extends cloudpickle to tensors, models, shared blocks, mapped files and modules that cannot be imported."""

    def __init__(self, known: Sequence[Any], keep_inline: _KeepInline | None, files: MappedFiles | None = None) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, protocol=5, buffer_callback=keep_inline)
        self._known = {id(item): index for index, item in enumerate(known)}
        self._blocks: list[SharedBlock] = []
        self._studied: dict[int, torch.nn.Module] = {}
        self._recipes: dict[int, Any] = {}
        self._files = files

    def dumps(self, value: Any) -> tuple[bytes, list[SharedBlock]]:
        """Return the pickle of `value`, and the shared blocks that it refers to."""
        self.dump(value)
        return self._output.getvalue(), self._blocks

    def reducer_override(self, obj: Any) -> Any:
        """Return how to rebuild `obj`, in the form of `__reduce__`."""
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, torch.nn.Module) and id(obj) not in self._studied:
            from towerflow.torch_utils import model_tensors

            # Learn which of a model's tensors need care, before any of them is reached.
            self._studied.update((id(module), module) for module in obj.modules())
            self._recipes.update(model_tensors.recipes_for_sending(obj))
        if id(obj) in self._known:
            return _look_up, (False, self._known[id(obj)])
        if id(obj) in self._recipes:
            return self._recipes[id(obj)]
        if name := seeding.name_of_global(obj):  # as after `from random import random`; a copy would never be seeded
            return seeding.global_generator, (name,)
        if type(obj).__module__ == _OUTPUT_CAPTURING and (name := _global_name(obj)):
            return getattr, (sys.modules[_OUTPUT_CAPTURING], name)
        if isinstance(obj, SharedBlock):
            self._blocks.append(obj)
            return _look_up, (True, len(self._blocks) - 1)
        if isinstance(obj, WithUserGlobals):  # it stays for the run, unlike a datapoint, whose buffer may be reused
            self._files = MappedFiles()
        if self._files and (by_reference := self._files.reduce(obj)):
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


def _reduce_tensor(tensor: "torch.Tensor") -> tuple[Any, ...] | None:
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
    """Puts the receiver's `known` objects and the message's `blocks` in their places."""

    known: Known
    blocks: list[SharedBlock]

    def find_class(self, module: str, name: str) -> Any:
        """Return the global `name` of `module`."""
        if (module, name) == (__name__, "_look_up"):
            return lambda is_block, index: (self.blocks if is_block else self.known)[index]
        return super().find_class(module, name)
