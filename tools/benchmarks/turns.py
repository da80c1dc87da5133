"""Keeping the engines' endless loops alive, and letting them take turns."""

import contextlib
import multiprocessing.connection
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import send_handle
from typing import Any

from benchmarks.processes import Interpreter, Process, engine_of, python_path
from benchmarks.specs import FEATURES, Measurement, Results, TrainingSpec
from benchmarks.timing import interleave


class Template:
    """The command's side of `benchmarks.template`, which forks the ranks of all engines that share a checkout."""

    def __init__(self, name: str, cleanup: contextlib.ExitStack) -> None:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-"))
        self._pipe, theirs = multiprocessing.connection.Pipe()
        with theirs:
            cleanup.callback(self._pipe.close)
            arguments = ["-m", "benchmarks.template", str(theirs.fileno()), str(os.getpid())]
            self._process = Interpreter(name, arguments, folder, {"OMP_NUM_THREADS": "1"}, [theirs.fileno()])
            cleanup.callback(self._process.kill)

    def fork(self, folder: str, variables: Mapping[str, str], terminal: int, pipe: int) -> int:
        """Start a rank, and return its process id."""
        try:
            self._pipe.send((folder, variables))
            for fd in (terminal, pipe):
                send_handle(self._pipe, fd, self._process.pid)
            return self._pipe.recv()
        except (EOFError, OSError):
            raise self._process.failure() from None


_templates: dict[str, Template] = {}  # by import path
_template_cleanup = contextlib.ExitStack()


@contextlib.contextmanager
def keeping_templates() -> Iterator[None]:
    """Enclose the calls of `take_turns`, which share their templates. Those end with the block."""
    with _template_cleanup:
        _template_cleanup.callback(_templates.clear)
        yield


class Rank(Process):
    """One rank of the named engine, which runs in `folder` and talks through `pipe`."""

    def __init__(self, name: str, folder: str, variables: Mapping[str, str], pipe: int) -> None:
        super().__init__(name)
        if (path := python_path(name)) not in _templates:
            _templates[path] = Template(name, _template_cleanup)
        with self._terminal() as terminal:
            self.pid = _templates[path].fork(folder, variables, terminal, pipe)


class RunningEngine:
    """The ranks of one engine's training loop. Between turns they are stopped, so that not even a thread runs."""

    def __init__(self, name: str, spec: TrainingSpec, cleanup: contextlib.ExitStack) -> None:
        self._ranks: dict[Any, Process] = {}  # by the pipe to each
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-"))
        ranks = 1 if name.startswith("towerflow") or name in FEATURES else spec.devices  # it starts its own workers
        for rank in range(ranks):
            variables: dict[str, object] = {"TMPDIR": folder}
            if ranks > 1:  # as torchrun sets them
                variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            ours, theirs = multiprocessing.connection.Pipe()
            with theirs:
                cleanup.callback(ours.close)
                texts = {key: str(value) for key, value in variables.items()}
                self._ranks[ours] = Rank(name, folder, texts, theirs.fileno())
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
