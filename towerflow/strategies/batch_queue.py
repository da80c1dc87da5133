"""The datapoints that the asynchronous trainer has read, and that no device has yet."""

import collections
from collections.abc import Callable
from typing import Any

from towerflow.chief.feed import Feed
from towerflow.errors import StopTraining
from towerflow.utils import seeding

_FIRST_STOCK, _MOST_STOCK = 4, 64  # for each device


class BatchQueue:
    """A flow that needs the global generators can be read only between device 0's towers, so a stock is kept of it."""

    def __init__(self, feed: Feed, devices: int) -> None:
        self.points: collections.deque[Any] = collections.deque()
        self._feed, self._most_stock = feed, _MOST_STOCK * devices
        self._takes_turns = devices > 1 and feed.needs_global_generators
        self.stock = _FIRST_STOCK * devices if self._takes_turns else 1
        self._end: StopTraining | None = None

    def replace(self, points: list[Any]) -> None:
        """Make these the queue's only datapoints."""
        self.points = collections.deque(points)

    def put_first(self, points: list[Any]) -> None:
        """Put datapoints at the front of the queue, in their order."""
        self.points.extendleft(reversed(points))

    def fill(self, read_step: Callable[[], list[Any]], wanted: int, needed: bool) -> None:
        """Read until `wanted` are queued. Unless one is `needed` for this step, never wait, and never end the run."""
        if self._takes_turns and not seeding.owns_globals():
            if not self.points:
                self.stock = min(2 * self.stock, self._most_stock)
            return
        while len(self.points) < wanted and not self._end:
            if (self.points or not needed) and not self._feed.has_more_now():
                break
            try:
                self.points += read_step()
            except StopTraining as end:
                self._end = end
        if needed and not self.points and self._end:
            raise self._end
