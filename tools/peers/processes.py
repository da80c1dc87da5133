"""Start measured processes, and leave nothing of them behind."""

import contextlib
import fcntl
import json
import os
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from peers.case import RESULT_FILE, Reading

TOOLS = Path(__file__).resolve().parents[1]
_OUTPUT_KEPT = 4000


class Failed(Exception):
    pass


class Process:
    """Python with these arguments, in a process group of its own.

    It writes to a terminal, as otherwise some engines would draw their progress bars and others would not.
    """

    def __init__(
        self, arguments: Sequence[str], folder: Path, variables: Mapping[str, str] = {}, fds: Sequence[int] = ()
    ) -> None:
        path = [str(TOOLS), str(TOOLS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        common = {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": str(folder), "TERM": "xterm"}
        on_loopback_cpus = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
        screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        self.started = time.monotonic()
        self._popen = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env={**os.environ, **common, **on_loopback_cpus, **variables},
            stdin=subprocess.DEVNULL,
            stdout=terminal,
            stderr=terminal,
            pass_fds=fds,
            preexec_fn=os.setpgrp,  # not a new session, which the scheduler may give its own share of the cores
        )
        os.close(terminal)
        self._output = b""
        self._reader = threading.Thread(target=self._read, args=(screen,), daemon=True)
        self._reader.start()

    def _read(self, screen: int) -> None:
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while text := os.read(screen, 1 << 16):
                self._output = (self._output + text)[-_OUTPUT_KEPT:]
        os.close(screen)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, number)

    def wait(self) -> int:
        return self._popen.wait()

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.wait()
        self._reader.join(10)  # it ends when the whole group is gone

    def failure(self, name: str) -> Failed:
        self.kill()
        return Failed(f"{name} failed. Its last output:\n{self._output.decode(errors='replace')}")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        yield Path(folder)


def run_program(name: str, *arguments: str) -> Reading:
    """Its own results, and `seconds` from its start to its exit, or to the time that it gives as `done_at`."""
    with scratch_folder() as folder:
        process = Process(arguments, folder)
        try:
            if process.wait():
                raise process.failure(name)
            exited = time.monotonic()
        finally:
            process.kill()
        result = json.loads(file.read_text()) if (file := folder / RESULT_FILE).exists() else {}
    return {"seconds": result.pop("done_at", exited) - process.started, **result}
