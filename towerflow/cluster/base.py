"""What towerflow asks of an engine: to run one function on each of some workers, all at once."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from towerflow.utils import checks

BUSY_SECONDS = 20  # for resources that the cluster has, but that others hold

# Data that the engine holds, by name: for each, a worker's list of the shards that it was dealt.
Shards = dict[str, list[Any]]
# Called on a worker with its rank, its GPU's index or None, its cores, and a function that fetches its shards.
Task = Callable[[int, int | None, int, Callable[[], Shards]], None]


class TooFewResources(RuntimeError):
    pass


@dataclass(frozen=True)
class Request:
    count: int | None  # None for as many as fit
    most: int
    threads: int | None


@dataclass(frozen=True)
class Offer:
    count: int
    cores: int
    listen_on: str  # the caller's own address, and the one under which workers know it
    reach_at: str


class Cluster:
    name: str

    def __init__(self, num_workers: int | None, max_restarts: int, start_timeout: float | None) -> None:
        self.num_workers = None if num_workers is None else checks.whole_number("num_workers", num_workers)
        self.max_restarts = checks.whole_number("max_restarts", max_restarts, minimum=0)
        self.start_timeout = None if start_timeout is None else checks.positive_number("start_timeout", start_timeout)
        self.datasets: dict[str, Any] = {}  # the engine's own, to be dealt out among the workers

    def session(self) -> contextlib.AbstractContextManager[None]:
        """Inside, there is one: the caller's, or else one that ends with the block."""
        raise NotImplementedError

    def count_machines(self) -> int:
        raise NotImplementedError

    def offer(self, request: Request) -> Offer:
        raise NotImplementedError

    def running(self, offer: Offer, task: Task) -> contextlib.AbstractContextManager[Callable[[], str | None]]:
        """Yields a function that gives the engine's report of a failed task, if there is one."""
        raise NotImplementedError

    def _fit(self, request: Request, room: int, what: str, fix: str) -> int:
        count = request.count or min(room, request.most) or 1
        if count > room and self.start_timeout is None:
            raise TooFewResources(
                f"The run needs {count} worker(s), but {self.name} has room for {room}: {what}. Ask for fewer workers, "
                f"on which the towers take turns, or {fix}. To wait for a cluster that grows, set start_timeout."
            )
        return count

    def _explain_wait(self, count: int, seconds: float) -> TooFewResources:
        return TooFewResources(
            f"{self.name} did not find room for {count} worker(s) at once within {seconds:g} seconds. End the other "
            "work on it, ask for fewer workers, or raise start_timeout."
        )
