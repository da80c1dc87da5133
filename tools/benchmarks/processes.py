"""Starting the measured processes, letting them take turns, and leaving nothing of them behind."""

import contextlib
import fcntl
import json
import multiprocessing.connection
import os
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.specs import RESULT_FILE, Measurement, TrainingSpec
from benchmarks.timing import interleave

TOOLS = Path(__file__).resolve().parents[1]
_OUTPUT_KEPT = 4000

Results = dict[str, list[Measurement]]  # for each engine, a measurement from every round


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
    """The Python interpreter of the named engine, which runs in `folder`, in a process group of its own.

    It writes to a terminal, as otherwise some engines would draw their progress bars and others would not.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        folder: str,
        variables: Mapping[str, str] = {},
        fds: Sequence[int] = (),
    ) -> None:
        self._name = name
        common = {"PYTHONPATH": python_path(name), "TMPDIR": folder, "TERM": "xterm"}
        on_loopback_cpus = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
        screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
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
            os.killpg(self.popen.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.popen.wait()
        self._reader.join(10)  # it ends when the whole group is gone

    def failure(self) -> SystemExit:
        self.kill()
        return SystemExit(f"{self._name} failed. Its last output:\n{self._output.decode(errors='replace')}")


def run_program(name: str, *arguments: str) -> Measurement:
    """Run Python once, and return what it measured with `seconds` from its start to its `done_at` or its exit."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        process = Process(name, arguments, folder)
        try:
            if process.popen.wait():
                raise process.failure()
            exited = time.monotonic()
        finally:
            process.kill()
        result = json.loads(file.read_text()) if (file := Path(folder, RESULT_FILE)).exists() else {}
    return {"seconds": result.pop("done_at", exited) - process.started, **result}


class RunningEngine:
    """The ranks of one engine's training loop. Between turns they are stopped, so that not even a thread runs."""

    def __init__(self, name: str, spec: TrainingSpec, cleanup: contextlib.ExitStack) -> None:
        self._ranks: dict[Any, Process] = {}  # by the pipe to each
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-"))
        ranks = 1 if engine_of(name) == "towerflow" else spec.devices  # it starts its own workers
        for rank in range(ranks):
            variables = {"OMP_NUM_THREADS": 1}
            if ranks > 1:  # as torchrun sets them
                variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            ours, theirs = multiprocessing.connection.Pipe()
            with theirs:
                cleanup.callback(ours.close)
                arguments = ["-m", "benchmarks.engines", str(theirs.fileno()), str(os.getpid())]
                texts = {key: str(value) for key, value in variables.items()}
                self._ranks[ours] = Process(name, arguments, folder, texts, [theirs.fileno()])
                cleanup.callback(self._ranks[ours].kill)
                ours.send((engine_of(name), spec, rank))

    def receive(self) -> list[Measurement]:
        """Wait for a measurement from every rank, stop the ranks, and return the measurements in rank order."""
        answers: dict[Any, Measurement] = {}
        while awaited := self._ranks.keys() - answers.keys():
            ready: list[Any] = multiprocessing.connection.wait(awaited)
            for pipe in ready:
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, OSError):
                    raise self._ranks[pipe].failure() from None
        for process in self._ranks.values():
            process.signal(signal.SIGSTOP)
        return [answers[pipe] for pipe in self._ranks]

    def request(self, what: str) -> list[Measurement]:
        for pipe, process in self._ranks.items():
            process.signal(signal.SIGCONT)
            with contextlib.suppress(OSError):  # `receive` says why it has gone
                pipe.send(what)
        return self.receive()


def take_turns(specs: Mapping[str, TrainingSpec], rounds: int) -> Results:
    """Keep the named engines alive, and time a short turn of each in every round. The last also gives the loss."""

    def slowest_rank(name: str) -> Measurement:
        return max(engines[name].request("turn"), key=lambda measurement: measurement["seconds"])

    with contextlib.ExitStack() as cleanup:
        engines = {name: RunningEngine(name, spec, cleanup) for name, spec in specs.items()}
        for engine in engines.values():
            engine.receive()  # the first turn needs no request, and only warms up
        results = interleave(list(engines), slowest_rank, rounds, progress=True)
        for name, engine in engines.items():
            if not specs[name].saves:  # there the files' sizes show that the work is equal
                results[name][-1] |= engine.request("loss")[0]
    return results
