"""Image packs: LMDB files of `[encoded image as a uint8 array, label]`, as Tensorpack writes for ImageNet."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerflow.dataflow.dataset.classes import checked_classes
from towerflow.dataflow.dataset.image_source import ImageFiles, ImageSource
from towerflow.dataflow.images.decode import pixels_of
from towerflow.dataflow.images.formats import MAX_PIXELS, BadImage
from towerflow.dataflow.images.libraries import simplejpeg
from towerflow.dataflow.imgaug import ResizeShortestEdge
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.prefetch import MultiProcessRunner
from towerflow.dataflow.serialize import codec
from towerflow.dataflow.serialize.lmdb_file import Records, write_records
from towerflow.dataflow.stage import Dropped, PassThrough
from towerflow.utils import checks

_FORMAT_VERSION = 1
_AREA = 3  # cv2.INTER_AREA


class ImagePack(Records, ImageSource):
    """Yields `[RGB uint8 HWC image, label]` from what `pack_images` wrote. `classes` relabels them by name."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        shuffle: bool = True,
        classes: Sequence[str] | None = None,
        *,
        on_error: str = "raise",
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        super().__init__(shuffle, on_error, max_pixels)
        self._list_records(path)
        about = json.loads(self._db_note or "{}")
        if about.get("format_version", _FORMAT_VERSION) > _FORMAT_VERSION:
            raise ValueError(f"{self._db_path} was packed by a later towerflow. Upgrade, or pack it again.")
        stored = about.get("classes")
        self.classes = stored if classes is None else checked_classes(classes)
        labels = {name: label for label, name in enumerate(self.classes or ())}
        if unknown := [name for name in stored or () if name not in labels]:
            raise ValueError(
                f"{self._db_path} has classes that are not among the {len(labels)} given: "
                f"{checks.abridge(unknown)}. Correct the classes, or pack it again."
            )
        self._labels = [labels[name] for name in stored] if stored else None

    def read_encoded(self, number: int) -> tuple[bytes, int]:
        try:
            datapoint = self._datapoint(number)
        except (ValueError, LookupError) as error:
            raise BadImage(str(error).removeprefix(f"{self.name_of(number)} ")) from error
        content, label = datapoint if isinstance(datapoint, (list, tuple)) and len(datapoint) == 2 else (None, 0)
        if isinstance(content, np.ndarray) and content.dtype == np.uint8 and content.size == len(content):
            content = content.tobytes()
        if not isinstance(content, (bytes, bytearray)):
            raise BadImage("is not [encoded image, label]. Read other data with LMDBSerializer.load.")
        return bytes(content), self._labels[label] if self._labels else int(label)


class _Encoded(PassThrough):
    """Yields the files of an image dataset, each checked, and shrunk and encoded again if it is too large."""

    def __init__(self, images: ImageFiles, resize: int | None, quality: int) -> None:
        super().__init__(images)
        self._resize, self._quality = resize, quality

    def _shrink(self, image: Any) -> bytes | None:
        if self._resize is None or min(image.shape[:2]) <= self._resize:
            pixels_of(image)
            return None
        pixels = pixels_of(ResizeShortestEdge(self._resize, _AREA).augment(image))
        return simplejpeg().encode_jpeg(pixels, self._quality, colorsubsampling="420")

    def read_at(self, pass_num: int, index: int) -> Any:
        datapoint = self.ds.read_with(self._shrink, pass_num, index)
        if isinstance(datapoint, Dropped):
            return datapoint
        content = datapoint[0] or self.ds.read_encoded(self.ds.item_number(pass_num, index))[0]
        return [np.frombuffer(content, np.uint8), datapoint[1]]


def pack_images(
    images: ImageFiles, path: str | os.PathLike[str], resize: int | None = None, quality: int = 90, num_proc: int = 0
) -> int:
    """Write `images` (an ImageFolder, ImageList or RGB ILSVRC12) to `path` for ImagePack, and return their number.

    An image whose short side is over `resize` is shrunk to it and stored as a JPEG of `quality`. Others keep their
    bytes. `num_proc` data processes do the work.
    """
    if not isinstance(images, ImageFiles) or images.is_bgr:
        raise TypeError("pack_images takes an ImageFolder, an ImageList or ILSVRC12(..., rgb=True).")
    if checks.whole_number("quality", quality) > 100:
        raise ValueError(f"quality must be from 1 to 100, not {quality}.")
    resize = None if resize is None else checks.whole_number("resize", resize)
    note = json.dumps({"format_version": _FORMAT_VERSION, "classes": images.classes}).encode()
    with fresh_pass(MultiProcessRunner(_Encoded(images, resize, quality), 64, num_proc)) as flow:
        return write_records(flow, path, codec.to_pickle, note=note, needs_records=True)
