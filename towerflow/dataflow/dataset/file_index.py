"""The index of a data file, which says where its records are and which are bad. It is built once, and kept."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from towerflow.dataflow.dataset.data_files import DataFile
from towerflow.dataflow.pools import Threads, map_in_threads
from towerflow.folders import files, stores
from towerflow.processes import process
from towerflow.utils import notices, torchrun_env

BLOCK_BYTES = 1 << 20  # It decides the order of the records, and so can never change.
_FORMAT_VERSION = 1
_REMOTE_THREADS = 8
_CLOCK_TICK_SECONDS = 0.02  # two writes that are closer than this may give a file the same time


class Block(NamedTuple):
    """Consecutive records of a file, which are fetched together."""

    start: int  # in bytes or, for Parquet, in row groups
    stop: int
    first: int  # the number of its first line or row in the file
    records: int
    size: int  # in bytes, without compression


class BadData(ValueError):
    """A file or a record cannot be used. The message names the file, the place and the fix."""


@dataclasses.dataclass
class FileIndex:
    """What a scan has found in one file."""

    blocks: list[Block] = dataclasses.field(default_factory=list)
    problems: dict[str, str] = dataclasses.field(default_factory=dict)  # by place, or under "" for the whole file
    left_out: list[int] = dataclasses.field(default_factory=list)  # the bad lines or rows within the blocks
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # whatever else the format needs

    def add(self, start: int, stop: int, first: int, records: int, size: int, may_join: bool = True) -> None:
        """Put more records into the last block or, once that is full, into a new one."""
        if may_join and self.blocks and (last := self.blocks[-1]).size < BLOCK_BYTES:
            self.blocks[-1] = Block(last.start, stop, last.first, last.records + records, last.size + size)
        else:
            self.blocks.append(Block(start, stop, first, records, size))

    def make_one_block(self, file_size: int) -> None:
        """Join all blocks, for a compressed file, which can only be read from its start."""
        records, size = sum(block.records for block in self.blocks), sum(block.size for block in self.blocks)
        self.blocks = [Block(0, file_size, 0, records, size)] if records else []


def describe_problem(file: DataFile, place: str, reason: str) -> tuple[str, str]:
    """Return the name of a `place` in `file`, and the sentence about it. `reason` continues that name."""
    name = f"{file.name}, {place}" if place else file.name
    return name, f"{name}{',' if place else ''} {reason}"


def refusal(file: DataFile, place: str, reason: str) -> BadData:
    """Return the error for a problem that was not to be skipped."""
    return BadData(f'{describe_problem(file, place, reason)[1]} To leave it out, pass on_error="skip".')


class Scan(FileIndex):
    """An index that is being built. Unless it `skips`, its first problem raises."""

    def __init__(self, file: DataFile, skips: bool, advance: Callable[[int], object]) -> None:
        super().__init__()
        self.file, self.skips, self._advance, self._reached = file, skips, advance, 0

    def reach(self, offset: int) -> None:
        """Move the progress bar to this byte of the file."""
        if offset > self._reached:
            self._advance(offset - self._reached)
            self._reached = offset
            process.note_progress()

    def reject(self, place: str, reason: str) -> None:
        """Record a problem, or raise it. With no `place`, the whole file is left out."""
        if not self.skips:
            raise refusal(self.file, place, reason) from None
        if not place:
            self.blocks, self.problems, self.left_out, self.details = [], {}, [], {}
        self.problems[place] = reason


class IndexCache:
    """Keeps indexes as JSON files in a `folder` or under a URL. Only those with the same `settings` are used again."""

    def __init__(self, folder: str | os.PathLike[str] | None, settings: Sequence[Any], options: Any) -> None:
        name = files.url_or_path(folder or stores.cache_folder() / "indexes")
        self._store = stores.Store(name, options) if files.is_url(name) else None
        self._folder = self._store.path if self._store else str(files.local_path(name))
        self._settings = [_FORMAT_VERSION, *settings]

    def _path(self, file: DataFile) -> str:
        key = json.dumps([self._settings, file.name, file.path])
        return f"{self._folder}/{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def load(self, file: DataFile) -> FileIndex | None:
        """Return the index of `file` as it is now, if there is one."""
        store, path = self._store, self._path(file)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError, LookupError):
            saved = json.loads(store.call(store.fs.cat_file, path) if store else Path(path).read_bytes())
            if file.version and saved["file"] == [file.size, file.version]:
                blocks = [Block(*block) for block in saved["blocks"]]
                return FileIndex(blocks, saved["problems"], saved["left_out"], saved["details"])
        return None

    def save(self, file: DataFile, index: FileIndex) -> None:
        """Keep the `index` of `file`, or warn that it cannot be kept."""
        content = json.dumps({"file": [file.size, file.version], **dataclasses.asdict(index)}).encode()
        try:
            if store := self._store:
                store.make_folder(self._folder)
                store.fs.pipe_file(self._path(file), content)
                return
            os.makedirs(self._folder, exist_ok=True)
            with files.replacing(Path(self._path(file)), durable=False, contended=True) as opened:
                opened.write(content)
        except Exception as error:
            cause = self._store.describe(error) if self._store else getattr(error, "strerror", error)
            notices.warn_once(
                f"Indexes cannot be kept in {self._store.name if self._store else self._folder} ({cause}), so each "
                "run builds them again. Give the dataset an index_dir that can be written."
            )


def index_files(
    listed: Sequence[DataFile], fill: Callable[[Scan], None], cache: IndexCache, skips: bool
) -> list[FileIndex]:
    """Return the index of each of the `listed` files. One that `cache` lacks is built by `fill`, and kept."""
    total = sum(file.size for file in listed)
    # The processes of a torchrun all get here at once. Each starts elsewhere, and finds the others' work in the cache.
    rank, world = torchrun_env.torchrun_rank() or 0, int(os.environ.get("WORLD_SIZE") or 1)
    first = rank * len(listed) // max(world, rank + 1)
    with tqdm(desc="Indexing", total=total, unit="B", unit_scale=True, delay=1, disable=rank > 0) as bar:
        index_one = functools.partial(_index_file, fill, cache, skips, bar.update)
        rotated = [*listed[first:], *listed[:first]]
        if listed[0].store:
            with contextlib.closing(Threads(_REMOTE_THREADS)) as threads:
                indexes = list(map_in_threads(index_one, threads, 4 * _REMOTE_THREADS, rotated))
        else:
            indexes = list(map(index_one, rotated))
    return [*indexes[len(listed) - first :], *indexes[: len(listed) - first]]


def _index_file(
    fill: Callable[[Scan], None], cache: IndexCache, skips: bool, advance: Callable[[int], object], file: DataFile
) -> FileIndex:
    scan = Scan(file, skips, advance)
    if (index := cache.load(file)) is None:
        if not file.store and abs(time.time() - os.stat(file.path).st_ctime) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)
        fill(scan)
        cache.save(file, index := FileIndex(scan.blocks, scan.problems, scan.left_out, scan.details))
    for place, reason in () if skips else index.problems.items():
        raise refusal(file, place, reason)
    scan.reach(file.size)
    return index
