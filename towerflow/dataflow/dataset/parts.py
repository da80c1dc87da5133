"""A dataset root, which holds a training and a validation part as folders or as packs."""

import os
from collections.abc import Sequence
from pathlib import Path

from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.folders import class_folders, part_folder
from towerflow.dataflow.dataset.ilsvrc import ILSVRC12
from towerflow.dataflow.dataset.image_folder import ImageFolder
from towerflow.dataflow.dataset.image_pack import ImagePack
from towerflow.dataflow.dataset.image_source import ImageSource


def find_classes(root: str | os.PathLike[str]) -> list[str]:
    """From `root/synsets.txt`, or else those of the training part, or else those of the validation part."""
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
    """RGB images from `root/<name>/<class>/`, from ImageNet's flat `root/val/`, or else from `root/<name>.lmdb`."""
    folder, pack = part_folder(root, name), Path(root, f"{name}.lmdb")
    if pack.exists() and not folder.is_dir():
        return ImagePack(pack, shuffle, classes, on_error=on_error)
    if folder.name == "val" and next(folder.glob("ILSVRC2012_val_*"), None):
        images = ILSVRC12(root, name, shuffle=shuffle, dir_structure="original", rgb=True, on_error=on_error)
        images._relabel(list(classes))
        return images
    return ImageFolder(folder, shuffle, classes, on_error=on_error)
