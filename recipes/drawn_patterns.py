"""A small set of JPEGs that is drawn on the spot, for trying a recipe without a dataset."""

import os
import tempfile
from pathlib import Path

import cv2
import numpy as np

SIDE = 64
IMAGES_PER_CLASS = {"train": 512, "val": 50}


def _patterns(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """Each repeats with period 1, so that a crop shows it too, and mirroring keeps its class."""
    across, down = np.abs(x % 1 - 0.5), np.abs(y % 1 - 0.5)
    radius = np.hypot(across, down)
    return {
        "checks": (across < 0.25) ^ (down < 0.25),
        "columns": across < 0.25,
        "diagonals": (x + y) % 1 < 0.5,
        "dots": radius < 0.25,
        "grid": (across < 0.08) | (down < 0.08),
        "lattice": np.abs(across - down) < 0.09,
        "rings": np.abs(radius - 0.33) < 0.08,
        "rows": down < 0.25,
        "triangles": across < (y % 1) / 2,
        "zigzags": (y + across) % 1 < 0.4,
    }


def _draw(name: str, rng: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:SIDE, :SIDE] / rng.uniform(12, 20) + rng.random((2, 1, 1))
    tilt = rng.uniform(-0.15, 0.15)
    mask = _patterns(x + tilt * y, y - tilt * x)[name]
    image = np.where(mask[..., None], rng.uniform(140, 255, 3), rng.uniform(0, 115, 3))
    return (image + rng.normal(0, 12, image.shape)).clip(0, 255).astype(np.uint8)


def draw_dataset(root: Path) -> Path:
    """Fill `root` with `train/<class>/` and `val/<class>/`, unless it is there already."""
    if root.is_dir():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:  # so that a kill leaves no half of a set
        drawn = Path(scratch, "set")
        for part, count in IMAGES_PER_CLASS.items():
            for name in _patterns(np.zeros(1), np.zeros(1)):
                (drawn / part / name).mkdir(parents=True)
                for number in range(count):
                    cv2.imencode(".jpg", _draw(name, rng))[1].tofile(drawn / part / name / f"{number}.jpg")
        os.replace(drawn, root)
    return root
