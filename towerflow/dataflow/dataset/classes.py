"""Which class has which label, and making sure that two datasets agree on it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from towerflow.dataflow.base import DataFlow, stages
from towerflow.dataflow.dataset.image_source import ImageSource
from towerflow.utils import checks, logger
from towerflow.utils.text import numbered_lines


def checked(classes: Sequence[str]) -> list[str]:
    if isinstance(classes, (str, set, frozenset)):
        raise TypeError("classes must be a list of names, in the order of their labels.")
    if twice := checks.repeated(classes):
        raise ValueError(f"The classes list {twice[0]!r} twice. Name each class once.")
    return [str(name) for name in classes]


def read_classes(listing: Path, folders: Collection[str]) -> list[str]:
    """From a file with a class to a line, which may also number or describe it: "0 n01440764 tench"."""
    lines = [line for _, line in numbered_lines(listing) if line in folders or not line.startswith("#")]
    candidates = ((line, *re.split(r"""[\s,;:"']+""", line)) for line in lines)
    classes = [next((name for name in names if name in folders), names[0]) for names in candidates]
    if missing := sorted({*folders} - {*classes}):
        raise ValueError(f"{listing} has no line for the folder {missing[0]!r}. List every class, one to a line.")
    if twice := checks.repeated(classes):
        raise ValueError(f"{listing} lists {twice[0]!r} twice. Give each class one line.")
    return classes


def named_classes(flow: DataFlow) -> list[list[str]]:
    return [stage.classes for stage in stages(flow) if isinstance(stage, ImageSource) and stage.classes]


def describe_shift(one: list[str], other: list[str]) -> str | None:
    """How a class has two labels, if one has."""
    labels = {name: label for label, name in enumerate(one)}
    for label, name in enumerate(other):
        if labels.get(name, label) != label:
            return f"{name!r} has label {labels[name]} in the first and {label} in the second"
    return None


def check_validation(training: DataFlow, validation: DataFlow) -> None:
    trained = named_classes(training)
    for classes in named_classes(validation) if trained else ():
        shifts = [describe_shift(known, classes) for known in trained]
        if all(shifts):
            raise ValueError(
                f"The training and validation images have different classes: {shifts[0]}. "
                "Give both datasets one list, as in ImageFolder(val_dir, classes=training.classes)."
            )
        if unknown := sorted({*classes}.difference(*trained)):
            logger.warning("Validation has classes that training lacks: %s.", checks.abridge(unknown))


def warn_of_shifts(flow: DataFlow) -> None:
    """Only a warning, as a map may relabel them."""
    listed = named_classes(flow)
    if shift := next(filter(None, (describe_shift(listed[0], other) for other in listed[1:])), None):
        logger.warning("Two datasets of the flow have different classes: %s. Give them the same `classes`.", shift)
