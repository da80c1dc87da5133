"""Log and checkpoint folders behind URLs: this process's mirrors of them, and holding them for a run."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from towerflow.folders import files, last_upload, locks, stores
from towerflow.folders.lease import Lease
from towerflow.folders.mirror import Mirror, is_placeholder
from towerflow.folders.stores import Store, log
from towerflow.folders.uploader import Uploader

Name = str | os.PathLike[str]

_mirrors: dict[Path, Mirror] = {}
_urls: dict[Path, str] = {}
_uploaders: dict[Path, Uploader] = {}
stand_in: Callable[[Name], Path] | None = None  # in a replay, this gives the folders that are written to instead


def register(mirror: Mirror) -> None:
    """Make a `mirror` known, so that its placeholders can be downloaded."""
    _mirrors[mirror.folder] = mirror


def mirror_of(path: Path) -> Mirror | None:
    """Return the mirror that the local `path` lies in, if there is one."""
    return (
        next((_mirrors[folder] for folder in (path, *path.parents) if folder in _mirrors), None) if _mirrors else None
    )


def url_of(folder: Path | None) -> str | None:
    """Return the URL, with any credentials in it, that `folder_for` has given `folder` for."""
    return _urls.get(folder) if folder else None


def _within(url: str, folder: Path | None) -> Path | None:
    """Return the place of `url` in the mirror `folder`, if it has one."""
    outer = url_of(folder)
    if folder is None or outer is None or not f"{url}/".startswith(f"{outer}/"):
        return None
    return folder / url[len(outer) + 1 :]


def place_in(log_folder: Path | None, name: Name) -> Path | None:
    """Return the local path of the URL `name`, if that lies within the one that `log_folder` mirrors."""
    return _within(files.url_or_path(name).rstrip("/"), log_folder)


def folder_for(name: Name, log_folder: Path | None = None) -> Path:
    """Return the local folder for a path or a URL, without touching either. The `log_folder` may contain it."""
    if stand_in:
        return stand_in(name)
    if not files.is_url(name):
        return files.local_path(name)
    url = files.url_or_path(name).rstrip("/")
    if inner := _within(url, log_folder):
        return inner
    shown = files.redact(url).partition("?")[0]
    last = re.sub(r"[^\w.:-]", "_", shown.rpartition("/")[2])[:100].lstrip(".") or "run"
    store = Store(url)
    key = shown + (store.path.partition("?")[2] if store.is_object_store else "")  # there, it is no signature
    folder = stores.cache_folder().resolve() / "runs" / hashlib.sha256(key.encode()).hexdigest()[:16] / last
    if _urls.get(folder) != url:
        register(Mirror(store, folder))
        _urls[folder] = url
    return folder


def _pull(mirror: Mirror) -> None:
    mirror.note_last_writer(Lease(mirror.store, mirror.name).last_mirror())
    mirror.pull()


def refresh(folder: Path) -> None:
    """Bring the local `folder` up to date if it is a mirror. No run may be using it."""
    if mirror := mirror_of(folder):
        mirror.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(locks.FolderLock(mirror.folder)):
            _pull(mirror)


def open_log_folder(url: str, action: str | None) -> Path:
    """Return the mirror for a log folder's `url`, up to date. The actions "n" and "b" are carried out in the store."""
    store = _mirrors[folder := folder_for(url)].store
    if action != "n":
        Lease(store, "").wait_until_free()
    if action in ("n", "b") and _mirrors[folder].has_unsent():  # they belong to the earlier run
        sync([folder])
    if action in ("n", "b") and (names := [name for name in store.files_under(store.path) if name[0] != "."]):
        suffix = next(stamp for stamp in files.stamps() if not store.files_under(store.path + stamp))
        if action == "n":
            return open_log_folder(url.rstrip("/") + suffix, None)
        for name in names:  # all are copied before any is deleted
            store.call(store.copy, store.join(name), f"{store.path}{suffix}/{name}")
        for name in names:
            store.call(store.delete, store.join(name), "/" in name)
    refresh(folder)
    _sync_at_exit(folder)
    return folder


@contextlib.contextmanager
def holding(folders: Iterable[Path]) -> Iterator[list[Uploader]]:
    """Hold the leases of those locked `folders` that are mirrors, and upload to them during the block and after it."""
    mirrors = list(dict.fromkeys(mirror for mirror in map(mirror_of, folders) if mirror))
    with contextlib.ExitStack() as stack:
        for mirror in mirrors:
            inner = (_within(_urls[other.folder], mirror.folder) for other in mirrors if other is not mirror)
            mirror.excluded = [path.relative_to(mirror.folder).as_posix() for path in inner if path]
        yield [stack.enter_context(_holding(mirror)) for mirror in mirrors]


@contextlib.contextmanager
def _holding(mirror: Mirror) -> Iterator[Uploader]:
    last_upload.cancel(mirror)  # until this has ended well
    lease = Lease(mirror.store, mirror.name)
    lease.wait_until_free()
    _pull(mirror)
    lease.wait_until_free()  # again, as that may have taken long
    (lease := Lease(mirror.store, mirror.name)).take()  # a new one, as pulling may have changed the name
    uploader = _uploaders[mirror.folder] = Uploader(mirror, lease)
    try:
        try:
            yield uploader
        except (Exception, SystemExit):
            if not uploader.failure():
                try:
                    uploader.finish()
                    _sync_at_exit(mirror.folder)
                except Exception as error:  # the run's own error matters more
                    log.error("%s", error)
            raise
        uploader.finish()
        _sync_at_exit(mirror.folder)
    except KeyboardInterrupt:  # which the script may catch, to save its results
        _sync_at_exit(mirror.folder, is_optional=True)
        raise
    finally:
        uploader.abandon()
        del _uploaders[mirror.folder]


def sync(folders: Iterable[Path]) -> None:
    """Bring those `folders` that are mirrors up to date with their stores, and the stores with them."""
    mirrored = [mirror.folder for mirror in map(mirror_of, folders) if mirror]
    with locks.claiming(mirrored), holding(mirrored):
        pass


def _sync_at_exit(folder: Path, is_optional: bool = False) -> None:
    last_upload.schedule(_mirrors[folder], functools.partial(sync, [folder]), is_optional)


def upload(folder: Path) -> None:
    """Upload the changes to `folder` if it lies in a mirror, and wait for that unless a run holds it."""
    if (mirror := mirror_of(folder)) and mirror.folder not in _uploaders and mirror.has_unsent():
        sync([folder])
    upload_soon(folder)


def upload_soon(path: Path) -> None:
    """Have the file `path` uploaded now, if it lies in a mirror that a run holds."""
    if (mirror := mirror_of(path)) and (uploader := _uploaders.get(mirror.folder)):
        uploader.wake()


def discard(path: Path) -> None:
    """Delete the file or folder `path` in the store too, if it lies in a mirror, once all that is newer is there."""
    if mirror := mirror_of(path):
        mirror.discard(path)


def watch(path: Path) -> None:
    """Have changes to the file `path` in the store reach the run, if it lies in a mirror."""
    if mirror := mirror_of(path):
        mirror.watched.add(path.relative_to(mirror.folder).as_posix())


def _placeholders_in(path: Path) -> list[Path]:
    return list(filter(is_placeholder, sorted(path.iterdir()) if path.is_dir() else [path]))


def is_here(path: Path) -> bool:
    """Return whether the file or the sharded checkpoint `path` is more than a placeholder."""
    return not _placeholders_in(path)


def download(path: Path) -> None:
    """Make sure that the file or the sharded checkpoint `path` is here."""
    for file in _placeholders_in(path):
        if (mirror := mirror_of(file)) is None:
            raise FileNotFoundError(f"{file} is only a placeholder for a file in a store. Give the URL of the run.")
        mirror.download(file)


def size_of(path: Path) -> int:
    """Return the bytes of the file or folder `path`, which may only stand for one in a store."""
    return max(files.size_of(path), mirror.remote_size(path) if (mirror := mirror_of(path)) else 0)


def with_urls(text: str) -> str:
    """Return `text` with URLs in place of the local paths that stand for them."""
    for folder, mirror in _mirrors.items():
        text = text.replace(str(folder), mirror.shown_as)
    return files.redact(text)
