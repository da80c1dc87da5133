"""Reading, writing and moving tensors of any layout: strided, expanded, sparse, or sharing memory with others."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from towerflow.torch_utils import private_torch

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_IN_PLACE = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "ior", "iand")}
COMPRESSED = (*_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)


def is_sparse(tensor: torch.Tensor) -> bool:
    """Return whether the tensor has any sparse layout. torch's own `is_sparse` is true only of COO."""
    return tensor.layout is torch.sparse_coo or tensor.layout in COMPRESSED


def is_strided(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is plain numbers in one storage, which a shape and strides describe."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or is_wrapper)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's elements fill a block of memory, in any order, with no gap and no overlap."""
    return is_strided(tensor) and (tensor.is_contiguous() or tensor.stride() == dense_strides(tensor))


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the strides of a copy without gaps, which are the tensor's own if it has none."""
    return _dense_strides(tensor.shape, tensor.stride())


@functools.lru_cache(maxsize=4096)
def _dense_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    result, size = list(strides), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
        if shape[dim] > 1:
            result[dim], size = size, size * shape[dim]
    return tuple(result)


def same_order(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether two strided tensors have one shape and put their elements in the same places."""
    if one.shape != other.shape:
        return False
    ours, theirs = one.stride(), other.stride()
    return ours == theirs or all(a == b or size < 2 for a, b, size in zip(ours, theirs, one.shape, strict=True))


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return a sparse tensor's index tensors and, last, its values."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in _BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def from_sparse_parts(
    parts: Sequence[torch.Tensor], layout: str, shape: tuple[int, ...], coalesced: bool
) -> torch.Tensor:
    """Return the tensor whose `sparse_parts` are `parts`. `layout` is a name such as "sparse_csr"."""
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=False, is_coalesced=coalesced)
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=getattr(torch, layout), device=values.device, check_invariants=False
    )


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the numbers that a tensor stores, as a strided tensor. A sparse one's zeros are left out."""
    if is_sparse(tensor):
        return sparse_parts(tensor.coalesce() if tensor.is_sparse else tensor)[-1]
    return tensor.dequantize() if tensor.is_quantized else tensor


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether the tensor holds no infinity and no NaN."""
    values = stored_values(tensor.detach())
    is_float8 = values.is_floating_point() and values.element_size() == 1
    return bool((values.float() if is_float8 else values).isfinite().all())


def same_values(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """Return whether two tensors of any layout have the same type and values. A NaN equals a NaN."""
    if one is None or other is None:
        return one is other
    if one.is_nested and other.is_nested:
        return one.size(0) == other.size(0) and all(map(same_values, one.unbind(), other.unbind()))
    if (one.dtype, one.layout, one.shape) != (other.dtype, other.layout, other.shape):
        return False
    if is_sparse(one):
        return all(map(same_values, sparse_parts(one), sparse_parts(other)))
    other = other.to(one.device)
    if torch.equal(one, other):
        return True
    return one.is_floating_point() and bool(((one == other) | (one.isnan() & other.isnan())).all())


def is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether several of the tensor's elements are one number in memory, so that torch won't write to it."""
    if not is_strided(tensor) or 0 not in tensor.stride():
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


@torch.no_grad()
def write(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy `source` into `target`, even if that is expanded, or is sparse with another number of entries."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return write(target, source)
    if target.layout in COMPRESSED:
        target.resize_as_sparse_(source.to(target.device))
    elif is_expanded(target):
        first = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
        target, source = target[first], source[first]
    target.copy_(source)


def write_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source into its target as `write` does, in few kernels if all targets are dense."""
    if all(map(is_dense, targets)):
        private_torch.copy_each(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            write(target, source)


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the strided tensors that a call of the torch `function` with these arguments writes to."""
    name, targets = getattr(function, "__name__", ""), [kwargs.get("out")]
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith(("__", "requires_grad_"))):
        targets.append(args[0] if args else next(iter(kwargs.values()), None))
    found = (item for target in targets for item in (target if isinstance(target, (list, tuple)) else [target]))
    return [item for item in found if isinstance(item, torch.Tensor) and is_strided(item)]


def signs_of(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Return the tensor's conjugate bit and its negative bit, which `conj()` and its `imag` set."""
    return tensor.is_conj(), tensor.is_neg()


def with_signs(tensor: torch.Tensor, conjugated: bool, negated: bool) -> torch.Tensor:
    """Return a view of `tensor` with the conjugate and negative bits that `signs_of` reported."""
    tensor = tensor.conj() if conjugated else tensor
    return torch._neg_view(tensor) if negated else tensor


def add(left: torch.Tensor | None, right: torch.Tensor | None) -> torch.Tensor | None:
    """Return the sum of two gradients, which may be sparse or None. It overwrites a dense one with the result."""
    if left is None or right is None:
        return right if left is None else left
    if left.layout is not torch.strided:
        return left + right if right.layout is not torch.strided else right.add_(left)
    return left.add_(right)


def restrided(tensor: torch.Tensor, strides: Sequence[int], device: torch.device | None = None) -> torch.Tensor:
    """Return a copy of `tensor` in new memory with these `strides`, on `device` if that is given."""
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device or tensor.device)
    write(result, tensor.detach())
    return result


def laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return a gradient or an optimizer's state with the strides of its `parameter`, copying it only if need be."""
    if not is_dense(parameter) or not is_strided(tensor) or tensor.stride() == parameter.stride():
        return tensor
    return restrided(tensor, parameter.stride())


def view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """Return a tensor over an untyped `storage`. `offset` and `strides` count elements."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def relocate(parameter: torch.Tensor, new: torch.Tensor) -> bool:
    """Give a parameter the memory of `new`, which has its values, unless another tensor or array shares the old.

    Returns whether it has moved. Moving it would leave such a view behind, with values that never change again.
    """
    old = weakref.ref(parameter.untyped_storage())
    place = parameter.dtype, int(parameter.storage_offset()), parameter.shape, parameter.stride()
    signs, parameter.data = signs_of(parameter), new
    if (storage := old()) is not None:
        parameter.data = with_signs(view_of(storage, *place), *signs)
    return storage is None
