"""The libraries of the `images` extra, loaded on first use."""

import functools
from typing import Any

from towerflow.utils import checks

_PACKAGES = "opencv-python-headless pillow simplejpeg"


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
