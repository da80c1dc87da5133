"""Running the model in eval mode over a flow: a batch for each device in each round, results in order."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from towerflow.dataflow.base import DataFlow, inputs_of, length_of, place_of, restart, separate_copy, set_seed, stages
from towerflow.dataflow.combine import JoinData
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.lifecycle import release, rewind
from towerflow.dataflow.passes import LocallyShuffleData, RepeatedData
from towerflow.dataflow.shards import PerTowerInput
from towerflow.dataflow.stage import DataFromIterable, Stage, can_rewind, extent, is_builtin, is_indexed, one_pass, read
from towerflow.model import all_modules
from towerflow.towers import outputs
from towerflow.towers.blame import doing
from towerflow.towers.buffers import Buffers
from towerflow.towers.feed import open_indexed, pack_indexed
from towerflow.towers.group import Group
from towerflow.towers.shard_feed import NO_SHARD_HAS_DATA, for_each_device, open_shards
from towerflow.utils import logger, seeding
from towerflow.utils.parcel import Parcel

# A device's part in a round: the batch's number, and the batch itself unless the device reads it.
Turn = tuple[int, Any]

_EMPTY = (
    "The validation dataflow is empty. Check its source and batch it with BatchData(..., remainder=True). "
    "An iterator gives only one pass, so pass a list or a DataFlow instead."
)


class Evaluation:
    def __init__(self, trainer: Any, flow: DataFlow, ranks: Sequence[int], name: str) -> None:
        self._trainer, self._flow, self._ranks, self._name = trainer, flow, list(ranks), name
        self.own_flows = [flow]
        self._seed = seeding.derive(trainer.seed, "validation")
        restart(flow, self._seed)
        self._length = length_of(flow)
        if self._length == 0:
            raise ValueError(_EMPTY)
        if self._length is None and any(isinstance(s, RepeatedData) and s.num == -1 for s in _unbounded(flow)):
            raise ValueError("The validation dataflow is endless. Remove its RepeatedData, or add FixedSizeData.")
        parcel = pack_indexed(flow) if self._ranks != [0] else None
        self._devices_read = parcel is not None
        if parcel:
            workers = trainer.devices.count - 1
            trainer.devices.run(_install, id(self), each=[flow, *[parcel] * workers])

    def run(self, names: Sequence[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        """Yield each batch's fetches. Close the generator, as the model is in eval mode until then."""
        trainer = self._trainer
        with _eval_mode(trainer):
            turns = enumerate(self._start_pass())
            while dealt := self._deal(turns, self._ranks):
                yield from self._evaluate(names, dealt)
                between_rounds()

    def try_first_batch(self, names: Sequence[str]) -> None:
        """On a copy of the pipeline, which may not expect a pass to be abandoned."""
        twin: Any = separate_copy(self._flow)
        set_seed(twin, self._seed)
        try:
            with _eval_mode(self._trainer):
                batches = map(twin._answer, [(0, 0)]) if is_indexed(twin) else _at_least_one(one_pass(twin))
                self._evaluate(names, self._deal(enumerate(batches), self._ranks[:1]))
        finally:
            release(twin)

    def _deal(self, turns: Iterator[Turn], ranks: Sequence[int]) -> dict[int, Turn]:
        with self._trainer.devices.watch, doing(f"reading data for {self._name}"):
            return dict(zip(ranks, turns, strict=False))

    def _evaluate(self, names: Sequence[str], dealt: dict[int, Turn]) -> list[list[Any]]:
        each = [dealt.get(rank) for rank in range(self._trainer.devices.count)]
        results = self._trainer.devices.run(_evaluate, id(self), self._name, names, each=each)
        return [results[rank] for rank in dealt if results[rank] is not None]

    def _start_pass(self) -> Iterator[Any]:
        """The batches, or a None for each if the devices read their own."""
        flow: Any = self._flow
        numbers, sharers = range(self._length or 0), len(self._ranks)
        if self._devices_read:
            shares = {rank: numbers[turn::sharers] for turn, rank in enumerate(self._ranks)}
            each = [shares.get(rank, ()) for rank in range(self._trainer.devices.count)]
            self._trainer.devices.run(_start_reading, id(self), sharers, each=each)
            return itertools.repeat(None, len(numbers))
        rewind(flow, self._seed)
        if is_indexed(flow):
            return read(flow, ((0, number) for number in numbers))
        batches = _at_least_one(self._streamed_pass())
        return map(copy_arrays, batches) if sharers > 1 else batches

    def _streamed_pass(self) -> Iterator[Any]:
        """A DataFlow may be endless and mean its length. Any other iterable ends, and may misjudge its length."""
        batches = one_pass(self._flow)
        kinds = [type(stage) for stage in stages(self._flow)]
        ends_by_itself = LocallyShuffleData not in kinds and any(issubclass(kind, DataFromIterable) for kind in kinds)
        yield from itertools.islice(batches, None if ends_by_itself else self._length)
        if can_rewind(self._flow) and next(batches, None) is not None:
            self._trainer.warn_once(f"Validation stops after the {self._length} batches of __len__; the flow has more.")


class ShardEvaluation:
    """The same for a PerTowerInput. In each round, every tower that has a batch left runs it, in tower order."""

    def __init__(self, trainer: Any, source: PerTowerInput, name: str) -> None:
        self._trainer, self._name = trainer, name
        seed = seeding.derive(trainer.seed, "validation")
        trainer.devices.run(_install_shards, id(self), seed, each=for_each_device(source, trainer.devices.count))
        self.own_flows = list(trainer.group.local[id(self)].values())

    def run(self, names: Sequence[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        with _eval_mode(self._trainer):
            for number in itertools.count():
                devices = self._trainer.devices.run(_evaluate_shards, id(self), self._name, names, number)
                if not any(devices):
                    if number == 0:
                        raise ValueError(NO_SHARD_HAS_DATA)
                    return
                yield from (result for results in devices for result in results if result is not None)
                between_rounds()


def _unbounded(flow: DataFlow) -> Iterator[DataFlow]:
    """The stages whose passes must end for this flow's to end."""
    if is_builtin(flow) and length_of(flow) is None and not (isinstance(flow, JoinData) and not is_indexed(flow)):
        yield flow
        for source in inputs_of(flow):
            yield from _unbounded(source)


def _at_least_one(batches: Iterator[Any]) -> Iterator[Any]:
    first = next(batches, None)
    if first is None:
        raise ValueError(_EMPTY)
    yield first
    yield from batches


@contextlib.contextmanager
def _eval_mode(trainer: Any) -> Iterator[None]:
    """Afterwards the modes, the buffers and the generators are as before, whichever batches the chief had."""
    trainer.devices.before_run()
    modes = [(module, module.training) for module in all_modules(trainer.model)]
    buffers = Buffers(trainer.model)
    values = buffers.copy()
    gpus = [device for device in trainer.placement.devices[:1] if device.type == "cuda"]
    if drift := trainer.devices.describe_drift():
        logger.warning("%s From this validation on, the chief's weights hold.", drift)
    trainer.model.eval()
    trainer.broadcast()
    try:
        with seeding.preserved_globals(), torch.random.fork_rng(gpus):
            yield
    finally:
        trainer.model.train(modes[0][1])  # some modules do more in `train` than set the flag
        for module, training in modes:
            module.training = training
        buffers.assign(values)
        trainer.broadcast()


def _install(group: Group, key: int, flow: Stage | Parcel) -> None:
    group.local[key] = open_indexed(flow) if isinstance(flow, Parcel) else flow


def _start_reading(group: Group, key: int, sharers: int, numbers: Sequence[int]) -> None:
    if numbers:
        group.local[key, "batches"] = read(group.local[key], ((0, number) for number in numbers), sharers)


def _install_shards(group: Group, key: int, seed: int, source: PerTowerInput | Parcel) -> None:
    group.local[key] = open_shards(source, group.towers, group.placement.towers, seed)


def _evaluate_shards(group: Group, key: int, name: str, names: Sequence[str], number: int) -> list[Any]:
    results = []
    for tower, flow in group.local[key].items():
        with doing(f"reading data for {name} on tower {tower}"):
            if number == 0:
                rewind(flow, place_of(flow).given_seed)
                indexed = ((0, index) for index in range(extent(flow)))
                group.local[key, tower] = read(flow, indexed) if is_indexed(flow) else one_pass(flow)
            batch = next(group.local[key, tower], None)
        if batch is not None:
            results.append(_evaluate(group, key, name, names, (number * group.placement.towers + tower, batch)))
    return results


def _evaluate(group: Group, key: int, name: str, names: Sequence[str], turn: Turn | None) -> list[Any] | None:
    if turn is None:
        return None
    number, batch = turn
    replica = group.replica
    with doing(f"running {name} on validation batch {number}, on device {group.link.rank}"), torch.no_grad():
        inputs = replica.stager.to_host(next(group.local[key, "batches"]) if batch is None else batch)
        if inputs.is_empty():
            return None
        weight = {"batch_weight": replica.weigh(inputs)} if "batch_weight" in names else {}
        replica.seed("validation", number)
        return outputs.fetch(names, {**weight, **inputs.by_name(), **replica.forward(inputs)})
