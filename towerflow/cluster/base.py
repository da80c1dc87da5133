"""The base class of Ray and Spark clusters. All that such an engine must do is to run a task for each rank at once."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from towerflow.utils import checks

BUSY_SECONDS = 20  # for resources that the cluster has, but that others hold

# Data that the engine holds, by name: for each dataset, the shards that one rank was assigned.
Shards = dict[str, list[Any]]
# Called on a worker with its rank, its GPU's index or None, its cores, and a function that fetches its shards.
Task = Callable[[int, int | None, int, Callable[[], Shards]], None]
# Returns the engine's report of a task that has failed, if there is one.
EngineFailure = Callable[[], str | None]


class TooFewResources(RuntimeError):
    """The cluster has no room for the workers that the run needs."""


@dataclass(frozen=True)
class Request:
    """A run asks for `count` workers of `threads` threads, or with None for as many as fit, up to `most`."""

    count: int | None
    most: int
    threads: int | None


@dataclass(frozen=True)
class Offer:
    """A cluster grants `count` workers of `cores` cores. The driver listens on one address, and they use the other."""

    count: int
    cores: int
    listen_on: str
    reach_at: str


class Cluster:
    """An engine that starts the ranks of a run. A run that loses one is restarted, up to `max_restarts` times."""

    name: str

    def __init__(self, num_workers: int | None, max_restarts: int, start_timeout: float | None) -> None:
        self.num_workers = None if num_workers is None else checks.whole_number("num_workers", num_workers)
        self.max_restarts = checks.whole_number("max_restarts", max_restarts, minimum=0)
        self.start_timeout = None if start_timeout is None else checks.positive_number("start_timeout", start_timeout)
        self.datasets: dict[str, Any] = {}  # Ray datasets or Spark RDDs, to be divided among the ranks

    def with_datasets(self, datasets: dict[str, Any]) -> "Cluster":
        """Return a copy of the cluster that divides these datasets, given by name, among its ranks."""
        other = copy.copy(self)
        other.datasets = datasets
        return other

    def session(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the engine has a session: the caller's, or else one that ends with the block."""
        raise NotImplementedError

    def count_machines(self) -> int:
        """Return the number of machines that can run a worker."""
        raise NotImplementedError

    def offer(self, request: Request) -> Offer:
        """Return the workers that `request` gets, or raise TooFewResources."""
        raise NotImplementedError

    def running(self, offer: Offer, task: Task) -> contextlib.AbstractContextManager[EngineFailure]:
        """Return a context in which `task` runs on each worker of `offer`. It yields an `EngineFailure`."""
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
