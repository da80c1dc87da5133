"""Parquet files, read a row group at a time."""

import collections
import contextlib
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerflow.dataflow.base import Transient
from towerflow.dataflow.dataset.block_cache import BATCH_BYTES
from towerflow.dataflow.dataset.data_files import DataFile, Paths, pyarrow
from towerflow.dataflow.dataset.file_index import BadData, FileIndex, Scan, describe_problem, refusal
from towerflow.dataflow.dataset.file_source import MAX_RECORD_BYTES, FileSource, Folder, Options
from towerflow.utils import checks, logger

_MOST_ROWS_IN_A_BATCH = 1 << 14
_MOST_READ_AT_ONCE = 64 << 20  # a larger row group is streamed
_KEPT_FOOTERS = 64
_UNNAMED_INDEX = "__index_level_"  # which pandas writes for a filtered frame, and not for a whole one
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def _partitions(listed: Sequence[DataFile], from_the_root: bool) -> list[dict[str, Any]]:
    """Return each file's columns that are only in the names of its folders, as in `year=2024/part-0.parquet`.

    The folders above the dataset's own count only with `from_the_root`.
    """
    each: list[dict[str, Any]] = []
    # A list names no folder, so theirs is found.
    shared = 0 if from_the_root else min(len(file.path.split("/")) for file in listed) - 1
    while len({tuple(file.path.split("/")[:shared]) for file in listed}) > 1:
        shared -= 1
    for file in listed:
        folders = max(file.below.split("/"), file.path.split("/")[shared:], key=len)[:-1]
        pairs = (map(urllib.parse.unquote, part.split("=", 1)) for part in folders if "=" in part)
        each.append({name: None if value == _NULL_PARTITION else value for name, value in pairs})
    for name in {name for own in each for name in own}:
        having = [own for own in each if own.get(name) is not None]
        if all(re.fullmatch(r"-?\d{1,18}", own[name]) for own in having):
            for own in having:
                own[name] = int(own[name])
    return each


def _range_columns(schema: Any, rows: int) -> dict[str, list[int]]:
    """Return the start and the step of a named index of consecutive numbers, which pandas keeps only as metadata."""
    listed = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = (each for each in listed if isinstance(each, dict) and each["kind"] == "range" and each["name"])
    whole = (each for each in ranges if len(range(each["start"], each["stop"], each["step"])) == rows)
    return {str(each["name"]): [each["start"], each["step"]] for each in whole}


def _faults() -> tuple[type[Exception], ...]:
    return OSError, pyarrow().ArrowInvalid, pyarrow().ArrowNotImplementedError


class Parquet(FileSource):
    """Yields a dict of Python values for each row of Parquet files, with all their columns or only `columns`.

    `paths` is a file, a folder, a glob, a URL, or a list of them. A damaged file, a missing column or a row that is
    larger than `max_record_bytes` raises with its place. With `on_error="skip"` it is left out and logged instead.
    The files' indexes are kept in `index_dir`, and `storage_options` go to fsspec.
    """

    suffixes = ((".parquet", ".parq", ".pq"),)
    _footers = Transient[dict[int, Any]]()

    def __init__(
        self,
        paths: Paths,
        columns: str | Sequence[str] | None = None,
        shuffle: bool = True,
        *,
        on_error: str = "raise",
        max_record_bytes: int = MAX_RECORD_BYTES,
        index_dir: Folder = None,
        storage_options: Options = None,
    ) -> None:
        self.columns = None if columns is None else list(dict.fromkeys(checks.names("columns", columns)))
        if self.columns == []:
            raise ValueError("columns is empty. Name at least one, or leave it out to read them all.")
        super().__init__(paths, shuffle, on_error, max_record_bytes, storage_options)
        self._partitions = _partitions(self._files, self.columns is not None)
        indexes = self._index(index_dir, storage_options, self.columns, on_error)
        self._ranges: list[dict[str, list[int]]] = [index.details.get("ranges", {}) for index in indexes]
        self._check_columns(indexes)
        self._adopt(indexes)

    def _check_columns(self, indexes: list[FileIndex]) -> None:
        """Deal with the files that lack a column which was asked for, or which most files have."""
        present = {
            number: list(dict.fromkeys([*index.details["columns"], *self._ranges[number], *self._partitions[number]]))
            for number, index in enumerate(indexes)
            if index.blocks
        }
        counts = collections.Counter(name for names in present.values() for name in names)
        least = {name: len(present) if name.startswith(_UNNAMED_INDEX) else len(present) / 2 for name in counts}
        wanted = self.columns or [name for name, count in counts.items() if count >= least[name]]
        if present and not wanted:
            examples = checks.abridge(self._files[number].name for number in present)
            raise BadData(f"No column is in most of the files {examples}. Give only the files of one table.")
        for name in (name for name in wanted if present and name not in counts):
            where = self._files[min(present)].name
            raise BadData(f"{where} has no column {name!r}, nor has any other file. {checks.suggest(name, counts)}")
        left_out = [] if self.columns else sorted(counts.keys() - set(wanted))
        if rare := [name for name in left_out if not name.startswith(_UNNAMED_INDEX)]:
            having = self._files[next(number for number in present if rare[0] in present[number])].name
            logger.warning("Columns that only a few files have, such as %s, are left out: %s.", having, ", ".join(rare))
        self.columns = wanted if left_out else self.columns
        for number, names in present.items():
            if missing := [name for name in wanted if name not in names]:
                reason = f"has no column {missing[0]!r}. Add it, or pass the columns that all files have."
                if not self.skips_bad_records:
                    raise refusal(self._files[number], "", reason)
                indexes[number] = FileIndex(problems={"": reason})

    def _stored_columns(self, reader: Any) -> list[str]:
        names = reader.schema_arrow.names
        return names if self.columns is None else [name for name in self.columns if name in names]

    def _scan(self, scan: Scan) -> None:
        with scan.file.open(buffered=False) as stream:
            try:
                footer = pyarrow("parquet").read_metadata(stream)
                reader = self._reader(stream, footer, 0)
                schema = reader.schema_arrow
                scan.details = {"columns": schema.names, "ranges": _range_columns(schema, footer.num_rows)}
            except _faults() as error:
                return scan.reject("", f"is cut short or not Parquet ({checks.shorten(str(error))}). Replace it.")
            if twice := checks.repeated(self._stored_columns(reader)):
                return scan.reject("", f"has two columns called {twice[0]!r}. Rename one.")
            first, may_join = 0, False
            for number in range(footer.num_row_groups):
                group = footer.row_group(number)
                good = self._good_rows(scan, stream, footer, number, first) if group.num_rows else 0
                if good:
                    # The size counts all columns, so that the order does not depend on which are read.
                    scan.add(number, number + 1, first, good, group.total_byte_size, may_join)
                first, may_join = first + group.num_rows, good > 0
                scan.reach(scan.file.size * (number + 1) // footer.num_row_groups)

    def _good_rows(self, scan: Scan, stream: Any, footer: Any, number: int, first: int) -> int:
        """Return how many rows of a group can be used. It is decoded only if its faults are to be skipped."""
        group = footer.row_group(number)
        place = f"row group {number} (rows {first} to {first + group.num_rows - 1})"
        if group.total_byte_size > group.num_rows * self.max_record_bytes:
            chunks = map(group.column, range(group.num_columns))
            wanted = (c for c in chunks if not self.columns or c.path_in_schema.split(".")[0] in self.columns)
            if sum(chunk.total_uncompressed_size for chunk in wanted) > group.num_rows * self.max_record_bytes:
                scan.reject(place, self._too_large("has rows of"))
                return 0
        too_large: list[int] = []
        try:
            for batch in self._batches(stream, footer, range(number, number + 1)) if scan.skips else ():
                too_large += [first + row for row in self._too_large_in(batch)]
                first += batch.num_rows
        except _faults() as error:
            scan.reject(place, _damaged(error))
            return 0
        for row in too_large:
            scan.reject(f"row {row}", self._too_large("has"))
        scan.left_out += too_large
        return group.num_rows - len(too_large)

    def _too_large(self, verb: str) -> str:
        return f"{verb} over {self.max_record_bytes:,} bytes. Read fewer columns, or raise max_record_bytes."

    def _too_large_in(self, batch: Any) -> list[int]:
        if batch.get_total_buffer_size() <= self.max_record_bytes:
            return []
        return [row for row in range(batch.num_rows) if batch.slice(row, 1).nbytes > self.max_record_bytes]

    def _reader(self, stream: Any, footer: Any, size: int) -> Any:
        buffering = (
            {"pre_buffer": True} if size <= _MOST_READ_AT_ONCE else {"pre_buffer": False, "buffer_size": 1 << 20}
        )
        return pyarrow("parquet").ParquetFile(stream, metadata=footer, page_checksum_verification=True, **buffering)

    def _batches(self, stream: Any, footer: Any, groups: range) -> Iterator[Any]:
        size = sum(footer.row_group(number).total_byte_size for number in groups)
        rows = sum(footer.row_group(number).num_rows for number in groups)
        reader = self._reader(stream, footer, size)
        rows_at_once = min(max(BATCH_BYTES * rows // max(size, 1), 1), _MOST_ROWS_IN_A_BATCH)
        # One column is read even if all that were asked for are in the folders' names, as it counts the rows.
        names = self._stored_columns(reader) or reader.schema_arrow.names[:1]
        one_by_one = any(_is_nested_dictionary(field.type) for field in reader.schema_arrow)
        for chosen in [[number] for number in groups] if one_by_one else [list(groups)]:
            for batch in reader.iter_batches(rows_at_once, chosen, names, use_threads=False):
                batch = batch.select(names).replace_schema_metadata()
                batch.validate(full=True)
                yield batch

    def _decode(self, number: int) -> Iterator[Any]:
        file_number, block = self._block(number)
        file, row, left_out = self._files[file_number], block.first, self._left_out.get(file_number, ())
        with file.open(buffered=False) as stream:
            try:
                for batch in self._batches(stream, self._footer(file_number, stream), range(block.start, block.stop)):
                    if left_out:
                        kept = batch.filter([row + place not in left_out for place in range(batch.num_rows)])
                    else:
                        kept = batch
                        for place in self._too_large_in(batch):
                            raise refusal(file, f"row {row + place}", self._too_large("has"))
                    row += batch.num_rows
                    yield kept
            except _faults() as error:
                raise refusal(file, f"from row {row} on", _damaged(error)) from None

    def _footer(self, file: int, stream: Any) -> Any:
        footers = self._footers or {}
        if (footer := footers.get(file)) is None:
            footer = pyarrow("parquet").read_metadata(stream)
            self._footers = {**dict(list(footers.items())[1 - _KEPT_FOOTERS :]), file: footer}
        return footer

    def _record(self, opened: dict[int, Any], block: int, place: int) -> Any:
        if block not in opened:
            opened[block] = self._open_block(block)
        try:
            return {name: read(column, place) for name, read, column in opened[block]}
        except (ValueError, OverflowError) as error:  # such as a date that Python cannot hold
            file, where = self._files[self._block(block)[0]], self._describe_place(block, place)
            reason = f"has a value that Python cannot hold ({error}). Leave its column out."
            raise BadData(describe_problem(file, where, reason)[1]) from None

    def _open_block(self, block: int) -> list[tuple[str, Any, Any]]:
        """Return each column's name, the function that gets a row's value from it, and the column."""
        file = self._block(block)[0]
        found = {name: (_reader_for(array), array) for name, array in self._columns(block).items()}
        for name, (start, step) in self._ranges[file].items():
            found.setdefault(name, (np.ndarray.item, start + step * self._rows(block)))
        for name, value in self._partitions[file].items():
            found.setdefault(name, (_constant, value))
        return [(name, *found[name]) for name in self.columns or found]

    def _describe_place(self, block: int, place: int) -> str:
        return f"row {self._rows(block)[place]}"

    def _rows(self, block: int) -> np.ndarray:
        """Return the row in its file of each record of `block`."""
        file, found = self._block(block)
        bad = list(self._left_out.get(file, ()))
        rows = np.arange(found.first, found.first + found.records + len(bad))
        return np.setdiff1d(rows, bad, assume_unique=True)[: found.records]


def _damaged(error: Exception) -> str:
    return f"is damaged ({checks.shorten(' '.join(str(error).split()))}). Replace the file."


def _is_nested_dictionary(kind: Any) -> bool:
    """pyarrow cannot read such a column from several row groups at once."""
    return kind.num_fields > 0 and "dictionary<" in str(kind)


def _constant(value: Any, row: int) -> Any:
    return value


def _value(column: Any, row: int) -> Any:
    return column[row].as_py()


def _numbers(column: Any, row: int) -> Any:
    """Return a list of numbers by way of NumPy, which is many times as fast."""
    values = column[row].values
    with contextlib.suppress(AttributeError, ValueError):  # it is null, or holds a null
        return values.to_numpy().tolist()
    return _value(column, row)


def _reader_for(column: Any) -> Any:
    types, kind = pyarrow().types, column.type
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return _numbers if is_list and (types.is_integer(kind.value_type) or types.is_floating(kind.value_type)) else _value
