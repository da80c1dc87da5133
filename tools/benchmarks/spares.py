"""Starting towerflow's workers from processes that were forked beforehand, for a row that starts dozens of them.

A new worker spends seconds on its imports. A spare has them already, and then runs the same code as a new one.
"""

import contextlib
import fcntl
import multiprocessing
import os
import subprocess
import sys
import types
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any
from unittest import mock

from benchmarks.template import die_with
from towerflow.processes import process


def await_command(pipe: Connection, parent: int) -> None:
    """Receive a command `python -c CODE ARGUMENTS` and the descriptors that it inherits, and run it in this process."""
    die_with(parent)
    command, numbers = pipe.recv()
    # First out of the way, as one may arrive under the number that another must get.
    moved = []
    for _ in numbers:
        moved.append(fcntl.fcntl(fd := recv_handle(pipe), fcntl.F_DUPFD, max(numbers) + 1))
        os.close(fd)
    pipe.close()
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    code, *arguments = command[command.index("-c") + 1 :]
    sys.argv = ["-c", *arguments]
    exec(code, {})


class Spare:
    """A forked process that waits for its command. It has as much of Popen as towerflow uses."""

    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=await_command, args=(theirs, os.getpid()))
        with theirs:
            self._process.start()
        self.pid, self.kill = self._process.pid or 0, self._process.kill

    def start(self, command: Sequence[str], pass_fds: Sequence[int], **keywords: Any) -> "Spare":
        self._pipe.send((command, pass_fds))
        for fd in pass_fds:
            send_handle(self._pipe, fd, self.pid)
        return self

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int | None:
        self._process.join()
        return self.poll()

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


@contextlib.contextmanager
def spare_workers(count: int) -> Iterator[None]:
    """Within the block, towerflow's first `count` children are spares. Enter it before any thread has started."""
    spares = [Spare() for _ in range(count)]

    def popen(command: Sequence[str], **keywords: Any) -> Any:
        return spares.pop().start(command, **keywords) if spares else subprocess.Popen(command, **keywords)

    try:
        with mock.patch.object(process, "subprocess", types.SimpleNamespace(**{**vars(subprocess), "Popen": popen})):
            yield
    finally:
        for spare in spares:
            spare.kill()
