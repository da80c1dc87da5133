"""A process group that moves its bytes with gloo, and has NCCL's rules and NCCL's ways of failing.

Tensors must be dense and on the rank's own card. Collectives run in a stream of the group's own. Destroying the group
is collective. A lost peer raises nothing: the device stalls until the group is aborted, and the collective's result is
then nonsense.
"""

import contextlib
import datetime
import os
import threading

import torch
import torch.distributed as dist

from tests.support.simulated_gpu import memory, order
from tests.support.simulated_gpu.stream import Stream, block_until, current_stream, on_stream, queue

NAME = "simulated_nccl"
_SLICE = datetime.timedelta(seconds=0.05)
groups = []  # every one that this process has made


class Work(dist.Work):
    def __init__(self, group, alias, transfer):
        super().__init__()
        self._group, self._alias, self._transfer = group, alias, transfer
        self._end = group.stream.record_event()

    def wait(self, timeout=None):
        current_stream().wait_event(self._end)
        if not self._group.has_arrived(self._transfer):
            self._alias.fill_(113)
            self._group.stall()
        return True

    def is_completed(self):
        """As in NCCL, one that has failed counts."""
        return self._transfer is None or self._transfer.is_completed()


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._card = torch.device("cuda", torch.cuda.current_device())
        # NCCL reads it now. Its watchdog ends the process on any error, unless told not to.
        self._watchdog_kills = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") not in ("0", "2")
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._aborted, self.stream = threading.Event(), Stream()
        self.is_cut = False  # a test may set it, for a link between the cards that has failed
        self.ending = None  # or "destroyed", or "aborted"
        if store.add(str(self._card), 1) > 1:
            raise RuntimeError(f"Duplicate GPU detected: several ranks are on {self._card}")
        groups.append(self)

    def getBackendName(self):
        return NAME

    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def _take(self, name, tensor, is_write):
        if tensor.device != self._card:
            raise RuntimeError(f"NCCL's {name} takes tensors on {self._card}, not on {tensor.device}")
        if not tensor.is_contiguous() or tensor.dtype is torch.int16:
            raise RuntimeError(f"NCCL's {name} takes no {tensor.dtype} with the strides {tensor.stride()}")
        with on_stream(self.stream):
            memory.use(tensor, name, is_write)
        memory.record_stream(tensor, self.stream)
        return memory.on_host(tensor)

    def _start(self, name, tensors, options, source=None):
        (tensor,) = tensors
        if self.ending:
            raise RuntimeError(f"NCCL communicator was {self.ending}")
        self.stream.wait_stream(current_stream())
        queue.launches[name] += 1
        alias = self._take(name, tensor, is_write=True)
        arguments = [[alias]] if source is None else [alias, self._take(name, source, is_write=False)]
        return Work(self, alias, None if self.is_cut else getattr(self._gloo, name)(*arguments, options))

    def all_gather_single(self, wholes, own, options):
        return self._start("_allgather_base", [wholes], options, own)

    def reduce_scatter_single(self, own, wholes, options):
        if own.is_complex():
            raise RuntimeError("NCCL's reduce_scatter takes no complex numbers")
        return self._start("_reduce_scatter_base", [own], options, wholes)

    def allreduce(self, tensors, options):
        return self._start("allreduce", tensors, options)

    def reduce(self, tensors, options):
        return self._start("reduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._start("broadcast", tensors, options)

    def has_arrived(self, transfer):
        while transfer and not self._aborted.is_set():
            is_over = transfer.is_completed()
            with contextlib.suppress(RuntimeError):  # a time-out, or a lost peer
                return transfer.wait(_SLICE)
            if is_over:
                break
        return False

    def stall(self):
        if self._watchdog_kills:
            os.abort()
        queue.unstalled.clear()
        if self._aborted.is_set():
            queue.unstalled.set()

    def shutdown(self):
        if not self.has_arrived(None if self.is_cut else self._gloo.barrier()):
            block_until(self._aborted, "destroy_process_group waits for a rank that does not call it")
        self.ending = self.ending or "destroyed"

    def abort(self):
        if self._watchdog_kills:
            os.abort()
        self.ending = self.ending or "aborted"
        self._aborted.set()
        order.host.follow(order.latest)  # whatever was under way has ended
        queue.unstalled.set()


def install():
    dist.Backend.register_backend(NAME, Group, devices=["cuda"])
    init_process_group = dist.init_process_group

    def init(backend, *args, device_id=None, **kwargs):
        with torch.cuda.device(device_id):
            init_process_group(NAME if backend == "nccl" else backend, *args, **kwargs)

    dist.init_process_group = init
