"""Feeding each tower from its own share of a PerTowerInput."""

from collections.abc import Callable, Sequence
from typing import Any

from towerflow.chief.feed import Feed, pack_for_workers, send_to_devices
from towerflow.dataflow.base import DataFlow, length_of, place_of
from towerflow.dataflow.epochs import Epochs
from towerflow.dataflow.lifecycle import release
from towerflow.dataflow.shards import PerTowerInput, Shard
from towerflow.device.worker import Group, Share
from towerflow.placement import Placement
from towerflow.processes.error_context import error_context
from towerflow.utils import seeding

NO_SHARD_HAS_DATA = (
    "No tower of the PerTowerInput has a datapoint. Check its function, and return something that can be "
    "iterated again in each epoch. BatchData drops a batch that is not full, unless remainder=True."
)


def open_shards(source: PerTowerInput, own: range, towers: int, seed: int) -> dict[int, DataFlow]:
    flows = {}
    for tower in own:
        with error_context(f"opening the data of tower {tower}"):
            flows[tower] = source.open(tower, towers, seed)
    return flows


def reaches_devices(devices: Any, key: Any, source: PerTowerInput) -> bool:
    """Put the source into every device's `local[key]`. False if the chief must read every shard."""
    if devices.count == 1:
        devices.group.local[key] = source
        return True
    parcel = pack_for_workers(source)
    return parcel is not None and send_to_devices(devices, key, source, parcel)


class _Shards:
    """One device's side."""

    def __init__(self, flows: dict[int, DataFlow], seed: int, first_epoch: int) -> None:
        self.flows, self._seed = flows, seed
        self.epochs = {tower: Epochs(flow, seed, first_epoch) for tower, flow in flows.items()}
        self._heard = self._users_epochs()
        self.load([None] * len(flows))

    def load(self, states: list[Any]) -> None:
        pairs = zip(self.flows.items(), states, strict=True)
        self.streams = {tower: Shard(flow, state, self.epochs[tower]) for (tower, flow), state in pairs}
        self.ahead: list[Any] = []

    def _users_epochs(self) -> list[int | None]:
        return next((epochs.users_epochs() for epochs in self.epochs.values() if epochs.has_users_calls), [])

    def news_of_epochs(self) -> list[int | None]:
        """The numbers that a callback has given to `set_epoch` since the last read, if it has."""
        heard, self._heard = self._heard, self._users_epochs()
        return [] if heard == self._heard else self._heard

    def look_ahead(self, new_pass: bool, step: int) -> bool:
        self.ahead = []
        for tower, stream in self.streams.items():
            with error_context(f"reading data for tower {tower}"):
                self.ahead.append(stream.look_ahead(new_pass))
        self._heard = self._users_epochs()
        seeding.seed_globals(seeding.derive(self._seed, "ahead", step))  # whichever towers the chief has
        return any(datapoint is not None for datapoint in self.ahead)

    def take(self, step: int) -> list[Any]:
        return self.ahead


class ShardFeed(Feed):
    """The chief's side. With `ends_epochs`, each pass is an epoch; otherwise one pass follows another."""

    def __init__(
        self,
        source: PerTowerInput,
        placement: Placement,
        seed: int,
        chief_reads_all: bool,
        ends_epochs: bool,
        first_epoch: int,
    ) -> None:
        self.flow, self._placement, self._seed, self._first_epoch = source, placement, seed, first_epoch
        self._chief_reads_all, self.ends_epochs = chief_reads_all, ends_epochs
        self.split = self.indexed = self.is_live = False
        self.length, self.steps = None, 0
        self._own: _Shards | None = None
        self._has_more: list[bool] | None = None  # for each reader; None until they have looked
        self._may_begin = True

    def install(self, devices: Any) -> None:
        self._devices, towers = devices, self._placement.towers
        self._chief_reads_all = self._chief_reads_all or not reaches_devices(devices, "flow", self.flow)
        if self._chief_reads_all:
            flows = open_shards(self.flow, range(towers), towers, self._seed)
            self._own = _Shards(flows, self._seed, self._first_epoch)
        else:
            devices.run(_install, self._seed, self._first_epoch)
            self._own = devices.group.local["reader"]
        lengths = [length for theirs in self._ask(_lengths) for length in theirs]
        self.length = None if None in lengths else max(lengths)
        if self.length == 0:
            raise ValueError(NO_SHARD_HAS_DATA)

    def _ask(self, function: Callable[..., Any], *arguments: Any, each: Sequence[Any] | None = None) -> list[Any]:
        if self._chief_reads_all:
            return [function(self._own, *arguments, *(each or ()))]
        return self._devices.run(_on_shards, function, *arguments, each=each)

    def steps_in_pass(self) -> int:
        """With `ends_epochs` it is only a guess, as a loader may misjudge its length or have none."""
        return self.length or (1 if self.ends_epochs else super().steps_in_pass())

    def describe(self) -> dict[str, Any]:
        return {"kind of data": "PerTowerInput"}

    def close(self) -> None:
        if self._own:
            for tower, flow in self._own.flows.items():
                self._own.epochs[tower].close()
                release(flow)
        place_of(self.flow).cache.clear()
        self._own = None

    def _look_ahead(self) -> list[bool]:
        if self._own and not self._chief_reads_all and (epochs := self._own.news_of_epochs()):
            self._devices.run(_give_epochs, epochs)
        if self._has_more is None:
            self._has_more = self._ask(_Shards.look_ahead, False, self.steps)
        return self._has_more

    def pass_has_ended(self) -> bool:
        """Only after it has said so does a new pass begin, so that no step has data of two epochs."""
        self._may_begin = not any(self._look_ahead())
        return self._may_begin

    def deal(self) -> list[Share]:
        if not any(self._look_ahead()) and (self._may_begin or not self.ends_epochs):
            self._has_more, self._may_begin = self._ask(_Shards.look_ahead, True, self.steps), False
            if not any(self._has_more):
                raise ValueError(NO_SHARD_HAS_DATA)
        self._has_more = None
        self.steps += 1
        if self._chief_reads_all and self._own:
            return list(self._placement.by_device(self._own.ahead))
        return [self.steps for _ in self._placement.devices]

    @property
    def needs_global_generators(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        with seeding.preserved_globals():  # or saving would change what callbacks draw
            self._look_ahead()
        shards = [state for theirs in self._ask(_states) for state in theirs]
        return {"steps": self.steps, "may_begin": self._may_begin, "shards": shards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self._may_begin, self._has_more = state["steps"], state["may_begin"], None
        shards = state["shards"]
        self._ask(_Shards.load, each=[shards] if self._chief_reads_all else self._placement.by_device(shards))


def _install(group: Group, seed: int, first_epoch: int) -> None:
    source = group.local.pop("flow")
    group.local["reader"] = _Shards(open_shards(source, group.towers, group.placement.towers, seed), seed, first_epoch)


def _give_epochs(group: Group, numbers: list[int | None]) -> None:
    """A callback reaches only the chief's shards, so its calls are repeated on the workers'."""
    for epochs in group.local["reader"].epochs.values() if group.link.rank else ():
        epochs.give(numbers)


def _on_shards(group: Group, function: Callable[..., Any], *arguments: Any) -> Any:
    with group.meter.during("data" if function is _Shards.look_ahead else "callbacks"):
        return function(group.local["reader"], *arguments)


def _lengths(shards: _Shards) -> list[int | None]:
    return [length_of(flow) for flow in shards.flows.values()]


def _states(shards: _Shards) -> list[dict[str, Any]]:
    return [stream.state_dict() for stream in shards.streams.values()]
