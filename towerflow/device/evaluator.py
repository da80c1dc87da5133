"""One device's part in a validation."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from towerflow.dataflow.base import DataFlow, state_of
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.lifecycle import rewind
from towerflow.dataflow.rows import count_rows
from towerflow.dataflow.stage import indexed_length, is_indexed, one_pass, read
from towerflow.device import outputs
from towerflow.device.inputs import staging_for
from towerflow.device.readers import FlowCopy, open_shards
from towerflow.device.worker import DeviceWorker
from towerflow.processes.error_context import error_context

ROWS = "batch_rows"  # it can be fetched, as "batch_weight" can


class Evaluator:
    """Runs the batches of this device's *lanes*. `ranks` gives each lane's device.

    In round `r`, lane `i` runs batch `r * len(ranks) + i`. With a `copy` of the dataflow, it reads them itself.
    """

    def __init__(self, worker: DeviceWorker, name: str, ranks: list[int], seed: int, copy: FlowCopy | None) -> None:
        self._worker, self._name, self._ranks = worker, name, ranks
        self._flow: Any = copy and copy.flow
        self._lanes = [lane for lane, rank in enumerate(ranks) if rank == worker.rank]
        self._passes: dict[int, Iterator[Any]] = {}
        self.shards: dict[int, DataFlow] = {}
        if isinstance(self._flow, PerTowerInput):
            self.shards = open_shards(self._flow, worker.towers, len(ranks), seed)

    def start_pass(self, length: int) -> None:
        """Begin to read this device's shards, or its batches among the first `length` of an indexed flow."""
        worker = self._worker
        self._passes = {tower: read_shard(flow, tower, self._name) for tower, flow in self.shards.items()}
        for lane in () if self.shards else self._lanes:
            sharers = len({*self._ranks} & {*worker.placement.ranks_beside(worker.rank)})
            requests = [(0, number) for number in range(lane, length, len(self._ranks))]
            staging = staging_for(self._flow, worker.runner.device, 1)
            self._passes[lane] = read(self._flow, iter(requests), sharers, staging) if requests else iter(())

    def run_round(self, names: Sequence[str], number: int, dealt: dict[int, Any] | None) -> dict[int, list[Any] | None]:
        """Return, for each lane that has a batch left, the values of `names`, or None if the batch has no rows."""
        results = {}
        with self._worker.runner.in_use():
            for lane in self._lanes:
                batch_number = number * len(self._ranks) + lane
                activity = f"running {self._name} on validation batch {batch_number}, on device {self._worker.rank}"
                with error_context(activity), torch.no_grad():
                    if (batch := next(self._passes[lane], None) if dealt is None else dealt.get(lane)) is not None:
                        results[lane] = self._forward(batch, batch_number, names)
        return results

    def _forward(self, batch: Any, number: int, names: Sequence[str]) -> list[Any] | None:
        runner = self._worker.runner
        inputs = runner.stager.to_host(batch)
        if inputs.is_empty():
            return None
        weight = {"batch_weight": runner.weigh(inputs)} if "batch_weight" in names else {}
        weight |= {ROWS: count_rows([*inputs.by_name().values()], quietly=True)} if ROWS in names else {}
        runner.seed("validation", number)
        return outputs.fetch(names, {**weight, **inputs.by_name(), **runner.forward(inputs)})

    def close(self) -> None:
        """Drop a pass that was abandoned."""
        self._passes = {}


def read_shard(flow: Any, tower: int, name: str) -> Iterator[Any]:
    """Yield one pass over a tower's validation shard. `name` is the validation's, for errors."""
    activity = f"reading data for {name} on tower {tower}"
    with error_context(activity):
        rewind(flow, state_of(flow).given_seed)
        batches = (
            read(flow, ((0, index) for index in range(indexed_length(flow)))) if is_indexed(flow) else one_pass(flow)
        )
    while True:
        with error_context(activity), torch.enable_grad():
            if (batch := next(batches, None)) is None:
                return
        yield batch
