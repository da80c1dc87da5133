"""Parsing a list of `path label` lines, as people and spreadsheets save it."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence

from towerflow.dataflow.images.formats import SUFFIXES
from towerflow.utils import logger
from towerflow.utils.text import numbered_lines

_DELIMITERS = "\t;,|"
_GAP = rf"[\s{_DELIMITERS}]"
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_NAMES_AN_IMAGE = re.compile(rf"(?:{_SUFFIX})(?!\w)", re.I)
# A path may hold gaps, so it ends at an image's suffix or, failing that, at the last gap.
_AT_SUFFIX = re.compile(rf"""(.*(?:{_SUFFIX})\s*?["'”’]?){_GAP}+(.+)""", re.I)  # noqa: RUF001
_AT_LAST_GAP = re.compile(rf"""(.*?){_GAP}+("[^"]*"|[^\s{_DELIMITERS}]+)""")
# The likeliest first.
_PATH_HEADINGS = (
    r"(image|img)s?[ _-]?(path|file|name|filename)?",
    r"path|file[ _-]?(name|path)?",
    r"\w+[ _-](path|file)",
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
_QUOTES = {'""', "''", "“”", "‘’"}  # noqa: RUF001
_MOST_HEADER_LINES = 10


def _unquote(field: str) -> str:
    field = field.strip()
    quoted = len(field) > 1 and field[0] + field[-1] in _QUOTES
    return field[1:-1].replace('""', '"').strip() if quoted else field


def _cells(line: str, delimiter: str) -> list[str]:
    return [_unquote(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _likeliest(headings: Sequence[str], cells: list[str]) -> list[int]:
    matches = ([n for n, cell in enumerate(cells) if re.fullmatch(heading, cell, re.I)] for heading in headings)
    return next(filter(None, matches), [])


class ListFile:
    """Yields a line's number, path and label. A list with other columns needs a header that names these two."""

    def __init__(self, file: str, root: str) -> None:
        self._file, self._root = file, root
        self._columns: tuple[str, int, int] | None = None  # the delimiter, the path's column and the label's

    def error(self, number: int, problem: str) -> ValueError:
        return ValueError(f"{self._file}, line {number}: {problem.rstrip('.')}.")

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        header: list[str] = []
        in_header = True
        for number, line in numbered_lines(self._file, keep_tabs=True):
            if not line.strip(f' "{_DELIMITERS}') or line in header:  # as when two lists were joined
                continue
            path, label = self._split(number, line)
            path = self._as_on_disk(path)
            if line.lstrip('\t"').startswith("#") and not self._exists(path):
                if in_header:
                    self._read_header(number, line)
            elif path.lower().endswith(SUFFIXES) or self._exists(path):
                if not label:
                    raise self.error(number, f"{line!r} has no label. Write it after the path: `cats/1.jpg 0`")
                if in_header:
                    self._check_first(number, path, header)
                in_header = False
                yield number, path, label if label.isascii() else unicodedata.normalize("NFC", label)
            elif in_header and len(header) < _MOST_HEADER_LINES and not _NAMES_AN_IMAGE.search(line):
                logger.info("Line %d of %s is taken as a header: %s", number, self._file, line)
                header.append(line)
                self._read_header(number, line)
            else:
                raise self.error(number, f"{line!r} names no image under {self._root}. Correct or remove the line")

    def _read_header(self, number: int, line: str) -> None:
        for delimiter in f"{_DELIMITERS} ":
            cells = [cell.lstrip("# ") for cell in _cells(line, delimiter)]
            paths, labels = _likeliest(_PATH_HEADINGS, cells), _likeliest(_LABEL_HEADINGS, cells)
            # With two columns, the patterns are better: they forgive a path that holds the delimiter.
            if paths and labels and len(cells) > 2 and not line.startswith("# "):
                if len(paths) > 1 or len(labels) > 1:
                    raise self.error(number, "several columns may be meant. Call one `image` and one `label`")
                logger.info("%s: paths are in %r, and labels in %r.", self._file, cells[paths[0]], cells[labels[0]])
                self._columns = delimiter, paths[0], labels[0]
                return

    def _check_first(self, number: int, path: str, header: list[str]) -> None:
        if not self._columns and self._lacks_label_column(header) and not path[:1].isdigit():
            raise self.error(number, "the header shows row numbers and paths, but no labels. Add a column `label`")
        if not self._exists(path):
            if self._exists(_unquote(re.sub(rf"^\d+{_GAP}+", "", path))):
                raise self.error(number, "a row number comes before the path. Add a header, such as `id,path,label`")
            logger.warning("The first image of %s, %r, is not under %s. Check root.", self._file, path, self._root)

    @staticmethod
    def _lacks_label_column(header: list[str]) -> bool:
        """Row numbers would pass for labels."""
        return bool(header and re.match(rf'"?(id|index|idx|row|no\.?)?"?[{_DELIMITERS}]', header[-1], re.I))

    def _split(self, number: int, line: str) -> tuple[str, str]:
        if self._columns:
            delimiter, *columns = self._columns
            cells = [*_cells(line, delimiter), *[""] * max(columns)]
            return cells[columns[0]], cells[columns[1]]
        line = line.strip(f" {_DELIMITERS}").removesuffix('""').rstrip(f" {_DELIMITERS}")
        if match := _AT_SUFFIX.fullmatch(line):
            path, label = match[1], re.sub(r"^(-?\d+)\s+#.*", r"\1", match[2])
            others = re.search(f"[{_DELIMITERS}]", label) or re.fullmatch(r"[-\d.]+\s+\S.*", label)
            if others and not re.fullmatch(r'"[^"]*"', label) and not line.startswith("#"):
                raise self.error(
                    number,
                    f"{line!r} has more than a path and a label. Remove the rest, or add a header that names "
                    "every column, among them `path` and `label`",
                )
            return _unquote(path), _unquote(label)
        if _unquote(line).lower().endswith(SUFFIXES) or line.lower().endswith(tuple(f'{s}"' for s in SUFFIXES)):
            first = re.fullmatch(rf'("[^"]*"|[^\s{_DELIMITERS}]+){_GAP}+(.*)', line)
            if first and not self._exists(_unquote(line)) and "/" not in first[1]:  # the label comes first
                return _unquote(first[2]), _unquote(first[1])
            return _unquote(line), ""
        match = _AT_LAST_GAP.fullmatch(line)
        return (_unquote(match[1]), _unquote(match[2])) if match else (_unquote(line), "")

    def _exists(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._root, path))

    def _as_on_disk(self, path: str) -> str:
        """A list from Windows has backslashes, one from macOS decomposed accents, and a typed one may have `~`."""
        if path.isascii() and "\\" not in path and not path.startswith("~"):
            return path
        slashed = os.path.expanduser(path.replace("\\", "/"))
        forms = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
        return next(filter(self._exists, (path, slashed, *forms, slashed.replace("\u00a0", " "))), slashed)

    def whole_number(self, number: int, label: str) -> int | None:
        """None if the label is a name."""
        label = label.replace("\u2212", "-")
        if match := re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0{1,2})?", label):
            return int(match[1])
        if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]0\d", label) and float(label).is_integer():  # NumPy's savetxt
            return int(float(label))
        if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", label):
            raise self.error(number, f"the label {label!r} is not a whole number. Use whole numbers or names")
        return None
