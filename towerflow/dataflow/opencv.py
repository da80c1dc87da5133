"""OpenCV, loaded on first use, and image decoding."""

import functools
from typing import Any

import numpy as np

from towerflow.utils import checks


@functools.cache
def cv2() -> Any:
    module = checks.import_extra("cv2", "opencv-python-headless")
    module.setNumThreads(0)  # its pool only competes with towers and data processes
    return module


def read_image(path: str) -> np.ndarray:
    """An upright RGB uint8 image, whatever the file's suffix says."""
    # From bytes, because `imread` fills in a file that is cut short instead of failing.
    content = np.fromfile(path, np.uint8)
    image = cv2().imdecode(content, cv2().IMREAD_COLOR) if content.size else None
    if image is None:
        raise ValueError(f"{path} is empty, cut short or not an image. Replace or remove it.")
    return cv2().cvtColor(image, cv2().COLOR_BGR2RGB, dst=image)
