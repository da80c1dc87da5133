"""Decoding with OpenCV the TIFFs of over 8 bits that Pillow garbles or cannot open."""

import io
from typing import NamedTuple

import numpy as np

from towerflow.dataflow.images.libraries import cv2, pillow

_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _SAMPLES, _PLANAR = 256, 257, 258, 262, 277, 284
_PIECES = (273, 279), (324, 325)  # the offsets and the sizes of strips, and of tiles


class DeepTiff(NamedTuple):
    """A TIFF that needs OpenCV, with what its header says."""

    content: bytes
    height: int
    width: int
    bits: int
    end: int  # of its pixels in the file

    @classmethod
    def read(cls, content: bytes) -> "DeepTiff | None":
        """Return the header of `content` if it is such a TIFF, and None for any other file."""
        if not content.startswith((b"II*\0", b"MM\0*")):
            return None
        try:
            (tags := pillow().Exif()).load_from_fp(io.BytesIO(content))
            end = max(int(np.max(np.add(tags.get(offsets, 0), tags.get(sizes, 0)))) for offsets, sizes in _PIECES)
            tiff = cls(content, int(tags[_HEIGHT]), int(tags[_WIDTH]), int(np.max(tags[_BITS])), end)
            # White as 0, grey with alpha, or a plane for each colour.
            is_odd = tags.get(_PHOTOMETRIC) == 0 or tags.get(_SAMPLES) == 2 or tags.get(_PLANAR) == 2
        except Exception:  # decoding it will say what is wrong
            return None
        return tiff if tiff.bits in (10, 12, 14) or (tiff.bits == 16 and is_odd) else None

    def decode(self) -> np.ndarray | None:
        """Return the upright RGB pixels, or None if the file is damaged."""
        if self.end > len(self.content):  # OpenCV would fill a cut plane with black
            return None
        library = cv2()
        flags = library.IMREAD_COLOR | (library.IMREAD_ANYDEPTH if self.bits < 16 else 0)  # which fills 16 bits
        try:
            pixels = library.imdecode(np.frombuffer(self.content, np.uint8), flags)
        except library.error:
            return None
        return None if pixels is None else (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)[..., ::-1]
