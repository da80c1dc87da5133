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
        height, width, _ = self.shape
        # Decoding at a smaller scale averages pixels, which "nearest" must not.
        pixels = self._source.decode(None if self._interp == _NEAREST else (height, width))
        result = cv2().resize(pixels, (width, height), into, interpolation=self._interp)
        return result if self.flip is None else cv2().flip(result, self.flip, result)


def open_image(content: bytes, max_pixels: int = formats.MAX_PIXELS, bgr: bool = False) -> Jpeg | np.ndarray:
    """A JPEG is left undecoded. Any other format is decoded now."""
    if content.startswith(b"\xff\xd8"):
        return Jpeg(content, max_pixels, bgr)
    pixels = formats.upright(*formats.decode_as_stored(content, max_pixels))
    return np.ascontiguousarray(pixels[..., ::-1] if bgr else pixels)


def pixels_of(image: Any) -> np.ndarray:
    return np.ascontiguousarray(image.decode()) if isinstance(image, (Jpeg, Resized)) else image
