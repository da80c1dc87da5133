"""Running an operation on CUDA tensors with the CPU's kernel, under CUDA's rules."""

import functools
import os
import threading

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_gpu import memory
from tests.support.simulated_gpu.stream import queue

CARDS_VARIABLE = "TOWERFLOW_TEST_SIMULATED_CARDS"  # a test may set it to 3, for its workers too
generators = tuple(torch.Generator() for _ in range(3))
_drawing = threading.RLock()

_ONLY_DESCRIBE = {"_unsafe_view", "set_", "is_set_to"}
_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_MAY_COPY = {"to", "contiguous", "reshape", "flatten"}
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_FILLS = {"fill_", "full", "full_like"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READ_VALUES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "bincount"}


def count_cards():
    return int(os.environ.get(CARDS_VARIABLE, 2))


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= count_cards():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)(_map_tensors(function, item) for item in value) if type(value) in (list, tuple) else value


def _is_wrapper(kind):
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _place_of(tensor):
    return tensor.untyped_storage().data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _are_alike(columns, same_types):
    """Whether one kernel can walk these lists of tensors side by side."""
    for column in columns:
        kind = (columns[0] if same_types else column)[0].dtype
        for first, tensor in zip(columns[0], column, strict=True):
            strides = zip(first.shape, first.stride(), tensor.stride(), strict=False)
            if (tensor.device, tensor.shape, tensor.dtype) != (first.device, first.shape, kind):
                return False
            if any(size > 1 and one != other for size, one, other in strides):
                return False
    return True


def _count_launches(name, args):
    """A foreach operation falls back to a kernel for each tensor, and a fused optimizer refuses."""
    columns = [value for value in args[:5] if isinstance(value, list) and value and torch.is_tensor(value[0])]
    if name.startswith("_fused_") and columns and not _are_alike(columns, same_types=True):
        raise RuntimeError(f"{name}: params, grads and state must have the same dtype, device, and layout")
    is_slow = name.startswith("_foreach") and not _are_alike(columns, same_types=name != "_foreach_copy_")
    queue.launches[name] += len(columns[0]) if is_slow else 1


def _check_devices(name, tensors, listed):
    """A number may be a tensor on the host, unless it is in one of a fused optimizer's lists."""
    is_fused = name.startswith("_fused_")
    on_host = [tensor for tensor in tensors if tensor.is_cpu and (tensor.ndim or (is_fused and id(tensor) in listed))]
    devices = {tensor.device for tensor in (*on_host, *(tensor for tensor in tensors if tensor.is_cuda))}
    if len(devices) > 1 and name not in _COPIES | _TAKE_HOST_INDICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
    if name in _READ_VALUES or (name in _TAKE_HOST_INDICES and on_host):
        queue.wait(name)
    elif name == "index" and any(tensor.dtype is torch.bool for tensor in tensors[1:]):
        queue.wait("indexing by a mask")


def _note_transfer(target, source, non_blocking):
    """Only a non-blocking copy with pinned memory lets the host run on."""
    if target.is_cuda == source.is_cuda:
        return
    host, direction = (source, "upload") if target.is_cuda else (target, "download")
    if not (non_blocking and memory.is_pinned(host)):
        queue.wait(f"{'pinned' if memory.is_pinned(host) else 'pageable'} {direction}")
    elif target.is_cuda:
        queue.upload_later(source)
    else:
        queue.download_later(target)


def _with_generator(generator, call):
    with _drawing:
        hosts = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            return call()
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


def _run_on_host(operator, args, kwargs, device):
    """New tensors among the results go to `device`."""
    originals = {id(tensor): (tensor, tensor) for tensor in _tensors_in((*args, *kwargs.values()))}

    def lower(tensor):
        alias = memory.on_host(tensor) if tensor.is_cuda else tensor
        originals[id(alias)] = tensor, alias
        return alias

    def lift(result):
        if id(result) not in originals:
            return memory.on_card(result, device) if device.type == "cuda" else result
        tensor, alias = originals[id(result)]
        if _place_of(tensor) != _place_of(alias):  # it was resized
            tensor.set_(memory.storage_on(tensor.device, alias.untyped_storage()), *_place_of(alias)[1:])
        return tensor

    args, kwargs = _map_tensors(lower, args), {key: _map_tensors(lower, value) for key, value in kwargs.items()}
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    if torch.Tag.nondeterministic_seeded in operator.tags and device.type == "cuda":
        return _map_tensors(lift, _with_generator(generators[device.index], lambda: operator(*args, **kwargs)))
    return _map_tensors(lift, operator(*args, **kwargs))


@functools.cache
def _written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def _run_on_card(operator, name, args, kwargs, tensors):
    _count_launches(name, args)
    written = (args[place] if place < len(args) else kwargs.get(key) for place, key in _written_arguments(operator))
    targets = set(map(id, _tensors_in(written)))
    for tensor in () if name in _ONLY_ALLOCATE else tensors:
        memory.use(tensor, name, id(tensor) in targets)
    if name == "_pack_padded_sequence":  # the lengths and the batch sizes are on the host
        data, sizes = operator(memory.on_host(args[0]), *args[1:])
        return memory.on_card(data, args[0].device), sizes
    _check_devices(name, tensors, set(map(id, _tensors_in(args))))
    device = kwargs.get("device") or next(tensor.device for tensor in tensors if tensor.is_cuda)
    device = torch.device("cuda", index_of(device)) if device.type == "cuda" else device
    result = _run_on_host(operator, args, kwargs, device)
    for tensor in () if targets or name in _ONLY_ALLOCATE else _tensors_in([result]):
        memory.use(tensor, name, all(tensor is not given for given in tensors))
    if name in _FILLS and not torch.is_tensor(args[1]):
        torch.empty(2, dtype=result.dtype).fill_(args[1])  # CUDA refuses an overflow; the CPU only from two elements
    non_blocking = kwargs.get("non_blocking", args[2] if name in _COPIES and len(args) > 2 else False)
    if name == "_to_copy":
        _note_transfer(memory.pin(result) if non_blocking and result.is_cpu else result, args[0], non_blocking)
    elif name in _COPIES:
        for target, source in zip(_tensors_in(args[:1]), _tensors_in(args[1:2]), strict=True):
            _note_transfer(target, source, non_blocking)
    return result


class Kernels(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        """Or torch.compile would leave every function as it is."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operator._opname
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # as when DTensor works out shapes
            return operator(*args, **kwargs)
        if any(map(_is_wrapper, types)):  # which comes back with plain tensors
            return NotImplemented
        if name == "is_pinned":
            return memory.is_pinned(args[0])
        if name == "_pin_memory":
            return memory.pin(args[0].clone())
        if name == "record_stream":
            return None
        if name == "all_gather_copy_in":  # it is written in Python, and returns a view of an argument
            with self:
                return _fsdp_collectives.all_gather_copy_in_cuda(*args)
        if name in _MAY_COPY:  # autograd takes them apart, but not within a wrapper's dispatch
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.is_view or name in _ONLY_DESCRIBE:
            return operator(*args, **kwargs)
        pins, tensors = kwargs.pop("pin_memory", None), list(_tensors_in((*args, *kwargs.values())))
        if any(tensor.is_cuda for tensor in tensors) or getattr(kwargs.get("device"), "type", None) == "cuda":
            result = _run_on_card(operator, name, args, kwargs, tensors)
        else:
            result = operator(*args, **kwargs)
        return memory.pin(result) if pins else result
