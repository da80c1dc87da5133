"""A dataset of the images that a text file lists with their labels."""

import os
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from towerflow.dataflow.dataset.classes import checked_classes
from towerflow.dataflow.dataset.folders import absolute
from towerflow.dataflow.dataset.image_source import ImageFiles
from towerflow.dataflow.dataset.list_columns import misread_as
from towerflow.dataflow.dataset.list_file import ListFile
from towerflow.dataflow.images import MAX_PIXELS
from towerflow.utils import checks, logger


def _warn_of_near_twins(file: str, names: list[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(".")
        if first.setdefault(plain, name) != name:
            twins = checks.quote(first[plain]), checks.quote(name)
            logger.warning("%s has both %s and %s, which count as two classes.", file, *twins)


class ImageList(ImageFiles):
    """Yields `[RGB uint8 HWC image, label]` for each `path label` line of `file`.

    Paths start from `root`, by default the file's folder. Labels are whole numbers or else names,
    which count by their position in `classes`, by default the sorted names.
    """

    def __init__(
        self,
        file: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        shuffle: bool = True,
        classes: Sequence[str] | None = None,
        *,
        on_error: str = "raise",
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        super().__init__(shuffle, on_error, max_pixels)
        self.file = absolute(file)
        self.dir = os.path.dirname(self.file) if root is None else absolute(root)
        if not os.path.isfile(self.file):
            raise FileNotFoundError(f"There is no file {self.file}. Name a list of `path label` lines.")
        if not os.path.isdir(self.dir):
            raise FileNotFoundError(f"There is no folder {self.dir}. Set root to where the list's paths start.")
        listing = ListFile(self.file, self.dir)
        first_lines: dict[str, int] = {}  # of each label
        self._keep(self._numbered(listing, first_lines))
        if not len(self):
            raise ValueError(
                f"{self.file} lists no images under {self.dir}. Each line needs a path and a label, "
                "as in `cats/1.jpg 0`. Set root to where the paths start."
            )
        if classes is None and (doubt := misread_as(first_lines, len(self), listing.heading, listing.may_be_numbered)):
            raise ValueError(
                f"In place of labels, {self.file} seems to have {doubt}. Give each image one class, in a column "
                "with the heading `label`. If these are the classes, pass them as `classes`."
            )
        labels = self._resolve(listing, first_lines, None if classes is None else checked_classes(classes))
        self.labels = np.array(labels, np.int64)[self.labels]

    @staticmethod
    def _numbered(listing: ListFile, first_lines: dict[str, int]) -> Iterator[tuple[str, int]]:
        """Yield each path with the number of its label in order of appearance, as not all labels are known yet."""
        numbers: dict[str, int] = {}
        for line, path, label in listing:
            if label not in numbers:
                numbers[label], first_lines[label] = len(numbers), line
            yield path, numbers[label]

    def _resolve(self, listing: ListFile, first_lines: dict[str, int], classes: list[str] | None) -> list[int]:
        numbers = {label: listing.whole_number(line, label) for label, line in first_lines.items()}
        names = [label for label, number in numbers.items() if number is None]
        if classes is None and names and len(names) < len(numbers):
            raise listing.error(
                first_lines[names[0]],
                f"the label {checks.quote(names[0])} is no number, but others are. "
                "Correct it, or pass the names as `classes`",
            )
        self.classes = classes or sorted(names) or None
        if classes is None and names:
            logger.info("%s has %d classes: %s", self.file, len(names), checks.abridge(sorted(names)))
            _warn_of_near_twins(self.file, names)
        known = {name: position for position, name in enumerate(self.classes or ())}
        # Classes that are called "1", "2" and so on are never positions, or two lists could be read two ways.
        by_name = bool(names) or any(name.lstrip("-").isdigit() for name in known)
        labels = {label: known.get(label) if by_name else number for label, number in numbers.items()}
        for label, number in labels.items():
            if number is None or (known and not 0 <= number < len(known)):
                problem = f"{checks.quote(label)} is not among the classes. {checks.suggest(label, known)}"
                raise listing.error(first_lines[label], problem)
        return [number or 0 for number in labels.values()]
