"""A JPEG of which only the header has been read, so that a crop or a resize can spare most of the decoding."""

import contextlib
import struct

import numpy as np

from towerflow.dataflow.images import formats
from towerflow.dataflow.images.libraries import pillow, simplejpeg

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_EXIF, _SCAN, _END = 0xE1, 0xDA, b"\xff\xd9"
_SHRINKS = (8, 4, 2)  # libjpeg-turbo's other scales are slower than none


class Jpeg:
    """Has an upright image's `shape`, and can be sliced like one along its rows and columns."""

    def __init__(self, content: bytes, max_pixels: int, bgr: bool) -> None:
        self._content, self._bgr, self._orientation = content, bgr, None
        frame, scan = self._read_header()
        self._kind, self._height_at = content[frame + 1], frame + 5
        self._height, self._width, self._channels = struct.unpack_from(">HHB", content, self._height_at)
        formats.check_size(self._height, self._width, max_pixels)
        # Checked apart from decoding, which may stop early and never see that the rest is missing.
        if content.rfind(_END, scan) < 0 or not self._height * self._width:
            raise formats.unreadable("the JPEG has no end")
        turned = self._orientation in (5, 6, 7, 8)
        self._rows, self._columns = map(range, (self._width, self._height) if turned else (self._height, self._width))

    def _read_header(self) -> tuple[int, int]:
        """Note the orientation, and return where the frame header and the first scan begin."""
        content, at, frame = self._content, 2, None
        while 0 <= (at := content.find(0xFF, at)) < len(content) - 9:
            marker = content[at + 1]
            if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD8:  # these have no length
                at += 1
                continue
            if marker == _SCAN and frame is not None:
                return frame, at
            end = at + 2 + (content[at + 2] << 8) + content[at + 3]
            if marker in _FRAMES and frame is None:
                frame = at
            elif marker == _EXIF and self._orientation is None and content.startswith(b"Exif\0", at + 4):
                exif = pillow().Exif()
                with contextlib.suppress(Exception):  # broken metadata does not spoil a picture
                    exif.load(content[at + 10 : end])
                    self._orientation = exif.get(formats.ORIENTATION_TAG)
            at = end
        raise formats.unreadable("the JPEG's header is incomplete")

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self._rows), len(self._columns), 3

    def __getitem__(self, box: tuple[slice, slice]) -> "Jpeg":
        part = object.__new__(Jpeg)
        vars(part).update(vars(self), _rows=self._rows[box[0]], _columns=self._columns[box[1]])
        return part

    def decode(self, at_least: tuple[int, int] | None = None) -> np.ndarray:
        """The pixels. With `at_least`, at the smallest scale that leaves that height and width."""
        rows, columns = self._rows, self._columns
        room = min(len(rows) // at_least[0], len(columns) // at_least[1]) if at_least else 1
        shrink = next((shrink for shrink in _SHRINKS if shrink <= room), 1)
        pixels = self._decode_quickly(shrink)
        if pixels is None:
            pixels, shrink = formats.decode_as_stored(self._content, self._height * self._width)[0], 1
            pixels = pixels[..., ::-1] if self._bgr else pixels
        edges = rows.start, rows.stop, columns.start, columns.stop
        top, bottom, left, right = ((edge + shrink // 2) // shrink for edge in edges)
        return formats.upright(pixels, self._orientation)[top:bottom, left:right]

    def _decode_quickly(self, shrink: int) -> np.ndarray | None:
        """None for what is left to Pillow: CMYK, rare codings, and damage."""
        if self._channels not in (1, 3) or self._kind not in (*_SEQUENTIAL, _PROGRESSIVE):
            return None
        content, height = self._content, self._height
        subsampled = content[self._height_at + 6] != 0x11  # colour is then interpolated from the rows below
        needed = self._rows.stop + (3 if subsampled else 1) * shrink - 1
        if needed < height and self._kind in _SEQUENTIAL and self._orientation in (None, 1):
            # Told that the image ends there, the decoder stops.
            height, view = needed, memoryview(content)
            content = b"".join((view[: self._height_at], height.to_bytes(2, "big"), view[self._height_at + 2 :]))
        try:
            # Not strict: many ordinary files, and each one stopped early, have spare bytes that would be an error.
            # Not the fast DCT either: it gains little, and overflows on sharp detail.
            return simplejpeg().decode_jpeg(
                content,
                "BGR" if self._bgr else "RGB",
                min_height=-(-height // shrink),
                min_width=-(-self._width // shrink),
                strict=False,
            )
        except ValueError:
            return None
