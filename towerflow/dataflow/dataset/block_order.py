"""The order of a pass over records that lie in blocks. It depends on the seed and the data alone.

The blocks are shuffled and cut into windows, and the records are shuffled within each window. A reader thus needs
only one window's blocks at a time, and finds any index without going through those before it.

Resumed runs rely on this order, so none of its constants can change.
"""

import numpy as np

from towerflow.utils import seeding

_WINDOW_BYTES = 64 << 20
# A window grows to this many records or blocks, as long as it stays below the size that goes with each.
_FOR_LARGE_RECORDS = 2048, 256 << 20
_FOR_LARGE_BLOCKS = 8, 2 << 30
_LEAST_BLOCKS, _MOST_BLOCKS = 2, 1024
_UNSHUFFLED_WINDOW_BYTES = 16 << 20
_MOST_PERMUTED = 1 << 16  # a larger permutation is computed where it is needed, and never stored
_ROUNDS = 8
_AT_ONCE = 2048  # indices whose places are worked out together


def permuted(indices: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the values at `indices` of a random permutation of `count` numbers, in little memory."""
    rng = seeding.generator(seed)
    if count <= _MOST_PERMUTED:
        return rng.permutation(count)[indices]
    # A Feistel network permutes all numbers of 2 * half bits. One that lands beyond `count` goes through it again.
    half, keys = np.uint64(((count - 1).bit_length() + 1) // 2), rng.randint(2**63, size=_ROUNDS, dtype=np.uint64)
    values, open_places = indices.astype(np.uint64), np.arange(len(indices))
    while len(open_places):
        left, right = np.divmod(values[open_places], np.uint64(1) << half)
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[open_places] = landed = (left << half) | right
        open_places = open_places[landed >= count]
    return values.astype(np.int64)


def _blocks_in_a_window(records: np.ndarray, sizes: np.ndarray, is_shuffled: bool) -> int:
    blocks, size = len(records), max(int(sizes.sum()), 1)
    if not is_shuffled:  # then a window is only what is fetched at once
        return min(max(_UNSHUFFLED_WINDOW_BYTES * blocks // size, 1), _MOST_BLOCKS)
    for_records = min(_FOR_LARGE_RECORDS[0] * blocks // int(records.sum()), _FOR_LARGE_RECORDS[1] * blocks // size)
    for_blocks = min(_FOR_LARGE_BLOCKS[0], _FOR_LARGE_BLOCKS[1] * blocks // size)
    return min(max(_WINDOW_BYTES * blocks // size, for_records, for_blocks, _LEAST_BLOCKS), _MOST_BLOCKS)


class BlockOrder:
    """One pass over blocks with these numbers of `records` and `sizes` in bytes. With no `seed`, it is in order."""

    def __init__(self, records: np.ndarray, sizes: np.ndarray, seed: int | None) -> None:
        count, self._seed = len(records), seed
        self._blocks = np.arange(count) if seed is None else seeding.generator(seed).permutation(count)
        self._starts = np.concatenate([[0], np.cumsum(records[self._blocks])])  # the first index of each in that order
        self.windows = -(-count // _blocks_in_a_window(records, sizes, seed is not None))
        self._edges = np.arange(self.windows + 1) * count // self.windows  # so that the last is no smaller
        self._window_starts = self._starts[self._edges]

    def blocks_in(self, window: int) -> list[int]:
        """Return the numbers of the blocks of a `window`, or none if it is past the last."""
        return self._blocks[self._edges[window] : self._edges[window + 1]].tolist() if window < self.windows else []

    def indices_in(self, window: int) -> range:
        """Return the indices of the pass that a `window` supplies."""
        return range(int(self._window_starts[window]), int(self._window_starts[window + 1]))

    def locate(self, index: int) -> tuple[int, int, list[int], list[int]]:
        """Find `index` and its neighbours.

        Return their window, the first of them, and for each its block and its place in that block.
        """
        window = int(self._window_starts.searchsorted(index, "right")) - 1
        span = self.indices_in(window)
        start = (index - span.start) // _AT_ONCE * _AT_ONCE
        places = np.arange(start, min(start + _AT_ONCE, len(span)))
        if self._seed is not None:
            places = permuted(places, len(span), seeding.derive(self._seed, "window", window))
        slots = self._starts.searchsorted(places := places + span.start, "right") - 1
        return window, span.start + start, self._blocks[slots].tolist(), (places - self._starts[slots]).tolist()
