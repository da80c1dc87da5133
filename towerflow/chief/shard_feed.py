"""Feeding each tower from its own shard of a `PerTowerInput`."""

from collections.abc import Callable, Sequence
from typing import Any

from towerflow.chief.feed import Feed, copy_to_devices
from towerflow.cluster.pool import WorkerPool
from towerflow.dataflow.base import state_of
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.position import DataPosition
from towerflow.device.readers import ShardReader
from towerflow.placement import Placement
from towerflow.utils import seeding

NO_SHARD_HAS_DATA = (
    "No tower of the PerTowerInput has a datapoint. Check its function, and return something that can be "
    "iterated again in each epoch. BatchData drops a batch that is not full, unless remainder=True."
)


class ShardFeed(Feed):
    """With `ends_epochs`, each pass over the shards is an epoch. Otherwise one pass follows another."""

    needs_global_generators = True

    def __init__(
        self,
        source: PerTowerInput,
        placement: Placement,
        seed: int,
        chief_reads_all: bool,
        ends_epochs: bool,
        first_epoch: int,
    ) -> None:
        super().__init__(placement)
        self.flow, self._seed, self._first_epoch = source, seed, first_epoch
        self._chief_reads_all, self.ends_epochs = chief_reads_all, ends_epochs
        self._close_reader: Callable[[], None] = lambda: None
        self._has_more: bool | None = None  # None until the readers have looked
        self._may_begin = True

    def install(self, pool: WorkerPool) -> None:
        self._pool, start = pool, (self._seed, self._first_epoch)
        if not self._chief_reads_all and (copy := copy_to_devices(pool, self.flow)):
            self._reader = pool.create(ShardReader.install, pool.worker, copy, *start)
        else:
            everyone = range(self._placement.towers)
            self._chiefs_reader = self._reader = ShardReader(pool.worker, self.flow, everyone, *start)
        self._close_reader = self._reader.close
        lengths = [length for theirs in self._ask(self._reader.lengths) for length in theirs]
        self._length = None if None in lengths else max(lengths)
        if self._length == 0:
            raise ValueError(NO_SHARD_HAS_DATA)

    def _ask(self, method: Callable[..., Any], *arguments: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Call a method on every reader, wherever they are."""
        if self._chiefs_reader:
            return [method(*arguments, *(each or ()))]
        return self._pool.run(method, *arguments, each=each)

    def _read_next(self, new_pass: bool) -> bool:
        if self._chiefs_reader:
            return self._reader.look_ahead(new_pass, self.steps)
        return self._pool.run(self._reader.look_ahead, new_pass, self.steps, is_answered=False)[0]

    def _look_ahead(self) -> bool:
        if not self._chiefs_reader and (epochs := self._reader.new_epochs()):
            self._ask(self._reader.repeat_set_epoch, epochs)
        if self._has_more is None:
            self._has_more = self._read_next(new_pass=False)
        return self._has_more

    def _before_reading(self) -> None:
        if not self._look_ahead() and (self._may_begin or not self.ends_epochs):
            self._may_begin = False
            if not self._read_next(new_pass=True):
                raise ValueError(NO_SHARD_HAS_DATA)
        self._has_more = None

    def pass_has_ended(self) -> bool:
        # Only after it has said so does a new pass begin, so that no step has data of two epochs.
        self._may_begin = not self._look_ahead()
        return self._may_begin

    def steps_in_pass(self) -> int | None:
        if self._length is None and not self.ends_epochs:
            return None
        return self._length or 1  # with `ends_epochs` only a guess, as a loader may misjudge its length or have none

    def describe(self) -> dict[str, Any]:
        return {"kind of data": "PerTowerInput"}

    def state_dict(self) -> DataPosition:
        with seeding.preserved_globals():  # or saving would change what callbacks draw
            self._look_ahead()
        shards = [position for theirs in self._ask(self._reader.positions) for position in theirs]
        return {"steps": self.steps, "may_begin": self._may_begin, "shards": shards}

    def load_state_dict(self, state: DataPosition) -> None:
        self.steps, self._may_begin, self._has_more = state["steps"], state["may_begin"], None
        shards = state["shards"]
        self._ask(self._reader.seek, each=[shards] if self._chiefs_reader else self._placement.by_device(shards))

    def close(self) -> None:
        self._close_reader()
        state_of(self.flow).keep_packed(None)
