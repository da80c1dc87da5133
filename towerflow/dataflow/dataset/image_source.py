"""The base classes of the image datasets, which decode the images and deal with bad files."""

import array
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from towerflow.dataflow.images import MAX_PIXELS, BadImage, open_image, pixels_of
from towerflow.dataflow.sources import ByteStrings, Shuffled
from towerflow.dataflow.stage import Dropped
from towerflow.utils import checks

# A list may name files in any script even where the locale is plain ASCII.
_PATH_ENCODING = "utf-8" if sys.getfilesystemencoding() == "ascii" else sys.getfilesystemencoding()


class ImageSource(Shuffled):
    """Yields `[upright uint8 HWC image, label]`.

    An image that is cut short, unreadable or larger than `max_pixels` raises with its name. With
    `on_error="skip"` it is left out and logged instead, and `skipped` maps its name to the reason.
    """

    classes: list[str] | None = None  # in the order of their labels, if they have names
    is_expensive = True
    is_bgr = False

    def __init__(self, shuffle: bool, on_error: str = "raise", max_pixels: int = MAX_PIXELS) -> None:
        checks.one_of("on_error", on_error, ("raise", "skip"))
        self.shuffle = shuffle
        self.max_pixels = checks.whole_number("max_pixels", max_pixels)
        self.may_drop = on_error == "skip"
        self.skipped: dict[str, str] = {}

    def name_of(self, number: int) -> str:
        """Return the name of image `number`, for messages."""
        raise NotImplementedError

    def read_encoded(self, number: int) -> tuple[bytes, int]:
        """Return the content of the file of image `number`, and its label."""
        raise NotImplementedError

    def read_at(self, pass_num: int, index: int) -> Any:
        return self.read_with(pixels_of, pass_num, index)

    def read_with(self, decode: Callable[[Any], Any], pass_num: int, index: int) -> Any:
        """Return a datapoint as `read_at` does, with `decode` applied to the opened image to get its pixels."""
        number = self.item_number(pass_num, index)
        try:
            content, label = self.read_encoded(number)
            return [decode(open_image(content, self.max_pixels, self.is_bgr)), label]
        except BadImage as error:
            name = self.name_of(number)
            problem = error.about(checks.shorten(name, 1000))
            if self.may_drop:
                return Dropped(name, problem)
            raise ValueError(f'{problem} To leave such images out, pass on_error="skip".') from error.__cause__
        except ValueError as error:  # from an augmentor
            raise ValueError(f"{self.name_of(number)}: {error}") from error


class ImageFiles(ImageSource):
    """The base class of the datasets whose images are files under `dir`."""

    dir: str

    def _keep(self, files: Iterable[tuple[str, int]]) -> None:
        """Store `files`, which gives each image's path, relative to `dir`, and its label."""
        labels = array.array("q")

        def paths() -> Iterator[bytes]:
            for path, label in files:
                labels.append(label)
                yield path.encode(_PATH_ENCODING, "surrogateescape")

        self._paths = ByteStrings(paths())
        self.labels = np.frombuffer(labels, np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def name_of(self, number: int) -> str:
        return os.path.join(self.dir, os.fsdecode(self._paths[number]))

    def read_encoded(self, number: int) -> tuple[bytes, int]:
        try:
            with open(self.name_of(number), "rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) > 8 * max(self.max_pixels, MAX_PIXELS):
                    raise BadImage(f"has {size:,} bytes, too many for an image. Remove it, or raise max_pixels.")
                return file.read(), int(self.labels[number])
        except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise BadImage(f"cannot be read ({error.strerror}). Check its path and its permissions.") from error
