"""Datasets of the images in a folder, and finding class folders and images among whatever else a folder holds."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from towerflow.dataflow.dataset.classes import checked_classes
from towerflow.dataflow.dataset.image_source import ImageFiles
from towerflow.dataflow.images import MAX_PIXELS, SUFFIXES, is_image
from towerflow.utils import checks, logger

PART_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev")}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"}
_NEVER_IMAGES = (".txt", ".json", ".xml", ".csv", ".npy", ".md", ".db", ".ini")  # and too common to open each
_HELD_OUT = (*PART_NAMES["val"], "eval", "test", "testing")


def absolute(path: str | os.PathLike[str]) -> str:
    """Return `path` as an absolute path, with `~` expanded."""
    return os.path.abspath(os.path.expanduser(path))


def default_folder(name: str = "") -> Path:
    """Return the path of the dataset `name` under $TENSORPACK_DATASET, or else under ~/tensorpack_data."""
    return Path(os.environ.get("TENSORPACK_DATASET") or "~/tensorpack_data", name).expanduser()


def _visible(folder: str | Path) -> list["os.DirEntry[str]"]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]
    return sorted(kept, key=lambda entry: entry.name)


def _counts_as_image(entry: "os.DirEntry[str]") -> bool:
    """Return whether `entry` is an image or is named like one, so that a broken image is reported."""
    name = entry.name.lower()
    return name.endswith(SUFFIXES) or (
        not name.endswith(_NEVER_IMAGES) and os.path.isfile(entry) and is_image(entry.path)
    )


def class_folders(root: str | Path) -> list[str]:
    """Return the sorted names of the folders in `root`, without hidden and system folders."""
    return [entry.name for entry in _visible(root) if os.path.isdir(entry)]


def part_folder(root: str | os.PathLike[str], part: str) -> Path:
    """Return the folder in `root` for the `part` "train" or "val", which may have another name, such as `valid`."""
    present = {name.lower(): name for name in class_folders(Path(root))} if os.path.isdir(root) else {}
    return Path(root, next((present[name] for name in PART_NAMES[part] if name in present), part))


def labelled_images(root: str, classes: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield the relative path of each image in the class folders of `root`, and its class's index in `classes`."""
    labels = {name: label for label, name in enumerate(classes)}
    folders, entries = class_folders(root), _visible(root)
    if unknown := [name for name in folders if name not in labels]:
        raise ValueError(
            f"{root} has folders that are not among the {len(labels)} classes: {checks.abridge(unknown)}. "
            f"The classes are: {checks.abridge(classes, 3)}. Rename the folders, or correct the classes."
        )
    if broken := [e.name for e in entries if not os.path.exists(e) and not e.name.lower().endswith(SUFFIXES)]:
        raise FileNotFoundError(f"{os.path.join(root, broken[0])} is a link to nothing. Mend or remove it.")
    loose = [entry.name for entry in entries if entry.name.lower().endswith(SUFFIXES) and os.path.isfile(entry)]
    if loose and folders:
        logger.warning("These images in %s are in no class's folder, and are left out: %s", root, checks.abridge(loose))
    for name in folders:
        yield from ((path, labels[name]) for path in images_under(root, name, {os.path.realpath(root)}))


def images_under(root: str, folder: str, above: set[str]) -> Iterator[str]:
    """Yield the path from `root` of each image under its `folder`, without entering the real paths `above`."""
    real = os.path.realpath(os.path.join(root, folder))
    for entry in _visible(real) if real not in above else ():  # a link may lead back up
        path = f"{folder}{os.sep}{entry.name}"
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from images_under(root, path, {*above, real})
        elif _counts_as_image(entry):
            yield path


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
        self.dir = absolute(dir)
        layout = f"Expected images in {os.path.join(self.dir, '<class>', '')}."
        if not os.path.isdir(self.dir):
            raise FileNotFoundError(f"There is no folder {self.dir}. Check the path. {layout}")
        self.classes = self._default_classes() if classes is None else checked_classes(classes)
        self._keep(labelled_images(self.dir, self.classes))
        if not len(self):
            raise ValueError(f"No images were found. {layout}")

    def _default_classes(self) -> list[str]:
        own, (parent, name) = class_folders(self.dir), os.path.split(self.dir)
        training = part_folder(parent, "train") if name.lower() in _HELD_OUT else None
        trained = class_folders(training) if training and training.is_dir() else []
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
        self.dir = absolute(dir)
        self._keep((path, 0) for path in images_under(self.dir, os.curdir, set()))
