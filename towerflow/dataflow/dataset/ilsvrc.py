"""ImageNet's ILSVRC 2012 classification set (Deng et al.), which the user must fetch."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from towerflow.dataflow.dataset import folders
from towerflow.dataflow.dataset.classes import read_classes
from towerflow.dataflow.dataset.downloads import download, unpack
from towerflow.dataflow.dataset.image_source import ImageFiles
from towerflow.dataflow.dataset.list_file import ListFile
from towerflow.dataflow.images import MAX_PIXELS
from towerflow.dataflow.sources import Shuffled
from towerflow.utils import checks, logger

_CLASSES = 1000


class ILSVRC12(ImageFiles):
    """Yields `[BGR uint8 HWC image, label]` from `dir/<name>/`, or RGB with `rgb=True`.

    `dir_structure` is "train" for a folder for each class, or "original" for a flat folder. Labels come from
    Caffe's lists (`<name>.txt`, `synsets.txt`) in `meta_dir`, which are downloaded only if the folders cannot tell.
    """

    meta_url = "http://dl.caffe.berkeleyvision.org/caffe_ilsvrc12.tar.gz"
    meta_size = 17_858_008  # no checksum is published; gzip's own is checked

    def __init__(
        self,
        dir: str | os.PathLike[str],
        name: str,
        meta_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        dir_structure: str | None = None,
        *,
        rgb: bool = False,
        on_error: str = "raise",
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        checks.one_of("name", name, ("train", "val", "test"))
        checks.one_of("dir_structure", dir_structure, (None, "train", "original"))
        super().__init__(name == "train" if shuffle is None else shuffle, on_error, max_pixels)
        self.name, self.dir, self.is_bgr = name, os.path.join(folders.absolute(dir), name), not rgb
        if not os.path.isdir(self.dir):
            raise FileNotFoundError(f"There is no folder {self.dir}. dir must hold train/ and val/.")
        self._meta = folders.default_folder("ilsvrc_metadata") if meta_dir is None else Path(folders.absolute(meta_dir))
        self._meta_folders = [Path(self.dir).parent, self._meta][:: 1 if meta_dir is None else -1]
        present = [] if dir_structure == "original" and name != "train" else folders.class_folders(self.dir)
        if not present and (name == "train" or dir_structure == "train"):
            raise ValueError(f"{self.dir} has no folder for each class. Unpack them, or correct dir_structure.")
        self._keep(self._by_class(present) if present else self._flat())
        if not len(self):
            raise ValueError(f"No images were found in {self.dir}. Check the path.")

    def _find(self, name: str) -> Path | None:
        return next(filter(Path.is_file, (folder / name for folder in self._meta_folders)), None)

    def _fetch(self, name: str) -> Path:
        if not self._find(name):
            archive = download(self.meta_url, self._meta / self.meta_url.rpartition("/")[2], size=self.meta_size)
            lists = ("synsets.txt", "train.txt", "val.txt", "test.txt")
            unpack(archive, [each for each in lists if not (self._meta / each).exists()], self._meta)
        return self._find(name) or self._meta / name

    def _listed(self, file: Path) -> Iterator[tuple[str, int]]:
        listing, numbers = ListFile(str(file), self.dir), dict[str, int]()
        for line, path, label in listing:
            if label not in numbers:
                if (number := listing.whole_number(line, label)) is None or not 0 <= number < _CLASSES:
                    problem = f"the label {checks.quote(label)} is not a number from 0 to {_CLASSES - 1}"
                    raise listing.error(line, problem)
                numbers[label] = number
            yield path, numbers[label]

    def _has_first_of(self, files: Iterator[tuple[str, int]]) -> bool:
        return os.path.lexists(os.path.join(self.dir, next(files, ("?", 0))[0]))

    def _flat(self) -> Iterator[tuple[str, int]]:
        file = self._fetch(f"{self.name}.txt")
        if not self._has_first_of(self._listed(file)):
            raise FileNotFoundError(f"{self.dir} lacks the first image of {file}. Check dir and dir_structure.")
        if synsets := self._find("synsets.txt"):
            self.classes = read_classes(synsets, ())
        return self._listed(file)

    def relabel(self, classes: list[str]) -> None:
        """Keep only the images of these classes, with their positions as labels."""
        if self.classes is None and len(classes) == _CLASSES and classes == sorted(classes):
            self.classes = classes
        own = read_classes(self._fetch("synsets.txt"), set(classes)) if self.classes != classes else classes
        labels = {name: label for label, name in enumerate(classes)}
        files = [(os.fsdecode(self._paths[n]), own[label]) for n, label in enumerate(self.labels)]
        self._keep((path, labels[name]) for path, name in files if name in labels)
        self.classes = classes
        if len(self) < len(files):
            logger.info("%d of the %d images in %s are of the classes in use.", len(self), len(files), self.dir)

    def _by_class(self, present: list[str]) -> Iterator[tuple[str, int]]:
        whole = len(present) == _CLASSES and not self._find("synsets.txt")  # Caffe's order is the sorted one
        classes = self.classes = present if whole else read_classes(self._fetch("synsets.txt"), set(present))

        def listed(file: Path) -> Iterator[tuple[str, int]]:
            for path, label in self._listed(file):
                yield (path if "/" in path or label >= len(classes) else os.path.join(classes[label], path)), label

        file = self._find(f"{self.name}.txt")
        return listed(file) if file and self._has_first_of(listed(file)) else folders.labelled_images(self.dir, classes)


class ILSVRC12Files(Shuffled):
    """Yields `[path, label]` for the images that ILSVRC12 would read with the same arguments."""

    def __init__(
        self,
        dir: str | os.PathLike[str],
        name: str,
        meta_dir: str | os.PathLike[str] | None = None,
        shuffle: bool | None = None,
        dir_structure: str | None = None,
    ) -> None:
        images = ILSVRC12(dir, name, meta_dir, shuffle, dir_structure)
        self.shuffle, self.labels, self.name_of = images.shuffle, images.labels, images.name_of

    def __len__(self) -> int:
        return len(self.labels)

    def _item(self, number: int) -> Any:
        return [self.name_of(number), int(self.labels[number])]
