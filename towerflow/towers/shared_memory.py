"""The transport for one machine's CPUs: one copy of the weights, and one owner for each tensor.

Gradients are added along a fixed binary tree over the towers. Each device adds up the whole subtrees
that it holds, and the owner finishes the tree, so the bits do not depend on the number of devices.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from towerflow.towers.buffers import packed_size
from towerflow.towers.link import Link
from towerflow.towers.transport import Gradient, Transport, add, mark
from towerflow.utils import linux

Span = tuple[int, int]


class NoSharedMemory(OSError):
    pass


def subtrees(span: Span, towers: range) -> Iterator[Span]:
    """The largest subtrees of `span` that lie wholly within `towers`."""
    start, stop = span
    if towers.start <= start and stop <= towers.stop:
        yield span
    elif start < towers.stop and towers.start < stop:
        for half in _halves(span):
            yield from subtrees(half, towers)


def _halves(span: Span) -> tuple[Span, Span]:
    middle = (span[0] + span[1] + 1) // 2
    return (span[0], middle), (middle, span[1])


def _add_up(span: Span, known: Callable[[Span], list[Gradient] | None]) -> list[Gradient]:
    gradients = known(span)
    if gradients is None:
        left, right = (_add_up(half, known) for half in _halves(span))
        gradients = list(map(add, left, right))
    return gradients


def allocate(link: Link, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Shared tensors, each shaped as one of these and with a storage of its own. All have the chief's strides."""
    starts = [0, *itertools.accumulate(linux.aligned(max(like.nbytes, 1)) for like in likes)]
    block: Any = None
    if link.rank == 0:
        try:
            block = linux.SharedBlock.allocate(starts[-1])
        except OSError as error:
            block = f"{starts[-1] / 2**20:.0f} MiB of shared memory could not be allocated ({error})"
    block, all_strides = link.broadcast((block, [like.stride() for like in likes]))
    if isinstance(block, str):
        raise NoSharedMemory(block)
    memory = block.map()
    return [
        torch.frombuffer(memory, dtype=like.dtype, count=like.numel() or 1, offset=at).as_strided(like.shape, strides)
        for like, strides, at in zip(likes, all_strides, starts, strict=False)
    ]


class SharedMemory(Transport):
    description = "shared memory"
    owners: list[int]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._root = (0, self.placement.towers)
        self._spans = [list(subtrees(self._root, self.placement.towers_of(r))) for r in range(self.link.size)]
        self._slots: dict[tuple[Span, int], torch.Tensor] = {}  # a subtree's gradient, on its way to the owner
        self._slotted: set[int] = set()
        self._weights = allocate(self.link, self.parameters) if self.link.size > 1 else []
        self._make_slots([number for number, p in enumerate(self.parameters) if p.requires_grad])

    def _make_slots(self, numbers: list[int]) -> None:
        new = [number for number in numbers if number not in self._slotted]
        keys = [
            (span, n) for rank, spans in enumerate(self._spans) for span in spans for n in new if self.owners[n] != rank
        ]
        if keys:
            self._slots.update(zip(keys, allocate(self.link, [self.parameters[n] for _, n in keys]), strict=True))
        self._slotted.update(new)

    def sum_gradients(self, numbers: list[int], towers: Sequence[int], backward: Callable[[int], None]) -> bool:
        self._make_slots(numbers)
        parameters = [self.parameters[number] for number in numbers]

        def of_tower(span: Span) -> list[Gradient] | None:
            if span[1] - span[0] > 1:
                return None
            if span[0] in towers:
                backward(span[0])
            gradients = [parameter.grad for parameter in parameters]
            for parameter in parameters:
                parameter.grad = None
            return gradients

        owned = [(index, number) for index, number in enumerate(numbers) if self.owns(number)]
        sums, marks = {}, {}
        for span in self._spans[self.link.rank]:
            gradients = _add_up(span, of_tower)
            marks[span] = [mark(gradient) for gradient in gradients]
            for number, gradient in zip(numbers, gradients, strict=True):
                if gradient is not None and not gradient.is_sparse and not self.owns(number):
                    self._slots[span, number].copy_(gradient)
                    self.link.meter.count_sent(gradient.nbytes)
            sums[span] = [gradients[index] for index, _ in owned]
        for theirs in self.link.gather(marks):
            for span in theirs.keys() - sums.keys():
                told = marks[span] = theirs[span]
                sums[span] = [self._slots[span, n] if told[index] is True else told[index] for index, n in owned]
        for (index, _), gradient in zip(owned, _add_up(self._root, sums.get), strict=True):
            parameters[index].grad = gradient
        return any(isinstance(told, torch.Tensor) for span in marks.values() for told in span)

    def merge(self, vector: torch.Tensor) -> torch.Tensor:
        return torch.stack(self.link.gather(vector)).sum(0)

    def share_updates(self, numbers: list[int]) -> None:
        if self.link.size > 1:  # the update wrote them where the others read
            self.link.meter.count_sent(sum(self.parameters[number].nbytes for number in numbers if self.owns(number)))

    def share_weights(self) -> None:
        if self.link.size == 1:
            return
        strides = self.link.broadcast([parameter.stride() for parameter in self.parameters])
        for number, parameter in enumerate(self.parameters):
            shared = self._weights[number] = self._weights[number].as_strided(parameter.shape, strides[number])
            if self.link.rank == 0 and not _same_memory(parameter, shared):
                shared.copy_(parameter.detach().clone())  # it may be another view of the same memory
            parameter.data = shared
        for (span, number), slot in self._slots.items():
            self._slots[span, number] = slot.as_strided(slot.shape, strides[number])

    def reclaim_weights(self) -> None:
        for number, shared in enumerate(self._weights):
            if self.owns(number) and not _same_memory(self.parameters[number], shared):
                self.parameters[number].data = shared.copy_(self.parameters[number].detach().clone())

    def close(self) -> None:
        self._weights, self._slots = [], {}

    def share_buffers(self, source: int) -> None:
        buffers = self.replica.buffers
        if self.link.size > 1 and buffers:
            sending = self.link.rank == source
            packed = self.link.broadcast(buffers.pack() if sending else None, source)
            if sending:
                self.link.meter.count_sent(packed_size(packed))
            else:
                buffers.unpack(packed)

    def drifted(self) -> list[int]:
        own = [n for n, shared in enumerate(self._weights) if not _same_memory(self.parameters[n], shared)]
        return sorted(set(itertools.chain(*self.link.gather(own))))


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.stride() == other.stride()
