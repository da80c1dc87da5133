"""Datasets of the images in a folder, with a subfolder for each class or without labels."""

import os
from collections.abc import Sequence

from towerflow.dataflow.dataset import folders
from towerflow.dataflow.dataset.classes import checked_classes
from towerflow.dataflow.dataset.image_source import ImageFiles
from towerflow.dataflow.images.formats import MAX_PIXELS
from towerflow.utils import checks, logger

_HELD_OUT = (*folders.PART_NAMES["val"], "eval", "test", "testing")


class ImageFolder(ImageFiles):
    """Yields `[RGB uint8 HWC image, label]` from `dir/<class>/`.

    A label is the class's position in `classes`, by default the sorted folder names.
    A `val` or `test` folder that lacks some of the classes of a `train` folder beside it takes that one's.
    """

    classes: list[str]

    def __init__(
        self,
        dir: str | os.PathLike[str],
        shuffle: bool = True,
        classes: Sequence[str] | None = None,
        *,
        on_error: str = "raise",
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        super().__init__(shuffle, on_error, max_pixels)
        self.dir = folders.absolute(dir)
        layout = f"Expected images in {os.path.join(self.dir, '<class>', '')}."
        if not os.path.isdir(self.dir):
            raise FileNotFoundError(f"There is no folder {self.dir}. Check the path. {layout}")
        self.classes = self._default_classes() if classes is None else checked_classes(classes)
        self._keep(folders.labelled_images(self.dir, self.classes))
        if not len(self):
            raise ValueError(f"No images were found. {layout}")

    def _default_classes(self) -> list[str]:
        own, (parent, name) = folders.class_folders(self.dir), os.path.split(self.dir)
        training = folders.part_folder(parent, "train") if name.lower() in _HELD_OUT else None
        trained = folders.class_folders(training) if training and training.is_dir() else []
        if trained and (unknown := sorted({*own} - {*trained})):
            logger.warning(
                "%s has classes that %s lacks, so their labels differ: %s. Pass both the same `classes`.",
                *(self.dir, training, checks.abridge(unknown)),
            )
        elif own and len(own) < len(trained):
            logger.info(
                "%s has %d of the %d classes of %s, and takes its labels.", name, len(own), len(trained), training
            )
            return trained
        return own


class UnlabelledImages(ImageFiles):
    """Yields `[RGB uint8 HWC image, 0]` for every image under the folder `dir`, at any depth."""

    def __init__(self, dir: str | os.PathLike[str], shuffle: bool = True, *, on_error: str = "raise") -> None:
        super().__init__(shuffle, on_error)
        self.dir = folders.absolute(dir)
        self._keep((path, 0) for path in folders.images_under(self.dir, os.curdir, set()))
