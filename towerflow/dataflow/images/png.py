"""Checking and cleaning a PNG's chunks. Pillow does not verify the pixels, and gives up on bad metadata."""

import struct
import zlib
from collections.abc import Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE = (b"IHDR", b"PLTE", b"IDAT", b"IEND")


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the kind and all the bytes of each complete chunk."""
    at, kind = len(SIGNATURE), b""
    while kind != b"IEND" and at + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        if at + length + 12 > len(content) or not kind.isalpha():
            return
        yield kind, memoryview(content)[at : (at := at + length + 12)]


def is_damaged(content: bytes) -> bool:
    """Return whether a chunk of pixels in the PNG `content` has a wrong checksum."""
    chunks = (chunk for kind, chunk in _chunks(content) if kind == b"IDAT")
    return any(zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big") for chunk in chunks)


def without_metadata(content: bytes) -> bytes:
    """Return the PNG `content` with only the picture and its orientation."""
    return SIGNATURE + b"".join(chunk for kind, chunk in _chunks(content) if kind in (*_PICTURE, b"eXIf"))
