"""Running the model in eval mode over a flow: a batch for each device in each round, results in order."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from towerflow.chief.feed import pack_indexed, send_to_devices
from towerflow.chief.shard_feed import NO_SHARD_HAS_DATA, open_shards, reaches_devices
from towerflow.dataflow.base import DataFlow, inputs_of, length_of, place_of, restart, stages
from towerflow.dataflow.combine import JoinData
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.epochs import receivers
from towerflow.dataflow.lifecycle import rewind, trial_copy
from towerflow.dataflow.passes import LocallyShuffleData, RepeatedData
from towerflow.dataflow.shards import PerTowerInput
from towerflow.dataflow.stage import (
    DataFromIterable,
    can_rewind,
    extent,
    in_data_processes,
    is_builtin,
    is_indexed,
    one_pass,
    pack_for_processes,
    read,
)
from towerflow.device import outputs
from towerflow.device.inputs import staging_for
from towerflow.device.worker import Group
from towerflow.model import all_modules
from towerflow.processes.error_context import error_context
from towerflow.torch_utils.buffers import Buffers
from towerflow.utils import logger, seeding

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
        self._devices_read = self._ranks != [0] and self._hand_out()
        if is_indexed(flow) and in_data_processes(flow) and "parcel" not in place_of(flow).cache:
            # Now, as training may go on to open the files of a dataset that the two flows share.
            place_of(flow).cache["parcel"] = pack_for_processes(flow, flow)

    def _hand_out(self) -> bool:
        """Whether the devices can read their own batches."""
        flow, feed = self._flow, self._trainer.feed
        if is_indexed(flow) and feed and {*map(id, receivers(flow))} & {*map(id, receivers(feed.flow))}:
            logger.info("The chief reads all of the validation data, whose dataset gets training's set_epoch.")
            return False
        parcel = pack_indexed(flow)
        return parcel is not None and send_to_devices(self._trainer.devices, id(self), flow, parcel)

    def run(self, names: Sequence[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        """Yield each batch's fetches. Close the generator, as the model is in eval mode until then."""
        trainer = self._trainer
        with _eval_mode(trainer):
            turns = enumerate(self._start_pass())
            while dealt := self._deal(turns, self._ranks):
                yield from self._evaluate(names, dealt)
                between_rounds()

    def try_first_batch(self, names: Sequence[str]) -> None:
        """It is read where a whole pass would be, so that no other process or thread opens the flow's files."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_eval_mode(self._trainer))
            if is_indexed(self._flow):
                batches = self._start_pass(most=1)
            else:  # a stream may not expect a pass to be abandoned
                batches = _at_least_one(one_pass(stack.enter_context(trial_copy(self._flow))))
            self._evaluate(names, self._deal(enumerate(batches), self._ranks[:1]))

    def _deal(self, turns: Iterator[Turn], ranks: Sequence[int]) -> dict[int, Turn]:
        with self._trainer.devices.watch, error_context(f"reading data for {self._name}"):
            return dict(zip(ranks, turns, strict=False))

    def _evaluate(self, names: Sequence[str], dealt: dict[int, Turn]) -> list[list[Any]]:
        each = [dealt.get(rank) for rank in range(self._trainer.devices.count)]
        results = self._trainer.devices.run(_evaluate, id(self), self._name, names, each=each)
        return [results[rank] for rank in dealt if results[rank] is not None]

    def _start_pass(self, most: int | None = None) -> Iterator[Any]:
        """The batches, or a None for each if the devices read their own."""
        flow: Any = self._flow
        numbers, sharers = range(self._length or 0)[:most], len(self._ranks)
        if self._devices_read:
            shares = {rank: numbers[turn::sharers] for turn, rank in enumerate(self._ranks)}
            each = [shares.get(rank, ()) for rank in range(self._trainer.devices.count)]
            self._trainer.devices.run(_start_reading, id(self), self._ranks, each=each)
            return itertools.repeat(None, len(numbers))
        rewind(flow, self._seed)
        if is_indexed(flow):
            device = self._trainer.placement.devices[0] if self._ranks == [0] else None
            return read(flow, ((0, number) for number in numbers), staging=staging_for(flow, device, 1))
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
        self._own: _ShardPasses | None = None  # if the chief reads every shard
        if reaches_devices(trainer.devices, id(self), source):
            trainer.devices.run(_install_shards, id(self), seed, name)
        else:
            self._own = _ShardPasses(source, range(trainer.placement.towers), trainer.placement.towers, seed, name)
        self.own_flows = list((self._own or trainer.group.local[id(self)]).flows.values())

    def _deal(self, number: int) -> list[Any]:
        """Each device's batches for a round, or None if it reads them itself."""
        if not self._own:
            return [None] * self._trainer.devices.count
        with self._trainer.devices.watch:
            return self._trainer.placement.by_device([*map(copy_arrays, self._own.batches(number))])

    def run(self, names: Sequence[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        with _eval_mode(self._trainer):
            for number in itertools.count():
                arguments = id(self), self._name, names, number
                devices = self._trainer.devices.run(_evaluate_shards, *arguments, each=self._deal(number))
                if not any(devices):
                    if number == 0:
                        raise ValueError(NO_SHARD_HAS_DATA)
                    return
                yield from (result for results in devices for result in results if result is not None)
                between_rounds()


class _ShardPasses:
    """Some towers' validation shards."""

    def __init__(self, source: PerTowerInput, own: range, towers: int, seed: int, name: str) -> None:
        self.flows: dict[int, Any] = open_shards(source, own, towers, seed)
        self._name = name
        self._passes: dict[int, Iterator[Any]] = {}

    def batches(self, number: int) -> Iterator[Any]:
        """Each tower's batch in that round, or None. Round 0 begins a pass."""
        for tower, flow in self.flows.items():
            with error_context(f"reading data for {self._name} on tower {tower}"):
                if number == 0:
                    rewind(flow, place_of(flow).given_seed)
                    indexed = ((0, index) for index in range(extent(flow)))
                    self._passes[tower] = read(flow, indexed) if is_indexed(flow) else one_pass(flow)
                batch = next(self._passes[tower], None)
            yield batch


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


def _start_reading(group: Group, key: int, ranks: list[int], numbers: Sequence[int]) -> None:
    if numbers:
        flow, sharers = group.local[key], len({*ranks} & {*group.placement.ranks_beside(group.link.rank)})
        staging = staging_for(flow, group.replica.device, 1)
        group.local[key, "batches"] = read(flow, ((0, number) for number in numbers), sharers, staging)


def _install_shards(group: Group, key: int, seed: int, name: str) -> None:
    group.local[key] = _ShardPasses(group.local[key], group.towers, group.placement.towers, seed, name)


def _evaluate_shards(group: Group, key: int, name: str, names: Sequence[str], number: int, dealt: Any) -> list[Any]:
    results = []
    for tower, batch in zip(group.towers, group.local[key].batches(number) if dealt is None else dealt, strict=True):
        if batch is not None:
            results.append(_evaluate(group, key, name, names, (number * group.placement.towers + tower, batch)))
    return results


def _evaluate(group: Group, key: int, name: str, names: Sequence[str], turn: Turn | None) -> list[Any] | None:
    if turn is None:
        return None
    number, batch = turn
    replica = group.replica
    with error_context(f"running {name} on validation batch {number}, on device {group.link.rank}"), torch.no_grad():
        inputs = replica.stager.to_host(next(group.local[key, "batches"]) if batch is None else batch)
        if inputs.is_empty():
            return None
        weight = {"batch_weight": replica.weigh(inputs)} if "batch_weight" in names else {}
        replica.seed("validation", number)
        return outputs.fetch(names, {**weight, **inputs.by_name(), **replica.forward(inputs)})
