"""Image files for tests."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def picture(height=40, width=56, seed=0):
    """Smooth, coloured and without symmetry, so that it survives JPEG and shows any turn."""
    corners = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return np.array(Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def write(path, content=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode(picture()) if content is None else content)
    return Path(path)


def write_folder(root, classes="ab", each=3, **size):
    for label, name in enumerate(classes):
        for number in range(each):
            write(Path(root, name, f"{number}.jpg"), encode(picture(seed=100 * label + number, **size), quality=95))
    return Path(root)


def distance(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other).mean()
