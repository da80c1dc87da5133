"""Finding the files of a dataset, on a disk or behind URLs, and reading ranges of their bytes."""

import contextlib
import fnmatch
import glob
import gzip
import io
import lzma
import os
import pickle
import re
import socket
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from towerflow.folders import files, stores
from towerflow.folders.stores import Store
from towerflow.utils import checks, logger, notices

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

DECOMPRESSION_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK\x03\x04",
}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|lz4|xz)$")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}")
_READ_BYTES = 8 << 20  # at a time, when a whole file is read


def pyarrow(part: str = "") -> Any:
    """Return the module pyarrow, or its `part`."""
    return checks.import_extra(f"pyarrow.{part}" if part else "pyarrow", "pyarrow")


@dataclass
class DataFile:
    """A file as it was when the dataset was opened. A local one has no `store`.

    `below` is its path from the folder that the user named.
    """

    store: Store | None
    path: str
    size: int
    version: str | None
    below: str = ""
    host: str = field(default_factory=socket.gethostname)

    def __getstate__(self) -> dict[str, Any]:
        if self.store and "memory" in self.store.protocols:
            raise pickle.PicklingError(f"{self.name} is in the memory of this process")
        return vars(self)

    @property
    def name(self) -> str:
        """Its path or URL, for messages."""
        return self.store.name_of(self.path) if self.store else self.path

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop`, which lie within the file."""
        if self.store:
            content = self.store.call(self.store.fs.cat_file, self.path, start=start, end=stop)
        else:
            with open(self.path, "rb") as file:
                self._compare_local(os.fstat(file.fileno()))
                file.seek(start)
                content = file.read(stop - start)
        if len(content) == stop - start:
            return content
        if len(content) != self.size:
            raise self.has_changed()
        notices.warn_once("A server sends whole files when it is asked for a part, which is slow. Copy them to a disk.")
        return content[start:stop]

    def has_changed(self) -> RuntimeError:
        """Return the error for a file that is no longer what was indexed."""
        return RuntimeError(f"{self.name} has changed since the dataset was opened. Run again, which indexes it anew.")

    def _compare_local(self, status: os.stat_result) -> None:
        # Another machine may have a copy of its own.
        is_rewritten = not str(self.version).startswith(f"{status.st_mtime_ns} ") and socket.gethostname() == self.host
        if status.st_size != self.size or is_rewritten:
            raise self.has_changed()

    def check_unchanged(self) -> None:
        """Raise if the file is no longer what it was."""
        if self.store:
            info = self.store.info(self.path)
            if info["size"] != self.size or (self.version and stores.version_of(info) not in (self.version, None)):
                raise self.has_changed()

    @contextlib.contextmanager
    def open(self, span: tuple[int, int] | None = None, buffered: bool = True) -> Iterator[IO[bytes]]:
        """Provide the file, or a `span` of it. A failure to read is raised at the end, even if a parser hid it."""
        raw = _Ranges(self, *(span or (0, self.size)))
        try:
            yield io.BufferedReader(raw, min(max(raw.size, 16), _READ_BYTES)) if buffered else raw  # type: ignore[misc]
        except Exception:
            if raw.failure is None:
                self.check_unchanged()
                raise
        if raw.failure is not None:
            raise raw.failure
        self.check_unchanged()


class _Ranges(io.RawIOBase):
    """A span of a DataFile as a file object. `failure` tells a fault of the storage from one in the content."""

    def __init__(self, file: DataFile, start: int, stop: int) -> None:
        self._file, self._start, self.size, self._at = file, start, stop - start, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, stop = self._at, self.size if size < 0 else min(self._at + size, self.size)
        if start >= stop:
            return b""
        try:
            content = self._file.read(self._start + start, self._start + stop)
        except Exception as error:
            self.failure = error
            raise
        self._at = stop
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def codec_of(head: bytes) -> str | None:
    """Return what a file that begins with `head` is compressed with."""
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def describe_damage(error: Exception, where: str, guess: str = "is cut short or damaged") -> str:
    """Return the reason to reject a file whose reading has failed `where` with `error`."""
    if "too much memory" in str(error):
        return "was compressed with zstd --long, which pyarrow cannot read. Compress it again without that."
    if isinstance(error, io.UnsupportedOperation):
        return "is a zip archive. Unpack it, or compress it with gzip or zstd."
    return f"{guess} {where} ({error}). Replace it."


def decompressed(stream: Any) -> IO[bytes]:
    """Return the content of a buffered `stream`, which is the stream itself unless it is compressed."""
    if (codec := codec_of(stream.peek(10)[:10])) == "zip":
        raise io.UnsupportedOperation("a zip archive cannot be read as a stream")
    if codec in ("gzip", "xz"):  # pyarrow lacks xz, and fails at the zeros with which BSD's tar pads gzip
        return io.BufferedReader({"gzip": gzip, "xz": lzma}[codec].open(stream), 1 << 18)
    return io.BufferedReader(pyarrow().CompressedInputStream(stream, codec), 1 << 18) if codec else stream


def skip(stream: IO[bytes], count: int) -> int:
    """Read past `count` bytes of a `stream` that cannot seek, and return how many of them it had."""
    passed = 0
    while passed < count and (more := len(stream.read(min(count - passed, 1 << 20)))):
        passed += more
    return passed


def find_files(paths: Paths, suffixes: Sequence[Sequence[str]], options: Mapping[str, Any] | None) -> list[DataFile]:
    """Return the files that `paths` names, in the order of the list and then by name.

    A folder gives those that end in one of the first group of `suffixes` that it has. `options` go to fsspec.
    """
    listed: Any = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    if not isinstance(listed, (list, tuple)):  # such as Path.glob's, whose order differs between machines
        listed = sorted(listed) if hasattr(listed, "__iter__") and not isinstance(listed, Mapping) else []
    if not listed or not all(isinstance(path, (str, os.PathLike)) and os.fspath(path) for path in listed):
        raise ValueError(f"Give a file, a folder, a glob, a URL or a list of them, not {checks.quote(paths, 60)}.")
    names = [name for path in listed for name in _expand_braces(files.url_or_path(path))]
    if options and not any(map(files.is_url, names)):
        raise ValueError("storage_options are for URLs, and these paths are local. Leave them out.")
    return [file for name in names for file in _without_twins(_Search(name, suffixes, options).files())]


def _without_twins(found: list[DataFile]) -> list[DataFile]:
    """Return the files of one folder or glob, or raise if one is there both compressed and not."""
    first: dict[str, DataFile] = {}
    for file in found:
        if (twin := first.setdefault(_COMPRESSED_SUFFIX.sub("", file.path), file)) is not file:
            raise ValueError(
                f"Both {twin.name} and {file.name} are there, which would give their records twice. "
                "Remove one, or give a glob that matches only one."
            )
    return found


def _expand_braces(name: str) -> list[str]:
    """Return the names that WebDataset's `shard-{000..127}.tar` stands for."""
    if not (match := _BRACES.search(name)) or os.path.exists(name):
        return [name]
    if int(match[1]) > int(match[2]):
        raise ValueError(f"The range {match[0]} in {files.redact(name)} is empty. Put the smaller number first.")
    numbers = (f"{number:0{len(match[1])}d}" for number in range(int(match[1]), int(match[2]) + 1))
    return [each for number in numbers for each in _expand_braces(name[: match.start()] + number + name[match.end() :])]


def _is_hidden(below: str) -> bool:
    """Spark and pyarrow keep their own files, and unfinished ones, under names that begin with an underscore."""
    return any(part.startswith((".", "_")) and "=" not in part for part in below.split("/"))


class _Search:
    """Finds the files of one path, glob or URL."""

    def __init__(self, name: str, suffixes: Sequence[Sequence[str]], options: Mapping[str, Any] | None) -> None:
        self._store = Store(name, options) if files.is_url(name) else None
        self._path = self._store.path if self._store else files.local_path(name).as_posix()
        # The name of the working directory is no part of a glob.
        self._pattern = self._path if self._store else Path(name).expanduser().as_posix()
        self._name, self._suffixes = files.redact(name), suffixes

    def files(self) -> list[DataFile]:
        """Return the files, or raise if there are none."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not (self._store and "*" in self._path):
                return self._at(self._path, self._store.info(self._path) if self._store else None, "")
        varying = self._pattern[len(re.split(r"[^/]*[*?\[]", self._pattern)[0]) :]
        root = self._path.removesuffix(varying)
        every = self._matches()
        matches = {path: info for path, info in every.items() if self._is_meant(path[len(root) :], varying)}
        self._tell_others(path[len(root) :] for path in every.keys() - matches.keys())
        found = {
            file.path: file
            for path, info in matches.items()
            if "**" not in self._path or not self._is_folder(path, info)
            for file in self._at(path, info, path[len(root) :])
        }
        if not found:
            raise FileNotFoundError(f"No file matches {self._name}. Check the path.")
        return [found[path] for path in sorted(found)]

    def _tell_others(self, names: Iterable[str]) -> None:
        if others := sorted(names):
            logger.info("Not part of the dataset in %s: %s.", self._name, checks.abridge(others))

    def _is_meant(self, below: str, pattern: str) -> bool:
        """Return whether each hidden name in a match is one that the `pattern` asks for, or has the format's ending."""
        asked = [part for part in pattern.split("/") if _is_hidden(part)]
        endings = [f"_*{suffix}*" for group in self._suffixes for suffix in group if not suffix.endswith(".json")]
        hidden = filter(_is_hidden, below.split("/"))
        return all(any(fnmatch.fnmatchcase(name, each) for each in asked + endings) for name in hidden)

    def _matches(self) -> dict[str, Any]:
        if not glob.has_magic(self._pattern):
            return {}
        if self._store:
            self._store.fs.invalidate_cache()
            return self._store.call(self._store.fs.glob, self._path, detail=True)
        return dict.fromkeys(Path(path).absolute().as_posix() for path in glob.glob(self._pattern, recursive=True))

    def _is_folder(self, path: str, info: Any) -> bool:
        return info["type"] == "directory" if self._store else os.path.isdir(path)

    def _at(self, path: str, info: Any, below: str) -> list[DataFile]:
        if not self._is_folder(path, info):
            return [self._file(path, info, below)]
        inside = {name: info for name, info in self._list(path).items() if "/." not in f"/{name}"}
        plain = {name: (name.lower(), _COMPRESSED_SUFFIX.sub("", name.lower())) for name in inside}
        for group in self._suffixes:
            having = (name for name in inside if any(form.endswith(tuple(group)) for form in plain[name]))
            if wanted := [name for name in having if not _is_hidden(name)]:
                self._tell_others(inside.keys() - set(wanted))
                prefix = f"{below}/" if below else ""
                return [self._file(f"{path.rstrip('/')}/{name}", inside[name], prefix + name) for name in wanted]
        if below:
            return []
        raise ValueError(
            f"{self._name} has no file that ends in {self._suffixes[0][0]}. "
            "For files with other names, give a glob such as 'folder/*'."
        )

    def _list(self, folder: str) -> dict[str, Any]:
        if self._store:
            return self._store.files_under(folder)
        walk = os.walk(folder, onerror=_raise, followlinks=True)
        names = (os.path.relpath(os.path.join(root, name), folder) for root, _, names in walk for name in names)
        return dict.fromkeys(sorted(name.replace(os.sep, "/") for name in names))

    def _file(self, path: str, info: Any, below: str) -> DataFile:
        if not self._store:
            status = os.stat(path)
            # Copying a file over another may keep the time of its last change, but not that of its inode.
            return DataFile(None, path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}", below)
        if info.get("size") is None and (info := self._store.info(path)).get("size") is None:
            raise ValueError(f"The server does not say how large {self._store.name_of(path)} is. Copy it to a disk.")
        return DataFile(self._store, path, info["size"], stores.version_of(info), below)


def _raise(error: OSError) -> None:
    raise error
