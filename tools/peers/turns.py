"""Engines that stay alive and take short turns, so that a machine's changing speed hits them all alike."""

import contextlib
import multiprocessing.connection
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from peers.case import Case, Reading
from peers.processes import Process, scratch_folder
from peers.rounds import Results, interleave


class Contestant:
    """One engine's processes. Between turns they are stopped, so that not even a thread of theirs runs."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self._ranks: dict[Any, Process] = {}  # by the pipe to each

    def start(self, function: str, case: Case, folder: Path) -> None:
        ranks = 1 if self.engine == "towerflow" else case.devices  # it starts its own workers
        for rank in range(ranks):
            variables = {"OMP_NUM_THREADS": 1}
            if ranks > 1:  # as torchrun sets them
                variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            ours, theirs = multiprocessing.connection.Pipe()
            with theirs:
                arguments = ["-m", "peers.engines", str(theirs.fileno()), str(os.getpid())]
                texts = {name: str(value) for name, value in variables.items()}
                self._ranks[ours] = Process(arguments, folder, texts, [theirs.fileno()])
                ours.send((function, case, rank))

    def answers(self) -> list[Reading]:
        """One from each rank, in their order."""
        answers: dict[Any, Reading] = {}
        while awaited := self._ranks.keys() - answers.keys():
            ready: list[Any] = multiprocessing.connection.wait(awaited)
            for pipe in ready:
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, OSError):
                    raise self._ranks[pipe].failure(self.engine) from None
        for process in self._ranks.values():
            process.signal(signal.SIGSTOP)
        return [answers[pipe] for pipe in self._ranks]

    def ask(self, request: str) -> list[Reading]:
        for pipe, process in self._ranks.items():
            process.signal(signal.SIGCONT)
            with contextlib.suppress(OSError):  # `answers` says why it has gone
                pipe.send(request)
        return self.answers()

    def take_turn(self) -> Reading:
        return max(self.ask("turn"), key=lambda reading: reading["seconds"])

    def kill(self) -> None:
        for pipe, process in self._ranks.items():
            process.kill()
            pipe.close()


@contextlib.contextmanager
def _started(engine: str, function: str, case: Case) -> Iterator[Contestant]:
    with scratch_folder() as folder:
        contestant = Contestant(engine)
        try:
            contestant.start(function, case, folder)
            yield contestant
        finally:
            contestant.kill()


def take_turns(engines: Sequence[tuple[str, str, Case]], rounds: int) -> Results:
    """Each engine is a name, its function in `peers.engines`, and its case. Its last reading has the loss."""
    with contextlib.ExitStack() as stack:
        contestants = {engine[0]: stack.enter_context(_started(*engine)) for engine in engines}
        for contestant in contestants.values():
            contestant.answers()  # the first turn is taken unasked, and only warms up
        results = interleave(list(contestants), lambda name: contestants[name].take_turn(), rounds)
        for name, contestant in contestants.items():
            results[name][-1] |= contestant.ask("loss")[0]
    return results
