"""Dataflows for subclasses of `imagenet.ImageNetRecipe`, built on image_utils.py."""

import image_utils
import towerflow as tf
from image_utils import data_processes, find_classes, is_one_part, noise, open_images
from towerflow import imgaug

__all__ = ["batches", "data_processes", "find_classes", "is_one_part", "noise", "open_images"]


def batches(images: tf.DataFlow, steps: list[imgaug.ImageAugmentor], batch: int, remainder: bool) -> tf.DataFlow:
    """Return `images` in batches of `batch`, after the augmentors in `steps`. `remainder` keeps a short last batch."""
    if not remainder:
        image_utils.check_fills_a_batch(images, batch)
    batched = tf.BatchData(tf.AugmentImageComponent(images, steps), batch, remainder=remainder)
    return tf.MultiProcessRunner(batched, 4, image_utils.data_processes())
