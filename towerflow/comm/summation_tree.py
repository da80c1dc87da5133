"""The fixed binary tree over the towers along which gradients are added. A *span* is the towers below one node."""

from collections.abc import Iterator

from towerflow.comm.base import Gradient
from towerflow.torch_utils import tensors

Span = tuple[int, int]
Sums = dict[Span, list[Gradient]]  # each subtree's sum, for every parameter


def subtrees(span: Span, towers: range) -> Iterator[Span]:
    """Yield the largest subtrees of `span` that lie wholly within `towers`."""
    start, stop = span
    if towers.start <= start and stop <= towers.stop:
        yield span
    elif start < towers.stop and towers.start < stop:
        for half in _halves(span):
            yield from subtrees(half, towers)


def _halves(span: Span) -> tuple[Span, Span]:
    middle = (span[0] + span[1] + 1) // 2
    return (span[0], middle), (middle, span[1])


def add_up(span: Span, sums: Sums, count: int) -> list[Gradient]:
    """Add up the subtrees of `span`, which are taken out of `sums`. A tower that is missing there sat out."""
    if span in sums:
        return sums.pop(span)
    if span[1] - span[0] == 1:
        return [None] * count
    return list(map(tensors.add, *(add_up(half, sums, count) for half in _halves(span))))


def is_within(inner: Span, outer: Span) -> bool:
    """Return whether `inner` is `outer` or one of its subtrees."""
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def bytes_held(root: Span, towers: range, tower: int, whole: int, owned: int) -> tuple[int, int]:
    """Return what a device holds outside its slots during a tower: if each gradient is taken at once, and if not.

    `whole` is the size of a tower's gradient, of which the device owns `owned`. The rest of a first sum is in a slot.
    """
    sent = sum(stop <= tower for _, stop in subtrees(root, towers))
    waiting = len(list(subtrees(root, range(towers.start, tower)))) - sent
    at_once = (sent + 1) * owned + max(waiting - 1, 0) * whole
    return at_once, at_once + whole - (0 if waiting else owned)
