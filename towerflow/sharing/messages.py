"""A vector whose entries are 0, t or -t, as int32 words.

The header is the count of entries that are not 0, the vector's length, the bits of t, and the format.
A sparse body has a word for each such entry, ±(index + 1). A bitmap has two bits for every entry.
"""

import struct

import torch

SPARSE, BITMAP = 0, 1
HEADER_WORDS = 4
MOST_ENTRIES = 2**31 - 2
_PLUS, _MINUS = 1, 2


def _bitmap_words(length: int) -> int:
    return -(-length // 16)


def words_for(count: int, length: int) -> int:
    """Return the length in words of a message with `count` nonzero entries out of `length`."""
    return HEADER_WORDS + min(count, _bitmap_words(length))


def is_bitmap(count: int, length: int) -> bool:
    """Return whether a bitmap is the shorter format for `count` nonzero entries out of `length`."""
    return count > _bitmap_words(length)


def encode(indices: torch.Tensor, negative: torch.Tensor, length: int, threshold: float) -> torch.Tensor:
    """Return the message, in the shorter format, for a vector with `threshold` at `indices`, or its `negative`."""
    dense = is_bitmap(len(indices), length)
    if dense:
        codes = torch.zeros(_bitmap_words(length) * 16, dtype=torch.uint8, device=indices.device)
        codes[indices] = torch.where(negative, _MINUS, _PLUS).to(torch.uint8)
        first, second, third, fourth = codes.view(-1, 4).unbind(1)
        body = (first | second << 2 | third << 4 | fourth << 6).view(torch.int32)
    else:
        body = torch.where(negative, -indices - 1, indices + 1).to(torch.int32)
    (bits,) = struct.unpack("i", struct.pack("f", threshold))
    return torch.cat([body.new_tensor([len(indices), length, bits, BITMAP if dense else SPARSE]), body])


def add_to(total: torch.Tensor, message: torch.Tensor) -> None:
    """Add the vector that `message` stands for to `total`, in place."""
    _, length, bits, kind = message[:HEADER_WORDS].tolist()
    (threshold,), body = struct.unpack("f", struct.pack("i", bits)), message[HEADER_WORDS:]
    if kind == SPARSE:
        total.index_add_(0, body.abs() - 1, body.sign().to(total.dtype), alpha=threshold)
    else:
        codes = torch.stack([body.view(torch.uint8) >> shift & 3 for shift in (0, 2, 4, 6)], 1).view(-1)[:length]
        total.add_((codes == _PLUS).to(torch.int8) - (codes == _MINUS).to(torch.int8), alpha=threshold)
