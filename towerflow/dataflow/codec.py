"""Encoding datapoints as pickle or msgpack. Decoding rebuilds plain values and arrays, and runs no other code."""

import collections
import io
import pickle
from typing import IO, Any

import numpy as np

from towerflow.dataflow.datapoints import is_array
from towerflow.utils import checks


class NeedsTrust(pickle.UnpicklingError):
    """A pickle holds an object that is rebuilt only if the user trusts the file."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it holds {name}, and rebuilding that could run code")


def _array_over(shape: Any, dtype: Any, buffer: Any, order: Any = "C") -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)  # unlike ndarray(), it refuses object pointers


def _from_buffer(buffer: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> np.ndarray:
    if order == "K":
        return _array_over(shape, dtype, buffer).transpose(axes)
    return _array_over(shape, dtype, buffer, order)


_NUMPY_INTERNALS = {
    "_reconstruct": lambda *_: np.empty(0),  # its state follows
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0] if dtype.itemsize else dtype.type(),
}
_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _array_over,
    ("numpy", "dtype"): np.dtype,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # how protocol 2 writes bytes
    **{
        (module, kind.__name__): kind
        for module in ("builtins", "__builtin__")
        for kind in (bytes, bytearray, complex, frozenset, range, set, slice)
    },
    **{
        (f"numpy.{package}.{module}", name): function
        for package in ("core", "_core")
        for module in ("multiarray", "numeric")
        for name, function in _NUMPY_INTERNALS.items()
    },
    **{("numpy", name): kind for name, kind in np.sctypeDict.items() if issubclass(kind, np.number)},
    ("numpy", "bool"): np.bool_,
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that rebuilds only plain values and arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise NeedsTrust(f"{module}.{name}")
        return _ALLOWED[module, name]


def unpickle(content: bytes | IO[bytes], trusted: bool = False) -> Any:
    """Return the value that is pickled in `content`. Only with `trusted` may that run arbitrary code."""
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    return (pickle.Unpickler if trusted else _Unpickler)(file, encoding="bytes").load()  # for Python 2's files


class _Pickler(pickle.Pickler):
    """Pickles arrays without NumPy's private modules, which the older releases that Tensorpack needs do not have."""

    def reducer_override(self, obj: Any) -> Any:
        if is_array(obj):
            obj = obj if isinstance(obj, np.ndarray) else obj.detach().cpu().numpy()
            if obj.size and obj.itemsize and not obj.dtype.hasobject and not isinstance(obj, np.ma.MaskedArray):
                return np.ndarray, (obj.shape, obj.dtype, bytearray(obj.tobytes()))
            return obj.__reduce__()
        if isinstance(obj, np.number) and obj.dtype.kind in "iuf" and obj.itemsize <= 8:
            return obj.dtype.type, (obj.item(),)
        return NotImplemented


def to_pickle(value: Any) -> bytes:
    """Return `value` pickled. Tensors are stored as arrays, as opening torch's own pickles runs code."""
    file = io.BytesIO()
    _Pickler(file, protocol=4).dump(value)
    return file.getvalue()


def to_msgpack(value: Any) -> bytes:
    """Return `value` as msgpack, with arrays in the format of msgpack-numpy."""

    def encode(obj: Any) -> Any:
        array = np.asarray(obj)
        if not (is_array(obj) or isinstance(obj, np.generic)) or array.dtype.kind in "OV":
            raise TypeError(f"msgpack cannot hold {obj!r:.60}. Unset TENSORPACK_SERIALIZE to use pickle.")
        shape = {b"kind": b"", b"shape": array.shape} if is_array(obj) else {}
        return {b"nd": is_array(obj), b"type": array.dtype.str, **shape, b"data": array.tobytes()}

    return checks.import_extra("msgpack", "msgpack").packb(value, default=encode)


def _from_msgpack(content: bytes, trusted: bool) -> Any:
    # Not msgpack-numpy's own hook, which unpickles arrays of objects.
    def decode(fields: dict[Any, Any]) -> Any:
        if b"complex" in fields and b"data" in fields:
            return complex(fields[b"data"])
        if b"nd" not in fields or b"type" not in fields:
            return fields
        if fields.get(b"kind") == b"O":
            return unpickle(fields[b"data"], trusted)
        dtype = [tuple(part) for part in fields[b"type"]] if fields.get(b"kind") == b"V" else fields[b"type"]
        array = _array_over(fields.get(b"shape", ()), dtype, bytearray(fields[b"data"]))
        return array if fields[b"nd"] else array[()]

    return checks.import_extra("msgpack", "msgpack").unpackb(content, object_hook=decode, strict_map_key=False)


def is_pickle(content: bytes) -> bool:
    """Return whether `content` is a pickle rather than msgpack."""
    return content.startswith(b"\x80") and len(content) > 1  # in msgpack, that byte is a whole empty map


def load(content: bytes, trusted: bool = False) -> Any:
    """Return the value in `content`, in either format. Only with `trusted` may that run arbitrary code."""
    return unpickle(content, trusted) if is_pickle(content) else _from_msgpack(content, trusted)


def explain(name: str, error: Exception) -> Exception:
    """Return the exception to raise when decoding the file or record `name` has failed with `error`."""
    if isinstance(error, NeedsTrust):
        return ValueError(f"{name} was not opened: {error}. If you trust the file's author, pass trusted=True.")
    if isinstance(error, (ImportError, MemoryError)):
        return error
    return ValueError(f"{name} is damaged, or is in neither pickle nor msgpack ({error!r:.100}). Write the file again.")
