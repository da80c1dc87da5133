"""Feeding all towers from one dataflow."""

import contextlib
import functools
import math
from typing import Any

from towerflow.chief.feed import Feed, copy_to_devices, pack_for_workers
from towerflow.cluster.pool import WorkerPool
from towerflow.dataflow import datapoints
from towerflow.dataflow.base import length_of, restart, stages
from towerflow.dataflow.dataset.classes import named_classes, warn_of_shifts
from towerflow.dataflow.lifecycle import first_datapoint, release
from towerflow.dataflow.position import DataPosition
from towerflow.dataflow.prefetch import Prefetch
from towerflow.dataflow.set_epoch import EpochSetter, set_epoch_targets
from towerflow.dataflow.sources import DataFromQueue
from towerflow.dataflow.stage import (
    as_dataflow,
    background_stages,
    can_rewind,
    in_data_processes,
    indexed_length,
    is_indexed,
    library_stages,
    stage_runs_user_code,
)
from towerflow.dataflow.stream import EMPTY_FLOW, Stream
from towerflow.dataflow.transforms import BatchData
from towerflow.device.inputs import staging_for
from towerflow.device.readers import IndexedReader, StreamReader
from towerflow.placement import Placement
from towerflow.utils import logger


class FlowFeed(Feed):
    """Devices read an indexed flow themselves, and the chief reads any other. With `split`, towers divide one batch."""

    def __init__(
        self,
        source: Any,
        split: bool,
        placement: Placement,
        seed: int,
        chief_reads_all: bool = False,
        first_epoch: int = 0,
    ) -> None:
        super().__init__(placement)
        self.flow, self._split, towers = as_dataflow(source), split, placement.towers
        self._per_step = 1 if split else towers  # datapoints
        restart(self.flow, seed)
        self._length = length_of(self.flow)
        if self._length == 0:
            raise ValueError(EMPTY_FLOW)
        self.indexed, self.cannot_rewind = is_indexed(self.flow), not can_rewind(self.flow)
        self._must_tell_cost, self._warned_of_copies = placement.is_networked, False
        self._epochs = EpochSetter(self.flow, seed, first_epoch)
        device = placement.devices[0] if len(placement.devices) == 1 else None
        devices_read = self.indexed and device is None and not chief_reads_all
        for batching in (stage for stage in stages(self.flow) if isinstance(stage, BatchData)):
            batching.announces_rows = devices_read and placement.is_networked
        self._serialized = pack_for_workers(self.flow) if devices_read else None
        self._reader: IndexedReader | StreamReader
        if self.indexed:
            self._reader = IndexedReader(self.flow, range(towers), towers, split, 1, device)
        else:
            self._reader = StreamReader(Stream(self.flow, epochs=self._epochs), towers, split)
            if isinstance(self.flow, Prefetch):
                self.flow.set_staging(staging_for(self.flow, device, self._per_step))
        self._chiefs_reader = self._reader
        if self._epochs or (not self.indexed and background_stages(self.flow)):
            self.describe()  # before `set_epoch` can change a datapoint, or a thread can open a file
        warn_of_shifts(self.flow)

    def install(self, pool: WorkerPool) -> None:
        self._pool, self._chiefs_reader = pool, self._reader
        if self._serialized and (copy := copy_to_devices(pool, self.flow, self._serialized)):
            pool.create(IndexedReader.install, pool.worker, copy, self._split)
            self._chiefs_reader = None
            if self._placement.is_networked:
                logger.info(
                    "Each device reads its own share of the data. The dataflow, with any arrays that it holds "
                    "(%.3g MB), went to each worker once.",
                    self._serialized.size / 1e6,
                )

    def _before_reading(self) -> None:
        """A callback's `set_epoch` reaches only the chief's objects."""
        if not self._epochs or self._warned_of_copies or not self._epochs.has_users_calls:
            return
        self._warned_of_copies = True
        if any(map(set_epoch_targets, in_data_processes(self.flow))):
            logger.warning(
                "Your code calls set_epoch, which the copies in data processes do not hear. They are given the number "
                "of the pass, from 0. Remove that call, as towerflow makes it."
            )
        elif self._chiefs_reader is None:
            logger.warning(
                "Your code calls set_epoch, which only the chief's copy of the dataset hears, so the chief now reads "
                "all of it. Without that call, towerflow makes it on every device."
            )
            self._chiefs_reader = self._reader

    def steps_in_pass(self) -> int | None:
        return None if self._length is None else max(self._length // self._per_step, 1)

    def describe(self) -> dict[str, Any]:
        return {
            "batch size": self._batch_sizes,
            "split_batch": self._split,
            "list of classes": [name for classes in named_classes(self.flow) for name in classes],
            "dataflow length": self._length,
            **self._orders(),
        }

    def _orders(self) -> dict[str, list[Any]]:
        settings: dict[str, list[Any]] = {}
        for name, value in (item for stage in library_stages(self.flow) for item in stage.describe_order().items()):
            settings.setdefault(name, []).append(value)
        return settings

    @functools.cached_property
    def _batch_sizes(self) -> list[int]:
        """They are as the stages declare them, or else as the first datapoint of an indexed one shows."""
        holders = (getattr(stage, "source", stage) for stage in stages(self.flow))
        if sizes := [size for holder in holders if isinstance(size := getattr(holder, "batch_size", None), int)]:
            return sizes
        indexed: Any = next(filter(is_indexed, stages(self.flow)), None)
        with contextlib.suppress(Exception):  # a source may give file names, say
            return [datapoints.first_length(first_datapoint(indexed, self.flow))] if indexed else []
        return []

    def has_more_now(self) -> bool:
        queues, wanted = self._queues
        return all(queue.qsize() >= wanted or getattr(queue, "full", bool)() for queue in queues)

    @functools.cached_property
    def _queues(self) -> tuple[list[Any], int]:
        batch = math.prod(stage.batch_size for stage in stages(self.flow) if isinstance(stage, BatchData))
        return [stage.queue for stage in stages(self.flow) if isinstance(stage, DataFromQueue)], batch * self._per_step

    @property
    def needs_global_generators(self) -> bool:
        elsewhere = {id(inner) for stage in in_data_processes(self.flow) for inner in stages(stage)}
        here = (stage for stage in stages(self.flow) if id(stage) not in elsewhere)
        return not self.cannot_rewind and any(map(stage_runs_user_code, here))

    def state_dict(self) -> DataPosition:
        if isinstance(self._reader, StreamReader):
            return {"steps": self.steps, "stream": self._reader.stream.state_dict()}
        return {"steps": self.steps, "stream": None, "epochs": self._epochs.state_dict()}

    def load_state_dict(self, state: DataPosition) -> None:
        self.steps = state["steps"]
        if self.indexed == bool(state["stream"]):
            logger.warning("The dataflow's stages have changed, so it may not continue exactly where it stopped.")
        elif not self.indexed:
            stream = Stream(self.flow, state["stream"], self._epochs)
            self._chiefs_reader = self._reader = StreamReader(stream, self._placement.towers, self._split)
        elif self._epochs:
            fresh = self._epochs.state_dict()
            self._epochs.load_state_dict(
                state.get("epochs"), -(-self.steps * self._per_step // indexed_length(self.flow))
            )
            if self._chiefs_reader is None and self._epochs.state_dict()["first"] != fresh["first"]:
                self._serialized = pack_for_workers(self.flow)  # the copies must know
                self.install(self._pool)

    def close(self) -> None:
        if isinstance(self._reader, StreamReader):
            self._reader.stream.close()
        self._serialized = None
        self._epochs.close()
        if isinstance(self.flow, Prefetch):
            self.flow.set_staging(None)
        release(self.flow)
