"""Reading the names of a dataset's classes, and checking that two datasets give them the same labels."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from towerflow.dataflow.base import DataFlow, stages
from towerflow.dataflow.dataset.image_source import ImageSource
from towerflow.dataflow.dataset.list_columns import unquote
from towerflow.utils import checks, logger
from towerflow.utils.text import numbered_lines

_HEADINGS = {"class", "classes", "label", "labels", "category", "name", "names", "classname", "folder", "description"}
_HEADINGS |= {"id", "index", "idx", "wnid", "synset", "synsets"}
_NUMBERED = re.compile(r'"?\d+\b')


def checked_classes(classes: Sequence[str]) -> list[str]:
    """Return `classes` as a list of strings, or raise if it has no order or names a class twice."""
    if isinstance(classes, (str, set, frozenset)):
        raise TypeError("classes must be a list of names, in the order of their labels.")
    if twice := checks.repeated(classes):
        raise ValueError(f"The classes list {checks.quote(twice[0])} twice. Name each class once.")
    return [str(name) for name in classes]


def _has_a_class(line: str) -> bool:
    """Return False for a header, a comment or a spreadsheet's empty row, which would shift every later label."""
    words = re.findall(r"[^\W_]+", line.lower())
    return not line.lstrip('"').startswith(("#", "sep=")) and not _HEADINGS.issuperset(words)


def _is_above_the_table(line: str, row: str, folders: Collection[str]) -> bool:
    """Return whether a `line` that names no folder is a title or a header, to judge by a `row` that names one."""
    cells = [unquote(cell).lower() for cell in re.split(r"[\t,;]", line)]
    lacks_number = row not in folders and _NUMBERED.match(row) and not _NUMBERED.match(line)
    return bool(lacks_number) or not _HEADINGS.isdisjoint(cells)


def _class_of(line: str, folders: Collection[str]) -> str:
    cells = [unquote(cell) for cell in re.split(r"[\t,;:]", line)]
    names = (line, *cells, unquote(re.sub(r"^\d+[.):]?\s+", "", line)), *re.split(r"""[\s,;:"']+""", line))
    forms = (form for name in names for form in (name, *(unicodedata.normalize(n, name) for n in ("NFC", "NFD"))))
    return next((form for form in forms if form in folders), line)


def _check_numbers(listing: Path, lines: list[str]) -> None:
    for pattern in (r"^\W?(\d{1,9})\b", r"\b(\d{1,9})\W?$"):
        numbers = [int(match[1]) for line in lines if (match := re.search(pattern, line))]
        if len(numbers) == len(lines) > 1 and (first := min(numbers)) in (0, 1):
            if numbers == (in_order := list(range(first, first + len(numbers)))):
                return
            if sorted(numbers) == in_order:
                raise ValueError(
                    f"{listing} numbers its classes in another order than its lines, whose positions are the labels. "
                    "Sort the lines by their numbers, or remove the numbers."
                )


def read_classes(listing: Path, folders: Collection[str]) -> list[str]:
    """Return the classes in the file `listing`, which names all `folders`, one to a line: "0 n01440764 tench"."""
    lines = [line for _, line in numbered_lines(listing) if line in folders or _has_a_class(line)]
    first = next((n for n, line in enumerate(lines) if _class_of(line, folders) in folders), 0)
    lines = [line for n, line in enumerate(lines) if n >= first or not _is_above_the_table(line, lines[first], folders)]
    classes = [_class_of(line, folders) for line in lines]
    if len(classes) == len(folders) + 1 > 1 and classes[0] not in folders:
        name = checks.quote(classes[0])
        logger.warning("%s starts with %s, which has no folder but takes label 0. Remove it if a title.", listing, name)
    _check_numbers(listing, [line for line, name in zip(lines, classes, strict=True) if line != name])
    if missing := sorted({*folders} - {*classes}):
        raise ValueError(f"{listing} has no line for the folder {missing[0]!r}. List every class, one to a line.")
    if twice := checks.repeated(classes):
        raise ValueError(f"{listing} lists {checks.quote(twice[0])} twice. Give each class one line.")
    return classes


def named_classes(flow: DataFlow) -> list[list[str]]:
    """Return the list of class names of each image dataset in `flow` that has one."""
    return [stage.classes for stage in stages(flow) if isinstance(stage, ImageSource) and stage.classes]


def _describe_shift(one: list[str], other: list[str]) -> str | None:
    """Describe a class that has different labels in the two lists, or return None if there is none."""
    labels = {name: label for label, name in enumerate(one)}
    for label, name in enumerate(other):
        if labels.get(name, label) != label:
            return f"{checks.quote(name)} has label {labels[name]} in the first and {label} in the second"
    return None


def check_validation(training: DataFlow, validation: DataFlow) -> None:
    """Raise if the `validation` flow gives a class another label than the `training` flow does."""
    trained = named_classes(training)
    for classes in named_classes(validation) if trained else ():
        shifts = [_describe_shift(known, classes) for known in trained]
        if all(shifts):
            raise ValueError(
                f"The training and validation images have different classes: {shifts[0]}. "
                "Give both datasets one list, as in ImageFolder(val_dir, classes=training.classes)."
            )
        if unknown := sorted({*classes}.difference(*trained)):
            logger.warning("Validation has classes that training lacks: %s.", checks.abridge(unknown))


def warn_of_shifts(flow: DataFlow) -> None:
    """Warn if two datasets in `flow` give a class different labels. It is no error, as a map may relabel them."""
    listed = named_classes(flow)
    if shift := next(filter(None, (_describe_shift(listed[0], other) for other in listed[1:])), None):
        logger.warning("Two datasets of the flow have different classes: %s. Give them the same `classes`.", shift)
