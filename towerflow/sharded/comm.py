"""The communicator for sharded tensors, whose devices need not make the same calls.

Before each collective, every device says which one it wants. All then take part in each that is wanted: a device that
did not want it gives its pieces to a gather, or zeros to a sum. One that is through with its own work goes on serving
the others. So towers may take different branches or sit out, and devices may have different numbers of batches.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from towerflow.comm.base import TowerMessages
from towerflow.comm.distributed import Distributed, collective
from towerflow.torch_utils import private_torch

_SMALL_BYTES = 4 << 20  # for which a second collective costs more than a copy
_DONE, _MEET = "done", "meet"
# torch has renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


# "gather" or "reduce", and the keys of the pieces that are laid end to end for it. Plain tuples are quick to pickle.
Request = tuple[str, tuple[tuple[Any, ...], ...]]


class ShardComm(Distributed):
    """`serve` carries out a request that only other devices have made."""

    matters_on_one_device = True  # as `fully_shard` needs a process group
    serve: Callable[[Request], None]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._buffers: list[torch.Tensor] = []

    def buffer(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor for the length of a collective. On the host it is reused, as new pages are slow."""
        if self.device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=self.device)
        free = next((own for own in self._buffers if not private_torch.has_views(own)), None)
        if free is None or len(free) < size * dtype.itemsize:
            self._buffers = [own for own in self._buffers if own is not free]
            self._buffers.append(free := torch.empty(size * dtype.itemsize, dtype=torch.uint8, device="cpu"))
        return free[: size * dtype.itemsize].view(dtype)

    def close(self) -> None:
        self._buffers = []
        super().close()

    def mesh(self) -> DeviceMesh:
        """Return the devices as `fully_shard` takes them, with a group that knows only its rank and size.

        So it can start no collective that the others do not expect, and does not keep the real group alive.
        """
        dist.GroupMember.WORLD = self._world
        try:
            mesh: Any = DeviceMesh.from_group(self._world, self.device.type)
        finally:
            dist.GroupMember.WORLD = None
        group = dist.ProcessGroup(self.rank, self.control.size)  # type: ignore[call-arg]
        vars(mesh).update(get_group=lambda *_, **__: group, _pg_registry={})
        return mesh

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Allow requests within the block, and at its end serve the others' until every device has got there."""
        yield
        while _MEET in self._wait_for_all(_DONE):
            super().exchange({})

    def exchange(self, own: TowerMessages) -> list[TowerMessages | None]:
        self._wait_for_all(_MEET)
        return super().exchange(own)

    def _wait_for_all(self, state: str) -> list[Any]:
        while tuple in map(type, wants := self._round(state, lambda: None)):
            pass
        return wants

    def request(self, want: Request, run: Callable[[], None]) -> None:
        """Call `run`, which does this device's part in the collective, once the others are ready for it."""
        self._round(want, run)

    def _round(self, own: Request | str, run: Callable[[], None]) -> list[Any]:
        wants = self.control.gather(own)
        for want in dict.fromkeys(want for want in wants if isinstance(want, tuple)):
            with self.control.meter.during("exchange"):
                if want == own:
                    run()
                else:
                    self._settle()
                    self.serve(want)
                    self._settle()
        return wants

    def _settle(self) -> None:
        """Serving may touch gradients that `fully_shard` is working on in another stream."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def gather_pieces(self, wholes: torch.Tensor, own: torch.Tensor) -> None:
        """Fill the flat tensor `wholes` with every device's `own`, which may be its part of that."""
        self.control.meter.count_sent(own.nbytes * (self.control.size - 1))
        if self._nccl or (wholes.is_cpu and wholes.nbytes < _SMALL_BYTES):
            as_bytes = wholes.view(torch.uint8), own.view(torch.uint8)  # as NCCL lacks some types
            with collective():
                self._wait([_all_gather(*as_bytes, group=self._world, async_op=True)])
        else:  # gloo's all_gather works on a copy
            rows = wholes.view(self.control.size, -1).view(torch.uint8)
            wholes.view(self.control.size, -1)[self.rank].copy_(own)
            with collective():
                self._wait([dist.broadcast(row, rank, self._world, async_op=True) for rank, row in enumerate(rows)])

    def reduce_pieces(self, own: torch.Tensor, wholes: torch.Tensor) -> None:
        """Fill `own` with this device's part of the sum over every device's `wholes`, which are used up."""
        self.control.meter.count_sent(own.nbytes * (self.control.size - 1))
        with collective():
            if self._nccl:
                as_real = (torch.view_as_real(each) if each.is_complex() else each for each in (own, wholes))
                self._wait([_reduce_scatter(*as_real, group=self._world, async_op=True)])
            elif wholes.is_cuda:
                self._wait([dist.all_reduce(wholes, group=self._world, async_op=True)])
                own.copy_(wholes.view(self.control.size, -1)[self.rank])
            else:  # gloo's reduce_scatter is an all_reduce, which sends twice as much
                parts = self.buffer(len(wholes), wholes.dtype)
                as_bytes = parts.view(torch.uint8), wholes.view(torch.uint8)
                self._wait([dist.all_to_all_single(*as_bytes, group=self._world, async_op=True)])
                torch.sum(parts.view(self.control.size, -1), 0, dtype=own.dtype, out=own)

    def broadcast_parameters(self, private: Collection[int] = ()) -> None:
        """A write to a sharded parameter has reached its devices already."""
