"""Reading a step's datapoints for a run of towers. There is a reader for each kind of dataflow, and all have `take`."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, length_of, state_of
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.lifecycle import release
from towerflow.dataflow.position import StreamPosition
from towerflow.dataflow.set_epoch import EpochSetter
from towerflow.dataflow.stage import Request, indexed_length, read
from towerflow.dataflow.stream import Stream, TowerStream
from towerflow.device.inputs import staging_for
from towerflow.device.worker import DeviceWorker
from towerflow.processes.error_context import error_context
from towerflow.processes.serialization import Serialized
from towerflow.utils import seeding


class FlowCopy:
    """A device's own copy of a dataflow, as `flow`. The chief's is the dataflow itself."""

    def open(self, sent: DataFlow | Serialized) -> str | None:
        """Take the dataflow that the chief has sent. Return what is wrong if this machine cannot use it."""
        self.flow: Any = sent
        if isinstance(sent, Serialized):
            try:
                self.flow = sent.open(share=True)
            except Exception as error:  # such as a memory-mapped file that this machine lacks
                return str(error)
            state_of(self.flow).keep_packed(sent)  # its data processes then share the same arrays
        return None


class IndexedReader:
    """Computes some towers' datapoints of an indexed flow. `sharers` such readers share the machine's processes."""

    def __init__(
        self, flow: Any, towers: range, all_towers: int, split: bool, sharers: int, device: torch.device | None = None
    ) -> None:
        self._flow, self._towers, self._all_towers, self._split = flow, towers, all_towers, split
        self._sharers = sharers
        self._staging = staging_for(flow, device, 1 if split else len(towers)) if device else None
        self._next_step: int | None = None

    @classmethod
    def install(cls, worker: DeviceWorker, copy: FlowCopy, split: bool) -> None:
        """Have a device read its own towers' data."""
        sharers = len(worker.placement.ranks_beside(worker.rank))
        worker.read_from(cls(copy.flow, worker.towers, worker.placement.towers, split, sharers, worker.runner.device))

    def _requests(self, step: int) -> Iterator[Request]:
        length = indexed_length(self._flow)
        for number in itertools.count(step):
            if self._split:
                yield *divmod(number, length), self._towers, self._all_towers
            else:
                for tower in self._towers:
                    yield divmod(number * self._all_towers + tower, length)

    def take(self, step: int) -> list[Any]:
        """Return the towers' datapoints for any step. Consecutive steps are read ahead."""
        if step != self._next_step:
            self._answers = read(self._flow, self._requests(step), self._sharers, self._staging)
        self._next_step = step + 1
        if self._split:
            return next(self._answers)
        return list(itertools.islice(self._answers, len(self._towers)))


class StreamReader:
    """Reads a flow that can only be iterated, in the chief and for all towers."""

    def __init__(self, stream: Stream, towers: int, split: bool) -> None:
        self.stream, self._towers, self._split = stream, towers, split

    def take(self, step: int) -> list[Any]:
        """Return the towers' next datapoints."""
        if self._split:
            return datapoints.split(self.stream.take(1)[0], range(self._towers), self._towers)
        return self.stream.take(self._towers)


def open_shards(source: PerTowerInput, own: range, towers: int, seed: int) -> dict[int, DataFlow]:
    """Return the dataflow of each of the `own` towers."""
    flows = {}
    for tower in own:
        with error_context(f"opening the data of tower {tower}"):
            flows[tower] = source.open(tower, towers, seed)
    return flows


class ShardReader:
    """Reads some towers' shards of a `PerTowerInput`, one datapoint ahead, so that their end is known in time."""

    def __init__(self, worker: DeviceWorker, source: PerTowerInput, own: range, seed: int, first_epoch: int) -> None:
        self._worker, self._seed = worker, seed
        self._flows = open_shards(source, own, worker.placement.towers, seed)
        self._epochs = {tower: EpochSetter(flow, seed, first_epoch) for tower, flow in self._flows.items()}
        self._heard = self._users_epochs()
        self.seek([None] * len(own))

    @classmethod
    def install(cls, worker: DeviceWorker, copy: FlowCopy, seed: int, first_epoch: int) -> "ShardReader":
        """Have a device read its own towers' shards, and return its reader."""
        worker.read_from(reader := cls(worker, copy.flow, worker.towers, seed, first_epoch))
        return reader

    def lengths(self) -> list[int | None]:
        """Return each shard's length, or None for one that has none."""
        return [length_of(flow) for flow in self._flows.values()]

    def positions(self) -> list[StreamPosition]:
        """Return where each shard stands."""
        return [shard.state_dict() for shard in self._shards.values()]

    def seek(self, positions: list[Any]) -> None:
        """Go on from what `positions` returned. A None is the start."""
        pairs = zip(self._flows.items(), positions, strict=True)
        self._shards = {tower: TowerStream(flow, position, self._epochs[tower]) for (tower, flow), position in pairs}
        self._ahead: list[Any] = []

    def _users_epochs(self) -> list[int | None]:
        return next((epochs.users_epochs() for epochs in self._epochs.values() if epochs.has_users_calls), [])

    def new_epochs(self) -> list[int | None]:
        """Return the numbers that a callback has given to `set_epoch` since the last read, if it has."""
        heard, self._heard = self._heard, self._users_epochs()
        return [] if heard == self._heard else self._heard

    def repeat_set_epoch(self, numbers: list[int | None]) -> None:
        """Make those calls on a worker's shards, as a callback reaches only the chief's."""
        for epochs in self._epochs.values() if self._worker.rank else ():
            epochs.give(numbers)

    def look_ahead(self, new_pass: bool, step: int) -> bool:
        """Read each tower's next datapoint, and return whether any tower of any device has one."""
        self._ahead = []
        with self._worker.meter.during("data"):
            for tower, shard in self._shards.items():
                with error_context(f"reading data for tower {tower}"):
                    self._ahead.append(shard.look_ahead(new_pass))
        self._heard = self._users_epochs()
        seeding.seed_globals(seeding.derive(self._seed, "ahead", step))  # whichever towers the chief has
        has_more = any(datapoint is not None for datapoint in self._ahead)
        reads_all = len(self._shards) == self._worker.placement.towers
        return has_more if reads_all else any(self._worker.control.gather_plain(has_more))

    def take(self, step: int) -> list[Any]:
        """Return what `look_ahead` has read."""
        return self._ahead

    def close(self) -> None:
        """End the shards' threads and processes."""
        for tower, flow in self._flows.items():
            self._epochs[tower].close()
            release(flow)
