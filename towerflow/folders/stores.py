"""The storage behind a URL: an fsspec file system whose requests are retried, and whose errors hold no credentials."""

import contextlib
import datetime
import logging
import os
import posixpath
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from towerflow.errors import CheckpointError, StoreError
from towerflow.folders import files
from towerflow.folders.files import redact

T = TypeVar("T")

TIMEOUT_VARIABLE = "TOWERFLOW_STORE_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 600.0
_FIRST_CONTACT_SECONDS = 10.0  # a store that has never answered is more likely misspelt than busy
_LONGEST_PAUSE_SECONDS = 10.0
# What file systems call the detail that changes whenever a file does, the most trustworthy first.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified", "modify", "created")
_OBJECT_STORES = {"s3", "gs", "az", "abfs", "oss", "oci", "hf", "memory"}
_SECRET_NAME = re.compile("secret|token|passw|key|credential|connection_string|authorization", re.IGNORECASE)

log = logging.getLogger("towerflow")


def cache_folder() -> Path:
    """Return the local folder for what towerflow can make or fetch again."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return files.local_path(os.environ.get("TOWERFLOW_CACHE") or Path(home, "towerflow"))


def timeout_seconds() -> float:
    """Return for how long a store may stay away."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}.")
    return float(text)


def version_of(info: Mapping[str, Any]) -> str | None:
    """Return what tells the content of a file from its earlier ones, given fsspec's `info`, if the store says."""
    value = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), None)
    return None if value is None else str(value.timestamp() if isinstance(value, datetime.datetime) else value)


def _secrets_in(options: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            found += _secrets_in(value)
        elif isinstance(value, str) and len(value) >= 8 and _SECRET_NAME.search(str(name)):
            found.append(value)
    return found


def _is_missing(error: Exception) -> bool:
    """fsspec's HTTP client also calls a file missing when it cannot reach the server."""
    cause = error.__cause__
    is_outage = getattr(cause, "status", 0) >= 500 or (isinstance(cause, OSError) and type(cause) is not type(error))
    return isinstance(error, (FileNotFoundError, NotADirectoryError)) and not is_outage


class Store:
    """The file system `fs` of a `url`, and the `path` that the URL names in it. `options` go to the file system."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        import fsspec

        self.name, self._has_answered, self._pid = redact(url), False, os.getpid()
        self._user = [part for user in files.users_in(url) for part in user.split(":", 1) if len(part) > 3]
        try:
            self._fs, self.path = fsspec.core.url_to_fs(url, **(options or {}))
        except (ImportError, ValueError) as error:
            kind = ImportError if isinstance(error, ImportError) else ValueError
            raise kind(f"{self.name} cannot be opened: {redact(str(error))}.") from None
        except Exception as error:  # some connect at once
            raise StoreError(f"{self.name} cannot be opened ({redact(repr(error))}). Check the address.") from None
        self.protocols = {self.fs.protocol} if isinstance(self.fs.protocol, str) else set(self.fs.protocol)
        if self.is_object_store and self.path:  # as on a disk, "a//b" and "a/./b" are "a/b"
            self.path = posixpath.normpath(self.path)

    @property
    def fs(self) -> Any:
        """The file system. A forked process makes its own, as it cannot use its parent's connections."""
        if self._pid != os.getpid():
            self._fs, self._pid = type(self._fs)(*self._fs.storage_args, **self._fs.storage_options), os.getpid()
        return self._fs

    @property
    def is_object_store(self) -> bool:
        """Whether a file appears whole or not at all, and folders are only parts of names."""
        return bool(self.protocols & _OBJECT_STORES)

    def join(self, name: str) -> str:
        """Return the path of `name` in the folder at `path`."""
        return posixpath.join(self.path, name)

    def name_of(self, path: str) -> str:
        """Return the URL of `path`, for messages."""
        return redact(self.fs.unstrip_protocol(path))

    def describe(self, error: BaseException) -> str:
        """Return the kind and the text of the file system's `error`, without any credential."""
        text = f"{type(error).__name__}: {error}"
        for secret in (*self._user, *_secrets_in({**os.environ, "": self.fs.storage_options})):
            text = text.replace(secret, "***")
        return redact(text)

    def call(self, request: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Return what `request` does, after trying it for as long as need be. Only a missing file fails at once."""
        first_failure, pause = 0.0, 0.2
        while True:
            try:
                result = request(*arguments, **keywords)
            except CheckpointError:  # the lease is lost
                raise
            except Exception as error:
                if _is_missing(error):
                    self._has_answered, cause = True, self.describe(error)
                    break
                first_failure = first_failure or time.monotonic()
                cause = self._judge(error, time.monotonic() - first_failure)
            else:
                self._has_answered = True
                return result
            if pause == 0.4:
                log.warning("A request to %s has failed twice, and is tried again. %s", self.name, cause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise FileNotFoundError(f"{self.name} lacks a file ({cause}).")  # out here, no traceback shows the original

    def _judge(self, error: Exception, waited: float) -> str:
        """Return the cause of a failed request that is worth another try, or else raise."""
        cause = self.describe(error)
        if isinstance(error, NotImplementedError):
            raise StoreError(f"{self.name} is on a file system that cannot do this ({cause}). Use another.") from None
        is_refused = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
        if not self._has_answered and (is_refused or waited >= min(_FIRST_CONTACT_SECONDS, timeout_seconds())):
            raise StoreError(f"{self.name} cannot be used ({cause}). Check the address and the credentials.") from None
        if waited >= timeout_seconds():
            raise self.gave_up(cause) from None
        return cause

    def gave_up(self, cause: str) -> StoreError:
        """Return the error for a store that has failed for too long."""
        return StoreError(
            f"Requests to {self.name} have failed for {timeout_seconds():g} seconds ({cause}). "
            f"Run again when it is back, or set {TIMEOUT_VARIABLE} to wait longer."
        )

    def info(self, path: str) -> dict[str, Any]:
        """Return what the store now says of `path`."""
        self.fs.invalidate_cache(path)
        return self.call(self.fs.info, path)

    def files_under(self, path: str, depth: int | None = None) -> dict[str, dict[str, Any]]:
        """Return the `info` of each file that is now in the folder `path` or below it, by its name from there."""
        self.fs.invalidate_cache()
        prefix = path.rstrip("/") + "/" if path else ""
        # A walk would take a folder that it fails to list for an empty one.
        keywords = {"on_error": "raise"} if self._walks() and self.call(self.fs.isdir, path) else {}
        try:
            found = self.call(self.fs.find, path, maxdepth=depth, detail=True, **keywords)
        except FileNotFoundError:
            return {}
        is_file = {name: info["type"] != "directory" and not name.endswith("/") for name, info in found.items()}
        return {name[len(prefix) :]: found[name] for name in sorted(found) if name.startswith(prefix) and is_file[name]}

    def make_folder(self, path: str) -> None:
        """Make the folder `path` where folders exist. In an object store, that would make a bucket."""
        if not self.is_object_store:
            self.fs.makedirs(path, exist_ok=True)

    def put(self, file: Path, path: str, guard: Callable[[], None], on_progress: Callable[[], None]) -> dict[str, Any]:
        """Try once to make `path` a whole copy of `file`, and return its `info`. `guard` may veto that."""
        import fsspec

        folder, name = posixpath.split(path)
        first = path if self.is_object_store else posixpath.join(folder, f".{name}{files.PARTIAL_SUFFIX}")
        guard()
        self.make_folder(folder)
        self.fs.put_file(str(file), first, callback=fsspec.Callback(hooks={"": lambda *_, **__: on_progress()}))
        self.fs.invalidate_cache(first)
        info = self.fs.info(first)
        if (size := info.get("size")) != file.stat().st_size:
            raise OSError(f"only {size:,} of the {file.stat().st_size:,} bytes of {name} have arrived")
        if first != path:
            guard()
            self.fs.mv(first, path)
            info = self.fs.info(path)
        on_progress()
        return info

    def check_is_there(self) -> None:
        """Raise unless the store keeps a file, as a gateway with nothing behind it says that every file is missing."""
        probe = self.join(f".probe{files.PARTIAL_SUFFIX}")
        self.call(self.make_folder, self.path)
        self.call(self.fs.pipe_file, probe, b"probe")
        self.info(probe)
        self.call(self.delete, probe, False)

    def copy(self, source: str, target: str) -> None:
        """Try once to copy a file within the store."""
        self.make_folder(posixpath.dirname(target))
        self.fs.cp_file(source, target)

    def delete(self, path: str, with_empty_folder: bool) -> None:
        """Try once to delete the file `path` if it is there, and perhaps the folder that it leaves empty."""
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(path)
        if with_empty_folder and not self.is_object_store:
            with contextlib.suppress(OSError):
                self.fs.rmdir(posixpath.dirname(path))

    def _walks(self) -> bool:
        import fsspec

        return getattr(self.fs.find, "__func__", None) is fsspec.AbstractFileSystem.find
