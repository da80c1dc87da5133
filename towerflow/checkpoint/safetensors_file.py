"""Writing and reading safetensors a tensor at a time.

The library writes only from a dict that is all in memory, with the GIL held, and reads through a private mapping of
the whole file. So it checks each file here, and the bytes are moved without it.
"""

import json
from collections.abc import Iterator, Mapping

import safetensors
import torch

from towerflow.checkpoint.tensor_bytes import Extent, OpenFile, Saved, chunks_of
from towerflow.torch_utils.lazy import Lazy

_NAMES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bfloat16": "BF16", "bool": "BOOL", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0"},
}
TYPES: dict[torch.dtype, str] = {getattr(torch, name): code for name, code in _NAMES.items() if hasattr(torch, name)}
_METADATA = "__metadata__"


def can_hold(name: object, value: object) -> bool:
    """Return whether a safetensors file can hold `value` under `name`."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
    return is_dense and getattr(value, "dtype", None) in TYPES and isinstance(name, str) and name != _METADATA


def content(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a file that holds `tensors`, each chunk valid until the next."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each is aligned
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.itemsize
        header[name] = {"dtype": TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from chunks_of(tensors[name])


def entries(file: OpenFile) -> dict[str, tuple[list[int], torch.dtype, Extent]]:
    """Return the shape, the type and the place of each tensor in `file`, or raise a ValueError."""
    try:
        with safetensors.safe_open(file.path, "numpy"):  # unlike "pt", this maps it only for reading
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    file.read_into(length := memoryview(bytearray(8)), 0)
    file.read_into(text := memoryview(bytearray(int.from_bytes(length, "little"))), 8)
    header, types, found = json.loads(bytes(text)), {code: dtype for dtype, code in TYPES.items()}, {}
    header.pop(_METADATA, None)
    for name, entry in header.items():
        if entry["dtype"] not in types:
            raise ValueError(f"{name} has the type {entry['dtype']}, which towerflow does not read")
        start, end = entry["data_offsets"]
        found[name] = entry["shape"], types[entry["dtype"]], Extent(file, 8 + len(text) + start, end - start)
    return found


def load(file: OpenFile) -> dict[str, torch.Tensor]:
    """Return a `Lazy` for each tensor in `file`, or raise a ValueError."""
    return {name: Lazy(Saved(shape, dtype, [extent])) for name, (shape, dtype, extent) in entries(file).items()}
