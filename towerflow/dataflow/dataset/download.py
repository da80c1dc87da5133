"""Downloading and unpacking a dataset's files. Each appears under its name only once it is complete and checked."""

import gzip
import hashlib
import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from towerflow.folders import files
from towerflow.utils import logger

_TIMEOUT_SECONDS = 30


def download(url: str, path: Path, md5: str | None = None, size: int | None = None) -> Path:
    """Fetch `url` to `path` unless that exists, check its `md5` and its `size` if given, and return `path`."""
    if path.exists():
        return path
    # Here, or every data process would pay for them as it starts.
    import http.client
    import urllib.request

    from tqdm import tqdm

    logger.info("Downloading %s to %s.", url, path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply,
            files.replacing(path, contended=True) as file,
        ):
            digest = hashlib.md5(usedforsecurity=False)
            with tqdm(desc=path.name, total=reply.length, unit="B", unit_scale=True, mininterval=1) as bar:
                while chunk := reply.read(1 << 16):
                    digest.update(chunk)
                    bar.update(file.write(chunk))
            if md5 not in (None, digest.hexdigest()) or size not in (None, file.tell()):
                raise OSError(f"the {file.tell()} bytes that came have the wrong checksum or size")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"Could not download {url}: {error}. Try again, or fetch it on another machine and put it at {path}."
        ) from error
    return path


def unpack(archive: Path, names: Collection[str], folder: Path) -> None:
    """Write the files called `names` into `folder`, wherever they are in the tar `archive`. Nothing else is written."""
    try:
        with tarfile.open(archive) as tar:
            found = {PurePosixPath(member.name).name: member for member in tar if member.isfile()}
            while tar.fileobj and tar.fileobj.read(1 << 20):  # gzip checks its CRC at the very end
                pass
            if missing := sorted({*names} - found.keys()):
                raise tarfile.TarError(f"it has no {missing[0]}")
            folder.mkdir(parents=True, exist_ok=True)
            for name in sorted(names, key=lambda name: found[name].offset):
                with files.replacing(folder / name, contended=True) as file:
                    file.write(tar.extractfile(found[name]).read())  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(archive, error) from error


def damaged(path: Path, cause: object) -> ValueError:
    """Return the error that tells the user that the file `path` is damaged, and the `cause`."""
    return ValueError(f"{path} is damaged or is another file ({cause}). Delete it, and it is fetched again.")
