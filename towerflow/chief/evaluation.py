"""Running the model in eval mode over a flow, in rounds that use several devices, with the results in order."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from towerflow.chief.chief import Chief
from towerflow.chief.feed import copy_to_devices
from towerflow.chief.shard_feed import NO_SHARD_HAS_DATA
from towerflow.dataflow.base import DataFlow, inputs_of, length_of, restart, stages, state_of
from towerflow.dataflow.combine import JoinData
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.lifecycle import release, rewind, trial_copy
from towerflow.dataflow.passes import LocallyShuffleData, RepeatedData
from towerflow.dataflow.set_epoch import set_epoch_targets
from towerflow.dataflow.stage import (
    DataFromIterable,
    can_rewind,
    in_data_processes,
    is_builtin,
    is_indexed,
    one_pass,
    pack_for_processes,
    read,
)
from towerflow.device.evaluator import Evaluator, read_shard
from towerflow.device.inputs import staging_for
from towerflow.device.readers import FlowCopy, open_shards
from towerflow.model import all_modules
from towerflow.processes.error_context import error_context
from towerflow.torch_utils.buffers import Buffers
from towerflow.utils import logger, seeding

_EMPTY = (
    "The validation dataflow is empty. Check its source and batch it with BatchData(..., remainder=True). "
    "An iterator gives only one pass, so pass a list or a DataFlow instead."
)


class Evaluation:
    """The chief's side of a validation, in which each *lane* runs one batch a round.

    A dataflow has a lane on each of `ranks`. A `PerTowerInput` has one for each tower, on that tower's device.
    `flows` are the dataflows that the chief has open.
    """

    def __init__(self, chief: Chief, flow: DataFlow, ranks: Sequence[int], name: str) -> None:
        self._chief, self._pool, self._flow, self._name = chief, chief.pool, flow, name
        self._seed = seeding.derive(chief.pool.worker.runner.settings.seed, "validation")
        self._length: int | None = None
        self._shards: dict[int, DataFlow] = {}  # if the chief reads every tower's
        towers = range(chief.pool.placement.towers)
        if isinstance(flow, PerTowerInput):
            self._ranks, copy = list(map(chief.pool.placement.rank_of, towers)), copy_to_devices(chief.pool, flow)
            self._shards = {} if copy else open_shards(flow, towers, len(towers), self._seed)
        else:
            self._ranks = list(ranks)
            copy = self._open_flow()
        self._devices_read = copy is not None
        self._evaluator = chief.pool.create(Evaluator, chief.pool.worker, name, self._ranks, self._seed, copy)
        self.flows = list((self._shards or self._evaluator.shards).values()) or [flow]

    def _open_flow(self) -> FlowCopy | None:
        """Check the flow, and return the devices' copy of it if they can read their own batches."""
        flow, training, copy = self._flow, self._chief.feed.flow, None
        restart(flow, self._seed)
        self._length = length_of(flow)
        if self._length == 0:
            raise ValueError(_EMPTY)
        if self._length is None and any(isinstance(s, RepeatedData) and s.num == -1 for s in _unbounded(flow)):
            raise ValueError("The validation dataflow is endless. Remove its RepeatedData, or add FixedSizeData.")
        if is_indexed(flow) and self._ranks != [0]:
            if training is not None and {*map(id, set_epoch_targets(flow))} & {*map(id, set_epoch_targets(training))}:
                logger.info("The chief reads all of the validation data, whose dataset gets training's set_epoch.")
            else:
                copy = copy_to_devices(self._pool, flow)
        if is_indexed(flow) and in_data_processes(flow) and not state_of(flow).packed:
            # Now, as training may go on to open the files of a dataset that the two flows share.
            state_of(flow).keep_packed(pack_for_processes(flow, flow))
        return copy

    def run(self, names: Sequence[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        """Yield each batch's values of `names`. Close the generator, as the model is in eval mode until then."""
        with _eval_mode(self._chief), self._chief.tower_states.lent(counts=True):
            lanes = self._start_pass(self._length or 0)
            for number in itertools.count():
                if not (results := self._run_round(names, number, lanes)):
                    break
                yield from (results[lane] for lane in sorted(results) if results[lane] is not None)
                between_rounds()
            if number == 0:
                raise ValueError(NO_SHARD_HAS_DATA if isinstance(self._flow, PerTowerInput) else _EMPTY)

    def try_first_batch(self, names: Sequence[str]) -> None:
        """Run one batch. It is read where a whole pass would be, so that nothing else opens the flow's files."""
        with _eval_mode(self._chief), self._chief.tower_states.lent(counts=False), contextlib.ExitStack() as stack:
            if is_indexed(self._flow):
                lanes = self._start_pass(1)
            else:  # a stream may not expect a pass to be abandoned
                lanes = [one_pass(stack.enter_context(trial_copy(self._flow)))]
            if not self._run_round(names, 0, lanes):
                raise ValueError(_EMPTY)

    def close(self) -> None:
        """End the dataflows' threads and processes."""
        self._evaluator.close()
        for flow in (self._flow, *self.flows):
            release(flow)

    def _run_round(self, names: Sequence[str], number: int, lanes: list[Iterator[Any]] | None) -> dict[int, Any]:
        each: list[Any] = [None] * self._pool.count
        if lanes is not None:
            with self._pool.supervisor, error_context(f"reading data for {self._name}"):
                dealt = [(lane, batch) for lane, own in enumerate(lanes) if (batch := next(own, None)) is not None]
            if not dealt:
                return {}
            each = [{lane: batch for lane, batch in dealt if self._ranks[lane] == rank} for rank in range(len(each))]
        devices = self._pool.run(self._evaluator.run_round, names, number, each=each)
        return {lane: values for results in devices for lane, values in results.items()}

    def _start_pass(self, length: int) -> list[Iterator[Any]] | None:
        """Return each lane's batches, or None if the devices read their own. `length` ends an indexed flow."""
        flow: Any = self._flow
        if self._devices_read:
            self._pool.run(self._evaluator.start_pass, length)
            return None
        if self._shards:
            return [map(copy_arrays, read_shard(shard, tower, self._name)) for tower, shard in self._shards.items()]
        rewind(flow, self._seed)
        if is_indexed(flow):
            device = self._pool.placement.devices[0] if self._ranks == [0] else None
            batches = read(flow, ((0, number) for number in range(length)), staging=staging_for(flow, device, 1))
        else:  # a stream may reuse its arrays
            batches = map(copy_arrays, self._streamed_pass()) if len(self._ranks) > 1 else self._streamed_pass()
        return [batches] * len(self._ranks)

    def _streamed_pass(self) -> Iterator[Any]:
        """A DataFlow may be endless and mean its length. Any other iterable ends, and may misjudge its length."""
        batches = one_pass(self._flow)
        kinds = [type(stage) for stage in stages(self._flow)]
        ends_by_itself = LocallyShuffleData not in kinds and any(issubclass(kind, DataFromIterable) for kind in kinds)
        yield from itertools.islice(batches, None if ends_by_itself else self._length)
        if can_rewind(self._flow) and next(batches, None) is not None:
            self._chief.warn_once(f"Validation stops after the {self._length} batches of __len__; the flow has more.")


def _unbounded(flow: DataFlow) -> Iterator[DataFlow]:
    """Yield the stages whose passes must end for this flow's to end."""
    if is_builtin(flow) and length_of(flow) is None and not (isinstance(flow, JoinData) and not is_indexed(flow)):
        yield flow
        for source in inputs_of(flow):
            yield from _unbounded(source)


@contextlib.contextmanager
def _eval_mode(chief: Chief) -> Iterator[None]:
    """Afterwards the modes, the buffers and the generators are as before, whichever batches the chief had."""
    chief.pool.wait_for_devices()
    model, device = chief.pool.worker.runner.model, chief.pool.worker.runner.device
    modes = [(module, module.training) for module in all_modules(model)]
    buffers = Buffers(model)
    values = buffers.copy()
    if drift := chief.describe_drift():
        logger.warning("%s From this validation on, the chief's weights hold.", drift)
    model.eval()
    chief.mark_model_changed()
    try:
        with seeding.preserved_globals(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        model.train(modes[0][1])  # some modules do more in `train` than set the flag
        for module, training in modes:
            module.training = training
        buffers.assign(values)
        chief.mark_model_changed()
