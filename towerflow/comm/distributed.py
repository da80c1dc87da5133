"""The communicator on torch.distributed: NCCL between GPUs, gloo between CPUs."""

import contextlib
import ctypes
import datetime
import functools
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from towerflow.comm import control_channel
from towerflow.comm.base import Communicator, TowerMessages
from towerflow.comm.rendezvous import Rendezvous
from towerflow.processes.channel import PeerLost, spin
from towerflow.processes.error_context import error_context
from towerflow.torch_utils import private_torch, tensors
from towerflow.torch_utils.buffers import Buffers

BUCKET_BYTES = 25 << 20
_LARGE_BYTES = 1 << 17
_MOST_PLANS = 4  # sets of buckets kept: one for each phase of a step
# The chief's watchdog, which can name the device at fault, must always come first.
_NEVER = datetime.timedelta(days=365)
_WAIT_SLICE = datetime.timedelta(seconds=0.5)
_ABORT_SECONDS = 30
# Or NCCL's watchdog ends the chief when a peer is lost, perhaps in the middle of a save. torchrun turns it on.
_NO_WATCHDOG = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
_hidden: list[Any] = []  # the engine's group, which is not the default one while it is in use
_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Bucket:
    """Parameters whose gradients travel together, in one flat tensor."""

    numbers: list[int]
    owner: int | None
    flat: torch.Tensor
    views: list[torch.Tensor]


class collective(error_context):
    """Treats a failure of torch.distributed within the block as the loss of a peer."""

    def __init__(self) -> None:
        super().__init__("")

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
            return super().__exit__(kind, error, trace)
        super().__exit__(None, None, None)
        raise PeerLost(f"torch.distributed failed: {error}") from error


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Other threads are running, so no variable but these is touched."""
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _ends_soon(work: Any) -> bool:
    """gloo would wait for ever on a link that is cut, and hear no signal meanwhile."""
    spin(work.is_completed, control_channel.SPIN_SECONDS)
    try:
        return work.wait(_WAIT_SLICE)
    except RuntimeError:  # a time-out leaves the work running; an error is raised again later
        return work.is_completed()


class Distributed(Communicator):
    """Gradients travel in buckets, as in DDP, while the last tower's backward runs. Bytes are counted as in a ring."""

    _gradients_travel_as: torch.dtype | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if dist.is_initialized() or _hidden:
            raise RuntimeError(
                "torch.distributed is already initialised in this process. The trainer connects its devices itself, "
                "under torchrun too, so leave init_process_group out."
            )
        self._nccl = self.placement.has_distinct_gpus  # it refuses two ranks on one card
        self.description = f"torch.distributed ({'NCCL' if self._nccl else 'gloo'})"
        self._rendezvous = Rendezvous(self.control, self.placement.address)
        self._plans: dict[tuple[int, ...], list[_Bucket]] = {}
        self._hooks: dict[int, Any] = {}
        self._works: list[Any] = []  # the collectives that this step has started
        self._is_last_backward = False
        self._world: Any = None
        self._last_wait: Any = None
        self._aborting, self._ending = False, threading.RLock()
        try:
            self.control.barrier()  # a device that fails in its set-up must not leave a thread waiting for it
            self._join()
            # Users' code must not find it. torchmetrics, for one, would wait for ever for the workers to join in.
            self._world, dist.GroupMember.WORLD = dist.GroupMember.WORLD, None
            _hidden.append(self._world)
        except BaseException:
            self.close()
            raise

    def _join(self) -> None:
        joined: Future[None] = Future()
        dist.distributed_c10d._world.group_count = 0  # it names the group, and a failed attempt at one has raised it

        def join() -> None:
            try:
                dist.init_process_group(
                    "nccl" if self._nccl else "gloo",
                    store=self._rendezvous.store(),
                    rank=self.rank,
                    world_size=self.control.size,
                    timeout=_NEVER,
                    device_id=self.device if self._nccl else None,
                )
                joined.set_result(None)
            except Exception as error:
                joined.set_exception(error)

        with _environment(self._rendezvous.interface_variables() | _NO_WATCHDOG):
            # In a thread, because no signal ends this wait if a peer dies before it arrives.
            (thread := threading.Thread(target=join, daemon=True)).start()
            with collective():
                joined.result()
            thread.join()

    def _buckets(self, numbers: list[int]) -> list[_Bucket]:
        """Return them in about the order in which backward finishes them: last parameters first."""
        if tuple(numbers) not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[tuple(numbers)] = [self._bucket(g, self._gradients_travel_as) for g in self._group(numbers)]
        return self._plans[tuple(numbers)]

    def _group(self, numbers: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        filling: dict[Any, tuple[list[int], int]] = {}
        for number in (number for number in reversed(numbers) if number not in self.irregular):
            parameter = self.parameters[number]
            kind = (parameter.dtype, self.owners and self.owners[number])
            group, size = filling.get(kind, ([], BUCKET_BYTES))
            if size + parameter.nbytes > BUCKET_BYTES or not group:
                group, size = [], 0
                groups.append(group)
            group.append(number)
            filling[kind] = group, size + parameter.nbytes
        return sorted(groups, key=lambda group: -group[-1])

    def _bucket(self, numbers: list[int], dtype: torch.dtype | None = None) -> _Bucket:
        likes = [self.parameters[number] for number in numbers]
        sizes = [like.numel() for like in likes]
        flat = likes[0].new_empty(sum(sizes), dtype=None if likes[0].is_complex() else dtype)
        pieces = zip(likes, flat.split(sizes), strict=True)
        views = [piece.as_strided(like.shape, tensors.dense_strides(like)) for like, piece in pieces]
        return _Bucket(numbers, self.owners[numbers[0]] if self.owners else None, flat, views)

    def _launch(self, bucket: _Bucket) -> Any:
        views, gradients = bucket.views, [self.parameters[number].grad for number in bucket.numbers]
        dense = [index for index, each in enumerate(gradients) if each is not None and each.layout is torch.strided]
        if len(dense) < len(views):
            bucket.flat.zero_()
            views, gradients = [views[index] for index in dense], [gradients[index] for index in dense]
        private_torch.copy_alike(views, gradients)
        if bucket.owner is None or (bucket.flat.is_cuda and not self._nccl):  # gloo cannot `reduce` on GPUs
            return self._start_all_reduce(bucket.flat)
        self.control.meter.count_sent(0 if bucket.owner == self.rank else bucket.flat.nbytes)
        with collective():
            return dist.reduce(bucket.flat, bucket.owner, group=self._world, async_op=True)

    def _start_all_reduce(self, flat: torch.Tensor) -> Any:
        self.control.meter.count_sent(2 * flat.nbytes * (self.control.size - 1) / self.control.size)
        with collective():
            return dist.all_reduce(flat, group=self._world, async_op=True)

    def _start_broadcast(self, flat: torch.Tensor, source: int) -> Any:
        self.control.meter.count_sent(flat.nbytes * (self.control.size - 1) if source == self.rank else 0)
        with collective():
            as_bytes = flat.view(torch.uint8)  # which every back end takes
            return dist.broadcast(as_bytes, source, group=self._world, async_op=True)

    def start_reduce(self, numbers: list[int], towers: Sequence[int]) -> None:
        super().start_reduce(numbers, towers)
        self._towers, self._plan = towers, self._buckets(numbers)
        ahead = self._plan[:-1]  # the last has nothing to overlap with, and so is spared the hooks
        self._bucket_of = {number: index for index, bucket in enumerate(ahead) for number in bucket.numbers}
        self._awaited = [set(bucket.numbers) for bucket in ahead]
        for number in self._bucket_of.keys() - self._hooks.keys():
            hook = private_torch.EngineHook(self._on_gradient, number)
            self._hooks[number] = self.parameters[number].register_post_accumulate_grad_hook(hook)
        self._works = []
        self._early: set[int] = set()  # sent before their last contribution, as re-entrant checkpointing can cause

    def before_tower(self, tower: int) -> None:
        super().before_tower(tower)
        self._is_last_backward = tower == self._towers[-1]

    def after_tower(self, tower: int) -> None:
        self._is_last_backward = False

    def _on_gradient(self, number: int, parameter: torch.Tensor) -> None:
        if not self._is_last_backward or (index := self._bucket_of.get(number)) is None:
            return
        buckets, works = self._plan, self._works
        if index < len(works):
            self._early.add(index)
        self._awaited[index].discard(number)
        while len(works) < len(self._awaited) and not self._awaited[len(works)]:
            self._complete(buckets[len(works)].numbers)
            works.append(self._launch(buckets[len(works)]))

    def finish_reduce(self) -> bool:
        numbers, buckets, works, self._works = self._reducing, self._plan, self._works, []
        self._complete(numbers)
        works.extend([self._launch(bucket) for bucket in buckets[len(works) :]])
        # Report only missing or sparse gradients, to keep the all-gather small.
        parameters = self.parameters
        exceptions = {n: told for n in numbers if (told := self._announce(n, parameters[n].grad)) is not True}
        reports = self.control.gather_plain((self._early, exceptions, self.has_bad_loss))
        self.has_bad_loss = any(report[2] for report in reports)
        unusual = {number for report in reports for number in report[1]}
        self._wait(works)
        if early := {index for report in reports for index in report[0]}:
            self._wait([self._launch(buckets[index]) for index in sorted(early)])
        for bucket in buckets:
            for number, view in zip(bucket.numbers, self._received(bucket), strict=True):
                parameters[number].grad = view if bucket.owner in (None, self.rank) else None
        sparse = False
        for number in sorted(unusual):
            parameter, marks = parameters[number], [report[1].get(number, True) for report in reports]
            parts = [told.to(parameter.device) for told in marks if isinstance(told, torch.Tensor)]
            sparse = sparse or bool(parts)
            dense = parameter.grad if any(told is True for told in marks) else None
            parameter.grad = functools.reduce(tensors.add, parts, dense) if self.owns(number) else None
        return sparse

    def _received(self, bucket: _Bucket) -> list[torch.Tensor]:
        """Return the bucket's gradients, in their parameters' type."""
        if bucket.flat.dtype is (dtype := self.parameters[bucket.numbers[0]].dtype):
            return bucket.views
        flat = bucket.flat.to(dtype)
        return [flat.as_strided(view.shape, view.stride(), view.storage_offset()) for view in bucket.views]

    def _wait(self, works: list[Any]) -> None:
        with collective():
            for work in works:
                while not self._nccl and not _ends_soon(work):
                    if self._aborting:
                        raise PeerLost
                work.wait()
            if self._nccl and works:  # it has only made the GPU wait, and calls a work that has failed completed
                (passed := torch.cuda.Event()).record(torch.cuda.current_stream(self.device))
                self._last_wait = passed

    def merge_owned(self, vector: torch.Tensor) -> torch.Tensor:
        if self.owners:
            self._wait([self._start_all_reduce(vector)])
        return vector

    def all_reduce(self, values: list[torch.Tensor]) -> None:
        for dtype in dict.fromkeys(tensor.dtype for tensor in values):
            alike = [tensor.view(-1) for tensor in values if tensor.dtype == dtype]
            self._wait([self._start_all_reduce(flat := torch.cat(alike))])
            private_torch.copy_each(alike, flat.split([len(tensor) for tensor in alike]))

    def all_gather(self, own: list[torch.Tensor]) -> list[torch.Tensor]:
        device, messages, works = self.device, [], []
        for rank, kinds in enumerate(self.control.gather([(tuple(message.shape), message.dtype) for message in own])):
            for index, (shape, dtype) in enumerate(kinds):
                messages.append(message := torch.empty(shape, dtype=dtype, device=device))
                if rank == self.rank:
                    message.copy_(own[index])
                if message.numel():
                    works.append(self._start_broadcast(message.view(-1), rank))
        self._wait(works)
        return messages

    def exchange(self, own: TowerMessages) -> list[TowerMessages | None]:
        """Large tensors take the process group if all devices are here, and have started the same buckets on it."""
        large = [tensor for _, each in own.values() for tensor in each if self._is_large(tensor)]
        outline = {key: (note, [... if self._is_large(t) else t for t in each]) for key, (note, each) in own.items()}
        reports = self.control.gather_in_tower((outline, len(large), len(self._works)))
        if any(report and report[1] for report in reports):
            if None in reports or len({buckets for _, _, buckets in reports}) > 1:
                return super().exchange(own)
            arrived = iter(self.all_gather(large))
            for _, each in (message for report in reports for message in report[0].values()):
                each[:] = [next(arrived) if tensor is ... else tensor for tensor in each]
        return [report and report[0] for report in reports]

    def _is_large(self, tensor: torch.Tensor) -> bool:
        return tensors.is_strided(tensor) and tensor.device == self.device and tensor.nbytes >= _LARGE_BYTES

    @torch.no_grad()
    def _broadcast(self, bucket: _Bucket, source: int) -> None:
        parameters = [self.parameters[number].data for number in bucket.numbers]
        if self.rank == source:
            private_torch.copy_each(bucket.views, parameters)
        self._wait([self._start_broadcast(bucket.flat, source)])
        if self.rank != source:
            tensors.write_each(parameters, bucket.views)

    def broadcast_updates(self, numbers: list[int]) -> None:
        for bucket in self._buckets(numbers):
            if bucket.owner is not None:
                self._broadcast(bucket, bucket.owner)
        self._broadcast_irregular(numbers if self.owners else ())

    def broadcast_parameters(self, private: Collection[int] = ()) -> None:
        self._take_chiefs_strides()
        self._broadcast_irregular(self.irregular, source=0)
        self._plans.clear()
        for group in self._group(range(len(self.parameters))):
            self._broadcast(self._bucket(group), 0)

    def broadcast_buffers(self, buffers: Buffers, source: int) -> None:
        if not buffers:
            return

        def broadcast(flat: torch.Tensor) -> torch.Tensor:
            self._wait([self._start_broadcast(flat, source)])
            return flat

        layout = self.control.broadcast(buffers.layout(), source)
        if self.rank == source:
            for flat in buffers.flatten().values():
                broadcast(flat)
        else:
            buffers.assign_flat(layout, lambda kind, size: broadcast(torch.empty(size, dtype=kind, device=self.device)))

    def drifted(self) -> list[int]:
        # A sum of integers is exact in any order, so only the weights can make it differ.
        stored = (tensors.stored_values(parameter.data) for parameter in self.parameters)
        as_real = (torch.view_as_real(data) if data.is_complex() else data for data in stored)
        sums = torch.stack([data.view(_SAME_SIZE_INTEGER[data.element_size()]).sum() for data in as_real]).tolist()
        return [n for n, seen in enumerate(zip(*self.control.gather(sums), strict=True)) if len(set(seen)) > 1]

    def queued_work(self) -> object:
        event = self._last_wait
        with contextlib.suppress(RuntimeError):  # the card has failed, and so will never get there
            return None if event is None or event.query() else event
        return event

    def leave(self) -> None:
        """Destroying NCCL's group is a collective, which also waits for those in the queue."""
        if self._nccl:
            _reveal_group()
            self._world = self._last_wait = None
            with collective():
                dist.destroy_process_group()

    def abort(self) -> None:
        with self._ending:
            was_aborting, self._aborting = self._aborting, True
            if self._nccl and not was_aborting:
                self._world = self._last_wait = None
                drop_process_group()

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._plans, self._plan, self._works = {}, [], []
        if self._nccl:
            self.abort()
        else:
            if self._aborting and self._world is not None and self.placement.is_networked:
                # Freeing a gloo group waits for its work, which never ends if a machine has vanished.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._world))
            self._world = None
            drop_process_group()
        self._rendezvous.close()


class DistributedInBf16(Distributed):
    """Gradients are rounded to bfloat16 on their way between devices."""

    _gradients_travel_as = torch.bfloat16


def _reveal_group() -> None:
    """Make the engine's group the default again, which is the one that torch can end."""
    if _hidden:
        dist.GroupMember.WORLD = _hidden.pop()


def drop_process_group() -> None:
    """End this process's group, if it has one, without waiting for the other ranks."""
    _reveal_group()
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
    elif dist.is_initialized():
        # In a thread, as even aborting has been known to hang.
        abort = getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)
        (thread := threading.Thread(target=abort, daemon=True)).start()
        thread.join(_ABORT_SECONDS)
