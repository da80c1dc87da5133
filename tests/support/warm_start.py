"""Workers and data processes that are forked from a process that has imported torch, which saves each four seconds.

They are still real processes that get everything by message. Tests marked `fresh_workers`, and every program that a
test runs, start theirs as users do.
"""

import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import types
from multiprocessing import reduction
from unittest import mock

from tests.support.quick_start import deferred_dynamo
from towerflow.device import service

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", service.__name__, "towerflow.strategies.sharded", "tests.support.kit"]
)


@functools.cache
def start_server():
    """Return once the server has its imports, which could outlast a test's timeout for steps."""
    # Python 3.11's server preloads without our `sys.path`, and silently skips what it cannot find.
    path = os.pathsep.join([os.environ["PYTHONPATH"], *sys.path])
    with mock.patch.dict(os.environ, {"PYTHONPATH": path, deferred_dynamo.VARIABLE: ""}):
        (first := _context.Process(target=int)).start()
        first.join()


class _Descriptor:
    def __init__(self, fd):
        self.fd = fd

    def __reduce__(self):
        return _receive, (reduction.DupFd(self.fd),)


def _receive(duplicate):
    return duplicate.detach()


def _run(start, fds, environment):
    from towerflow.processes import process

    signal.pthread_sigmask(signal.SIG_BLOCK, [*process.STOP_SIGNALS, signal.SIGRTMIN])
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = start.pop("path")
    multiprocessing.current_process()._config["daemon"] = False
    process._run_child(**{**start, "fds": fds, "parent": os.getppid()})


class _Forked:
    """As much of Popen as towerflow uses."""

    def __init__(self, start):
        start_server()
        arguments = (start, [_Descriptor(fd) for fd in start["fds"]], dict(os.environ))
        self._process = _context.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode

    def send_signal(self, number):
        try:
            os.kill(self.pid, number) if self._process._popen.returncode is None else None
        except ProcessLookupError:
            return

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _popen(command, **keywords):
    return _Forked(json.loads(command[-1]))


stand_in = types.SimpleNamespace(**{**vars(subprocess), "Popen": _popen})
