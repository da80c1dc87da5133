"""Choosing a decoder by a file's content, and putting off its work until the crop and the size are known."""

from typing import Any

import numpy as np

from towerflow.dataflow.images import formats
from towerflow.dataflow.images.jpeg import Jpeg
from towerflow.dataflow.images.libraries import cv2

_NEAREST = 0  # cv2.INTER_NEAREST


class Resized:
    """A JPEG that is still to be decoded, resized and perhaps flipped."""

    def __init__(self, source: Jpeg, height: int, width: int, interp: int) -> None:
        self._source, self._interp = source, interp
        self.shape = height, width, 3
        self.flip: int | None = None  # OpenCV's code

    def __getitem__(self, box: Any) -> np.ndarray:
        return self.decode()[box]

    def decode(self, into: np.ndarray | None = None) -> np.ndarray:
        """Return the pixels, which are written to `into` if that is given."""
        height, width, _ = self.shape
        # Decoding at a smaller scale averages pixels, which "nearest" must not.
        pixels = self._source.decode(None if self._interp == _NEAREST else (height, width))
        result = cv2().resize(pixels, (width, height), into, interpolation=self._interp)
        return result if self.flip is None else cv2().flip(result, self.flip, result)


def open_image(content: bytes, max_pixels: int = formats.MAX_PIXELS, bgr: bool = False) -> Jpeg | np.ndarray:
    """Return the image in `content`: a JPEG undecoded, and any other format as pixels, in BGR order with `bgr`."""
    if content.startswith(b"\xff\xd8"):
        return Jpeg(content, max_pixels, bgr)
    pixels = formats.upright(*formats.decode_as_stored(content, max_pixels))
    return np.ascontiguousarray(pixels[..., ::-1] if bgr else pixels)


def pixels_of(image: Any) -> np.ndarray:
    """Return `image` as an array, after decoding it if it is not one yet."""
    return np.ascontiguousarray(image.decode()) if isinstance(image, (Jpeg, Resized)) else image
