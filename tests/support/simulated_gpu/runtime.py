"""Putting the simulated devices into torch and NVML."""

import ctypes
import functools
import threading
import time
import types
import uuid

import pynvml
import torch
import torch._dynamo  # a dispatch mode imports it on first use, which must not happen in two threads

from tests.support.simulated_gpu import kernels, memory, nccl, order
from tests.support.simulated_gpu.kernels import count_cards, generators, index_of
from tests.support.simulated_gpu.stream import Event, Stream, current_stream, on_stream, queue

_HAS_PRIMARY_CONTEXT = 4  # its place in the virtual table of at::CUDAHooksInterface


@functools.cache
def install():
    _claim_a_context()
    torch._C._ensureCUDADeviceGuardSet()
    vars(torch.cuda).update(_CUDA)
    vars(pynvml).update(_NVML)
    torch.accelerator.current_stream = torch.compiler.disable(current_stream)  # compiled code calls it
    torch.Tensor.record_stream = memory.record_stream
    torch.UntypedStorage.resize_ = _resizing_on_cards(torch.UntypedStorage.resize_)
    torch.UntypedStorage.resizable = lambda own: own.is_cuda or torch._C.StorageBase.resizable(own)
    torch.UntypedStorage.clone = _cloning_on_cards(torch.UntypedStorage.clone)
    torch.backends.cudnn.enabled = False
    # Or the profiler would time each operation with a real event.
    torch.autograd.profiler._supported_activities = lambda: set(torch.profiler.ProfilerActivity.__members__.values())
    # torch.compile traces forward and backward, but Inductor's kernels need a card.
    trace = torch._dynamo.lookup_backend("aot_eager")
    torch._TorchCompileInductorWrapper.__call__ = lambda inductor, graph, inputs, **options: trace(graph, inputs)
    nccl.install()
    _enter_thread()
    threading.Thread._bootstrap_inner = _with_kernels(threading.Thread._bootstrap_inner)


def _claim_a_context():
    """Autograd asks the driver whether a device has a context, through a C++ object that Python cannot replace."""
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, header = get_hooks(), 2  # two words precede the methods
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(hooks[0] - 8 * header, 8 * 128))
    answer = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[header + _HAS_PRIMARY_CONTEXT] = ctypes.cast(answer, ctypes.c_void_p).value
    hooks[0] = ctypes.addressof(table) + 8 * header
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((table, answer)))  # C++ uses them until the process ends


def _enter_thread():
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor would upload past the dispatcher
    torch._C._set_multithreading_enabled(False)  # or backward would run in a thread of autograd's own
    torch._C._push_on_torch_dispatch_stack(kernels.Kernels())


def _with_kernels(run_thread):
    def run(thread):
        _enter_thread()
        try:
            run_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    return run


def _cloning_on_cards(clone):
    return lambda own: memory.storage_on(own.device, clone(own.host)) if own.is_cuda else clone(own)


def _resizing_on_cards(resize):
    return lambda own, size: (memory.resize if own.is_cuda else resize)(own, size)


def _nothing(*args, **kwargs):
    pass


def _set_device(device):
    torch._C._accelerator_setDeviceIndex(index_of(device))


class _OnDevice:
    def __init__(self, device):
        self._index = index_of(device)

    def __enter__(self):
        self._previous = index_of()
        _set_device(self._index)

    def __exit__(self, *error):
        _set_device(self._previous)


def _properties(device=None):
    card = uuid.UUID(int=index_of(device))
    return types.SimpleNamespace(name="Simulated GPU", uuid=card, total_memory=memory.CARD_BYTES, major=8, minor=0)


def _limit_memory(fraction, device=None):
    memory.limit[index_of(device)] = fraction * memory.CARD_BYTES


def _forget_peak(device=None):
    memory.peak[index_of(device)] = memory.allocated[index_of(device)]


_CUDA = {
    "_lazy_init": _nothing,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "device_count": count_cards,
    "get_device_properties": _properties,
    "current_device": index_of,
    "set_device": _set_device,
    "device": _OnDevice,
    "Stream": Stream,
    "Event": Event,
    "current_stream": current_stream,
    "stream": on_stream,
    "is_current_stream_capturing": lambda: False,
    "synchronize": lambda device=None: queue.wait("synchronize", reached=order.latest),
    "set_sync_debug_mode": lambda mode: setattr(queue, "forbids_waiting", mode == "error"),
    "_sleep": queue.keep_busy,
    "default_generators": generators,
    "get_rng_state": lambda device=None: generators[index_of(device)].get_state(),
    "set_rng_state": lambda state, device=None: generators[index_of(device)].set_state(state),
    "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in generators],
    "memory_allocated": lambda device=None: memory.allocated[index_of(device)],
    "max_memory_allocated": lambda device=None: memory.peak[index_of(device)],
    "reset_peak_memory_stats": _forget_peak,
    "set_per_process_memory_fraction": _limit_memory,
    "empty_cache": _nothing,
}

# As on some real machines, NVML lists the cards in another order than CUDA. A handle is CUDA's index.
_NVML = {
    "nvmlInit": _nothing,
    "nvmlShutdown": _nothing,
    "nvmlDeviceGetCount": count_cards,
    "nvmlDeviceGetHandleByIndex": lambda index: count_cards() - 1 - index,
    "nvmlDeviceGetUUID": lambda card: f"GPU-{_properties(card).uuid}",
    "nvmlDeviceGetUtilizationRates": lambda card: types.SimpleNamespace(
        gpu=100 * (card == 0 and time.perf_counter() < queue.idle_from + 0.2)
    ),
}
