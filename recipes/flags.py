"""Flag helpers for subclasses of `imagenet.ImageNetRecipe`. They are defined in image_utils.py."""

from image_utils import add_run_flags as add_common
from image_utils import positive

__all__ = ["add_common", "positive"]
