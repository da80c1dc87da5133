"""The communicator for one machine's CPUs: one copy of the weights, and one owner for each tensor.

Gradients are added along a fixed binary tree over the towers. Each device adds up the whole subtrees
that it holds, and the owner finishes the tree, so the bits do not depend on the number of devices.
A large gradient joins its partial sums as soon as it is there, and the first of those lies in its slot, if it has one.

A parameter that has gaps, that something else has a view of, or that towers may write to, stays *apart* in its own
memory. Its values are copied to the shared block and from it.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from towerflow.comm.base import Communicator
from towerflow.comm.control_channel import ControlChannel
from towerflow.comm.summation_tree import Span, Sums, add_up, bytes_held, is_within, subtrees
from towerflow.dataflow.datapoints import fingerprint
from towerflow.torch_utils import tensors
from towerflow.torch_utils.buffers import Buffers, packed_size
from towerflow.utils import linux

# Handling a gradient on its own takes Python and page faults, which pay only for large tensors of a large model.
LARGE_TENSOR_BYTES = 256 << 10
LARGE_MODEL_BYTES = 128 << 20


class NoSharedMemory(OSError):
    """The machine could not provide a block of shared memory."""


def large_among(parameters: Sequence[torch.Tensor]) -> set[int]:
    """Return the indices of the parameters whose gradients are handled one by one, to save memory."""
    sizes = {index: p.nbytes for index, p in enumerate(parameters) if tensors.is_strided(p)}
    large = {index for index, size in sizes.items() if size >= LARGE_TENSOR_BYTES}
    return large if sum(sizes[index] for index in large) >= LARGE_MODEL_BYTES else set()


def allocate(control: ControlChannel, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return a shared tensor for each of `likes`, with its shape, the chief's strides and a storage of its own."""
    starts = [0, *itertools.accumulate(linux.aligned(max(like.nbytes, 1)) for like in likes)]
    block: Any = None
    if control.rank == 0:
        try:
            block = linux.SharedBlock.allocate(starts[-1] or 1)
        except OSError as error:
            block = f"{starts[-1] / 2**20:.0f} MiB of shared memory could not be allocated ({error})"
    block, all_strides = control.broadcast((block, [tensors.dense_strides(like) for like in likes]))
    if isinstance(block, str):
        raise NoSharedMemory(block)
    memory = block.map()
    return [
        torch.frombuffer(memory, dtype=like.dtype, count=like.numel() or 1, offset=at).as_strided(like.shape, strides)
        for like, strides, at in zip(likes, all_strides, starts, strict=False)
    ]


class SharedMemory(Communicator):
    """The devices are processes that map the same weights, and hand gradients to the owners through shared slots."""

    description = "shared memory"
    matters_on_one_device = True  # as it fixes the order of the sum
    owners: list[int]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._root = (0, self.placement.towers)
        self._spans = [list(subtrees(self._root, self.placement.towers_of(r))) for r in range(self.control.size)]
        own = self.placement.towers_of(self.rank)
        self._completed_by = {tower: [*subtrees(self._root, range(own.start, tower + 1))][-1] for tower in own}
        self._slots: dict[tuple[Span, int], torch.Tensor] = {}  # a subtree's gradient, on its way to the owner
        self._slotted: set[int] = set()
        shared = [n for n in range(len(self.parameters)) if n not in self.irregular and self.control.size > 1]
        blocks = allocate(self.control, [self.parameters[n] for n in shared]) if shared else []
        self._weights = dict(zip(shared, blocks, strict=True))
        self._apart: set[int] = set()
        self._apart_anywhere: set[int] = set()
        self._private: Collection[int] = ()
        self._large = large_among(self.parameters)
        self._at_peak = self._find_peak() if self._large else set()
        self._tower: int | None = None  # between `before_tower` and `after_tower`
        self._make_slots([number for number, p in enumerate(self.parameters) if p.requires_grad])

    def _find_peak(self) -> set[int]:
        """Return the towers whose whole gradient, beside the partial sums, would raise this device's peak."""
        own, sizes = self.placement.towers_of(self.rank), {n: self.parameters[n].nbytes for n in self._large}
        whole, owned = sum(sizes.values()), sum(size for number, size in sizes.items() if self.owns(number))
        held = {tower: bytes_held(self._root, own, tower, whole, owned) for tower in own}
        least = max(at_once for at_once, _ in held.values())
        return {tower for tower, (_, otherwise) in held.items() if otherwise > least}

    def _make_slots(self, numbers: list[int]) -> None:
        new = [number for number in numbers if number not in self._slotted and number not in self.irregular]
        # An owner's own sum lies in a slot too, or it would be strewn among the holes that the others' have left in
        # the heap. Not so a sole owner's, whose update may be a user's code that keeps the gradient.
        also_owned = self._large if len(set(self.owners)) > 1 else ()
        keys = [
            (span, n)
            for rank, spans in enumerate(self._spans)
            for span in spans
            for n in new
            if self.owners[n] != rank or (n in also_owned and span[1] - span[0] > 1)
        ]
        if keys:
            self._slots.update(zip(keys, allocate(self.control, [self.parameters[n] for _, n in keys]), strict=True))
        self._slotted.update(new)

    def start_reduce(self, numbers: list[int], towers: Sequence[int]) -> None:
        self._make_slots(numbers)
        self._reducing, self._runs_towers = numbers, bool(towers)
        self._owned = [(index, number) for index, number in enumerate(numbers) if self.owns(number)]
        self._one_by_one = [index for index, n in enumerate(numbers) if n in self._large] if self._large else []
        self._partial_sums: Sums = {}
        self._owned_sums: Sums = {}
        self._announced: dict[Span, list[Any]] = {}

    def before_tower(self, tower: int) -> None:
        self._tower = tower
        self._taken: dict[int, torch.Tensor | None] = {}  # by index: the sums that this tower has completed

    def takers(self, tower: int) -> dict[int, Callable[[], None]]:
        if tower not in self._at_peak or tower != self._tower:  # a collective may start it before its turn
            return {}
        return {id(self.parameters[self._reducing[i]]): functools.partial(self._take, i) for i in self._one_by_one}

    def _take(self, index: int) -> None:
        """Add one gradient to the partial sums that its tower completes, or else copy it to its slot if that is free.

        It is only read, since it may be the memory of other gradients too.
        """
        assert self._tower is not None
        tower, number, sums = self._tower, self._reducing[index], self._partial_sums
        parameter, completed = self.parameters[number], self._completed_by[tower]
        earlier = {span: own[index] for span, own in sums.items() if own[index] is not None}
        gradient: Any = parameter.grad
        if index in self._taken or not all(_is_plain(each, parameter) for each in (gradient, *earlier.values())):
            return
        if column := {span: [each] for span, each in earlier.items() if is_within(span, completed)}:
            for span in column:
                sums[span][index] = None
            (total,) = add_up(completed, {**column, (tower, tower + 1): [gradient]}, 1)
        else:
            whole = next(span for span in self._spans[self.rank] if is_within(completed, span))
            if earlier or (whole, number) not in self._slots:
                return
            total = self._slots[whole, number].copy_(gradient)
        self._taken[index], parameter.grad = total, None

    def after_tower(self, tower: int) -> None:
        for index in self._one_by_one:
            self._take(index)
        parameters = [self.parameters[number] for number in self._reducing]
        gradients = self._partial_sums[tower, tower + 1] = [parameter.grad for parameter in parameters]
        for index, total in self._taken.items():  # in the tower's place, as nothing is left to add it to
            gradients[index] = tensors.add(total, gradients[index])
        self._tower, self._taken = None, {}
        for parameter in parameters:
            parameter.grad = None
        if (span := self._completed_by[tower]) in self._spans[self.rank]:
            self._send_to_owners(span)
        else:  # now, so that only a few towers' gradients are alive at once
            self._partial_sums[span] = add_up(span, self._partial_sums, len(parameters))

    def _send_to_owners(self, span: Span) -> None:
        numbers = self._reducing
        gradients = add_up(span, self._partial_sums, len(numbers))
        self._announced[span] = list(map(self._announce, numbers, gradients))
        for number, gradient, sent in zip(numbers, gradients, self._announced[span], strict=True):
            if sent is True and gradient is not None and not self.owns(number):
                if gradient is not self._slots[span, number]:
                    self._slots[span, number].copy_(gradient)
                self.control.meter.count_sent(gradient.nbytes)
        self._owned_sums[span] = [gradients[index] for index, _ in self._owned]

    def finish_reduce(self) -> bool:
        announced, sums, owned = self._announced, self._owned_sums, self._owned
        for span in self._spans[self.rank]:
            if span not in sums:  # its last tower sat out
                self._send_to_owners(span)
        new_data = self._given_new_data(self._reducing) if self._runs_towers else None
        own = announced, new_data, self.has_bad_loss
        reports, replaced, bad_losses = zip(*self.control.gather_plain(own), strict=True)
        self.has_bad_loss = any(bad_losses)
        if any(replaced):
            self._take_new_data(replaced)
        for theirs in reports:
            for span in theirs.keys() - sums.keys():
                told = announced[span] = theirs[span]
                sums[span] = [self._slots[span, n] if told[index] is True else told[index] for index, n in owned]
        for (_, number), gradient in zip(owned, add_up(self._root, sums, len(owned)), strict=True):
            self.parameters[number].grad = gradient
        self._announced = {}
        return any(isinstance(told, torch.Tensor) for span in announced.values() for told in span)

    def _given_new_data(self, numbers: list[int]) -> dict[int, str]:
        """Return digests of parameters that `forward` has moved out of shared memory, as a max-norm layer does."""
        shared = ((n, self.parameters[n]) for n in numbers if n in self._weights and n not in self._apart)
        return {n: fingerprint(p) for n, p in shared if p.data_ptr() != self._weights[n].data_ptr() and p.numel()}

    def _take_new_data(self, reports: Sequence[dict[int, str] | None]) -> None:
        """Take new data only where all the devices that ran agree on it. The rest is reported as drift."""
        first = next(rank for rank, report in enumerate(reports) if report is not None)
        for number, digest in (reports[first] or {}).items():
            if all(report is None or report.get(number) == digest for report in reports):
                if self.rank == first:
                    self._weights[number].copy_(self.parameters[number].detach())
                if reports[self.rank] is not None:
                    self.parameters[number].data = self._own_view(number)
        self.control.barrier()

    def merge_owned(self, vector: torch.Tensor) -> torch.Tensor:
        return torch.stack(self.control.gather(vector)).sum(0)

    def copy_chiefs_writes(self, numbers: list[int]) -> None:
        if self._apart_anywhere.isdisjoint(numbers):
            return
        apart = self._apart.intersection(numbers)
        for number in apart if self.rank == 0 else ():
            self._weights[number].copy_(self.parameters[number].detach())
        self.control.barrier()
        self._read_apart(apart if self.rank else ())

    def broadcast_updates(self, numbers: list[int]) -> None:
        if self.control.size == 1:
            return
        # The update wrote most of them where the others read.
        self.control.meter.count_sent(
            sum(self._weights[n].nbytes for n in numbers if self.owns(n) and n in self._weights)
        )
        for number in self._apart.intersection(numbers):
            if self.owns(number):
                self._weights[number].copy_(self.parameters[number].detach())
        if not self._apart_anywhere.isdisjoint(numbers):
            self.control.barrier()
            self._read_apart(number for number in self._apart.intersection(numbers) if not self.owns(number))
        self._broadcast_irregular(numbers)

    def _read_apart(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            tensors.write(self.parameters[number].data, self._weights[number])

    def broadcast_parameters(self, private: Collection[int] = ()) -> None:
        if self.control.size == 1:
            return
        self._private = private
        strides = self.control.broadcast({n: tensors.dense_strides(self.parameters[n]) for n in self._weights})
        for number, shared in self._weights.items():
            self._weights[number] = shared.as_strided(shared.shape, strides[number])
            self._move_in(number, with_values=self.rank == 0)
        for (span, number), slot in self._slots.items():
            self._slots[span, number] = slot.as_strided(slot.shape, strides[number])
        self._apart_anywhere = set().union(*self.control.gather(self._apart))
        self._read_apart(self._apart if self.rank else ())
        self._broadcast_irregular(self.irregular, source=0)

    def _move_in(self, number: int, with_values: bool) -> None:
        parameter, shared = self.parameters[number], self._weights[number]
        if number in self._private and parameter.data_ptr() == shared.data_ptr():
            tensors.relocate(parameter, parameter.detach().clone())
        if _same_memory(parameter, shared):
            self._apart.discard(number)
            return
        is_within = parameter.data_ptr() == shared.data_ptr()
        if with_values:
            shared.copy_(parameter.detach().clone() if is_within else parameter.detach())
        view = self._own_view(number)
        if is_within:
            parameter.data = view
        may_move = number not in self._private and tensors.is_dense(parameter)
        if is_within or (may_move and tensors.relocate(parameter, view)):
            self._apart.discard(number)
        else:
            self._apart.add(number)
            # Kernels follow a weight's memory format, so a copy of its own must have the chief's too.
            if tensors.is_dense(parameter) and parameter.stride() != shared.stride():
                tensors.relocate(parameter, tensors.restrided(parameter, shared.stride()))

    def _own_view(self, number: int) -> torch.Tensor:
        """The view has its own storage, so `relocate` can tell whether anything else has a view of the parameter."""
        shared = self._weights[number]
        view = torch.from_dlpack(shared.as_strided([shared.numel()], [1]).view(torch.uint8))
        return view.view(shared.dtype).as_strided(shared.shape, shared.stride()) if shared.numel() else shared

    def reclaim_parameters(self) -> None:
        for number in self._weights:
            if self.owns(number) and number not in self._apart:
                self._move_in(number, with_values=True)

    def close(self) -> None:
        self._weights, self._slots = {}, {}

    def broadcast_buffers(self, buffers: Buffers, source: int) -> None:
        if self.control.size > 1 and buffers:
            sending = self.rank == source
            packed = self.control.broadcast(buffers.pack() if sending else None, source)
            if sending:
                self.control.meter.count_sent(packed_size(packed))
            else:
                buffers.unpack(packed)

    def drifted(self) -> list[int]:
        moved = [n for n, shared in self._weights.items() if not _same_memory(self.parameters[n], shared)]
        moved = [n for n in moved if n not in self._private]  # the step and the change log keep those alike
        own = [
            n for n in moved if n not in self._apart or not tensors.same_values(self.parameters[n], self._weights[n])
        ]
        return sorted(set(itertools.chain(*self.control.gather(own))))


def _is_plain(gradient: torch.Tensor | None, parameter: torch.Tensor) -> bool:
    """Return whether it is a gradient that a slot holds exactly, and that a sum never writes to from the right."""
    return type(gradient) is torch.Tensor and gradient.layout is torch.strided and gradient.dtype is parameter.dtype


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.stride() == other.stride()
