"""Uploading, as the process ends, what a script has written to a remote log folder after its launch."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit handler, which fsspec's requests cannot outlive, must be first)
import contextlib
import functools
import gc
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from towerflow.folders.mirror import Mirror
from towerflow.folders.stores import log

# The store comes by standard input, as it may have a password.
_SYNC_PROGRAM = """
import pickle, sys
from towerflow.folders import mirror, remote
remote.register(own := mirror.Mirror(*pickle.load(sys.stdin.buffer)))
remote.sync([own.folder])
"""


class _Duty(NamedTuple):
    """What `schedule` was given for one mirror."""

    sync: Callable[[], None]
    is_optional: bool
    pid: int  # of the process that has it, and not of those forked from that


_duties: dict[Mirror, _Duty] = {}
_has_failed = threading.Event()


def schedule(mirror: Mirror, sync: Callable[[], None], is_optional: bool) -> None:
    """Have `sync` called at exit if `mirror` has unsent changes by then.

    If it `is_optional`, a process that ends with a KeyboardInterrupt does not wait for that.
    """
    _duties[mirror] = _Duty(sync, is_optional, os.getpid())
    _install()


def cancel(mirror: Mirror) -> None:
    """Undo `schedule`."""
    _duties.pop(mirror, None)


@functools.cache
def _install() -> None:
    if multiprocessing.current_process().daemon:
        log.warning(
            "A pool may end this process without notice. If it writes to the log folder after the launch, it must "
            "then call logger.upload()."
        )
    with contextlib.suppress(RuntimeError):  # the interpreter is ending already
        threading._register_atexit(_before_exit_handlers)  # type: ignore[attr-defined]


def _flush_open_files(folder: Path) -> None:
    """Python flushes a file that was never closed only after all exit handlers."""
    for file in (each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)):
        with contextlib.suppress(Exception):
            if Path(file.name).resolve().is_relative_to(folder):
                file.flush()


def _upload(send: Callable[[Mirror], object], log_counts: bool) -> None:
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    for mirror, duty in [(mirror, duty) for mirror, duty in _duties.items() if duty.pid == os.getpid()]:
        try:
            _flush_open_files(mirror.folder)
            if is_interrupted and duty.is_optional:
                cancel(mirror)
                log.warning("Whatever has not been uploaded to %s is in %s.", mirror.store.name, mirror.folder)
            elif mirror.has_unsent(log_counts):
                send(mirror)
        except Exception as error:
            cancel(mirror)
            log.error("The last changes to %s were not uploaded. %s", mirror.folder, error)
            _has_failed.set()


def _before_exit_handlers() -> None:
    _upload(lambda mirror: _duties[mirror].sync(), log_counts=True)


def _sync_in_new_process(mirror: Mirror) -> None:
    if "memory" not in mirror.store.protocols:  # which ends with this process
        command, given = [sys.executable, "-c", _SYNC_PROGRAM], pickle.dumps((mirror.store, mirror.folder))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        if (ended := subprocess.run(command, input=given, env=environment, capture_output=True)).returncode:
            raise OSError(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])


@atexit.register
def _after_exit_handlers() -> None:
    """Upload what the script's own handlers have written. No thread can start any more, and fsspec needs some."""
    _upload(_sync_in_new_process, log_counts=False)
    if _has_failed.is_set():  # a scheduler would throw the disk away after a success
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)
