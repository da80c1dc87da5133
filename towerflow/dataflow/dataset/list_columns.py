"""Telling which columns of an image list hold the paths and the labels, and whether the labels are classes."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from towerflow.dataflow.images import SUFFIXES
from towerflow.utils import checks

DELIMITERS = "\t;,|"
# The likeliest first.
_PATH_HEADINGS = (
    r"(image|img)s?[ _-]?(path|file|name|filename)?",
    r"paths?|file[ _-]?(name|path)?s?",
    r"\w+[ _-](path|file)",
    r"(image|img)[ _-]?id",
    r"id([ _-]?code)?",
)
_LABEL_HEADINGS = (
    *(
        rf"{word}(e?s)?{tail}"
        for word in ("label", "target", "class", "category")
        for tail in ("[ _-]?(id|idx|index)", "")
    ),
    r"(label|class|category)[ _-]?name",
    "y",
)
_SPLIT_HEADING = re.compile(r"split|subset|(data[ _-]?)?set|partition|usage", re.I)
_QUOTES = {'""', "''", "“”", "‘’"}  # noqa: RUF001
_FILES = (*SUFFIXES, ".txt", ".xml", ".json", ".npy", ".mat")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "query", "gallery"}
_OTHER_HEADING = re.compile(r"text|captions?|prompt|width|height|size|split|partition|fold|is_\w*(train|val)\w*", re.I)
_ROW_HEADING = re.compile(r"(id|index|idx|row|no\.?|unnamed: 0)?", re.I)
_SEVERAL = re.compile(r"[\[{(].*[\]})]|.*\|.*|-?\d+([ ,;]+-?\d+)+|.*( -?[\d.]+){3}")
_ENOUGH_ROWS = 3  # to see a pattern in


def unquote(field: str) -> str:
    """Return `field` without the spaces and quotes around it."""
    field = field.strip()
    quoted = len(field) > 1 and field[0] + field[-1] in _QUOTES
    return field[1:-1].replace('""', '"').strip() if quoted else field


def cells_of(line: str, delimiter: str, following: Iterable[str] = ()) -> list[str]:
    """Return the cells of `line`, or raise csv.Error. A quoted cell may go on in, and use up, the `following` lines."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for each in itertools.chain([line], following):
            taken.append(f"{each}\n")
            yield taken[-1]

    cells = next(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True))
    if len(taken) > 1:  # a stray quote must not swallow the rows after it
        next(csv.reader(taken, delimiter=delimiter, skipinitialspace=True, strict=True))
    return [unquote(cell) for cell in cells]


def _likeliest(headings: Sequence[str], cells: Sequence[str]) -> list[int]:
    matches = ([n for n, cell in enumerate(cells) if re.fullmatch(heading, cell, re.I)] for heading in headings)
    return next(filter(None, matches), [])


class Header(NamedTuple):
    """The cells of a header line, and the columns that may hold the paths, the labels and the names of splits."""

    delimiter: str
    cells: list[str]
    paths: list[int]
    labels: list[int]
    splits: list[int]

    @classmethod
    def read(cls, line: str) -> "Header":
        """Parse `line` with the delimiter that shows both a path and a label, or else the first that divides it."""
        readings = []
        for delimiter in f"{DELIMITERS} ":
            cells = [cell.lstrip("# ") for cell in cells_of(line, delimiter)]
            paths, labels = _likeliest(_PATH_HEADINGS, cells), _likeliest(_LABEL_HEADINGS, cells)
            if labels and cells[labels[0]] in ("y", "Y") and {"x", "X"} & {*cells}:  # a point
                labels = []
            splits = [n for n, cell in enumerate(cells) if _SPLIT_HEADING.fullmatch(cell)]
            readings.append(cls(delimiter, cells, paths, labels, splits))
        return max(readings, key=lambda header: (header.names_both, len(header.cells) > 1))

    @property
    def names_both(self) -> bool:
        """Whether it has both a column of paths and a column of labels."""
        return bool(self.paths and self.labels)


def counts_rows(heading: str) -> bool:
    """Return whether `heading` is that of a column of row numbers."""
    return bool(_ROW_HEADING.fullmatch(heading))


def misread_as(labels: Collection[str], rows: int, heading: str | None, may_be_numbered: bool) -> str | None:
    """Return what the distinct `labels` of `rows` lines under `heading` seem to be instead of classes, or None."""
    all_differ = len(labels) == rows >= _ENOUGH_ROWS
    if heading is None or not _likeliest(_LABEL_HEADINGS, [heading]):
        if heading and _OTHER_HEADING.fullmatch(heading):
            return f"the column {heading!r}"
        if all_differ and (may_be_numbered if heading is None else counts_rows(heading)) and _count_up(labels):
            return "row numbers"
        if all_differ and all(len(label.split()) > 3 for label in labels):
            return "captions"
        for end in (0, -1):
            if len(words := {label.lower().split()[end] for label in labels}) > 1 and words <= _SPLITS:
                return "the names of splits, such as train and test"
    for label in labels:
        if label.lower().endswith(_FILES):
            return f"other files, such as {checks.quote(label)}"
        if _SEVERAL.fullmatch(checks.shorten(label)) or _has_several_names(label, labels, (heading or "").lower()):
            return f"several values for an image, such as {checks.quote(label)}"
    return None


def _count_up(labels: Collection[str]) -> bool:
    if not all(label.isdecimal() and len(label) < 19 for label in labels):
        return False
    return all(one < other for one, other in itertools.pairwise(map(int, labels)))


def _has_several_names(label: str, labels: Collection[str], heading: str) -> bool:
    """Return whether `label` lists several classes. One name may have several words, so more evidence is needed."""
    if ", " in label and all(part in labels for part in label.split(", ")):
        return True
    words = re.split(r"[ ,;]+", label)
    return len(words) > 1 and (heading == "tags" or (heading == "labels" and any(word in labels for word in words)))
