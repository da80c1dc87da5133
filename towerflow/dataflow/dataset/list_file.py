"""Parsing a text file of `path label` lines, in the many forms in which people and spreadsheets save one."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator

from towerflow.dataflow.dataset.list_columns import DELIMITERS, Header, cells_of, counts_rows, unquote
from towerflow.dataflow.images import SUFFIXES
from towerflow.utils import checks, logger
from towerflow.utils.checks import quote
from towerflow.utils.text import numbered_lines

_GAP = rf"[\s{DELIMITERS}]"
_GAPS = re.compile(rf"{_GAP}+")
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_NAMES_AN_IMAGE = re.compile(rf"(?:{_SUFFIX})(?!\w)", re.I)
# A path may hold gaps, so it ends at an image's suffix or, failing that, where the disk says.
_AT_SUFFIX = re.compile(rf"""(.*(?:{_SUFFIX})\s*?["'”’]?){_GAP}+(.+)""", re.I)  # noqa: RUF001
_MORE_THAN_A_LABEL = re.compile(rf"[{DELIMITERS}]|\A[-\d.]+\s+\S")
_LETTER = r"[^\W\d_]"
_MOST_HEADER_LINES = 10
_MOST_GAPS = 32  # that are tried as the end of a path
_LONGEST_PAIR = 5000  # a path has at most 4096 bytes
_ADD_HEADER = "Remove the rest, or add a first line that names every column, among them `path` and `label`"


def _without_remark(label: str) -> str:
    return re.sub(r"^(-?\d+)\s+#.*", r"\1", label) if "#" in label else label


def _is_one_label(rest: str, line: str, is_first: bool) -> bool:
    """Return whether the `rest` of a line, before or after its path, is a single cell."""
    if not _MORE_THAN_A_LABEL.search(rest) or re.fullmatch(r'"[^"]*"', rest):
        return True
    # Where a delimiter divides the line, a name may start with a number, or have commas if that is another one.
    gap = _GAPS.match(line.partition(rest)[2] if is_first else line.rpartition(rest)[0][::-1])
    if not gap or not gap[0].strip(" ") or not re.search(_LETTER, rest):
        return False
    name = rest if "," in gap[0] else re.sub(rf", (?={_LETTER})", " ", rest)
    return not any(delimiter in name for delimiter in DELIMITERS)


class ListFile:
    """Yields the number, path and label of each line of `file`. With more columns, a header must name these two."""

    def __init__(self, file: str, root: str) -> None:
        self._file, self._root = file, root
        self._header: Header | None = None
        self._columns: Header | None = None  # the header, if it names the path and the label
        self._above: list[tuple[int, str, Header]] = []  # the lines that were taken as headers
        self._label_first = False
        self._suffix = ""  # that the list's paths leave out
        self._slashes: dict[str, bool] = {}
        self._splits: set[str] = set()
        self._number = 0  # of the line in hand
        self.heading: str | None = None  # of the labels

    @property
    def may_be_numbered(self) -> bool:
        """Whether it is laid out like the lists that give each image a number, and no label."""
        return self._label_first or bool(self._suffix)

    def error(self, number: int, problem: str) -> ValueError:
        """Return the error for a `problem` in line `number`."""
        return ValueError(f"{self._file}, line {number}: {problem.rstrip('.')}.")

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        try:
            yield from self._rows()
        except csv.Error as error:
            raise self.error(self._number, f"a quote is not closed, or a cell is too long ({error})") from None
        if len(self._splits) > 1:
            splits = checks.abridge(sorted(self._splits))
            logger.warning("%s mixes the splits %s, and all are read. Give each its own list.", self._file, splits)

    def _rows(self) -> Iterator[tuple[int, str, str]]:
        header: list[str] = []
        in_header, lacks_suffixes = True, False
        first: tuple[int, str] | None = None
        labels: set[str] = set()
        lines = numbered_lines(self._file, keep_tabs=True)
        following = (line for _, line in lines)
        for number, line in lines:
            if not line.strip(f' "{DELIMITERS}') or line in header:  # as when two lists were joined
                continue
            self._number = number
            if is_comment := line.lstrip('\t"').startswith("#"):
                if in_header and not self._columns and not line.startswith("# "):
                    self._read_header(number, line, is_comment)
                if not self._is_row(line):
                    continue
            elif in_header and not (_NAMES_AN_IMAGE.search(line) or self._is_row(line) or self._fits_columns(line)):
                if len(header) == _MOST_HEADER_LINES:
                    raise self._no_image(number, line)
                self._read_header(number, line, is_comment)
                header.append(line)
                continue
            typed, label = self._split(number, line, following, in_header)
            if not (path := self._locate(typed)):
                raise self._no_image(number, line)
            if in_header:
                self._check_first(number, line, path)
                first = number, line
                in_header, lacks_suffixes = False, not typed.lower().endswith(SUFFIXES)
            if not label:
                fix = "Write it after the path, as in `cats/1.jpg 0`, or use ImageFolder if the folders are the classes"
                raise self.error(number, f"{quote(line)} has no label. {fix}")
            labels.add(label)
            yield number, path, label if label.isascii() else unicodedata.normalize("NFC", label)
        if lacks_suffixes:
            self._check_headers(labels)
        if first and self._spans_columns(first[1], labels):
            raise self._too_many(*first)

    def _spans_columns(self, row: str, labels: set[str]) -> bool:
        """Return whether the labels' words are the cells of several columns, to judge by a header with spaces."""
        if self._columns or not (header := self._header) or any(delimiter in row for delimiter in DELIMITERS):
            return False
        others = len(header.cells) - 1
        names_paths = header.paths == [others if self._label_first else 0]  # as a title would not
        return names_paths and 1 < others == min(len(label.split()) for label in labels)

    def _check_headers(self, labels: set[str]) -> None:
        """Report lines taken as headers that may be rows: without suffixes, a missing image looks like a header."""
        delimiter = None  # of the header that names the paths
        for number, line, header in self._above:
            if header.paths:
                delimiter = header.delimiter
            elif sum(map(bool, header.cells)) > 1:
                ends = map(unquote, line.partition(header.delimiter)[::2])
                if header.delimiter == delimiter or any(end in labels or end.isdigit() for end in ends):
                    raise self._no_image(number, line)
                logger.warning("Line %d of %s is left out, as a header or a missing image.", number, self._file)

    def _too_many(self, number: int, line: str) -> ValueError:
        fix = _ADD_HEADER
        header = self._header
        if header and len(header.cells) > 2 and (header.paths or header.labels) and not self._columns:
            headings = checks.quote(header.delimiter.join(header.cells))
            fix = f"In the header {headings}, call the images' column `path` and the classes' column `label`"
        return self.error(number, f"{quote(line)} has more than a path and a label. {fix}")

    def _no_image(self, number: int, line: str) -> ValueError:
        problem = f"{quote(line)} names no image under {self._root}"
        return self.error(number, f"{problem}. Set root to where the paths start, or correct or remove the line")

    def _is_row(self, line: str) -> bool:
        """Return whether a line that may be a header or a comment names a file that exists."""
        paths = [self._pair(line)[0]] if len(line) <= _LONGEST_PAIR else []
        if columns := self._columns:
            paths += cells_of(line, columns.delimiter)[columns.paths[0] :][:1]
        remark = line.startswith("# ")  # may mention a file
        return any(self._exists(self._locate(path)) for path in paths if path.startswith("#") or not remark)

    def _fits_columns(self, line: str) -> bool:
        """Return whether `line` has a numeric label or goes on in the next line, as a second header would not."""
        if not (columns := self._columns) or columns.delimiter == " ":
            return False
        return line.count('"') % 2 == 1 or "".join(cells_of(line, columns.delimiter)[columns.labels[0] :][:1]).isdigit()

    def _read_header(self, number: int, line: str, is_comment: bool) -> None:
        header = Header.read(line)
        if not is_comment:
            if line.startswith(("{", "[")) and line.rstrip(",").endswith(("{", "[", "}", "]")):
                raise self._json(number)
            tell = logger.warning if self._columns and not header.names_both else logger.info
            tell("Line %d of %s is taken as a header: %s", number, self._file, checks.shorten(line, 100))
            self._header = header
            self._above.append((number, line, header))
            if len(header.cells) == 2 and header.paths == [1] and header.delimiter != " ":
                self._label_first = True
        if header.names_both:
            if len(header.paths) > 1 or len(header.labels) > 1:
                raise self.error(number, "several columns may be meant. Call one `image` and one `label`")
            self._columns, self._label_first = header, header.labels < header.paths

    def _json(self, number: int) -> ValueError:
        return self.error(number, "this is JSON. Convert it to lines of a path and a label, as in `cats/1.jpg 0`")

    def _check_first(self, number: int, line: str, path: str) -> None:
        if columns := self._columns:
            self.heading = columns.cells[columns.labels[0]]
            if len(columns.cells) > 2:
                paths = columns.cells[columns.paths[0]]
                logger.info("%s: paths are in %r, and labels in %r.", self._file, paths, self.heading)
        elif self._header and len(self._header.cells) == 2:
            self.heading = self._header.cells[0 if self._label_first else 1]
            if self._label_first and counts_rows(self.heading):
                raise self.error(number, "the header shows row numbers and paths, but no labels. Add a column `label`")
        if self._exists(path):
            return
        if re.search(r"\w://", path):
            raise self.error(number, f"{quote(path)} is a URL. Download the images, and list their paths")
        after_gaps = [unquote(path[gap.end() :]) for gap in _GAPS.finditer(path[:_LONGEST_PAIR])][:_MOST_GAPS]
        if rest := next(filter(self._exists, map(self._locate, after_gaps)), None):
            if path[0].isdigit() and not self._columns:
                raise self.error(number, f"a row number comes before the path {quote(rest)}. {_ADD_HEADER}")
            raise self._too_many(number, line)
        logger.warning("The first image of %s, %s, is not under %s. Check root.", self._file, quote(path), self._root)

    def _split(self, number: int, line: str, following: Iterator[str], is_first: bool) -> tuple[str, str]:
        if is_first and line.startswith(("{", "[")) and re.search(r'"\s*:|\]\s*,?$', line) and not self._is_row(line):
            raise self._json(number)
        if columns := self._columns:
            path, label, count = columns.paths[0], columns.labels[0], len(columns.cells)
            cells = cells_of(line, columns.delimiter, following)
            if is_first and columns.delimiter == " " and len(cells) <= max(path, label):
                self._columns, self._label_first = None, False  # that was a title
            elif count > 2 or (len(cells) == 2 and columns.delimiter != " "):
                # Extra cells may have shifted the others, unless a path and a number come first.
                if any(cells[count:]) and not (max(path, label) == 1 and cells[label].isdigit()):
                    problem = f"{quote(line)} has {len(cells)} cells, but the header has {count}"
                    raise self.error(number, f"{problem}. Name every column, and quote cells that hold the delimiter")
                cells += [""] * count
                self._splits.update(cells[column] for column in columns.splits if cells[column])
                return cells[path], _without_remark(cells[label])
        # With two columns, the patterns forgive a path that holds the delimiter.
        if len(line) <= _LONGEST_PAIR:
            typed, rest, self._label_first = self._pair(line)
            if _is_one_label(rest, line, self._label_first):
                return typed, unquote(rest)
        raise self._too_many(number, line)

    def _pair(self, line: str) -> tuple[str, str, bool]:
        """Return the path, the rest of the line, and whether the rest comes first."""
        line = line.strip(f" {DELIMITERS}").removesuffix('""').rstrip(f" {DELIMITERS}")
        if match := _AT_SUFFIX.fullmatch(line):
            return unquote(match[1]), _without_remark(match[2]), False
        gaps = list(_GAPS.finditer(line))[:_MOST_GAPS]
        if not gaps or self._exists(self._locate(unquote(line))):
            return unquote(line), "", self._label_first
        ends_in_suffix = line.lower().rstrip("\"'”’").endswith(SUFFIXES)  # noqa: RUF001
        if not ends_in_suffix and not self._label_first:
            pairs = ((unquote(line[: gap.start()]), line[gap.end() :], False) for gap in reversed(gaps))
            return next((pair for pair in pairs if self._locate(pair[0])), ("", "", False))
        reversed_pairs = [(unquote(line[gap.end() :]), line[: gap.start()], True) for gap in gaps]
        if found := next((pair for pair in reversed_pairs if self._exists(self._locate(pair[0]))), None):
            return found
        # The file is missing. A delimiter then divides more surely than a space, which a path may hold.
        hard = [pair for pair, gap in zip(reversed_pairs, gaps, strict=True) if gap[0].strip(" ")]
        first = (hard or reversed_pairs)[0]
        is_label = self._label_first or ((hard or first[1].isdigit()) and "/" not in first[1])
        return first if is_label else (unquote(line), "", False)

    def _exists(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._root, path))

    def _locate(self, typed: str) -> str:
        """Return the path as it is on disk, or "" if there is no such file and it has no image's suffix."""
        path = self._as_on_disk(typed)
        if path.startswith("/") and self._is_under_root(path):
            path = path.lstrip("/")
        if not path or path.lower().endswith(SUFFIXES) or self._exists(path):
            return path
        for suffix in (self._suffix, *SUFFIXES, *map(str.upper, SUFFIXES)):
            if suffix and self._exists(whole := self._as_on_disk(path + suffix)):
                self._suffix = suffix
                return whole
        return ""

    def _is_under_root(self, path: str) -> bool:
        """Return whether a path that starts with a slash still means the root. It is decided once for a folder."""
        folder = os.path.dirname(path)
        if folder == "/":
            return not self._exists(path) and self._exists(path.lstrip("/"))
        if folder not in self._slashes:
            self._slashes[folder] = not os.path.isdir(folder) and os.path.isdir(self._root + folder)
        return self._slashes[folder]

    def _as_on_disk(self, path: str) -> str:
        """Return the form of `path` that exists: it may have Windows's backslashes, macOS's accents, or `~`."""
        if path.isascii() and "\\" not in path and not path.startswith("~"):
            return path
        slashed = os.path.expanduser(path.replace("\\", "/"))
        forms = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
        return next(filter(self._exists, (path, slashed, *forms, slashed.replace("\u00a0", " "))), slashed)

    def whole_number(self, number: int, label: str) -> int | None:
        """Return the `label` of line `number` as an int, or None if it is a name."""
        label = label.replace("\u2212", "-")
        if match := re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0{1,2})?", label):
            return int(match[1])
        if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]0\d", label) and float(label).is_integer():  # NumPy's savetxt
            return int(float(label))
        if re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", label):
            raise self.error(number, f"the label {quote(label)} is not a whole number. Use whole numbers or names")
        return None
