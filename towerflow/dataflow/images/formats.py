"""Decoding any ordinary image with Pillow, and what all decoders share: orientation, the size limit and errors."""

import contextlib
import io
from typing import Any

import numpy as np

from towerflow.dataflow.images import png
from towerflow.dataflow.images.libraries import pillow
from towerflow.dataflow.images.tiff import DeepTiff
from towerflow.utils import checks

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".tga", ".pcx", ".qoi"),
)
MAX_PIXELS = 2**27
ORIENTATION_TAG = 0x0112

# Not all that Pillow has: some start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
# Read if a file is listed or named as an image. Otherwise a folder's icons and drafts would count as images.
_RARE_FORMATS = ("DIB", "PCX", "QOI", "SGI", "SUN", "DDS", "PSD", "ICO", "TGA")
_LONGEST_SIDE = 2**20  # as in OpenCV


class BadImage(ValueError):
    """An image cannot be used. The argument is the rest of a sentence that starts with the file's name."""

    def about(self, name: str) -> str:
        """Return the message for the file called `name`."""
        return f"{name} {self.args[0]}"

    def __str__(self) -> str:
        return self.about("The image")


class TooThin(BadImage):
    """An image is valid, but so thin that a resize would make it enormous."""


def unreadable(detail: Any) -> BadImage:
    """Return the error for a file that cannot be decoded, with the decoder's `detail`."""
    return BadImage(f"is empty, cut short or not an image ({checks.shorten(str(detail))}). Replace or remove it.")


def check_size(height: int, width: int, max_pixels: int) -> None:
    """Raise BadImage if an image of this size has more than `max_pixels`, or too long a side."""
    if height * width > max_pixels:
        raise BadImage(f"has {width}x{height} pixels, over the limit of {max_pixels:,}. Shrink it or raise max_pixels.")
    if max(height, width) > _LONGEST_SIDE:
        raise BadImage(f"has {width}x{height} pixels, and a side may have {_LONGEST_SIDE:,}. Crop or remove it.")


def upright(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """Return a view of `pixels` that undoes the EXIF `orientation`."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _open(file: Any, formats: tuple[str, ...] = _FORMATS) -> Any:
    pillow().init()
    return pillow().open(file, formats=[name for name in formats if name in pillow().OPEN])


def is_image(path: str) -> bool:
    """Return whether the header of the file `path` is that of an ordinary image."""
    try:
        with _open(path):
            return True
    except Exception as error:
        return isinstance(error, pillow().DecompressionBombError)


def decode_as_stored(content: bytes, max_pixels: int) -> tuple[np.ndarray, Any]:
    """Return the RGB pixels of the first frame in `content`, and the EXIF orientation that is still to be undone."""
    if tiff := DeepTiff.read(content):
        check_size(tiff.height, tiff.width, max_pixels)
        if (pixels := tiff.decode()) is None:
            raise unreadable(f"a TIFF of {tiff.bits} bits")
        return pixels, None
    if not content.startswith(png.SIGNATURE):
        return _decode(content, max_pixels)
    if png.is_damaged(content):
        raise unreadable("the checksum of its pixels is wrong")
    try:
        return _decode(content, max_pixels)
    except BadImage:
        return _decode(png.without_metadata(content), max_pixels)


def _decode(content: bytes, max_pixels: int) -> tuple[np.ndarray, Any]:
    library, orientation = pillow(), None
    try:
        with _open(io.BytesIO(content), _FORMATS + _RARE_FORMATS) as image:
            check_size(image.height, image.width, max_pixels)
            image.load()
            with contextlib.suppress(Exception):  # broken metadata does not spoil a picture
                orientation = image.getexif().get(ORIENTATION_TAG)
            return _to_rgb(image), orientation
    except (BadImage, MemoryError):
        raise
    except library.DecompressionBombError as error:
        fix = "Shrink it, or raise max_pixels and PIL.Image.MAX_IMAGE_PIXELS."
        raise BadImage(f"has too many pixels. {error} {fix}") from error
    except library.UnidentifiedImageError as error:
        raise unreadable("no format that can be read" if content else "0 bytes") from error
    except Exception as error:
        raise unreadable(error) from error


def _to_rgb(image: Any) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        grey = np.asarray(image)
        if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
            raise BadImage("has signed or 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))
