"""Images in a folder for each class."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerflow.dataflow.opencv import read_image
from towerflow.dataflow.sources import Shuffled
from towerflow.utils import checks

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")


class ImageFolder(Shuffled):
    """Yields `[RGB uint8 HWC image, label]` from `dir/<class>/`.

    A label is the class's position in `classes`, by default the sorted folder names.
    Give a validation folder the training folder's `classes`, so that the two cannot disagree.
    """

    def __init__(self, dir: str | os.PathLike[str], shuffle: bool = True, classes: Sequence[str] | None = None) -> None:
        self.dir = os.path.abspath(os.path.expanduser(dir))
        self.shuffle = shuffle
        layout = f"Expected images in {os.path.join(self.dir, '<class>', '')}."
        if not os.path.isdir(self.dir):
            raise FileNotFoundError(f"There is no folder {self.dir}. Check the path. {layout}")
        folders = [entry.name for entry in _visible(self.dir) if entry.is_dir()]
        self.classes = folders if classes is None else list(classes)
        labels = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in folders if name not in labels]:
            raise ValueError(
                f"{self.dir} has folders that are not among the {len(labels)} classes: {checks.abridge(unknown)}. "
                f"The classes are: {checks.abridge(self.classes, 3)}. Rename the folders, or correct the classes."
            )
        files = [(path, labels[name]) for name in folders for path in _images(self.dir, name)]
        if not files:
            raise ValueError(f"No images were found. {layout}")
        # Arrays, unlike lists of strings, are shared between processes.
        self._paths = np.array([os.fsencode(path) for path, _ in files])
        self._labels = np.array([label for _, label in files], np.int32)

    def __len__(self) -> int:
        return len(self._labels)

    def _item(self, number: int) -> Any:
        return [read_image(os.path.join(self.dir, os.fsdecode(self._paths[number]))), int(self._labels[number])]


def _visible(folder: str) -> list["os.DirEntry[str]"]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(kept, key=lambda entry: entry.name)


def _images(root: str, folder: str) -> Iterator[str]:
    for entry in _visible(os.path.join(root, folder)):
        if entry.is_dir():
            yield from _images(root, os.path.join(folder, entry.name))
        elif entry.name.lower().endswith(_SUFFIXES):
            yield os.path.join(folder, entry.name)
