"""A local folder that stands for a remote one. Everything reads and writes it as usual, and the two are then synced.

A large file that nothing has asked for yet is a placeholder, which has a line of text and the file's URL. A file that
is missing here is never taken for a deleted one, as a cleaner of caches must not be able to empty a bucket.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from towerflow.folders import files
from towerflow.folders.pointer import INDEX, POINTER, SHARE_NAME
from towerflow.folders.stores import Store, log, version_of

_MANIFEST = ".mirror.json"
_PLACEHOLDER = b"This file has not been downloaded. towerflow fetches it when it is given the URL of its folder.\n"
_LONGEST_PLACEHOLDER = 2048
_NUMBERED = re.compile(r"(^|/)model-\d+\.pt(\.[\d-]+)?(/|$)")  # also an earlier run's, with the time after it
_WEIGHTS = re.compile(r"(.*?\.pt)(/.*)?")  # a file of weights, or a part of a sharded checkpoint
_INTERNAL = re.compile(r"\.{0,2}|\.(lock|lease|mirror\.json|nfs\w+|probe-.*|.*\.partial)")
_LOG = "log.log"

Stamp = list[Any]  # what changes when a file does


def is_placeholder(path: Path) -> bool:
    """Return whether the file `path` only stands for one that is in a store."""
    with contextlib.suppress(OSError):
        return path.stat().st_size < _LONGEST_PLACEHOLDER and path.read_bytes().startswith(_PLACEHOLDER)
    return False


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _remote_stamp(info: dict[str, Any]) -> Stamp:
    return [info.get("size"), version_of(info)]


def _is_visible(name: str) -> bool:
    return not any(_INTERNAL.fullmatch(part) or files.is_aside(part) for part in name.split("/"))


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _is_within(name: str, others: Iterable[str]) -> bool:
    return any(name == other or name.startswith(f"{other}/") for other in others)


def _is_leftover(name: str, listed: dict[str, Any]) -> bool:
    """Return whether `name` is a share of a checkpoint whose upload was cut short."""
    parent = name.rpartition("/")[0]
    return parent in listed or (
        bool(SHARE_NAME.fullmatch(_base(name))) and f"{parent}/{INDEX}".lstrip("/") not in listed
    )


class Mirror:
    """The local `folder` for the remote one at `store.path`. Only one thread at a time may `pull` or `push`."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder
        self.shown_as = store.name
        self.excluded: list[str] = []  # folders within it that have a mirror of their own
        self.watched: set[str] = set()  # files that people edit in the store during a run
        self.moved_at = time.monotonic()  # when a transfer last made progress
        self._warnings: set[str] = set()
        self._lock = threading.RLock()  # on what follows
        self._load()

    def _load(self) -> None:
        saved: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads((self.folder / _MANIFEST).read_bytes())
        self.name: str = saved.get("name") or getattr(self, "name", secrets.token_hex(8))
        self._here: dict[str, Stamp] = saved.get("here", {})  # each file on both sides, when they were last the same
        self._there: dict[str, Stamp] = saved.get("there", {})
        self._sending: list[str] = saved.get("sending", [])  # what a kill may have left changed in the store
        self._discarded: set[str] = set(saved.get("discarded", ()))

    def _save(self) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError):  # as if the folder were deleted a moment later
            state = {"name": self.name, "here": self._here, "there": self._there, "sending": self._sending}
            self.folder.mkdir(parents=True, exist_ok=True)
            with files.replacing(self.folder / _MANIFEST, durable=False) as file:
                file.write(json.dumps({**state, "discarded": sorted(self._discarded)}).encode())

    def _list_remote(self) -> dict[str, dict[str, Any]]:
        return self.store.files_under(self.store.path)

    def _remote_path(self, name: str) -> str:
        return self.store.join(name)

    def _is_lazy(self, name: str, listed: Container[str]) -> bool:
        """A file with a checkpoint's name in a folder without a pointer is the user's own."""
        match = _NUMBERED.search(name)
        return bool(match and (not match.start() or f"{name[: match.start()]}/{POINTER}" in listed))

    def _is_synced(self, name: str) -> bool:
        return _is_visible(name) and not _is_within(name, self.excluded)

    def _list_local(self) -> dict[str, Stamp]:
        found = {}
        for root, folders, names in os.walk(self.folder):
            folders[:] = filter(_is_visible, folders)
            for link in filter(Path.is_symlink, (Path(root, name) for name in folders)):
                self._warn_once(f"{link} is a link to a folder, and is not uploaded.")
            for path in (Path(root, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    if self._is_synced(name := path.relative_to(self.folder).as_posix()) and path.is_file():
                        found[name] = _stamp(path)
        return found

    def _unsent(self, local: dict[str, Stamp]) -> list[str]:
        changed = [name for name in local if local[name] != self._here.get(name)]
        origins = {name: self._origin(self.folder / name) for name in changed if is_placeholder(self.folder / name)}
        for name in (name for name, origin in origins.items() if origin is None):
            self._warn_once(
                f"{name} is a copy of a checkpoint that was never downloaded, so it has no weights and is not "
                "uploaded. Read another run's checkpoint with read_weights, or copy it within the store."
            )
        return [name for name in changed if name not in origins or origins[name] not in (name, None)]

    def _placeholder_for(self, name: str) -> bytes:
        return _PLACEHOLDER + self.store.name_of(self._remote_path(name)).encode()

    def _origin(self, placeholder: Path) -> str | None:
        """Return the file in the store that a `placeholder` was made for. It may have been copied or renamed since."""
        with contextlib.suppress(FileNotFoundError):
            content = placeholder.read_bytes()
            return next((name for name in list(self._there) if self._placeholder_for(name) == content), None)
        return None

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def forget_missing(self) -> None:
        """Count the files that the store has lost as unsent."""
        listed = self._list_remote()
        with self._lock:
            for name in self._there.keys() - listed.keys():
                del self._there[name]
                self._here.pop(name, None)
                if is_placeholder(self.folder / name):
                    self._remove_local(name)

    def has_unsent(self, log_counts: bool = True) -> bool:
        """Return whether a `push` would change the store."""
        return bool(self._discarded or any(log_counts or name != _LOG for name in self._unsent(self._list_local())))

    def note_last_writer(self, mirror: str | None) -> None:
        """Take in the name of the `mirror` that last had the lease. After another's, no change there can be ours."""
        self._load()
        if mirror not in (None, self.name) and self._sending:
            self._sending = []
            self._save()

    def pull(self) -> None:
        """Bring in what has changed in the store. Local changes stay, unless the store has others to the same files."""
        listed = {name: info for name, info in self._list_remote().items() if self._is_synced(name)}
        remote, local = {name: _remote_stamp(info) for name, info in listed.items()}, self._list_local()
        known = {name for name in self._there if self._is_synced(name)}
        if known and not listed:
            self._confirm_empty()
        changed = {name for name in {*remote, *known} if remote.get(name) != self._there.get(name)} - {*self._sending}
        if changed.intersection(unsent := [name for name in self._unsent(local) if name != _LOG]):
            self._set_aside(unsent)
        if any(_base(name) == POINTER and name in remote for name in changed):  # they were outdated on another branch
            self._discarded.clear()
        self._discarded = {name for name in self._discarded - changed if name in remote}
        for name in sorted(changed):
            self._here.pop(name, None)
            self._remove_local(name)
        self._there = {name: stamp for name, stamp in remote.items() if name not in changed}
        self._sending = []
        self._save()
        for name in sorted(remote.keys() - self._discarded, key=lambda name: _base(name) == POINTER):
            if (self.folder / name).exists():
                continue
            if _is_leftover(name, remote):
                self._discarded.add(name)
            else:
                with contextlib.suppress(FileNotFoundError):  # a live run has deleted it
                    self._fetch(name, lazily=self._is_lazy(name, remote))
            self._there[name] = remote[name]
        self._save()

    def _confirm_empty(self) -> None:
        self.store.check_is_there()

    def _remove_local(self, name: str) -> None:
        files.remove(path := self.folder / name)
        for parent in (parent for parent in path.parents if self.folder in parent.parents):
            with contextlib.suppress(OSError):
                parent.rmdir()

    def _set_aside(self, names: list[str]) -> None:
        aside = files.stamped(self.folder)
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).rename(aside / name)
            self._remove_local(name)
        log.warning(
            "%s has changed since this machine last wrote to it, and is used as it is now. The %d file(s) that were "
            "never uploaded are in %s.",
            *(self.store.name, len(names), aside),
        )

    def _fetch(self, name: str, lazily: bool = False) -> None:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as locked, files.replacing_by_name(path, durable=not lazily) as partial:
            if lazily:
                partial.write_bytes(self._placeholder_for(name))
            else:
                self.store.call(self.store.fs.get_file, self._remote_path(name), str(partial))
            locked.enter_context(self._lock)  # until it is in place, so that no push sees one without the other
            self._here[name] = _stamp(partial)

    def remote_size(self, path: Path) -> int:
        """Return the bytes that the store has of the file or folder `path`."""
        own = [path.relative_to(self.folder).as_posix()]
        return sum(size or 0 for name, (size, _) in self._there.items() if _is_within(name, own))

    def download(self, path: Path) -> None:
        """Replace the placeholder `path` with its file."""
        name = path.relative_to(self.folder).as_posix()
        if _stamp(path) == self._here.get(name) or self._origin(path) == name:
            self._fetch(name)
            self._save()
        else:
            self._fill(path)
        log.info("Downloaded %s.", self.store.name_of(self._remote_path(name)))

    def _fill(self, copy: Path) -> None:
        """Replace a `copy` of a placeholder with the file that it stands for."""
        if (origin := self._origin(copy)) is None:
            raise FileNotFoundError(f"{copy} is a copy of a checkpoint that was never downloaded, and has no weights.")
        with files.replacing_by_name(copy) as partial:
            self.store.call(self.store.fs.get_file, self._remote_path(origin), str(partial))

    def fetch_watched(self) -> None:
        """Bring in the `watched` files that have changed in the store."""
        for name in list(self.watched):
            with contextlib.suppress(FileNotFoundError):
                if (stamp := _remote_stamp(self.store.info(self._remote_path(name)))) != self._there.get(name):
                    self._fetch(name)
                    with self._lock:
                        self._there[name] = stamp

    def discard(self, path: Path) -> None:
        """Have the file or folder `path`, which is gone from here, deleted in the store after the next upload."""
        with self._lock:
            own = [path.relative_to(self.folder).as_posix()]
            self._discarded.update(name for name in (*self._there, *self._sending) if _is_within(name, own))
            self._save()

    def push(self, guard: Callable[[], None] = lambda: None, is_last: bool = True) -> None:
        """Upload what has changed here, then move the pointers, and then delete. `guard` is called before each change.

        Wherever it stops, each pointer in the store names a whole checkpoint. Unless this push `is_last`, a file that
        is being rewritten waits for the next.
        """
        with self._snapshot() as (staged, local, unsent, discarded):
            units = {match[1] for name in unsent if (match := _WEIGHTS.fullmatch(name))}
            replaced = {name for name in self._there if _is_within(name, units)}
            gone = sorted((discarded | replaced) - local.keys(), key=lambda n: (_base(n) != POINTER, _base(n) != INDEX))
            if not unsent and not gone and not discarded:
                return
            with self._lock:
                self._sending = [*{*self._sending, *gone}]
                self._save()
            for name in sorted(unsent, key=self._turn):
                try:
                    if self._copy_to_send(name, staged / name) or is_last:
                        self._upload(name, staged / name, local[name], gone, guard)
                except FileNotFoundError:
                    if (staged / name).exists():
                        raise
                    if _is_fixed(name):  # the local folder was deleted, and the run will save again
                        return
            for name in gone:
                self.store.call(self._delete, name, guard)
            with self._lock:
                self._discarded -= discarded
                self._sending = []
                self._save()

    def _turn(self, name: str) -> tuple[bool, ...]:
        """An index follows its shares. What overwrites weights follows their history, and their earlier selves."""
        return _base(name) == POINTER, _base(name) == INDEX, bool(_WEIGHTS.fullmatch(name)), name in self._there

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[tuple[Path, dict[str, Stamp], list[str], set[str]]]:
        """Link the unsent weights and pointers as they are at one moment, so that the run may go on replacing them.

        Yield the folder of the links, the stamps of all files, the names of the unsent and those of the discarded.
        """
        staged = files.partial_for(self.folder / "upload", f".{secrets.token_hex(4)}")

        def inodes(stamps: dict[str, Stamp]) -> dict[str, int]:
            """Not the whole stamps, as a file that a user's code is writing in place would never hold still."""
            return {name: stamps[name][-1] for name in filter(_is_fixed, stamps)}

        try:
            while True:
                shutil.rmtree(staged, ignore_errors=True)
                with self._lock, contextlib.suppress(FileNotFoundError):
                    discarded, local = set(self._discarded), self._list_local()
                    unsent = self._unsent(local)
                    for name in filter(_is_fixed, unsent):
                        _link(self.folder / name, staged / name)
                    if not unsent or inodes(self._list_local()) == inodes(local):
                        self._sending = [*{*self._sending, *unsent}]
                        break
            yield staged, local, unsent, discarded
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _copy_to_send(self, name: str, copy: Path) -> bool:
        """Make `copy` a file that nothing writes to. Return whether it is fit to replace what the store has."""
        source = copy if _is_fixed(name) else self.folder / name
        before, is_whole = _stamp(source), True
        is_savers = _base(name) == POINTER or (_is_fixed(name) and self._is_lazy(name, self._there))
        if not is_savers:  # which never writes in place
            copy.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing_by_name(copy, durable=False) as partial:
                shutil.copyfile(source, partial)
                is_whole = not files.is_open_for_writing(source) and _stamp(source) == before
        if is_placeholder(copy):
            self._fill(copy)
        if is_whole or (sent := self._here.get(name)) is None:
            return True
        is_truncated = before[-1] == sent[-1] and before[0] < sent[0]  # the same inode, but fewer bytes
        return _is_log(copy) and not is_truncated

    def _upload(self, name: str, copy: Path, stamp: Stamp, gone: list[str], guard: Callable[[], None]) -> None:
        # A checkpoint that was a file may now be a folder, or the reverse, and only object stores can hold both.
        clashing = [old for old in gone if _is_within(old, [name]) or _is_within(name, [old])]
        for old in () if self.store.is_object_store else clashing:
            self.store.call(self._delete, old, guard)
        info = self.store.call(self.store.put, copy, self._remote_path(name), guard, self._note_progress)
        with self._lock:
            self._here[name], self._there[name] = stamp, _remote_stamp(info)
        if _base(name) == POINTER:
            newest = name.removesuffix(POINTER) + copy.read_text(errors="replace").strip()
            log.info("Uploaded %s.", self.store.name_of(self._remote_path(newest)))
        copy.unlink()

    def _note_progress(self) -> None:
        self.moved_at = time.monotonic()

    def _delete(self, name: str, guard: Callable[[], None]) -> None:
        guard()
        self.store.delete(self._remote_path(name), "/" in name)
        self._note_progress()
        with self._lock:
            self._here.pop(name, None)
            self._there.pop(name, None)


def _is_fixed(name: str) -> bool:
    """Return whether the file is one of those that must be uploaded as they all were at one moment."""
    return bool(_WEIGHTS.fullmatch(name)) or _base(name) == POINTER


def _is_log(path: Path) -> bool:
    """Return whether the file is of a kind that stays open and grows, and whose beginning is of use."""
    with open(path, "rb") as file:
        return "tfevents" in path.name or b"\0" not in file.read(4096)


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)  # a link to a relative symbolic link would lead nowhere
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, target)
