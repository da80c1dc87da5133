"""CUDA tensors over the host's memory, and how much of it each card has given out."""

import collections
import weakref

import torch

from tests.support.simulated_gpu import order

CARD_BYTES = 16 << 30
allocated, peak, limit = collections.Counter(), collections.Counter(), {}  # by the card's index


def storage_on(device, host):
    index, size = device.index, host.nbytes()
    if allocated[index] + size > limit.get(index, CARD_BYTES):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on GPU {index}.")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
    storage.host, storage.block = host, order.Block()
    allocated[index] += size
    peak[index] = max(peak[index], allocated[index])
    weakref.finalize(host, _free, storage.block, index, size).atexit = False
    return storage


def _free(block, index, size):
    block.free()
    allocated[index] -= size


def resize(storage, size):
    """All the storage's tensors get the new memory. What the old does not cover is NaN in every type."""
    kept = storage.host[: min(size, storage.nbytes())]
    host = torch.UntypedStorage(size).fill_(255)
    host[: kept.nbytes()].copy_(kept)
    new = storage_on(storage.device, host)
    storage._swap_data_ptr_(torch._C._construct_storage_from_data_pointer(0, storage.device, 0))
    storage._swap_data_ptr_(new)
    vars(storage).update(vars(new))
    return storage


def use(tensor, name, is_write):
    """Raise if the current stream must not touch this tensor now."""
    if tensor.is_cuda and tensor.numel():
        if not (storage := tensor.untyped_storage()).nbytes():
            raise RuntimeError(f"CUDA error: {name} has accessed memory that was freed")
        storage.block.use(name, is_write)


def record_stream(tensor, stream):
    tensor.untyped_storage().block.recorded.add(stream.clock)


def on_card(tensor, device):
    """A CUDA tensor that takes over this one's memory."""
    storage = storage_on(device, tensor.untyped_storage())
    description = {
        "data_ptr": storage.data_ptr(),
        "nbytes": storage.nbytes(),
        "storage_offset": tensor.storage_offset(),
        "size": tensor.shape,
        "stride": tensor.stride(),
        "dtype": tensor.dtype,
        "device": device,
    }
    return _with_signs(torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(description, storage), tensor)


def on_host(tensor):
    """A CPU tensor on the same memory as this CUDA one."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_signs(alias, tensor)


def _with_signs(tensor, like):
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def pin(tensor):
    tensor.untyped_storage().page_locked = True
    return tensor


def is_pinned(tensor):
    """Only a view of the storage that was pinned counts, as torch cannot track the uploads from any other."""
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "page_locked")
