"""The base classes of the datasets that lie in a few large files, such as Parquet, JSON lines and tar."""

import functools
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerflow.dataflow.base import Transient, state_of
from towerflow.dataflow.dataset.block_cache import BlockCache, batches_of
from towerflow.dataflow.dataset.block_order import BlockOrder
from towerflow.dataflow.dataset.data_files import Paths, decompressed, find_files, skip
from towerflow.dataflow.dataset.file_index import Block, FileIndex, IndexCache, Scan, describe_problem, index_files
from towerflow.dataflow.stage import Stage
from towerflow.utils import checks, logger, seeding

MAX_RECORD_BYTES = 64 << 20
Folder = str | os.PathLike[str] | None
Options = Mapping[str, Any] | None

# A machine's readers are some batches apart, so blocks are kept for a while after the first has done with them.
_KEPT_WINDOWS, _KEPT_BYTES = 3, 512 << 20
_LEAST_FETCHED_ALONE = 16 << 10  # bytes of a record, below which a request costs more than it saves


class _Neighbours(NamedTuple):
    """Consecutive indices of a pass, from `first`, with the block of each and its place there."""

    pass_num: int
    order: BlockOrder
    window: int
    first: int
    blocks: list[int]
    places: list[int]
    opened: dict[int, Any]  # what `_record` keeps of the window's blocks

    def at(self, index: int) -> tuple[int, int]:
        """Return the block of datapoint `index`, and its place there."""
        return self.blocks[index - self.first], self.places[index - self.first]


class FileSource(Stage):
    """An indexed source whose records lie in blocks of files. `block_order` explains its shuffling.

    Bad records are found when the files are indexed, so leaving them out keeps the flow indexed. `skipped` then maps
    the place of each to the reason.
    """

    suffixes: Sequence[Sequence[str]] = ()  # of the files that a folder gives, in groups by preference
    _has_no_inputs = True
    _thread_count = 8  # which fetch remote blocks ahead
    _neighbours = Transient[_Neighbours]()  # one value, as threads may share it
    _fetched_ahead = Transient[tuple[int, int]]()  # the last pass and window whose blocks were asked for

    def __init__(
        self, paths: Paths, shuffle: bool, on_error: str, max_record_bytes: int, storage_options: Options
    ) -> None:
        checks.one_of("shuffle", shuffle, (True, False))
        checks.one_of("on_error", on_error, ("raise", "skip"))
        self.shuffle, self.skips_bad_records = shuffle, on_error == "skip"
        self.max_record_bytes = checks.whole_number("max_record_bytes", max_record_bytes)
        self.skipped: dict[str, str] = {}
        self._files = find_files(paths, self.suffixes, storage_options)
        if shuffle:  # a list from `glob` or `os.listdir` has another order on another machine
            self._files.sort(key=lambda file: file.name)
        self._is_remote = any(file.store for file in self._files)
        self._cache = BlockCache()

    def _index(self, folder: Folder, options: Options, *settings: Any) -> list[FileIndex]:
        """Return the index of each file. Those in `folder` are used if they were built with the same `settings`."""
        cache = IndexCache(folder, [self.suffixes[0][0], self.max_record_bytes, *settings], options)
        return index_files(self._files, self._scan, cache, self.skips_bad_records)

    def _adopt(self, indexes: Sequence[FileIndex]) -> None:
        """Take the blocks of the files' `indexes`, and report their problems."""
        each = [np.array(index.blocks, np.int64).reshape(-1, len(Block._fields)) for index in indexes]
        self._blocks = np.concatenate(each)
        self._file_of_block = np.repeat(np.arange(len(each)), list(map(len, each)))
        self._length = int(self._column("records").sum())
        self._left_out = {number: frozenset(index.left_out) for number, index in enumerate(indexes) if index.left_out}
        for file, index in zip(self._files, indexes, strict=True):
            self.skipped.update(describe_problem(file, *problem) for problem in index.problems.items())
        pairs = zip(self._files, each, indexes, strict=True)
        if empty := [file.name for file, blocks, index in pairs if not len(blocks) and not index.problems]:
            logger.warning("These files have no records: %s.", checks.abridge(empty))
        if self.skipped:
            logger.warning(
                "%s skips %d bad record(s) or file(s), and reads %d records. Its attribute `skipped` lists them. %s",
                *(type(self).__name__, len(self.skipped), self._length, " ".join(list(self.skipped.values())[:3])),
            )

    def _column(self, name: str) -> np.ndarray:
        return self._blocks[:, Block._fields.index(name)]

    def _block(self, number: int) -> tuple[int, Block]:
        """Return the number of the file of block `number`, and the block."""
        return int(self._file_of_block[number]), Block(*self._blocks[number].tolist())

    def __len__(self) -> int:
        return self._length

    def _scan(self, scan: Scan) -> None:
        """Fill the index of `scan.file`."""
        raise NotImplementedError

    def _decode(self, number: int) -> Iterator[Any]:
        """Yield the records of block `number` as Arrow record batches."""
        raise NotImplementedError

    def _record(self, opened: dict[int, Any], block: int, place: int) -> Any:
        """Return the datapoint at `place` in `block`. `opened` keeps what is worth keeping of the window's blocks."""
        raise NotImplementedError

    def _describe_place(self, block: int, place: int) -> str:
        return f"record {self._block(block)[1].first + place}"

    def _checked_decode(self, number: int) -> Iterator[Any]:
        (file, block), records = self._block(number), 0
        for batch in self._decode(number):
            records += batch.num_rows
            yield batch
        if records != block.records:
            raise self._files[file].has_changed()

    def _columns(self, number: int) -> dict[str, Any]:
        """Return the Arrow arrays of block `number` by name."""
        table = self._cache.table(number, functools.partial(self._checked_decode, number))
        arrays = (column.chunk(0) if column.num_chunks == 1 else column for column in table.columns)
        return dict(zip(table.column_names, arrays, strict=True))

    def _cached_record(self, opened: dict[int, Any], block: int, place: int) -> Any:
        """Return the bytes or the text at `place` in a `block` that was decoded with `batches_of`."""
        if block not in opened:
            opened[block] = self._columns(block)["record"]
        return opened[block][place].as_py()

    def read_at(self, pass_num: int, index: int) -> Any:
        near = self._locate(pass_num, index)
        return self._record(near.opened, *near.at(index))

    def name_at(self, pass_num: int, index: int) -> str:
        """Return the file and the place of datapoint `index` of pass `pass_num`, for messages."""
        block, place = self._locate(pass_num, index).at(index)
        return f"{self._files[self._block(block)[0]].name}, {self._describe_place(block, place)}"

    def has_record(self, name: str) -> bool:
        return any(name.startswith(f"{file.name}, ") for file in self._files)

    def describe_order(self) -> dict[str, Any]:
        order = sorted(range(len(self._files)), key=lambda number: self._files[number].name)
        return {
            "content of the files": f"{self._length:,} records in {len(self._blocks):,} blocks",
            "order of the files": "by name" if order == sorted(order) else f"#{zlib.crc32(repr(order).encode()):08x}",
        }

    def _locate(self, pass_num: int, index: int) -> _Neighbours:
        last = self._neighbours
        if last and last.pass_num == pass_num and 0 <= index - last.first < len(last.blocks):
            return last
        is_same_pass = last is not None and last.pass_num == pass_num
        seed = seeding.derive(state_of(self).seed, "order", pass_num) if self.shuffle else None
        order = last.order if last and is_same_pass else BlockOrder(self._column("records"), self._column("size"), seed)
        window, *found = order.locate(index)
        opened = last.opened if last else {}
        if not (last and is_same_pass and last.window == window):
            opened = self._enter(order.blocks_in(window), opened)
        near = self._neighbours = _Neighbours(pass_num, order, window, *found, opened)  # type: ignore[call-arg,arg-type]
        if self._fetches_blocks_ahead():
            self._fetch_ahead(near)
        return near

    def _enter(self, blocks: list[int], opened: dict[int, Any]) -> dict[int, Any]:
        """Make room for the `blocks` of a new window, and return those among them that are `opened` already."""
        by_size = _KEPT_BYTES * len(blocks) // max(int(self._column("size")[blocks].sum()), 1)
        self._cache.trim(blocks, max(_KEPT_WINDOWS * (len(blocks) + 1), min(by_size, 4096)))
        return {block: opened[block] for block in blocks if block in opened}

    def _fetches_blocks_ahead(self) -> bool:
        return self._is_remote

    def _fetch_ahead(self, near: _Neighbours) -> None:
        """Have threads fetch this window's blocks, and near its end the next one's. The reader reports any failure."""
        span = near.order.indices_in(near.window)
        is_late = 2 * (near.first + len(near.blocks) - span.start) > len(span)
        for window in range(near.window, near.window + 1 + is_late):
            if (last := self._fetched_ahead) is None or last[0] != near.pass_num or last[1] < window:
                self._fetched_ahead, blocks = (near.pass_num, window), near.order.blocks_in(window)
                turn = os.getpid() * 7919 % max(len(blocks), 1)  # so that a machine's readers share the work
                for block in blocks[turn:] + blocks[:turn]:
                    decode = functools.partial(self._checked_decode, block)
                    self.worker_threads().submit(functools.partial(self._cache.fill, block, decode))


class SpanSource(FileSource):
    """A source whose records are spans of a file's bytes, so that a reader can take just its own."""

    _compressed: frozenset[int] = frozenset()  # the numbers of the files whose spans count bytes after decompression
    _expected = Transient[dict[tuple[int, int], bytes]]()

    def _span(self, block: int, place: int) -> tuple[int, int]:
        """Return where the record at `place` in `block` starts and stops."""
        raise NotImplementedError

    def _parse(self, content: bytes, file: int) -> Any:
        """Return the datapoint of a record in the file with the number `file`."""
        raise NotImplementedError

    def _decode(self, number: int) -> Iterator[Any]:
        file, block = self._block(number)
        spans = (self._span(number, place) for place in range(block.records))
        is_compressed = file in self._compressed
        with self._files[file].open((block.start, block.stop)) as stream:
            if is_compressed:
                yield from batches_of(_read_spans(decompressed(stream), spans))
            else:
                content = stream.read(block.stop - block.start)
                yield from batches_of(content[start - block.start : stop - block.start] for start, stop in spans)

    def _record(self, opened: dict[int, Any], block: int, place: int) -> Any:
        file = int(self._file_of_block[block])
        if not self._files[file].store and file not in self._compressed:
            return self._parse(self._files[file].read(*self._span(block, place)), file)
        if (content := (self._expected or {}).get((block, place))) is None:
            content = self._cached_record(opened, block, place)
        return self._parse(content, file)

    def _fetches_blocks_ahead(self) -> bool:
        return self._is_remote and self._expected is None

    def expect(self, wanted: Sequence[tuple[int, int]]) -> None:
        """Fetch large remote records side by side, as other machines would fetch the rest of their blocks again."""
        if not self._is_remote or self._compressed or self._column("size").sum() < _LEAST_FETCHED_ALONE * len(self):
            return
        self._expected, requests = {}, {}
        for pass_num, index in wanted:
            block, place = self._locate(pass_num, index).at(index)
            read = functools.partial(self._files[self._block(block)[0]].read, *self._span(block, place))
            requests[block, place] = self.worker_threads().submit(read)
        self._expected = {key: request.result() for key, request in requests.items()}


def _read_spans(stream: Any, spans: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Yield the `spans` of a `stream` that can only be read forwards."""
    at = 0
    for start, stop in spans:
        skip(stream, start - at)
        yield stream.read(stop - start)
        at = stop
