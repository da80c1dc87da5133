"""Lazy JPEG decoding. Only the header is read at first, so that a crop or a resize can spare most of the work."""

import contextlib
import re
import struct

import numpy as np

from towerflow.dataflow.images import formats
from towerflow.dataflow.images.libraries import pillow, simplejpeg

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_EXIF, _SCAN, _END = 0xE1, 0xDA, b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # of those that have a length
_SCAN_HEADER = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e][\x01-\x04]")
# libjpeg's warnings that mean it has made pixels up. The others are about spare bytes or odd headers.
_DAMAGE = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)
_END_OF_DATA = re.compile(rb"(?<!\xff)(?=\xff+[\xc4\xd0-\xd7\xd9\xda])")
_FILLER = b"\xa5\x5a" * 8
_METADATA = 0xE0  # and the markers above it
_UNWRITTEN = b"\x01\xfe\x02"
_SHRINKS = (8, 4, 2)  # libjpeg-turbo's other scales are slower than none


class Jpeg:
    """An undecoded JPEG that has the `shape` of the upright image, and can be sliced along its rows and columns."""

    def __init__(self, content: bytes, max_pixels: int, bgr: bool) -> None:
        self._content, self._bgr, self._orientation = content, bgr, None
        self._tables: list[slice] = []  # the header's segments, without metadata
        frame, scan = self._read_header()
        self._scan = scan
        self._kind, self._height_at = content[frame + 1], frame + 5
        self._height, self._width, self._channels = struct.unpack_from(">HHB", content, self._height_at)
        formats.check_size(self._height, self._width, max_pixels)
        # Checked apart from decoding, which may stop early and never see that the rest is missing.
        if not self._height * self._width:
            raise formats.unreadable("the JPEG has no size")
        if content.rfind(_END, scan) < 0:
            self._content = content.rstrip(b"\0") + _END
            if not self._has_every_scan(scan) or self._first_warning():
                raise formats.unreadable("the JPEG has no end")
        turned = self._orientation in (5, 6, 7, 8)
        self._rows, self._columns = map(range, (self._width, self._height) if turned else (self._height, self._width))

    def _read_header(self) -> tuple[int, int]:
        """Note the orientation, and return where the frame header and the first scan begin."""
        content, at, frame = self._content, 2, None
        while (found := _MARKER.search(content, at)) and (at := found.start()) < len(content) - 9:
            marker = content[at + 1]
            if marker == _SCAN and frame is not None:
                return frame, at
            end = at + 2 + (content[at + 2] << 8) + content[at + 3]
            if marker < _METADATA:
                self._tables.append(slice(at, end))
            if marker in _FRAMES and frame is None:
                frame = at
            elif marker == _EXIF and self._orientation is None and content.startswith(b"Exif\0", at + 4):
                exif = pillow().Exif()
                with contextlib.suppress(Exception):  # broken metadata does not spoil a picture
                    exif.load(content[at + 10 : end])
                    self._orientation = exif.get(formats.ORIENTATION_TAG)
            at = end
        raise formats.unreadable("the JPEG's header is incomplete")

    def _has_every_scan(self, first: int) -> bool:
        """Return whether each channel gets the last bit of all 64 coefficients. libjpeg ignores a missing scan."""
        finished = set[tuple[int, int]]()
        for found in _SCAN_HEADER.finditer(self._content, first):
            size = 2 * found[0][-1] + 3
            if len(header := self._content[found.end() : found.end() + size]) == size:
                start, stop, bits = header[-3:] if self._kind == _PROGRESSIVE else (0, 63, 0)
                if bits & 15 == 0:
                    finished.update((channel, n) for channel in header[:-3:2] for n in range(start, stop + 1))
        return self._kind in (*_SEQUENTIAL, _PROGRESSIVE) and len(finished) == 64 * self._channels

    def _first_warning(self) -> str:
        """Return libjpeg's warning on reading all the data. It reports only one, so the metadata is left out."""
        parts = (slice(2), *self._tables, slice(self._scan, None))
        content = b"".join(self._content[part] for part in parts)
        try:
            simplejpeg().decode_jpeg(content, "CMYK" if self._channels == 4 else "RGB", min_height=1, min_width=1)
        except ValueError as error:
            return str(error)
        return ""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, the width and the number of channels."""
        return len(self._rows), len(self._columns), 3

    def __getitem__(self, box: tuple[slice, slice]) -> "Jpeg":
        part = object.__new__(Jpeg)
        vars(part).update(vars(self), _rows=self._rows[box[0]], _columns=self._columns[box[1]])
        return part

    def decode(self, at_least: tuple[int, int] | None = None) -> np.ndarray:
        """Return the pixels. With `at_least`, they are at the smallest scale that leaves that height and width."""
        rows, columns = self._rows, self._columns
        room = min(len(rows) // at_least[0], len(columns) // at_least[1]) if at_least else 1
        shrink = next((shrink for shrink in _SHRINKS if shrink <= room), 1)
        pixels = self._decode_quickly(shrink)
        if pixels is None:
            pixels, shrink = self._decode_with_pillow(), 1
            pixels = pixels[..., ::-1] if self._bgr else pixels
        edges = rows.start, rows.stop, columns.start, columns.stop
        top, bottom, left, right = ((edge + shrink // 2) // shrink for edge in edges)
        return formats.upright(pixels, self._orientation)[top:bottom, left:right]

    def _decode_with_pillow(self) -> np.ndarray:
        if _DAMAGE.search(warning := self._first_warning()):  # Pillow would not tell
            raise formats.unreadable(warning)
        content, size = self._content, self._height * self._width
        pixels = formats.decode_as_stored(content, size)[0]
        if warning and self._kind in (*_SEQUENTIAL, _PROGRESSIVE):
            # That warning may hide a worse one. Filler after the data changes pixels only if some data is missing.
            filled = content[: self._scan] + _END_OF_DATA.sub(_FILLER, content[self._scan :])
            if not np.array_equal(pixels, formats.decode_as_stored(filled, size)[0]):
                raise formats.unreadable("the JPEG lacks some of its data")
        return pixels

    def _decode_quickly(self, shrink: int) -> np.ndarray | None:
        """Return the pixels, or None for what is left to Pillow: CMYK, rare codings, and what libjpeg warns of."""
        if self._channels not in (1, 3) or self._kind not in (*_SEQUENTIAL, _PROGRESSIVE):
            return None
        content, height = self._content, self._height
        subsampled = content[self._height_at + 6] != 0x11  # colour is then interpolated from the rows below
        needed = self._rows.stop + (3 if subsampled else 1) * shrink - 1
        if needed < height and self._kind in _SEQUENTIAL and self._orientation in (None, 1):
            # Told that the image ends there, the decoder stops.
            height, view = needed, memoryview(content)
            content = b"".join((view[: self._height_at], height.to_bytes(2, "big"), view[self._height_at + 2 :]))
        pixels = np.empty((-(-height // shrink), -(-self._width // shrink), 3), np.uint8)
        pixels.data.cast("B")[-3:] = _UNWRITTEN
        try:
            # Not the fast DCT: it gains little, and overflows on sharp detail.
            order, (rows, columns, _) = "BGR" if self._bgr else "RGB", pixels.shape
            simplejpeg().decode_jpeg(content, order, min_height=rows, min_width=columns, buffer=pixels)
        except ValueError as error:
            # The decoder tells only its first warning. Spare bytes after the last pixel, which many ordinary
            # files and all that were stopped early have, do no harm.
            if "extraneous bytes" not in str(error) or pixels[-1, -1].tobytes() == _UNWRITTEN:
                return None
            if height == self._height and "marker 0xd9" not in str(error):
                self._decode_with_pillow()  # only to check the data after those bytes
        return pixels
