"""The transport for one machine's CPUs: one copy of the weights, and one owner for each tensor.

Gradients are added along a fixed binary tree over the towers. Each device adds up the whole subtrees
that it holds, and the owner finishes the tree, so the bits do not depend on the number of devices.

A parameter that has gaps, or that something else has a view of, stays *apart* in its own memory. Its values are
copied to the shared block and from it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from towerflow.comm.base import Gradient, Transport
from towerflow.comm.control_channel import ControlChannel
from towerflow.dataflow.datapoints import fingerprint
from towerflow.torch_utils import tensors
from towerflow.torch_utils.buffers import packed_size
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
        gradients = list(map(tensors.add, left, right))
    return gradients


def allocate(link: ControlChannel, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Shared tensors, each shaped as one of these and with a storage of its own. All have the chief's order."""
    starts = [0, *itertools.accumulate(linux.aligned(max(like.nbytes, 1)) for like in likes)]
    block: Any = None
    if link.rank == 0:
        try:
            block = linux.SharedBlock.allocate(starts[-1] or 1)
        except OSError as error:
            block = f"{starts[-1] / 2**20:.0f} MiB of shared memory could not be allocated ({error})"
    block, all_strides = link.broadcast((block, [tensors.dense_strides(like) for like in likes]))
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
        shared = [n for n in range(len(self.parameters)) if n not in self.irregular and self.link.size > 1]
        blocks = allocate(self.link, [self.parameters[n] for n in shared]) if shared else []
        self._weights = dict(zip(shared, blocks, strict=True))
        self._apart: set[int] = set()
        self._apart_anywhere: set[int] = set()
        self._make_slots([number for number, p in enumerate(self.parameters) if p.requires_grad])

    def _make_slots(self, numbers: list[int]) -> None:
        new = [number for number in numbers if number not in self._slotted and number not in self.irregular]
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
            marks[span] = list(map(self.mark, numbers, gradients))
            for number, gradient, sent in zip(numbers, gradients, marks[span], strict=True):
                if sent is True and gradient is not None and not self.owns(number):
                    self._slots[span, number].copy_(gradient)
                    self.link.meter.count_sent(gradient.nbytes)
            sums[span] = [gradients[index] for index, _ in owned]
        reports = self.link.gather((marks, self._given_new_data(numbers) if towers else None))
        if any(replaced for _, replaced in reports):
            self._take_new_data([replaced for _, replaced in reports])
        for theirs, _ in reports:
            for span in theirs.keys() - sums.keys():
                told = marks[span] = theirs[span]
                sums[span] = [self._slots[span, n] if told[index] is True else told[index] for index, n in owned]
        for (index, _), gradient in zip(owned, _add_up(self._root, sums.get), strict=True):
            parameters[index].grad = gradient
        return any(isinstance(told, torch.Tensor) for span in marks.values() for told in span)

    def _given_new_data(self, numbers: list[int]) -> dict[int, str]:
        """The digests of the parameters that `forward` has moved out of shared memory, as a max-norm layer does."""
        shared = ((n, self.parameters[n]) for n in numbers if n in self._weights and n not in self._apart)
        return {n: fingerprint(p) for n, p in shared if p.data_ptr() != self._weights[n].data_ptr() and p.numel()}

    def _take_new_data(self, reports: list[dict[int, str] | None]) -> None:
        """Only where all the devices that ran agree on it. The rest is reported as drift."""
        first = next(rank for rank, report in enumerate(reports) if report is not None)
        for number, digest in (reports[first] or {}).items():
            if all(report is None or report.get(number) == digest for report in reports):
                if self.link.rank == first:
                    self._weights[number].copy_(self.parameters[number].detach())
                if reports[self.link.rank] is not None:
                    self.parameters[number].data = self._own_view(number)
        self.link.gather(None)

    def merge(self, vector: torch.Tensor) -> torch.Tensor:
        return torch.stack(self.link.gather(vector)).sum(0)

    def follow_chief(self, numbers: list[int]) -> None:
        if self._apart_anywhere.isdisjoint(numbers):
            return
        apart = self._apart.intersection(numbers)
        for number in apart if self.link.rank == 0 else ():
            self._weights[number].copy_(self.parameters[number].detach())
        self.link.gather(None)
        self._read_apart(apart if self.link.rank else ())

    def share_updates(self, numbers: list[int]) -> None:
        if self.link.size == 1:
            return
        # The update wrote most of them where the others read.
        self.link.meter.count_sent(sum(self._weights[n].nbytes for n in numbers if self.owns(n) and n in self._weights))
        for number in self._apart.intersection(numbers):
            if self.owns(number):
                self._weights[number].copy_(self.parameters[number].detach())
        if not self._apart_anywhere.isdisjoint(numbers):
            self.link.gather(None)
            self._read_apart(number for number in self._apart.intersection(numbers) if not self.owns(number))
        self._share_irregular(numbers)

    def _read_apart(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            tensors.write(self.parameters[number].data, self._weights[number])

    def share_weights(self) -> None:
        if self.link.size == 1:
            return
        strides = self.link.broadcast({n: tensors.dense_strides(self.parameters[n]) for n in self._weights})
        for number, shared in self._weights.items():
            self._weights[number] = shared.as_strided(shared.shape, strides[number])
            self._move_in(number, with_values=self.link.rank == 0)
        for (span, number), slot in self._slots.items():
            self._slots[span, number] = slot.as_strided(slot.shape, strides[number])
        self._apart_anywhere = set().union(*self.link.gather(self._apart))
        self._read_apart(self._apart if self.link.rank else ())
        self._share_irregular(self.irregular, source=0)

    def _move_in(self, number: int, with_values: bool) -> None:
        parameter, shared = self.parameters[number], self._weights[number]
        if _same_memory(parameter, shared):
            self._apart.discard(number)
            return
        is_within = parameter.data_ptr() == shared.data_ptr()
        if with_values:
            shared.copy_(parameter.detach().clone() if is_within else parameter.detach())
        view = self._own_view(number)
        if is_within:
            parameter.data = view
        if is_within or (tensors.is_dense(parameter) and tensors.relocate(parameter, view)):
            self._apart.discard(number)
        else:
            self._apart.add(number)

    def _own_view(self, number: int) -> torch.Tensor:
        """With a storage of its own, so that `relocate` can tell whether anything else has a view of the parameter."""
        shared = self._weights[number]
        view = torch.from_dlpack(shared.as_strided([shared.numel()], [1]).view(torch.uint8))
        return view.view(shared.dtype).as_strided(shared.shape, shared.stride()) if shared.numel() else shared

    def reclaim_weights(self) -> None:
        for number in self._weights:
            if self.owns(number) and number not in self._apart:
                self._move_in(number, with_values=True)

    def close(self) -> None:
        self._weights, self._slots = {}, {}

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
        moved = [n for n, shared in self._weights.items() if not _same_memory(self.parameters[n], shared)]
        own = [
            n for n in moved if n not in self._apart or not tensors.same_values(self.parameters[n], self._weights[n])
        ]
        return sorted(set(itertools.chain(*self.link.gather(own))))


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.stride() == other.stride()
