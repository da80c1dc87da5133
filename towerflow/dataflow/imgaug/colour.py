"""Colour augmentors. Each is one affine map of a pixel's channels, which OpenCV applies in a single pass."""

from typing import Any

import numpy as np

from towerflow.dataflow.images import cv2
from towerflow.dataflow.imgaug.base import ImageAugmentor
from towerflow.utils import checks

_GREY_OF_RGB = np.array([0.299, 0.587, 0.114])


class _Affine(ImageAugmentor):
    """The base class of affine maps. A uint8 image stays uint8 and is always clipped, any other only with `clip`."""

    clip: bool

    def _draw(self, img: np.ndarray, channels: int) -> tuple[np.ndarray, Any]:
        """Return a random matrix and offset."""
        raise NotImplementedError

    def _grey_weights(self, channels: int, rgb: bool) -> np.ndarray:
        self._need_colour(channels)
        return _GREY_OF_RGB if rgb else _GREY_OF_RGB[::-1]

    def _need_colour(self, channels: int) -> None:
        if channels != 3:
            raise ValueError(f"{type(self).__name__} needs an HWC image with 3 channels, not {channels}.")

    def augment(self, img: np.ndarray) -> np.ndarray:
        channels = img.shape[2] if img.ndim == 3 else 1
        if channels > 4 or img.dtype not in (np.uint8, np.float32, np.float64):  # too much for OpenCV
            return self._augment_slowly(img, channels)
        affine = np.empty((channels, channels + 1))
        affine[:, :-1], affine[:, -1] = self._draw(img, channels)
        result = cv2().transform(img, affine).reshape(img.shape)
        return np.clip(result, 0, 255, out=result) if self.clip and img.dtype != np.uint8 else result

    def _augment_slowly(self, img: np.ndarray, channels: int) -> np.ndarray:
        pixels = img.reshape(*img.shape[:2], channels).astype(np.float32)
        matrix, offset = self._draw(pixels, channels)
        result = pixels @ matrix.T + offset
        result = np.clip(result, 0, 255) if self.clip or img.dtype == np.uint8 else result
        return (result if img.dtype.kind == "f" else np.rint(result)).astype(img.dtype).reshape(img.shape)


class BrightnessScale(_Affine):
    """Multiplies the image by a factor drawn from `range`."""

    def __init__(self, range: tuple[float, float], clip: bool = True) -> None:
        self.range = checks.bounds("range", range)
        self.clip = clip

    def _draw(self, img: np.ndarray, channels: int) -> tuple[np.ndarray, Any]:
        return np.eye(channels) * self.rng.uniform(*self.range), 0


class Contrast(_Affine):
    """Scales the distance from the mean grey or, if `rgb` is None, from each channel's mean."""

    def __init__(self, factor_range: tuple[float, float], rgb: bool | None = None, clip: bool = True) -> None:
        self.factor_range = checks.bounds("factor_range", factor_range)
        self.rgb = rgb
        self.clip = clip

    def _draw(self, img: np.ndarray, channels: int) -> tuple[np.ndarray, Any]:
        factor = self.rng.uniform(*self.factor_range)
        mean = np.array(cv2().mean(img)[:channels]) if channels <= 4 else img.mean((0, 1))
        if self.rgb is not None and channels > 1:
            mean = mean @ self._grey_weights(channels, self.rgb)
        return np.eye(channels) * factor, mean * (1 - factor)


class Saturation(_Affine):
    """Scales each pixel's distance from its grey by a factor within `alpha` of 1."""

    def __init__(self, alpha: float = 0.4, rgb: bool = True, clip: bool = True) -> None:
        self.alpha = alpha
        self.rgb = rgb
        self.clip = clip

    def _draw(self, img: np.ndarray, channels: int) -> tuple[np.ndarray, Any]:
        factor = 1 + self.rng.uniform(-self.alpha, self.alpha)
        return self._grey_weights(channels, self.rgb) * (1 - factor) + np.eye(3) * factor, 0


class Lighting(_Affine):
    """Adds noise along the principal components of the colours, as AlexNet does."""

    def __init__(self, std: float, eigval: Any, eigvec: Any, clip: bool = True) -> None:
        self.std = std
        self.eigval = np.asarray(eigval, float).reshape(3)
        self.eigvec = np.asarray(eigvec, float).reshape(3, 3)
        self.clip = clip

    def _draw(self, img: np.ndarray, channels: int) -> tuple[np.ndarray, Any]:
        self._need_colour(channels)
        return np.eye(3), self.eigvec @ (self.rng.normal(0, self.std, 3) * self.eigval)


class ToFloat32(ImageAugmentor):
    """Converts the image to float32, without scaling it."""

    def augment(self, img: np.ndarray) -> np.ndarray:
        return img.astype(np.float32)


class ToUint8(ImageAugmentor):
    """Clips the image to the range from 0 to 255, and converts it to uint8."""

    def augment(self, img: np.ndarray) -> np.ndarray:
        return np.clip(img, 0, 255).astype(np.uint8)
