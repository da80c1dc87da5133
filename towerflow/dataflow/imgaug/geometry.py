"""Augmentors that resize, crop and flip. `interp` is one of OpenCV's interpolation constants."""

import math
from typing import Any

import numpy as np

from towerflow.dataflow.images import Jpeg, Resized, TooThin, cv2, pixels_of
from towerflow.dataflow.imgaug.base import ImageAugmentor, takes_undecoded
from towerflow.utils import checks

_LINEAR = 1  # cv2.INTER_LINEAR
_LONGEST_SIDE = 2**15
_HARMLESS_PIXELS, _THINNEST = 2**24, 64


def _resize(img: Any, height: int, width: int, interp: int) -> Any:
    if isinstance(img, Jpeg):
        return Resized(img, height, width, interp)
    img = pixels_of(img)
    # OpenCV drops a channel axis of length 1.
    return cv2().resize(img, (width, height), interpolation=interp).reshape(height, width, *img.shape[2:])


def _blows_up(img: Any, size: int) -> bool:
    """Return whether a thin image would outgrow a large photograph if its short side were brought to `size`."""
    short, long = sorted(img.shape[:2])
    return short < size and long > _THINNEST * short and size * size * long > _HARMLESS_PIXELS * short


def _side(name: str, value: Any) -> int:
    """Return `value`, checked as a side of the image that an augmentor makes."""
    if checks.whole_number(name, value) > _LONGEST_SIDE:
        raise ValueError(f"{name} must be at most {_LONGEST_SIDE}, not {value}. It is a side, in pixels.")
    return int(value)


def _two_sides(name: str, shape: Any) -> list[int]:
    sides = list(shape) if np.ndim(shape) else [shape, shape]
    if len(sides) != 2:
        raise ValueError(f"{name} must be a side or (height, width), not {checks.quote(shape)}.")
    return [checks.whole_number(name, side) for side in sides]


class ResizeShortestEdge(ImageAugmentor):
    """Resizes the image so that its shorter side is `size`, and keeps its aspect ratio."""

    def __init__(self, size: int, interp: int = _LINEAR) -> None:
        self.size = _side("size", size)
        self.interp = interp

    @takes_undecoded
    def augment(self, img: np.ndarray) -> np.ndarray:
        height, width = (int(side * self.size / min(img.shape[:2]) + 0.5) for side in img.shape[:2])
        if _blows_up(img, self.size):
            raise TooThin(
                f"has {img.shape[1]}x{img.shape[0]} pixels, too thin for ResizeShortestEdge({self.size}), "
                f"which would make it {width}x{height}. Crop or remove it."
            )
        return _resize(img, height, width, self.interp)


class _Crop(ImageAugmentor):
    """The base class of crops to a fixed shape."""

    def __init__(self, crop_shape: int | tuple[int, int]) -> None:
        self.crop_shape = _two_sides("crop_shape", crop_shape)

    def _margin(self, spare: int) -> int:
        raise NotImplementedError

    @takes_undecoded
    def augment(self, img: np.ndarray) -> np.ndarray:
        (height, width), (rows, columns) = self.crop_shape, img.shape[:2]
        if height > rows or width > columns:
            raise ValueError(
                f"Cannot crop {height}x{width} from an image of {rows}x{columns}. "
                "Put ResizeShortestEdge or CenterPaste before the crop."
            )
        top, left = self._margin(rows - height), self._margin(columns - width)
        return img[top : top + height, left : left + width]


class CenterCrop(_Crop):
    """Crops the middle of the image to `crop_shape`, which is a side or (height, width)."""

    def _margin(self, spare: int) -> int:
        return spare // 2


class RandomCrop(_Crop):
    """Crops the image at a random place to `crop_shape`, which is a side or (height, width)."""

    def _margin(self, spare: int) -> int:
        return self.rng.randint(spare + 1)


class CenterPaste(ImageAugmentor):
    """Puts the image in the middle of a black background, whose shape is a side or (height, width)."""

    def __init__(self, background_shape: int | tuple[int, int]) -> None:
        self.background_shape = _two_sides("background_shape", background_shape)
        if math.prod(self.background_shape) > _LONGEST_SIDE**2:
            raise ValueError(f"background_shape must be at most {_LONGEST_SIDE**2:,} pixels, not {background_shape}.")

    def augment(self, img: np.ndarray) -> np.ndarray:
        (height, width), (rows, columns) = self.background_shape, img.shape[:2]
        if rows > height or columns > width:
            raise ValueError(f"An image of {rows}x{columns} does not fit on {height}x{width}. Resize or crop it first.")
        result = np.zeros((height, width, *img.shape[2:]), img.dtype)
        top, left = (height - rows) // 2, (width - columns) // 2
        result[top : top + rows, left : left + columns] = img
        return result


class GoogleNetRandomCropAndResize(ImageAugmentor):
    """Resizes a crop of random area and shape to a square. If ten tries do not fit, it takes the centre."""

    def __init__(
        self,
        crop_area_fraction: tuple[float, float] = (0.08, 1.0),
        aspect_ratio_range: tuple[float, float] = (0.75, 1.333),
        target_shape: int = 224,
        interp: int = _LINEAR,
    ) -> None:
        self.crop_area_fraction = checks.bounds("crop_area_fraction", crop_area_fraction)
        self.aspect_ratio_range = checks.bounds("aspect_ratio_range", aspect_ratio_range)
        self.target_shape = _side("target_shape", target_shape)
        self.interp = interp

    @takes_undecoded
    def augment(self, img: np.ndarray) -> np.ndarray:
        rows, columns = img.shape[:2]
        side, draw = self.target_shape, self.rng.random_sample  # `uniform` and `randint` cost ten times as much
        (least, most), (narrowest, widest) = self.crop_area_fraction, self.aspect_ratio_range
        for _ in range(10):
            area = rows * columns * (least + draw() * (most - least))
            ratio = narrowest + draw() * (widest - narrowest)
            height, width = int(math.sqrt(area / ratio) + 0.5), int(math.sqrt(area * ratio) + 0.5)
            if draw() < 0.5:
                height, width = width, height
            if 0 < height <= rows and 0 < width <= columns:
                top, left = int(draw() * (rows - height + 1)), int(draw() * (columns - width + 1))
                return _resize(img[top : top + height, left : left + width], side, side, self.interp)
        if _blows_up(img, side):
            img = CenterCrop(min(rows, columns)).augment(img)
        return CenterCrop(side).augment(ResizeShortestEdge(side, self.interp).augment(img))


class Flip(ImageAugmentor):
    """Flips the image with probability `prob`, either horizontally or vertically."""

    def __init__(self, horiz: bool = False, vert: bool = False, prob: float = 0.5) -> None:
        if bool(horiz) == bool(vert):
            raise ValueError("Flip takes exactly one of horiz=True and vert=True. For both, use two Flips.")
        if not 0 <= prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, not {prob!r}.")
        self.horiz = horiz
        self.prob = prob

    @takes_undecoded
    def augment(self, img: Any) -> Any:
        if self.rng.random_sample() >= self.prob:
            return img
        code = 1 if self.horiz else 0
        if isinstance(img, Resized) and img.flip is None:
            img.flip = code
            return img
        return cv2().flip(pixels_of(img), code).reshape(img.shape)
