"""Image packs, and the training and validation parts of a dataset, which are folders or packs under one root.

A pack is an LMDB file of `[encoded image as a uint8 array, label]`, as Tensorpack writes for ImageNet.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towerflow.dataflow import codec
from towerflow.dataflow.dataset.classes import checked_classes, read_classes
from towerflow.dataflow.dataset.folders import PART_NAMES, ImageFolder, class_folders, part_folder
from towerflow.dataflow.dataset.ilsvrc import ILSVRC12
from towerflow.dataflow.dataset.image_list import ImageList
from towerflow.dataflow.dataset.image_source import ImageFiles, ImageSource
from towerflow.dataflow.images import MAX_PIXELS, BadImage, pixels_of, simplejpeg
from towerflow.dataflow.imgaug import ResizeShortestEdge
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.prefetch import MultiProcessRunner
from towerflow.dataflow.serialize import Records, write_records
from towerflow.dataflow.stage import Dropped, PassThrough
from towerflow.utils import checks, linux, logger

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


def find_classes(root: str | os.PathLike[str]) -> list[str]:
    """Return the classes in `root/synsets.txt`, or else those of the training part, or else of the validation part."""
    parts = [class_folders(part) for part in (part_folder(root, "train"), part_folder(root, "val")) if part.is_dir()]
    packs = [pack for pack in (Path(root, "train.lmdb"), Path(root, "val.lmdb")) if pack.exists()]
    if not parts and not packs:
        raise FileNotFoundError(f"{root} has no train/<class>/, val/<class>/, train.lmdb or val.lmdb. Check the path.")
    parts = parts or [ImagePack(packs[0]).classes or []]
    if (listing := Path(root, "synsets.txt")).exists():
        return read_classes(listing, {name for part in parts for name in part})
    if not parts[0]:
        raise ValueError(f"Nothing in {root} names the classes. List them in {listing}, one to a line.")
    return parts[0]


def open_part(
    root: str | os.PathLike[str], name: str, shuffle: bool, classes: Sequence[str], on_error: str = "raise"
) -> ImageSource:
    """Return the RGB images in `root/<name>/<class>/`, in ImageNet's flat `root/val/`, or in `root/<name>.lmdb`."""
    folder, pack = part_folder(root, name), Path(root, f"{name}.lmdb")
    if pack.exists() and not folder.is_dir():
        return ImagePack(pack, shuffle, classes, on_error=on_error)
    if folder.name == "val" and next(folder.glob("ILSVRC2012_val_*"), None):
        images = ILSVRC12(root, name, shuffle=shuffle, dir_structure="original", rgb=True, on_error=on_error)
        images.relabel(list(classes))
        return images
    return ImageFolder(folder, shuffle, classes, on_error=on_error)


def pack_all(source: Path, target: Path, on_error: str, resize: int | None, quality: int, procs: int | None) -> None:
    """Pack a dataset root into `target/<part>.lmdb`, or a folder of classes or a list into the one file `target`."""
    parts = {part: folder.name for part in PART_NAMES if (folder := part_folder(source, part)).is_dir()}
    others = [name for name in class_folders(source) if name not in parts.values()] if parts else []
    # A class may be called "train" too, but then it has no "val" beside it.
    if len(parts) > 1 or (parts and all(name.lower() == "test" for name in others)):
        if others:
            logger.warning("Only %s are packed. Left out: %s.", " and ".join(parts.values()), checks.abridge(others))
        jobs = {target / f"{p}.lmdb": open_part(source, p, False, find_classes(source), on_error) for p in parts}
    else:
        jobs = {target: (ImageList if source.is_file() else ImageFolder)(source, shuffle=False, on_error=on_error)}
    unfinished = not all(map(Path.is_file, jobs))
    for path, images in jobs.items():
        if unfinished and path.is_file():
            logger.warning("%s exists, and is kept as it is. Delete it to pack it again.", path)
        elif isinstance(images, ImageFiles):
            if images.classes:
                logger.info("%s has %d classes: %s", images.dir, len(images.classes), checks.abridge(images.classes))
            count = pack_images(images, path, resize, quality, linux.usable_cores() if procs is None else procs)
            logger.info("Packed %d images into %s; skipped %d.", count, path, len(images.skipped))
