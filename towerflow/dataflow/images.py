"""Decoding the bytes of an image file into upright, three-channel uint8 pixels.

Of a JPEG only the header is read at first, so that a crop or a resize can spare most of the work. Pillow decodes
the other formats. The libraries of the `images` extra are loaded on first use.
"""

import contextlib
import functools
import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerflow.utils import checks

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".tga", ".pcx", ".qoi"),
)
MAX_PIXELS = 2**27
_PACKAGES = "opencv-python-headless pillow simplejpeg"
_ORIENTATION_TAG = 0x0112

# Not all that Pillow has: some start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
# Read if a file is listed or named as an image. Otherwise a folder's icons and drafts would count as images.
_RARE_FORMATS = ("DIB", "PCX", "QOI", "SGI", "SUN", "DDS", "PSD", "ICO", "TGA")
_LONGEST_SIDE = 2**20  # as in OpenCV
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"eXIf")  # the chunks of the pixels and their orientation
_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _SAMPLES, _PLANAR = 256, 257, 258, 262, 277, 284  # TIFF tags
_TIFF_PIECES = (273, 279), (324, 325)  # the offsets and the sizes of strips, and of tiles

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2  # JPEG markers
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
_NEAREST = 0  # cv2.INTER_NEAREST


@functools.cache
def cv2() -> Any:
    """Return OpenCV, with its own threads turned off."""
    module = checks.import_extra("cv2", _PACKAGES)
    module.setNumThreads(0)  # its pool only competes with towers and data processes
    return module


@functools.cache
def simplejpeg() -> Any:
    """Return the module simplejpeg."""
    return checks.import_extra("simplejpeg", _PACKAGES)


@functools.cache
def pillow() -> Any:
    """Return the module PIL.Image."""
    return checks.import_extra("PIL.Image", _PACKAGES)


class BadImage(ValueError):
    """An image cannot be used. The argument is the rest of a sentence that starts with the file's name."""

    def about(self, name: str) -> str:
        """Return the message for the file called `name`."""
        return f"{name} {self.args[0]}"

    def __str__(self) -> str:
        return self.about("The image")


class TooThin(BadImage):
    """An image is valid, but so thin that a resize would make it enormous."""


def _unreadable(detail: Any) -> BadImage:
    """Return the error for a file that cannot be decoded, with the decoder's `detail`."""
    return BadImage(f"is empty, cut short or not an image ({checks.shorten(str(detail))}). Replace or remove it.")


def _check_size(height: int, width: int, max_pixels: int) -> None:
    """Raise BadImage if an image of this size has more than `max_pixels`, or too long a side."""
    if height * width > max_pixels:
        raise BadImage(f"has {width}x{height} pixels, over the limit of {max_pixels:,}. Shrink it or raise max_pixels.")
    if max(height, width) > _LONGEST_SIDE:
        raise BadImage(f"has {width}x{height} pixels, and a side may have {_LONGEST_SIDE:,}. Crop or remove it.")


def _upright(pixels: np.ndarray, orientation: Any) -> np.ndarray:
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


def _decode_as_stored(content: bytes, max_pixels: int) -> tuple[np.ndarray, Any]:
    """Return the RGB pixels of the first frame in `content`, and the EXIF orientation that is still to be undone."""
    if content.startswith((b"II*\0", b"MM\0*")) and (pixels := _decode_deep_tiff(content, max_pixels)) is not None:
        return pixels, None
    if not content.startswith(_PNG_SIGNATURE):
        return _decode(content, max_pixels)
    for kind, chunk in _png_chunks(content):  # Pillow does not verify the pixels
        if kind == b"IDAT" and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
            raise _unreadable("the checksum of its pixels is wrong")
    try:
        return _decode(content, max_pixels)
    except BadImage:  # Pillow gives up on bad metadata
        picture = b"".join(chunk for kind, chunk in _png_chunks(content) if kind in _PNG_PICTURE)
        return _decode(_PNG_SIGNATURE + picture, max_pixels)


def _decode(content: bytes, max_pixels: int) -> tuple[np.ndarray, Any]:
    library, orientation = pillow(), None
    try:
        with _open(io.BytesIO(content), _FORMATS + _RARE_FORMATS) as image:
            _check_size(image.height, image.width, max_pixels)
            image.load()
            with contextlib.suppress(Exception):  # broken metadata does not spoil a picture
                orientation = image.getexif().get(_ORIENTATION_TAG)
            return _to_rgb(image), orientation
    except (BadImage, MemoryError):
        raise
    except library.DecompressionBombError as error:
        fix = "Shrink it, or raise max_pixels and PIL.Image.MAX_IMAGE_PIXELS."
        raise BadImage(f"has too many pixels. {error} {fix}") from error
    except library.UnidentifiedImageError as error:
        raise _unreadable("no format that can be read" if content else "0 bytes") from error
    except Exception as error:
        raise _unreadable(error) from error


def _to_rgb(image: Any) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        grey = np.asarray(image)
        if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
            raise BadImage("has signed or 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the kind and all the bytes of each complete chunk of a PNG."""
    at, kind = len(_PNG_SIGNATURE), b""
    while kind != b"IEND" and at + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        if at + length + 12 > len(content) or not kind.isalpha():
            return
        yield kind, memoryview(content)[at : (at := at + length + 12)]


def _decode_deep_tiff(content: bytes, max_pixels: int) -> np.ndarray | None:
    """Return the upright RGB pixels of a TIFF of over 8 bits that Pillow garbles or cannot open, or else None."""
    try:
        (tags := pillow().Exif()).load_from_fp(io.BytesIO(content))
        end = max(int(np.max(np.add(tags.get(offsets, 0), tags.get(sizes, 0)))) for offsets, sizes in _TIFF_PIECES)
        height, width, bits = int(tags[_HEIGHT]), int(tags[_WIDTH]), int(np.max(tags[_BITS]))
        # White as 0, grey with alpha, or a plane for each colour.
        is_odd = tags.get(_PHOTOMETRIC) == 0 or tags.get(_SAMPLES) == 2 or tags.get(_PLANAR) == 2
    except Exception:  # decoding it will say what is wrong
        return None
    if not (bits in (10, 12, 14) or (bits == 16 and is_odd)):
        return None
    _check_size(height, width, max_pixels)
    pixels = None
    if end <= len(content):  # OpenCV would fill a cut plane with black
        flags = cv2().IMREAD_COLOR | (cv2().IMREAD_ANYDEPTH if bits < 16 else 0)  # which fills 16 bits
        with contextlib.suppress(cv2().error):
            pixels = cv2().imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise _unreadable(f"a TIFF of {bits} bits")
    return (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)[..., ::-1]


class Jpeg:
    """An undecoded JPEG that has the `shape` of the upright image, and can be sliced along its rows and columns."""

    def __init__(self, content: bytes, max_pixels: int, bgr: bool) -> None:
        self._content, self._bgr, self._orientation = content, bgr, None
        self._tables: list[slice] = []  # the header's segments, without metadata
        frame, scan = self._read_header()
        self._scan = scan
        self._kind, self._height_at = content[frame + 1], frame + 5
        self._height, self._width, self._channels = struct.unpack_from(">HHB", content, self._height_at)
        _check_size(self._height, self._width, max_pixels)
        # Checked apart from decoding, which may stop early and never see that the rest is missing.
        if not self._height * self._width:
            raise _unreadable("the JPEG has no size")
        if content.rfind(_END, scan) < 0:
            self._content = content.rstrip(b"\0") + _END
            if not self._has_every_scan(scan) or self._first_warning():
                raise _unreadable("the JPEG has no end")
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
                    self._orientation = exif.get(_ORIENTATION_TAG)
            at = end
        raise _unreadable("the JPEG's header is incomplete")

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
        return _upright(pixels, self._orientation)[top:bottom, left:right]

    def _decode_with_pillow(self) -> np.ndarray:
        if _DAMAGE.search(warning := self._first_warning()):  # Pillow would not tell
            raise _unreadable(warning)
        content, size = self._content, self._height * self._width
        pixels = _decode_as_stored(content, size)[0]
        if warning and self._kind in (*_SEQUENTIAL, _PROGRESSIVE):
            # That warning may hide a worse one. Filler after the data changes pixels only if some data is missing.
            filled = content[: self._scan] + _END_OF_DATA.sub(_FILLER, content[self._scan :])
            if not np.array_equal(pixels, _decode_as_stored(filled, size)[0]):
                raise _unreadable("the JPEG lacks some of its data")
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


def open_image(content: bytes, max_pixels: int = MAX_PIXELS, bgr: bool = False) -> Jpeg | np.ndarray:
    """Return the image in `content`: a JPEG undecoded, and any other format as pixels, in BGR order with `bgr`."""
    if content.startswith(b"\xff\xd8"):
        return Jpeg(content, max_pixels, bgr)
    pixels = _upright(*_decode_as_stored(content, max_pixels))
    return np.ascontiguousarray(pixels[..., ::-1] if bgr else pixels)


def pixels_of(image: Any) -> np.ndarray:
    """Return `image` as an array, after decoding it if it is not one yet."""
    return np.ascontiguousarray(image.decode()) if isinstance(image, (Jpeg, Resized)) else image
