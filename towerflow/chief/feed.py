"""Getting each step's datapoints to the towers."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, length_of, place_of, restart, stages
from towerflow.dataflow.dataset.classes import named_classes, warn_of_shifts
from towerflow.dataflow.epochs import Epochs, receivers
from towerflow.dataflow.lifecycle import first_datapoint, release
from towerflow.dataflow.pool import pack_flow
from towerflow.dataflow.prefetch import Prefetch
from towerflow.dataflow.sources import DataFromQueue
from towerflow.dataflow.stage import (
    OPEN_LATER,
    Request,
    as_dataflow,
    can_rewind,
    extent,
    in_data_processes,
    is_indexed,
    read,
    reads_elsewhere,
    stage_runs_user_code,
)
from towerflow.dataflow.stream import EMPTY_FLOW, Stream
from towerflow.dataflow.transforms import BatchData
from towerflow.device.inputs import staging_for
from towerflow.device.worker import Group, Share
from towerflow.placement import Placement, name_towers
from towerflow.processes.error_context import error_context
from towerflow.processes.serialization import Serialized
from towerflow.utils import logger

_CHIEF_READS = "The dataflow cannot be sent to the workers (%s), so the chief reads all of it. %s"


class _Reader:
    """Computes some towers' datapoints of an indexed flow, step after step. `device` runs them, if one does."""

    def __init__(
        self, flow: Any, towers: range, all_towers: int, split: bool, sharers: int, device: torch.device | None = None
    ) -> None:
        self._flow, self._towers, self._all_towers, self._split = flow, towers, all_towers, split
        self._sharers = sharers
        self._staging = staging_for(flow, device, 1 if split else len(towers)) if device else None
        self._next_step: int | None = None

    def _requests(self, step: int) -> Iterator[Request]:
        length = extent(self._flow)
        for number in itertools.count(step):
            if self._split:
                yield *divmod(number, length), self._towers, self._all_towers
            else:
                for tower in self._towers:
                    yield divmod(number * self._all_towers + tower, length)

    def take(self, step: int) -> list[Any]:
        if step != self._next_step:
            self._answers = read(self._flow, self._requests(step), self._sharers, self._staging)
        self._next_step = step + 1
        if self._split:
            return next(self._answers)
        return list(itertools.islice(self._answers, len(self._towers)))


class Feed:
    """The chief's side: it deals a streamed flow out, and tells devices where to read an indexed one."""

    ends_epochs = False  # whether an epoch lasts until `pass_has_ended`, and not for a fixed number of steps

    def __init__(
        self,
        source: Any,
        split: bool,
        placement: Placement,
        seed: int,
        chief_reads_all: bool = False,
        first_epoch: int = 0,
    ) -> None:
        self.flow: Any = as_dataflow(source)
        self.split = split
        self._placement = placement
        restart(self.flow, seed)
        self.length = length_of(self.flow)
        if self.length == 0:
            raise ValueError(EMPTY_FLOW)
        self.indexed = is_indexed(self.flow)
        self.is_live = not can_rewind(self.flow)
        self.steps, self._must_tell_cost = 0, placement.is_networked
        self._reading = f"reading data for {name_towers(range(placement.towers))}"
        self._epochs = Epochs(self.flow, seed, first_epoch)
        self.parcel = pack_indexed(self.flow) if len(placement.devices) > 1 and not chief_reads_all else None
        self._stream = None if self.indexed else Stream(self.flow, epochs=self._epochs)
        device = placement.devices[0] if len(placement.devices) == 1 else None
        self._reader = _Reader(self.flow, range(placement.towers), placement.towers, split, 1, device)
        if isinstance(self.flow, Prefetch) and not self.indexed:
            self.flow._staging = staging_for(self.flow, device, 1 if split else placement.towers)
        self._warned_of_copies = False
        if self._epochs or (not self.indexed and reads_elsewhere(self.flow)):
            self.describe()  # before `set_epoch` can change a datapoint, or a thread can open a file
        warn_of_shifts(self.flow)

    def install(self, devices: Any) -> None:
        self._devices = devices
        if self.parcel and not send_to_devices(devices, "flow", self.flow, self.parcel):
            self.parcel = None
        if self.parcel:
            devices.run(_install_reader, self.split)
            if self._placement.is_networked:
                logger.info(
                    "Each device reads its own share of the data. The dataflow, with any arrays that it holds "
                    "(%.3g MB), went to each worker once.",
                    self.parcel.size / 1e6,
                )

    def pass_has_ended(self) -> bool:
        raise NotImplementedError

    def steps_in_pass(self) -> int:
        if self.length is None:
            raise ValueError("The dataflow has no length, so the config needs steps_per_epoch.")
        return self.length if self.split else max(self.length // self._placement.towers, 1)

    def describe(self) -> dict[str, Any]:
        """What a resumed run must not change."""
        return {
            "batch size": self._batch_sizes,
            "split_batch": self.split,
            "list of classes": [name for classes in named_classes(self.flow) for name in classes],
            "dataflow length": self.length,
        }

    @functools.cached_property
    def _batch_sizes(self) -> list[int]:
        """As the stages declare them, or else as the first datapoint of an indexed one shows."""
        holders = (getattr(stage, "source", stage) for stage in stages(self.flow))
        if sizes := [size for holder in holders if isinstance(size := getattr(holder, "batch_size", None), int)]:
            return sizes
        indexed: Any = next(filter(is_indexed, stages(self.flow)), None)
        with contextlib.suppress(Exception):  # a source may give file names, say
            return [datapoints.first_length(first_datapoint(indexed, self.flow))] if indexed else []
        return []

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self.parcel = None
        self._epochs.close()
        vars(self.flow).pop("_staging", None)
        release(self.flow)

    def has_more_now(self) -> bool:
        """False if the flow reads a queue that does not hold a whole step's worth."""
        queues, wanted = self._queues
        return all(queue.qsize() >= wanted or getattr(queue, "full", bool)() for queue in queues)

    @functools.cached_property
    def _queues(self) -> tuple[list[Any], int]:
        batch = math.prod(stage.batch_size for stage in stages(self.flow) if isinstance(stage, BatchData))
        queues = [stage.queue for stage in stages(self.flow) if isinstance(stage, DataFromQueue)]
        return queues, batch * (1 if self.split else self._placement.towers)

    @functools.cached_property
    def needs_global_generators(self) -> bool:
        """Whether users' code in it runs in the chief, and must draw the same numbers when it is replayed."""
        elsewhere = {id(inner) for stage in in_data_processes(self.flow) for inner in stages(stage)}
        here = (stage for stage in stages(self.flow) if id(stage) not in elsewhere)
        return not self.is_live and any(map(stage_runs_user_code, here))

    def deal(self) -> list[Share]:
        if self._epochs and not self._warned_of_copies and self._epochs.has_users_calls:
            self._follow_users_epochs()
        if self.parcel:
            shares: list[Share] = [self.steps for _ in self._placement.devices]
        else:
            with error_context(self._reading):
                shares = list(self._placement.by_device(self._take()))
            if self._must_tell_cost:
                self._tell_cost(shares)
        self.steps += 1
        return shares

    def _follow_users_epochs(self) -> None:
        """A callback's `set_epoch` reaches only the chief's objects."""
        self._warned_of_copies = True
        if any(map(receivers, in_data_processes(self.flow))):
            logger.warning(
                "Your code calls set_epoch, which the copies in data processes do not hear. They are given the number "
                "of the pass, from 0. Remove that call, as towerflow makes it."
            )
        elif self.parcel:
            logger.warning(
                "Your code calls set_epoch, which only the chief's copy of the dataset hears, so the chief now reads "
                "all of it. Without that call, towerflow makes it on every device."
            )
            self.parcel = None

    def _tell_cost(self, shares: list[Share]) -> None:
        self._must_tell_cost, size = False, Serialized.pack(shares[1:]).size
        logger.warning(
            "The dataflow is streamed, so the chief reads all of it and sends %.3g MB a step to the workers, which "
            "takes %.3g ms at 10 Gbit/s. With an indexed one or a PerTowerInput, each machine reads its own share.",
            size / 1e6,
            size * 8 / 1e7,
        )

    def _take(self) -> list[Any]:
        towers = self._placement.towers
        if self._stream is None:
            return self._reader.take(self.steps)
        if self.split:
            return datapoints.split(self._stream.take(1)[0], range(towers), towers)
        return self._stream.take(towers)

    def state_dict(self) -> dict[str, Any]:
        if self._stream:
            return {"steps": self.steps, "stream": self._stream.state_dict()}
        return {"steps": self.steps, "stream": None, "epochs": self._epochs.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        if self._stream and state["stream"]:
            self._stream = Stream(self.flow, state["stream"], self._epochs)
        elif self._stream or state["stream"]:
            logger.warning("The dataflow's stages have changed, so it may not continue exactly where it stopped.")
        elif self._epochs:
            fresh, taken = self._epochs.state_dict(), self.steps * (1 if self.split else self._placement.towers)
            self._epochs.load_state_dict(state.get("epochs"), -(-taken // extent(self.flow)))
            if self.parcel and self._epochs.state_dict()["first"] != fresh["first"]:  # the copies must know
                self.parcel = pack_indexed(self.flow)
                self.install(self._devices)


def pack_indexed(flow: DataFlow) -> Serialized | None:
    """The flow, packed for the devices to read themselves, if they can."""
    return pack_for_workers(flow) if is_indexed(flow) else None


def pack_for_workers(flow: DataFlow) -> Serialized | None:
    """None if the chief must read it all. The parcel is kept, as data processes must get it before anything is read."""
    cache = place_of(flow).cache
    try:
        cache["parcel"] = pack_flow(flow)
    except Exception as error:
        cache.pop("parcel", None)
        logger.warning(_CHIEF_READS, error, OPEN_LATER)
    return cache.get("parcel")


def send_to_devices(devices: Any, key: Any, flow: DataFlow, parcel: Serialized) -> bool:
    """Put the flow into every device's `local[key]`. False if one cannot use it, so that the chief must read it all."""
    problems = [text for text in devices.run(_unpack, key, each=[flow, *[parcel] * (devices.count - 1)]) if text]
    if problems:
        logger.warning(_CHIEF_READS, problems[0], "That is slower.")
    return not problems


def copied_stages(flow: DataFlow) -> list[DataFlow]:
    """The parts of a flow that workers or data processes compute from copies."""
    if "parcel" in place_of(flow).cache:
        return [flow]
    return in_data_processes(flow)


def _unpack(group: Group, key: Any, flow: DataFlow | Serialized) -> str | None:
    if isinstance(parcel := flow, Serialized):
        try:
            flow = parcel.open(share=True)
        except Exception as error:  # such as a memory-mapped file that this machine lacks
            return f"device {group.link.rank} cannot unpack it: {error}"
        place_of(flow).cache["parcel"] = parcel  # its data processes then share the same arrays
    group.local[key] = flow
    return None


def _install_reader(group: Group, split: bool) -> None:
    own = group.local.pop("flow")
    device, sharers = group.replica.device, len(group.placement.ranks_beside(group.link.rank))
    group.local["reader"] = _Reader(own, group.towers, group.placement.towers, split, sharers, device)
