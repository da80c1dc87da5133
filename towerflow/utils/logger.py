"""The log, on standard output and in `log.log`, and the folder that holds a run's files."""

import contextlib
import logging
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from towerflow.errors import CheckpointError
from towerflow.folders import files, locks, old_files, remote
from towerflow.utils import checks, console, torchrun_env

_WEIGHT_SUFFIXES = {".pt", ".pth", ".bin", ".npz", ".npy", ".safetensors"}
_PLAIN = logging.Formatter()


def _format(record: logging.LogRecord) -> str:
    level = f"{record.levelname} " if record.levelno >= logging.WARNING else ""
    return f"[{_PLAIN.formatTime(record, '%m-%d %H:%M:%S')}] {level}{files.redact(_PLAIN.format(record))}"


class _Handler(logging.Handler):
    """A logging handler that passes each record to a function."""

    def __init__(self, write: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        """Write `record`, and leave any error to `logging` to report."""
        try:
            self._write(record)
        except Exception:
            self.handleError(record)


class _LogFolder:
    """The folder that one `set_logger_dir` call chose. Its `log.log` stays open while a thread or a run uses it."""

    def __init__(self, path: Path | None, to_delete: Iterable[Path] = (), has_file: bool = True) -> None:
        self.path, self.to_delete = path, old_files.OldFiles(to_delete)
        self._has_file = has_file and path is not None
        self._complaints: set[str] = set()
        self.lock = threading.RLock()
        if path and has_file:
            self._open(path)

    def _open(self, folder: Path) -> None:
        self._file = open(folder / "log.log", "a+b", buffering=0)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # other exit handlers may still log

    def keep(self) -> None:
        """If `log.log` is gone from its place, write it there again from the file that is still open."""
        if not self.path or not self._has_file:
            return
        with self.lock, contextlib.suppress(OSError, CheckpointError):  # the loop reports a folder that stays away
            losses, self.path = locks.losses(self.path), locks.renewed(self.path)
            if not files.is_still_at(old := self._file, self.path / "log.log"):
                close_old = self._close
                self._open(self.path)
                if locks.losses(self.path) == losses:
                    locks.note_loss(self.path)
                if not self._file.seek(0, os.SEEK_END):
                    old.seek(0)
                    shutil.copyfileobj(old, self._file)
                close_old()

    def write(self, line: str) -> None:
        """Append `line` to `log.log`, if this process writes that file."""
        with self.lock:
            try:
                if self._has_file:
                    self._file.write(f"{line}{os.linesep}".encode(errors="backslashreplace"))
            except OSError as error:
                self.complain(console.show, f"Lines are missing from {self.path}/log.log: {error}")

    def complain(self, write: Callable[[str], object], message: str) -> None:
        """Warn once through `write`, which is one of the log's two outputs, that the other has failed."""
        if message not in self._complaints:
            self._complaints.add(message)
            write(_format(logging.LogRecord(_logger.name, logging.WARNING, "", 0, message, None, None)))


class _Launch(NamedTuple):
    """The launch that is running in this process: its thread and its log folder."""

    thread: threading.Thread
    folder: _LogFolder
    bystanders: frozenset[threading.Thread]  # they were there before it, and so do not work for it


_in_thread = threading.local()
_of_main_thread = _LogFolder(None)
_unused: tuple[threading.Thread, _LogFolder] | None = None  # another thread's choice, until it launches
_launch: _Launch | None = None
_launch_lock = threading.Lock()


def _current() -> _LogFolder:
    """Return the folder that this thread chose, or else that of the run it works for, or else the main thread's."""
    thread, launch, unused = threading.current_thread(), _launch, _unused
    if launch and thread is launch.thread:
        return launch.folder
    if own := getattr(_in_thread, "folder", None):
        return own
    if launch and thread not in launch.bystanders:
        return launch.folder
    if _of_main_thread.path is None and unused and not unused[0].is_alive():  # it only did the setting up
        return unused[1]
    return _of_main_thread


def _choose(folder: _LogFolder) -> None:
    global _of_main_thread, _unused, _launch
    thread = threading.current_thread()
    if thread is threading.main_thread():
        _of_main_thread, _unused = folder, None
        _in_thread.folder = folder if folder.path else None
    else:
        _in_thread.folder, _unused = folder, (thread, folder)
    if _launch and _launch.thread is thread:
        _launch = _launch._replace(folder=folder)


@contextlib.contextmanager
def launching() -> Iterator[None]:
    """Mark a launch, which keeps its thread's folder whatever others choose. A second thread's launch raises."""
    global _launch, _unused
    thread = threading.current_thread()
    with _launch_lock:
        folder, outer = _current(), _launch
        if _unused and _unused[1] is folder and _unused[0] is thread:
            _unused = None
        if outer and outer.thread is not thread:
            raise RuntimeError(
                f"A run is live in the thread {outer.thread.name!r}, and two in one process would share the global "
                "random generators and torch's settings. Launch one after the other (n_jobs=1 in Optuna), or give "
                "each run a process of its own."
            )
        _launch = outer or _Launch(thread, folder, frozenset(threading.enumerate()))
    try:
        console.plug_closed_descriptors()
        if folder.path is None and (other := _unused) and other[1].path:
            warning("This run has no log folder, as %s is another thread's. Choose one in this thread.", other[1].path)
        yield
    finally:
        if not outer:
            _launch = None


def _forget_launch() -> None:
    """Reset a forked child, which has none of its parent's other threads and may launch for itself."""
    global _launch, _launch_lock
    _in_thread.folder = folder = _current()
    _launch, _launch_lock, folder.lock = None, threading.Lock(), threading.RLock()


def keep_log_file() -> None:
    """Bring `log.log` back if it was deleted or moved during the run."""
    _current().keep()


def _write(record: logging.LogRecord) -> None:
    folder, line = _current(), _format(record)
    if _launch and _launch.folder is folder:
        folder.keep()
    folder.write(line)
    if not console.show(line):
        folder.complain(folder.write, "Standard output cannot be written, so the log goes on only in this file.")


console.plug_closed_descriptors()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_launch)

_logger = logging.getLogger("towerflow")
_logger.propagate = False
_logger.setLevel(logging.INFO)
_logger.addHandler(_Handler(_write))

log = _logger.log
debug = _logger.debug
info = _logger.info
warn = warning = _logger.warning
error = _logger.error
exception = _logger.exception
critical = _logger.critical
setLevel = _logger.setLevel


@contextlib.contextmanager
def redirected(write: Callable[[int, str], None]) -> Iterator[None]:
    """Send every line to `write(level, text)` instead. Child processes log through their parent."""
    own = _logger.handlers
    _logger.handlers = [_Handler(lambda record: write(record.levelno, _PLAIN.format(record)))]
    try:
        yield
    finally:
        _logger.handlers = own


def settings() -> tuple[Path | str | None, int]:
    """Return the log folder or its URL, and the log level, for a chief in another process to `adopt`."""
    return remote.url_of(_current().path) or _current().path, _logger.level


def adopt(folder: Path | str | None, level: int) -> None:
    """Take on another process's `settings()`. The lines go back to that process, so `log.log` is not opened here."""
    _choose(_LogFolder(remote.folder_for(folder) if folder else None, has_file=False))
    _logger.setLevel(level)


def get_logger_dir() -> str | None:
    """Return the absolute path of the log folder, or None if none was chosen. For a URL, it is the local mirror."""
    folder = _current().path
    return None if folder is None else str(folder)


def upload() -> None:
    """Upload what has changed in a log folder that has a URL. The end of a launch and of the script do so too."""
    if (folder := _current().path) and not torchrun_env.is_follower():
        remote.upload(folder)


def set_logger_dir(dirname: str | os.PathLike[str] | None, action: str | None = None) -> None:
    """Choose the run's folder, by a path or an fsspec URL; None chooses no folder. It never prompts.

    If the folder has files, `action` says what to do: "k" keeps them (the default), "d" deletes them,
    "b" moves them to a backup folder, and "n" uses a new folder beside it.
    Under torchrun, only rank 0 touches it. Each thread has its own choice, and one that made none has the main
    thread's.
    """
    checks.one_of("action", action, (None, "k", "d", "b", "n"))
    folder = None if dirname is None else remote.folder_for(dirname)
    if folder is None or torchrun_env.is_follower():
        _choose(_LogFolder(folder, has_file=False))
        return
    console.plug_closed_descriptors()
    if url := remote.url_of(folder):
        folder = remote.open_log_folder(url, action)
    folder, to_delete = _prepare(folder, None if url and action != "d" else action)
    _choose(_LogFolder(folder, to_delete))
    info("Log folder: %s", f"{remote.url_of(folder)} (mirrored in {folder})" if url else folder)
    if to_delete:
        info("Its old files include weights, so they are deleted only when training starts.")


def auto_set_dir(action: str | None = None, name: str | None = None) -> None:
    """Choose `train_log/<script>` or `train_log/<script>:<name>` as the folder. `action` is `set_logger_dir`'s."""
    script = Path(getattr(sys.modules["__main__"], "__file__", "interactive")).stem
    separator = "_" if sys.platform == "win32" else ":"
    set_logger_dir(Path("train_log", f"{script}{separator}{name}" if name else script), action)


def _prepare(folder: Path, action: str | None) -> tuple[Path, list[Path]]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"The log folder {folder} is a file. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    if not _visible_in(folder):
        return folder, []
    if action == "n":
        return _prepare(files.stamped(folder), None)
    if action in ("d", "b") and Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(f"action={action!r} would empty the working directory. Log to a folder inside it.")
    with contextlib.closing(locks.FolderLock(folder)) as lock:
        lock.remove_leftovers()
        old = _visible_in(folder)
        if action == "b":
            backup = files.stamped(folder)
            backup.mkdir()
            old_files.move(old, backup)
        elif action == "d":
            if any(path.suffix in _WEIGHT_SUFFIXES for path in folder.rglob("*")):
                log_file = folder / "log.log"
                if log_file in old:
                    old[old.index(log_file)] = log_file.rename(files.stamped(log_file))
                return folder, old
            old_files.delete(old)
    return folder, []


def _visible_in(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".")]


def finish_deleting(needed: Iterable[Path]) -> None:
    """Delete the files that `action="d"` left for the launch, or raise if one is among the `needed` paths."""
    folder = _current()
    to_delete = folder.to_delete.untouched()
    for path in needed:
        if any(path.resolve().is_relative_to(entry.resolve()) for entry in to_delete):
            raise ValueError(
                f"This run loads {remote.with_urls(str(path))}, which set_logger_dir(action='d') would delete. "
                "Nothing was deleted. Drop the action to keep the files, or log to another folder."
            )
    old_files.delete(to_delete)
    folder.to_delete = old_files.OldFiles()
