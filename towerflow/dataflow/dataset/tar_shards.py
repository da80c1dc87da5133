"""Tar files in WebDataset's layout: a sample's members are neighbours, and their names differ only in the suffix."""

import io
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from towerflow.dataflow.dataset.data_files import DECOMPRESSION_ERRORS, Paths, decompressed, describe_damage, skip
from towerflow.dataflow.dataset.file_index import BadData, Scan
from towerflow.dataflow.dataset.file_source import MAX_RECORD_BYTES, Folder, Options, SpanSource
from towerflow.utils import checks

_UNIT = tarfile.BLOCKSIZE
# The key, and all after the first dot of the last part.
_NAME = re.compile(r"((?:.*/)?[^./][^./]*)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__(/|$)")
_LONGEST_HEADER = 1 << 20


def _split(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """Return the key and the suffix of a member, or None for one that belongs to no sample."""
    match = None if member.isdir() or _METADATA.match(member.name) else _NAME.fullmatch(member.name)
    return (match[1], match[2].lower()) if match else None


class _Forwards:
    """Lets tarfile read the headers of a stream that cannot go back, and remembers the last that it read."""

    def __init__(self, stream: IO[bytes], can_seek: bool) -> None:
        self._stream, self._can_seek, self._at, self.last = stream, can_seek, 0, b""

    def tell(self) -> int:
        """Return the offset."""
        return self._at

    def seek(self, offset: int) -> None:
        """Go on to `offset`, or to the end if that comes first."""
        if self._can_seek:
            self._at = self._stream.seek(offset)
        self._at += skip(self._stream, offset - self._at)

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, which are never more than a header."""
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header claims to have {size:,} bytes")
        self.last = self._stream.read(size)
        self._at += len(self.last)
        return self.last


def _members(stream: _Forwards) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each member with the offset at which it ends. tarfile itself takes a cut or a bad header for the end."""
    archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        if member.size < 0:
            raise tarfile.ReadError("a member has a negative size")
        yield member, archive.offset
    if stream.last != bytes(_UNIT):
        raise tarfile.ReadError("a header is bad" if len(stream.last) == _UNIT else "it lacks the mark that ends a tar")
    while rest := stream.read(_LONGEST_HEADER):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("more follows the mark that ends a tar")


@dataclass
class _Sample:
    """The members with one key, while a file is scanned."""

    key: str
    start: int
    stop: int
    suffixes: set[str] = field(default_factory=set)
    fault: str | None = None


class TarShards(SpanSource):
    """Yields a dict for each sample of tar files in WebDataset's layout: its `"__key__"`, and the bytes by suffix.

    `paths` is a file, a folder, a glob, a URL, or a list of them. A shard that is cut short, or a sample that is larger
    than `max_record_bytes`, raises with its place. With `on_error="skip"` it is left out and logged instead. The files'
    indexes are kept in `index_dir`, and `storage_options` go to fsspec.
    """

    suffixes = ((".tar", ".tgz"),)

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
        self._compressed = frozenset(n for n, index in enumerate(indexes) if index.details.get("is_compressed"))
        # Where each sample starts and stops, in tar's units.
        self._spans = np.concatenate([np.array(index.details.get("spans", ()), np.uint32) for index in indexes])
        self._adopt(indexes)
        self._first_samples = np.cumsum(self._column("records")) - self._column("records")

    def _scan(self, scan: Scan) -> None:
        with scan.file.open() as stored:
            spans: list[int] = []
            is_compressed, sample = True, None
            try:
                stream = decompressed(stored)
                is_compressed = stream is not stored
                scan.details = {"is_compressed": is_compressed, "spans": spans}
                seen: dict[str, frozenset[str]] = {}
                for member, end in _members(_Forwards(stream, can_seek=not is_compressed)):
                    if parts := _split(member):
                        if sample and sample.key != parts[0]:
                            self._keep(scan, sample, seen)
                        if not sample or sample.key != parts[0]:
                            sample = _Sample(parts[0], member.offset, end)
                        self._extend(scan, sample, member, parts[1], end)
                    scan.reach(stored.tell())
                if sample:
                    self._keep(scan, sample, seen)
            except _Scattered as error:
                return scan.reject("", str(error))
            except BadData:
                raise
            except (tarfile.TarError, ValueError, *DECOMPRESSION_ERRORS) as error:
                where = f"at sample {checks.quote(sample.key)} (byte {sample.start:,})" if sample else "at its start"
                if is_compressed or not sample:  # what came before may be wrong too, as the checksum is at the end
                    return scan.reject("", describe_damage(error, where, "is cut short, damaged or not a tar file"))
                scan.reject(f"the part that begins {where}", f"is cut short or damaged: {error}. Replace the file.")
            if is_compressed:
                scan.make_one_block(scan.file.size)

    def _extend(self, scan: Scan, sample: _Sample, member: tarfile.TarInfo, suffix: str, end: int) -> None:
        sample.stop, fault = end, None
        if not member.isreg() or member.issparse():
            fault = f"has a {suffix} that is a link or a special file. Pack it with tar's -h and --hard-dereference."
        elif suffix in sample.suffixes or suffix == "__key__":
            fault = f"has two members that end in {suffix}. Give each sample a key of its own."
        elif member.offset_data + member.size - sample.start > self.max_record_bytes:
            fault = f"has over {self.max_record_bytes:,} bytes. Remove it, or raise max_record_bytes."
        if fault and not sample.fault:
            sample.fault = fault
            scan.reject(f"sample {checks.quote(sample.key)} (byte {sample.start:,})", fault)
        sample.suffixes.add(suffix)

    def _keep(self, scan: Scan, sample: _Sample, seen: dict[str, frozenset[str]]) -> None:
        if sample.key in seen and seen[sample.key].isdisjoint(sample.suffixes):
            raise _Scattered(
                f"has the members of sample {checks.quote(sample.key)} in several places, such as byte "
                f"{sample.start:,}. Pack it again with tar --sort=name."
            )
        seen[sample.key] = frozenset(sample.suffixes)
        if not sample.fault:
            spans = scan.details["spans"]
            is_near = bool(spans) and sample.start - spans[-1] * _UNIT < _LONGEST_HEADER
            scan.add(sample.start, sample.stop, len(spans) // 2, 1, sample.stop - sample.start, may_join=is_near)
            spans += sample.start // _UNIT, sample.stop // _UNIT

    def _span(self, block: int, place: int) -> tuple[int, int]:
        at = 2 * (int(self._first_samples[block]) + place)
        return int(self._spans[at]) * _UNIT, int(self._spans[at + 1]) * _UNIT

    def _parse(self, content: bytes, file: int) -> Any:
        sample: dict[str, Any] = {}
        try:
            archive = tarfile.TarFile(fileobj=io.BytesIO(content), encoding="utf-8")
            while member := archive.next():
                if parts := _split(member):
                    sample["__key__"] = parts[0]
                    sample[parts[1]] = content[member.offset_data : member.offset_data + member.size]
                if archive.offset == len(content):
                    return sample
        except tarfile.TarError:
            pass
        raise self._files[file].has_changed()

    def _describe_place(self, block: int, place: int) -> str:
        return f"sample {checks.quote(self._record({}, block, place)['__key__'])}"


class _Scattered(Exception):
    """The members of a sample are not neighbours, so none of the file's samples can be trusted to be whole."""
