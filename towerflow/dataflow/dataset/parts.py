"""Opening and packing the training and validation parts of a dataset, which are folders or packs under one root."""

import os
from collections.abc import Sequence
from pathlib import Path

from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.folders import PART_NAMES, class_folders, part_folder
from towerflow.dataflow.dataset.ilsvrc import ILSVRC12
from towerflow.dataflow.dataset.image_folder import ImageFolder
from towerflow.dataflow.dataset.image_list import ImageList
from towerflow.dataflow.dataset.image_pack import ImagePack, pack_images
from towerflow.dataflow.dataset.image_source import ImageFiles, ImageSource
from towerflow.utils import checks, linux, logger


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
