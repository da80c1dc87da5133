"""From what --data names to batches."""

from pathlib import Path

import torch

import towerflow as tf
from towerflow import dataset, imgaug
from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.folders import PART_NAMES, class_folders, part_folder
from towerflow.utils.linux import usable_cores

MOST_PROCESSES_FOR_A_GPU = 24


def is_one_part(data: Path) -> bool:
    """Whether it is a single pack or holds the class folders itself, and so has no "train" and "val"."""
    parts = (path for name in PART_NAMES for path in (part_folder(data, name), data / f"{name}.lmdb"))
    return data.is_file() or (data.is_dir() and bool(class_folders(data)) and not any(map(Path.exists, parts)))


def find_classes(data: Path) -> list[str]:
    if not data.is_file():
        if is_one_part(data):
            folders, listing = class_folders(data), data / "synsets.txt"
            return read_classes(listing, folders) if listing.exists() else folders
        return dataset.find_classes(data)
    if classes := dataset.ImagePack(data).classes:
        return classes
    raise ValueError(f"{data} does not name its classes. Put it in a folder as train.lmdb, beside a synsets.txt.")


def open_images(data: Path, part: str, classes: list[str], skip_bad: bool = False) -> tf.DataFlow:
    shuffle, on_error = part == "train", "skip" if skip_bad else "raise"
    if data.is_file():
        return dataset.ImagePack(data, shuffle, on_error=on_error)
    if is_one_part(data):
        return dataset.ImageFolder(data, shuffle, classes, on_error=on_error)
    return dataset.open_part(data, part, shuffle, classes, on_error)


def data_processes() -> int:
    """CPU towers keep every core busy, and then one data process only hides the wait for the disk."""
    gpus = tf.get_num_gpu() if torch.cuda.is_available() else 0
    return max(min(usable_cores() - gpus, MOST_PROCESSES_FOR_A_GPU * gpus), 1)


def batches(images: tf.DataFlow, steps: list[imgaug.ImageAugmentor], batch: int, remainder: bool) -> tf.DataFlow:
    if len(images) < batch and not remainder:
        raise ValueError(f"There are {len(images)} training images, too few for a batch of {batch}. Lower --batch.")
    batched = tf.BatchData(tf.AugmentImageComponent(images, steps), batch, remainder=remainder)
    return tf.MultiProcessRunner(batched, 4, data_processes())


def noise(batch: int, size: int, classes: int) -> tf.DataFlow:
    return tf.FakeData([[batch, size, size, 3], [batch]], 100, False, ["uint8", "int32"], [(0, 256), (0, classes)])
