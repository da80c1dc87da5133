"""Resizing, cropping and flipping. `interp` is an OpenCV constant."""

import math

import numpy as np

from towerflow.dataflow.imgaug.base import ImageAugmentor
from towerflow.dataflow.opencv import cv2
from towerflow.utils import checks

_LINEAR = 1  # cv2.INTER_LINEAR


def _resize(img: np.ndarray, height: int, width: int, interp: int) -> np.ndarray:
    # OpenCV drops a channel axis of length 1.
    return cv2().resize(img, (width, height), interpolation=interp).reshape(height, width, *img.shape[2:])


class ResizeShortestEdge(ImageAugmentor):
    def __init__(self, size: int, interp: int = _LINEAR) -> None:
        self.size = checks.whole_number("size", size)
        self.interp = interp

    def augment(self, img: np.ndarray) -> np.ndarray:
        height, width = (int(side * self.size / min(img.shape[:2]) + 0.5) for side in img.shape[:2])
        return _resize(img, height, width, self.interp)


class CenterCrop(ImageAugmentor):
    """`crop_shape` is a side, or (height, width)."""

    def __init__(self, crop_shape: int | tuple[int, int]) -> None:
        self.crop_shape = [checks.whole_number("crop_shape", side) for side in np.broadcast_to(crop_shape, 2)]

    def augment(self, img: np.ndarray) -> np.ndarray:
        height, width = self.crop_shape
        top, left = (img.shape[0] - height) // 2, (img.shape[1] - width) // 2
        if min(top, left) < 0:
            raise ValueError(
                f"Cannot crop {height}x{width} from an image of {img.shape[0]}x{img.shape[1]}. "
                "Put ResizeShortestEdge before the crop."
            )
        return img[top : top + height, left : left + width]


class GoogleNetRandomCropAndResize(ImageAugmentor):
    """A crop of random area and shape, resized to a square. After ten misses it takes the centre."""

    def __init__(
        self,
        crop_area_fraction: tuple[float, float] = (0.08, 1.0),
        aspect_ratio_range: tuple[float, float] = (0.75, 1.333),
        target_shape: int = 224,
        interp: int = _LINEAR,
    ) -> None:
        self.crop_area_fraction = crop_area_fraction
        self.aspect_ratio_range = aspect_ratio_range
        self.target_shape = checks.whole_number("target_shape", target_shape)
        self.interp = interp

    def augment(self, img: np.ndarray) -> np.ndarray:
        rows, columns = img.shape[:2]
        side = self.target_shape
        for _ in range(10):
            area = rows * columns * self.rng.uniform(*self.crop_area_fraction)
            ratio = self.rng.uniform(*self.aspect_ratio_range)
            height, width = int(math.sqrt(area / ratio) + 0.5), int(math.sqrt(area * ratio) + 0.5)
            if self.rng.random_sample() < 0.5:
                height, width = width, height
            if 0 < height <= rows and 0 < width <= columns:
                top, left = self.rng.randint(rows - height + 1), self.rng.randint(columns - width + 1)
                return _resize(img[top : top + height, left : left + width], side, side, self.interp)
        return CenterCrop(side).augment(ResizeShortestEdge(side, self.interp).augment(img))


class Flip(ImageAugmentor):
    def __init__(self, horiz: bool = False, vert: bool = False, prob: float = 0.5) -> None:
        if bool(horiz) == bool(vert):
            raise ValueError("Flip takes exactly one of horiz=True and vert=True. For both, use two Flips.")
        self.horiz = horiz
        self.prob = prob

    def augment(self, img: np.ndarray) -> np.ndarray:
        if self.rng.random_sample() >= self.prob:
            return img
        return cv2().flip(img, 1 if self.horiz else 0).reshape(img.shape)
