"""An engine's side of taking turns."""

import time
from multiprocessing.connection import Connection

from peers.case import Reading
from peers.work import Work


class Clock:
    def __init__(self, work: Work, pipe: Connection) -> None:
        self._work, self._pipe = work, pipe
        self._steps = -work.case.warm_up_steps  # timed ones, in this turn
        self._started = 0.0

    def tick(self) -> None:
        """Call it after every step."""
        self._steps += 1
        if self._steps == 0:
            self._started = time.perf_counter()
        elif self._steps == self._work.case.timed_steps:
            self.end_turn({"seconds": (time.perf_counter() - self._started) / self._steps})

    def end_turn(self, reading: Reading) -> None:
        """Returns when the next turn begins."""
        self._pipe.send(reading)
        while self._pipe.recv() == "loss":
            self._pipe.send({"loss": self._work.loss_now()})
        self._steps = -self._work.case.warm_up_steps
