"""Files with a JSON object on each line."""

import functools
import io
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from towerflow.dataflow.dataset.block_cache import batches_of
from towerflow.dataflow.dataset.data_files import DECOMPRESSION_ERRORS, Paths, decompressed, describe_damage
from towerflow.dataflow.dataset.file_index import BLOCK_BYTES, Block, Scan
from towerflow.dataflow.dataset.file_source import MAX_RECORD_BYTES, FileSource, Folder, Options

_MOSTLY_BAD_AFTER = 1000  # bad lines, if they outnumber the good ones
_parse = json.JSONDecoder().raw_decode
_PADDING = " \t\r\n\ufeff"  # files that were joined have a byte order mark within


def _encoding_of(stream: Any) -> str:
    """Return the encoding, under the name that leaves a byte order mark in the text, so that offsets add up."""
    head = stream.peek(4)[:4]
    encoding = json.detect_encoding(head).removesuffix("-sig")
    return encoding + ("-le" if head[:1] == b"\xff" else "-be") if encoding in ("utf-16", "utf-32") else encoding


def _lines(stream: IO[bytes], encoding: str, longest: int, refuse: Callable[[], None]) -> Iterator[tuple[str, int]]:
    """Yield each line and its size in bytes. For one of over `longest` bytes, call `refuse`, and yield it as empty."""
    errors, limit = "surrogateescape" if encoding == "utf-8" else "surrogatepass", longest + 3
    read = functools.partial(io.TextIOWrapper(stream, encoding, errors, newline="").readline, limit)
    while line := read():
        size = len(line) if encoding == "utf-8" and line.isascii() else len(line.encode(encoding, errors))
        if size > longest and len(line.rstrip("\r\n").encode(encoding, errors)) > longest:
            refuse()
            while len(line) == limit and line[-1] not in "\r\n":
                size += len((line := read()).encode(encoding, errors))
            line = ""
        yield line, size


def _fault_in(text: str, number: int) -> str | None:
    """Return why the line `text`, which has `number` lines before it, is no record, or else None."""
    try:
        text.encode()
        value, end = _parse(text)
    except UnicodeEncodeError:
        return "is not valid UTF-8. Save the file in that encoding."
    except (ValueError, RecursionError) as error:
        detail = (
            f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        )
        hint = "Write each record on one line." if text in ("[", "{", "[{") and not number else "Repair or remove it."
        return f"is not valid JSON ({detail}). {hint}"
    if end < len(text):
        return f"is not valid JSON (it goes on after column {end}). Write each record on a line of its own."
    if not isinstance(value, dict):
        return f'holds a {type(value).__name__}, not an object. Write each record on one line, as in {{"text": "..."}}.'
    return None


def _is_whole_frame(record: dict[str, Any]) -> bool:
    """pandas' `to_json` gives, for each column, a dict from the number of each row to its value."""
    return bool(record) and all(isinstance(v, dict) and v and all(map(str.isdigit, v)) for v in record.values())


class JsonLines(FileSource):
    """Yields a dict for each line of JSON lines files, which may be compressed with gzip or zstd.

    `paths` is a file, a folder, a glob, a URL, or a list of them. A line that is broken, or larger than
    `max_record_bytes`, raises with its file and number. With `on_error="skip"` it is left out and logged instead.
    The files' indexes are kept in `index_dir`, and `storage_options` go to fsspec.
    """

    suffixes = (".jsonl", ".ndjson", ".jl", ".json.gz", ".json.zst"), (".json",)

    def __init__(
        self,
        paths: Paths,
        shuffle: bool = True,
        *,
        on_error: str = "raise",
        max_record_bytes: int = MAX_RECORD_BYTES,
        index_dir: Folder = None,
        storage_options: Options = None,
    ) -> None:
        super().__init__(paths, shuffle, on_error, max_record_bytes, storage_options)
        indexes = self._index(index_dir, storage_options)
        self._formats = [(index.details.get("encoding"), index.details.get("is_compressed")) for index in indexes]
        self._adopt(indexes)

    def _scan(self, scan: Scan) -> None:
        with scan.file.open() as stored:
            try:
                stream = decompressed(stored)
                scan.details = {"encoding": _encoding_of(stream), "is_compressed": stream is not stored}
                self._scan_lines(scan, stream, stored)
                if stream is not stored:
                    scan.make_one_block(scan.file.size)
            except (*DECOMPRESSION_ERRORS, UnicodeError) as error:
                reached = sum(block.records for block in scan.blocks)
                scan.reject("", describe_damage(error, f"after about {reached:,} records"))

    def _scan_lines(self, scan: Scan, stream: IO[bytes], stored: IO[bytes]) -> None:
        at = number = good = 0
        start = first = records = 0  # of the block that is being filled

        def reject(reason: str) -> None:
            scan.reject(f"line {number + 1}", reason)
            scan.left_out.append(number)

        too_long = f"has over {self.max_record_bytes:,} bytes. Shorten it, or raise max_record_bytes."
        for line, size in _lines(stream, scan.details["encoding"], self.max_record_bytes, lambda: reject(too_long)):
            if (text := line.strip(_PADDING)) and not text.isspace():
                if fault := _fault_in(text, number):
                    reject(fault)
                else:
                    records, good = records + 1, good + 1
            if len(scan.problems) > _MOSTLY_BAD_AFTER and len(scan.problems) > good:
                return scan.reject("", f"is not JSON lines: most of its first {number:,} lines are bad. Remove it.")
            at, number = at + size, number + 1
            if at - start >= BLOCK_BYTES or not line:
                stop = at if line else at - size  # a line that is too long lies between two blocks
                scan.blocks += [Block(start, stop, first, records, stop - start)] if records else []
                scan.reach(stored.tell())
                start, first, records = at, number, 0
        scan.blocks += [Block(start, at, first, records, at - start)] if records else []
        if number == good == 1 and _is_whole_frame(_parse(text)[0]):
            scan.reject("", "holds a whole DataFrame in one object. Write it with orient='records', lines=True.")

    def _decode(self, number: int) -> Iterator[Any]:
        file, block = self._block(number)
        (encoding, is_compressed), left_out = self._formats[file], self._left_out.get(file, ())
        with self._files[file].open((block.start, block.stop)) as stored:
            stream = decompressed(stored) if is_compressed else stored
            lines = enumerate(_lines(stream, str(encoding), self.max_record_bytes, lambda: None), block.first)
            texts = (line.strip(_PADDING) for line_number, (line, _) in lines if line_number not in left_out)
            yield from batches_of((text.encode() for text in texts if text and not text.isspace()), as_text=True)

    def _record(self, opened: dict[int, Any], block: int, place: int) -> Any:
        return _parse(self._cached_record(opened, block, place))[0]
