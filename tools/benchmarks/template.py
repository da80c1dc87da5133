"""A process that imports torch once, and forks the ranks of the engines, which saves each of them seconds.

The command runs it as `python -m benchmarks.template PIPE PARENT_PID`.
"""

import ctypes
import os
import signal
import sys
import tempfile
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from benchmarks.timers import StepTimer
from benchmarks.workloads import Workload

PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Tie this process to its parent, as a stopped process would otherwise outlive a killed command."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def fork_ranks(requests: Connection) -> Connection:
    """Fork a rank for each request. It returns only in a rank, with that rank's pipe to the command."""
    template = os.getpid()
    while True:
        folder, variables = requests.recv()
        terminal, pipe = recv_handle(requests), recv_handle(requests)
        if not (pid := os.fork()):
            break
        os.setpgid(pid, pid)  # a rank is never reaped, so its group's number cannot pass to a stranger
        os.close(terminal)
        os.close(pipe)
        requests.send(pid)
    die_with(template)
    requests.close()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(terminal, stream.fileno())
    os.close(terminal)
    os.chdir(folder)
    os.environ.update(variables)
    tempfile.tempdir = folder
    return Connection(pipe)


def main() -> None:
    fd, parent = map(int, sys.argv[1:])
    die_with(parent)
    import_module("torch._dynamo")  # as every engine's first optimizer would
    pipe = fork_ranks(Connection(fd))
    name, spec, rank = pipe.recv()
    work = Workload(spec, rank)
    import_module(f"benchmarks.{spec.module}").run(name, work, StepTimer(work, pipe))


if __name__ == "__main__":
    main()
