"""The log, on standard output and in `log.log`, and the folder that holds a run's files."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from towerflow.utils import checks, files, launcher

_WEIGHT_SUFFIXES = {".pt", ".pth", ".npz", ".npy", ".safetensors"}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname} " if record.levelno >= logging.WARNING else ""
        return f"[{self.formatTime(record, '%m-%d %H:%M:%S')}] {level}{super().format(record)}"


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(record)
        except Exception:
            self.handleError(record)


def _print(record: logging.LogRecord) -> None:
    from tqdm import tqdm

    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    # tqdm lifts its bar off the terminal for the line.
    with tqdm.external_write_mode(nolock=True):
        print(_Formatter().format(record).encode(encoding, "backslashreplace").decode(encoding), flush=True)


_logger = logging.getLogger("towerflow")
_logger.propagate = False
_logger.setLevel(logging.INFO)
_logger.addHandler(_Handler(_print))
_file: logging.FileHandler | None = None
_folder: Path | None = None
_doomed: list[Path] = []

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
    _logger.handlers = [_Handler(lambda record: write(record.levelno, logging.Formatter().format(record)))]
    try:
        yield
    finally:
        _logger.handlers = own


def settings() -> tuple[Path | None, int]:
    """For a chief in another process to `adopt`. Its lines come back here, so it does not open `log.log`."""
    return _folder, _logger.level


def adopt(folder: Path | None, level: int) -> None:
    global _folder
    _folder = folder
    _logger.setLevel(level)


def get_logger_dir() -> str | None:
    return None if _folder is None else str(_folder)


def set_logger_dir(dirname: str | os.PathLike[str] | None, action: str | None = None) -> None:
    """Choose the run's folder; None chooses no folder. It never prompts.

    If the folder has files, `action` says what to do: "k" keeps them (the default), "d" deletes them,
    "b" moves them to a backup folder, and "n" uses a new folder beside it.
    Under torchrun, only rank 0 touches it.
    """
    global _file, _folder, _doomed
    checks.one_of("action", action, (None, "k", "d", "b", "n"))
    if launcher.is_follower():
        _folder = None if dirname is None else Path(dirname).expanduser().absolute()
        return
    folder, doomed = (None, []) if dirname is None else _prepare(Path(dirname).expanduser().absolute(), action)
    if _file is not None:
        _logger.removeHandler(_file)
        _file.close()
    _file, _folder, _doomed = None, folder, doomed
    if folder is not None:
        _file = logging.FileHandler(folder / "log.log", encoding="utf-8", errors="backslashreplace")
        _file.setFormatter(_Formatter())
        _logger.addHandler(_file)
        info("Log folder: %s", folder)
    if doomed:
        info("Its old files include weights, so they are deleted only when training starts.")


def auto_set_dir(action: str | None = None, name: str | None = None) -> None:
    """Use `train_log/<script>`, or `train_log/<script>:<name>`."""
    script = Path(getattr(sys.modules["__main__"], "__file__", "interactive")).stem
    separator = "_" if sys.platform == "win32" else ":"
    set_logger_dir(Path("train_log", f"{script}{separator}{name}" if name else script), action)


def _prepare(folder: Path, action: str | None) -> tuple[Path, list[Path]]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"The log folder {folder} is a file. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    old = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    if not old:
        return folder, []
    if action == "n":
        return _prepare(files.stamped(folder), None)
    if action in ("d", "b") and Path.cwd().is_relative_to(folder.resolve()):
        raise ValueError(f"action={action!r} would empty the working directory. Log to a folder inside it.")
    with files.locking(folder):
        if action == "b":
            backup = files.stamped(folder)
            backup.mkdir()
            for entry in old:
                shutil.move(entry, backup)
        elif action == "d":
            if any(path.suffix in _WEIGHT_SUFFIXES for path in folder.rglob("*")):
                log_file = folder / "log.log"
                if log_file in old:
                    old[old.index(log_file)] = log_file.rename(files.stamped(log_file))
                return folder, old
            _delete(old)
    return folder, []


def finish_deleting(needed: Iterable[Path]) -> None:
    """Carry out a put-off `action="d"`, unless the run is about to load one of the files."""
    for path in needed:
        if any(path.resolve().is_relative_to(entry.resolve()) for entry in _doomed):
            raise ValueError(
                f"This run loads {path}, which set_logger_dir(action='d') would delete. Nothing was deleted. "
                "Drop the action to keep the files, or log to another folder."
            )
    _delete(_doomed)
    _doomed.clear()


def _delete(entries: list[Path]) -> None:
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)
