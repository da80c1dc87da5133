"""Checking paths, and writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import errno
import glob
import itertools
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PARTIAL_SUFFIX = ".partial"
_ASIDE_SUFFIX = ".being-replaced"
# A Path keeps only one of the two slashes. A single letter is a drive, and fsspec chains schemes with "::".
_URL = re.compile(r"\s*([a-z][\w+.-]+::)*[a-z][\w+.-]+:[/\\]", re.IGNORECASE)
_SCHEMES = {f"{name}:" for name in ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hdfs", "hf", "http", "https")}
# Azure and Oracle put the name of a container before the "@".
_USER = re.compile(r"\b(?!(?:abfss?|az|wasbs?|oci):)([a-z][\w+.-]+://)(?:[^\s/@:]*:(?!\d+/)\S*|[^\s/@]+)@", re.I)
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]*=[^\s'\"]*")


def redact(text: str) -> str:
    """Return `text` without the user names, passwords and signatures of the URLs in it."""
    return _QUERY.sub(r"\1?***", _USER.sub(r"\1***@", text)) if "://" in text else text


def users_in(url: str) -> list[str]:
    """Return what `redact` hides before each "@" in `url`."""
    return [match[0][len(match[1]) : -1] for match in _USER.finditer(url)]


def url_or_path(name: str | os.PathLike[str]) -> str:
    """Return a user's `name` as text. A URL gets back the slash that a Path has dropped, and `file:` becomes a path."""
    text = os.fspath(name)
    if not _URL.match(text):
        return text
    text = re.sub(r"(^|::)([\w+.-]+):[/\\]/?", lambda match: f"{match[1]}{match[2].lower()}://", text.strip())
    return re.sub(r"^(file|local)://(localhost)?/?", "/", text)


def is_url(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` is a URL of anything but a local file."""
    return bool(_URL.match(url_or_path(name)))


def local_path(name: str | os.PathLike[str]) -> Path:
    """Return the absolute path for a user's `name`. A URL is refused, as it would become a folder such as `s3:`."""
    path = Path(name := url_or_path(name)).expanduser().absolute()
    was_made_absolute = any(folder.name in _SCHEMES and not folder.exists() for folder in path.parents)
    if was_made_absolute or _URL.match(name):
        where = "only a local path works here" if _URL.match(name) else "it has been made an absolute path"
        raise ValueError(f"{redact(name)} is a URL, but {where}. Mount the storage, and give the path there.")
    return path


def partial_for(path: Path, mark: str = "") -> Path:
    """Return a hidden name beside `path`, with `mark` in it. The next run to lock the folder deletes such files."""
    return path.with_name(f".{path.name}{mark}{PARTIAL_SUFFIX}")


@contextlib.contextmanager
def replacing(
    path: Path, durable: bool = True, contended: bool = False, even_a_folder: bool = False
) -> Iterator[IO[bytes]]:
    """Yield an open file that atomically takes the place of `path` when the block ends without an error.

    With `durable`, it is synced to the disk first. Pass `contended` if other processes may write `path` too.
    """
    with replacing_by_name(path, durable, contended, even_a_folder) as partial, open(partial, "w+b") as file:
        yield file


@contextlib.contextmanager
def replacing_by_name(
    path: Path, durable: bool = True, contended: bool = False, even_a_folder: bool = False
) -> Iterator[Path]:
    """Do as `replacing` does, but yield a temporary path, for a writer that opens the file itself."""
    partial = partial_for(path, f".{secrets.token_hex(4)}" if contended else "")
    partial.unlink(missing_ok=True)  # left by a kill
    try:
        yield partial
        if durable:
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
        swap_in(partial, path) if even_a_folder else os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable, where the system can."""
    if sys.platform != "win32":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(folder)


def swap_in(new: Path, path: Path) -> None:
    """Durably rename `new` to `path`, where one of them is a folder.

    No rename can replace what is there, so that is moved aside first. After a kill, `tidy` brings it back.
    """
    aside = path.with_name(path.name + _ASIDE_SUFFIX)
    _settle(aside)
    try:
        if os.path.lexists(path):
            os.rename(path, aside)
        os.rename(new, path)
        sync_folder(path.parent)
    finally:
        _settle(aside)


def is_aside(name: str) -> bool:
    """Return whether `swap_in` has given a file or a folder this `name`, for a moment."""
    return name.endswith(_ASIDE_SUFFIX)


def _settle(aside: Path) -> None:
    """Delete what `swap_in` moved aside if its successor has arrived, or else move it back."""
    if os.path.lexists(aside):
        remove(aside) if os.path.lexists(path := aside.with_suffix("")) else os.rename(aside, path)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there. A folder is hidden first, so that a kill never shows half of it."""
    if path.is_dir() and not path.is_symlink():
        with contextlib.suppress(FileNotFoundError):
            # On NFS, a file that is still open keeps its folder until the next `tidy`.
            shutil.rmtree(path.rename(partial_for(path, f".{secrets.token_hex(4)}")), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def tidy(folder: Path) -> None:
    """Undo or finish the writes that a kill interrupted in `folder`, which nothing else may be writing to."""
    for aside in list(folder.glob(f"*{_ASIDE_SUFFIX}")):
        _settle(aside)
    for leftover in list(folder.glob(f".*{PARTIAL_SUFFIX}")):
        is_folder = leftover.is_dir() and not leftover.is_symlink()
        shutil.rmtree(leftover, ignore_errors=True) if is_folder else leftover.unlink()


def size_of(path: Path) -> int:
    """Return the bytes of a file, or of the files in a folder."""
    return sum(file.stat().st_size for file in path.iterdir()) if path.is_dir() else path.stat().st_size


def stamps() -> Iterator[str]:
    """Yield endings for a name, to be tried in turn: the date and time, and then those with a count."""
    yield (stamp := time.strftime(".%m%d-%H%M%S"))
    yield from (f"{stamp}-{count}" for count in itertools.count(2))


def stamped(path: Path) -> Path:
    """Return an unused name beside `path` that ends in the date and time."""
    candidates = (path.with_name(path.name + stamp) for stamp in stamps())
    return next(candidate for candidate in candidates if not candidate.exists())


def is_open_for_writing(path: Path) -> bool:
    """Return whether this process has the file `path` open for writing. Only Linux tells."""
    status = path.stat()
    for link in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and os.path.samestat(os.stat(link), status):
                return True
    return False


def is_still_at(file: IO[bytes], path: Path) -> bool:
    """Return whether `path` leads to the open `file`. A passing fault of the file system counts as a yes."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
