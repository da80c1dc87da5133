"""From what --data names to batches."""

from pathlib import Path

import torch

import towerflow as tf
from towerflow import dataset, imgaug
from towerflow.utils.linux import usable_cores


def find_classes(data: Path) -> list[str]:
    """`data` holds the parts "train" and "val", or is a single pack."""
    if not data.is_file():
        return dataset.find_classes(data)
    if classes := dataset.ImagePack(data).classes:
        return classes
    raise ValueError(f"{data} does not name its classes. Put it in a folder as train.lmdb, beside a synsets.txt.")


def open_images(data: Path, part: str, classes: list[str], skip_bad: bool = False) -> tf.DataFlow:
    shuffle, on_error = part == "train", "skip" if skip_bad else "raise"
    if data.is_file():
        return dataset.ImagePack(data, shuffle, on_error=on_error)
    return dataset.open_part(data, part, shuffle, classes, on_error)


def data_processes() -> int:
    """CPU towers keep every core busy, and then one data process only hides the wait for the disk."""
    return max(usable_cores() - tf.get_num_gpu(), 1) if torch.cuda.is_available() else 1


def batches(images: tf.DataFlow, steps: list[imgaug.ImageAugmentor], batch: int, remainder: bool) -> tf.DataFlow:
    if len(images) < batch and not remainder:
        raise ValueError(f"There are {len(images)} training images, too few for a batch of {batch}. Lower --batch.")
    batched = tf.BatchData(tf.AugmentImageComponent(images, steps), batch, remainder=remainder)
    return tf.MultiProcessRunner(batched, 4, data_processes())


def noise(batch: int, size: int, classes: int) -> tf.DataFlow:
    return tf.FakeData([[batch, size, size, 3], [batch]], 100, False, ["uint8", "int32"], [(0, 256), (0, classes)])
