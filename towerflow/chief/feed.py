"""Getting each step's data to the devices. Either each has a reader of its own, or the chief reads for all."""

import contextlib
from collections.abc import Iterator
from typing import Any

from towerflow.cluster.pool import WorkerPool
from towerflow.dataflow.base import DataFlow, state_of
from towerflow.dataflow.pools import pack_flow
from towerflow.dataflow.position import DataPosition
from towerflow.dataflow.stage import OPEN_LATER, in_data_processes
from towerflow.device.messages import Batches
from towerflow.device.readers import FlowCopy
from towerflow.device.worker import Reader
from towerflow.placement import Placement, name_towers
from towerflow.processes.error_context import error_context
from towerflow.processes.serialization import Serialized
from towerflow.utils import logger

_CHIEF_READS = "The dataflow cannot be sent to the workers (%s), so the chief reads all of it. %s"
_STEPS_WITHOUT_DATA = 1000  # an epoch of a user's own loop


class Feed:
    """A run's training data. This base class has no dataflow, and so only what a user's own loop gives it."""

    flow: Any = None
    indexed = False  # whether a datapoint can be computed from its number
    cannot_rewind = False  # as with a queue
    ends_epochs = False  # whether an epoch lasts until `pass_has_ended`, and not for a fixed number of steps

    def __init__(self, placement: Placement) -> None:
        self.steps = 0  # how many have been dealt
        self.given: list[Any] | None = None
        self._placement, self._must_tell_cost = placement, False
        self._chiefs_reader: Reader | None = None  # None if the devices read
        self._reading = f"reading data for {name_towers(range(placement.towers))}"

    def install(self, pool: WorkerPool) -> None:
        """Give the devices their readers, if they can read for themselves."""

    @contextlib.contextmanager
    def giving(self, datapoints: list[Any]) -> Iterator[None]:
        """Inside the block, deal these datapoints, if there are any, in place of the dataflow's. Each tower has one."""
        self.given = datapoints or None
        try:
            yield
        finally:
            self.given = None

    def deal(self) -> list[Batches]:
        """Return each device's data for the next step."""
        if self.given is not None:
            return list(self._placement.by_device(self.given))
        self._before_reading()
        if self._chiefs_reader is None:
            batches: list[Batches] = [self.steps] * len(self._placement.devices)
        else:
            with error_context(self._reading):
                batches = list(self._placement.by_device(self._chiefs_reader.take(self.steps)))
            if self._must_tell_cost:
                self._tell_cost(batches)
        self.steps += 1
        return batches

    def _before_reading(self) -> None:
        pass

    def _tell_cost(self, batches: list[Batches]) -> None:
        self._must_tell_cost, size = False, Serialized.pack(batches[1:]).size
        logger.warning(
            "The dataflow is streamed, so the chief reads all of it and sends %.3g MB a step to the workers, which "
            "takes %.3g ms at 10 Gbit/s. With an indexed one or a PerTowerInput, each machine reads its own share.",
            size / 1e6,
            size * 8 / 1e7,
        )

    def steps_in_pass(self) -> int | None:
        """Return the number of steps in one pass over the data, or None if the data has no length."""
        return _STEPS_WITHOUT_DATA

    def pass_has_ended(self) -> bool:
        """Return whether the data of this epoch is used up. Only a feed that `ends_epochs` can tell."""
        return False

    def end_epoch(self) -> None:
        """Note that an epoch's steps are over, and that its callbacks come next."""

    def has_more_now(self) -> bool:
        """Return whether a step can be read without waiting for a queue."""
        return self.flow is not None

    @property
    def reuses_arrays(self) -> bool:
        """Whether a datapoint's arrays may be overwritten when the next one is read, as a user's generator may do."""
        return not self.indexed

    @property
    def needs_global_generators(self) -> bool:
        """Whether users' code in it runs in the chief, and must draw the same numbers when it is replayed."""
        return False

    def describe(self) -> dict[str, Any]:
        """Return what a resumed run must not change."""
        return {}

    def state_dict(self) -> DataPosition | None:
        """Return the position in the data."""
        return None

    def load_state_dict(self, state: DataPosition) -> None:
        """Go on from a position that `state_dict` returned."""

    def close(self) -> None:
        """End the dataflow's threads and processes."""


def pack_for_workers(flow: DataFlow) -> Serialized | None:
    """Serialize a flow, or warn and return None. It is kept, as data processes must get it as it is before any read."""
    state = state_of(flow)
    try:
        state.keep_packed(pack_flow(flow))
    except Exception as error:
        state.keep_packed(None)
        logger.warning(_CHIEF_READS, error, OPEN_LATER)
    return state.packed


def copy_to_devices(pool: WorkerPool, flow: DataFlow, serialized: Serialized | None = None) -> FlowCopy | None:
    """Give every device a copy of a flow. Return None if one cannot have it, so that the chief must read for all."""
    if pool.count > 1 and not (serialized := serialized or pack_for_workers(flow)):
        return None
    copy = pool.create(FlowCopy)
    for rank, problem in enumerate(pool.run(copy.open, each=[flow, *[serialized] * (pool.count - 1)])):
        if problem is not None:
            logger.warning(_CHIEF_READS, f"device {rank} cannot unpack it: {problem}", "That is slower.")
            return None
    return copy


def copied_stages(flow: DataFlow) -> list[DataFlow]:
    """Return the parts of a flow that workers or data processes compute from copies."""
    return [flow] if state_of(flow).packed else in_data_processes(flow)
