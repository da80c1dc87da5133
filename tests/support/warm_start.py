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
import threading
import types
from multiprocessing import forkserver, reduction
from unittest import mock

from tests.support.quick_start import deferred_dynamo
from towerflow.device import service
from towerflow.processes import process

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", service.__name__, "towerflow.strategies.sharded", "torchmetrics", "tests.support.kit"]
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


def _die_with_starter():
    """The kernel ties this process to the server, which outlives a worker that is killed."""
    multiprocessing.parent_process().join()
    os._exit(1)


def _fork_children_from(address):
    """A worker's own data processes come from the same server, which multiprocessing would start anew."""
    server = forkserver._forkserver
    server._forkserver_address, server.ensure_running = address, int
    process.subprocess = _subprocess_with(functools.partial(_Forked, is_nested=True))


def _run(start, fds, environment, address, is_nested):
    signal.pthread_sigmask(signal.SIG_BLOCK, [*process.STOP_SIGNALS, signal.SIGRTMIN])
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = start.pop("path")
    multiprocessing.current_process()._config["daemon"] = False
    _fork_children_from(address)
    if is_nested:
        threading.Thread(target=_die_with_starter, daemon=True).start()
    process._run_child(**{**start, "fds": fds, "parent": os.getppid()})


class _Forked:
    """As much of Popen as towerflow uses."""

    def __init__(self, command, is_nested=False, **keywords):
        if not is_nested:
            start_server()
        start = json.loads(command[-1])
        fds = [_Descriptor(fd) for fd in start["fds"]]
        arguments = (start, fds, dict(os.environ), forkserver._forkserver._forkserver_address, is_nested)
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


def _subprocess_with(popen):
    return types.SimpleNamespace(**{**vars(subprocess), "Popen": popen})


stand_in = _subprocess_with(_Forked)
