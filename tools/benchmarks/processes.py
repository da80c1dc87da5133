"""Starting the measured processes, and leaving nothing of them behind."""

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

from benchmarks.specs import RESULT_FILE, Measurement

TOOLS = Path(__file__).resolve().parents[1]
_OUTPUT_KEPT = 4000


def engine_of(name: str) -> str:
    """Return the engine that a name selects. The name `towerflow@DIR` is towerflow from the checkout in DIR."""
    return name.partition("@")[0]


def python_path(name: str) -> str:
    """Return the import path for the named engine's processes. The benchmarks always come from this checkout."""
    checkout = name.partition("@")[2] or str(TOOLS.parent)
    return os.pathsep.join(filter(None, [str(TOOLS), checkout, os.environ.get("PYTHONPATH")]))


def is_sealed() -> bool:
    """Return whether loopback is the only network interface that is up."""
    import psutil  # not every row needs it

    return [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]


def restart_sealed() -> None:
    """Start the command again with no network but loopback, if the system allows that."""
    script = str(TOOLS / "sealed.sh")
    if not is_sealed() and subprocess.run([script, "true"], capture_output=True).returncode == 0:
        os.execv(script, [script, sys.executable, *sys.orig_argv[1:]])


class Process:
    """A process of the named engine, in a process group of its own. A subclass starts it, and sets `pid`.

    It writes to a terminal, as otherwise some engines would draw their progress bars and others would not.
    """

    pid: int

    def __init__(self, name: str) -> None:
        self._name, self._output = name, b""

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[int]:
        """Yield a terminal to start the process on, and keep the end of what is written to it."""
        screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        yield terminal
        os.close(terminal)
        self._reader = threading.Thread(target=self._read, args=(screen,), daemon=True)
        self._reader.start()

    def _read(self, screen: int) -> None:
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while text := os.read(screen, 1 << 16):
                self._output = (self._output + text)[-_OUTPUT_KEPT:]
        os.close(screen)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._reader.join(10)  # it ends when the whole group is gone

    def failure(self) -> SystemExit:
        self.kill()
        return SystemExit(f"{self._name} failed. Its last output:\n{self._output.decode(errors='replace')}")


class Interpreter(Process):
    """A new Python interpreter, which runs in `folder`."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        folder: str,
        variables: Mapping[str, str] = {},
        fds: Sequence[int] = (),
    ) -> None:
        super().__init__(name)
        common = {"PYTHONPATH": python_path(name), "TMPDIR": folder, "TERM": "xterm"}
        on_loopback_cpus = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
        with self._terminal() as terminal:
            self.started = time.monotonic()
            self.popen = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env={**os.environ, **common, **on_loopback_cpus, **variables},
                stdin=subprocess.DEVNULL,
                stdout=terminal,
                stderr=terminal,
                pass_fds=fds,
                preexec_fn=os.setpgrp,  # not a new session, which the scheduler may give its own share of the cores
            )
        self.pid = self.popen.pid

    def kill(self) -> None:
        super().kill()
        self.popen.wait()


def run_program(name: str, *arguments: str) -> Measurement:
    """Run Python once, and return what it measured with `seconds` from its start to its `done_at` or its exit."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        process = Interpreter(name, arguments, folder)
        try:
            if process.popen.wait():
                raise process.failure()
            exited = time.monotonic()
        finally:
            process.kill()
        result = json.loads(file.read_text()) if (file := Path(folder, RESULT_FILE)).exists() else {}
    return {"seconds": result.pop("done_at", exited) - process.started, **result}
