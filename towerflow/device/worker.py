"""The parts of one device. The chief has one such worker, for device 0, and so has each worker process."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from towerflow.comm.base import CommPlan, Communicator
from towerflow.comm.control_channel import ControlChannel
from towerflow.comm.distributed import Distributed
from towerflow.comm.shared_memory import NoSharedMemory
from towerflow.comm.tree import grow_tree
from towerflow.device.changes import ChangeLog, Changes
from towerflow.device.convolutions import MatrixProducts
from towerflow.device.hooks import Hooks
from towerflow.device.messages import Batches
from towerflow.device.parameters import ParameterStore
from towerflow.device.runner import TowerRunner
from towerflow.device.settings import Settings
from towerflow.forward_state import data_uses
from towerflow.forward_state.parameters import choose_guarded
from towerflow.meter import Meter
from towerflow.model import ModelDesc
from towerflow.placement import Placement, name_towers
from towerflow.processes.channel import Channel
from towerflow.processes.error_context import error_context
from towerflow.ranks.functions import sync_batch_norm_among_towers
from towerflow.ranks.lockstep import TowerThread
from towerflow.ranks.process_group import visible_in_towers
from towerflow.utils import logger, seeding


class Reader(Protocol):
    """Any source of training data, for a run of towers."""

    def take(self, step: Any) -> list[Any]:
        """Return each tower's datapoint for a step, or None for a tower that has none."""


class DeviceWorker:
    """One device: `runner` computes gradients, `comm` moves them, and `store` applies them."""

    def __init__(
        self, rank: int, channels: list[Channel], placement: Placement, model: ModelDesc, settings: Settings
    ) -> None:
        self.rank, self.placement, self.towers = rank, placement, placement.towers_of(rank)
        self.meter = Meter(placement.devices[rank])
        self.control = ControlChannel(rank, len(placement.devices), channels, self.meter)
        self._build(model, settings)
        self.products = MatrixProducts(self.runner.parameters)
        self.changes = ChangeLog(self.store, sends=rank == 0 and self.control.size > 1)
        self.comm = Communicator(self.control, placement, self.runner.parameters)
        self.tower_threads: list[TowerThread] = []  # for towers that meet at collectives
        self._reader: Reader | None = None
        self._last_read: tuple[Batches, list[Any]] | None = None

    def _build(self, model: ModelDesc, settings: Settings) -> None:
        self.runner = TowerRunner(model, self.placement.devices[self.rank], settings, Hooks(), self.towers[0])
        self.store = ParameterStore(self.runner, self.meter)

    def parts(self) -> list[object]:
        """Return the objects whose methods the chief may call on every device."""
        return [
            self,
            self.runner,
            self.runner.scalars,
            self.runner.recent_inputs,
            self.store,
            self.meter,
            self.products,
        ]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within the block, towers may act as ranks, and what they and the callbacks change is followed."""
        runner = self.runner
        with contextlib.ExitStack() as stack:
            stack.callback(self.control.close)
            stack.callback(runner.tower_state.close)
            stack.callback(runner.recent_inputs.clear)
            stack.callback(self.products.switch, False)
            if self.undoes_writes:
                stack.enter_context(data_uses.heard())
                stack.callback(runner.parameter_watch.close)
            if self.placement.towers > 1:
                if self.rank == 0:
                    stack.enter_context(runner.tower_state.hearing_assignments())
                if runner.settings.runs_in_lockstep:
                    stack.enter_context(visible_in_towers())
                    stack.enter_context(sync_batch_norm_among_towers())
                    stack.callback(self._end_threads)
            yield

    @property
    def undoes_writes(self) -> bool:
        """Whether what a tower writes to the model may have to be undone: for the next tower, or to skip the step."""
        return self.placement.towers > 1 or self.runner.settings.skips_nonfinite

    def _end_threads(self) -> None:
        while self.tower_threads:
            self.tower_threads.pop().close()

    def connect(self, plan: CommPlan) -> None:
        """Connect to the other devices, which must all be making this call."""
        arguments = (self.control, self.placement, self.runner.parameters, plan.owners)
        if not self.runner.settings.is_asynchronous:  # whose chief talks to one worker at a time
            grow_tree(self.control, self.placement.address)
        try:
            if self.control.size > 1 or plan.kind.matters_on_one_device:
                self.comm = plan.kind(*arguments)
        except NoSharedMemory as error:
            if self.rank == 0:
                fallback = "torch.distributed instead, which is slower, and equal to other device counts"
                logger.warning("%s. Using %s only to rounding.", error, fallback)
            self.comm = Distributed(*arguments)

    def disconnect(self) -> None:
        """Let go of the shared memory, the process group and the data, though the user still holds the trainer."""
        self.comm.close()
        self.comm = Communicator(self.control, self.placement, self.runner.parameters)
        self._reader = self._last_read = None

    def read_from(self, reader: Reader) -> None:
        """Read this device's training data from `reader`."""
        self._reader = reader

    def read(self, batches: Batches, keep: bool = False) -> list[Any]:
        """Return a datapoint for each of this device's towers. With `keep`, the next call can have them again."""
        if isinstance(batches, list):
            return batches
        if self._last_read is None or self._last_read[0] != batches:
            assert self._reader is not None
            with error_context(f"reading data for {name_towers(self.towers)}"):
                self._last_read = batches, self._reader.take(batches)
        datapoints, self._last_read = self._last_read[1], self._last_read if keep else None
        return datapoints

    def first_datapoint(self, batches: Batches) -> Any:
        """Return the datapoint of this device's first tower that will run, or None, without using it up."""
        points = self.read(batches, keep=True)
        return next((point for point in points if point is not None and self._will_run(point)), None)

    def _will_run(self, datapoint: Any) -> bool:
        """The step itself reports a datapoint that is at fault."""
        with contextlib.suppress(Exception), seeding.preserved_globals():
            return self.runner.weigh(self.runner.stager.to_host(datapoint)) > 0
        return True

    def set_hooks(self, wanted: dict[int, Any]) -> None:
        """Replace the tower hooks, as `Hooks.replace` describes."""
        self.runner.hooks.replace(wanted, self.store.built)

    def apply(self, changes: Changes) -> None:
        """Take over what callbacks have changed in the chief."""
        self.changes.apply(changes, is_chief=self.rank == 0)
        if changes.is_broadcast:
            parameters, watch = self.runner.parameters, self.runner.parameter_watch
            if self.undoes_writes:
                watch.take_stock(choose_guarded(parameters, self.store.trained()), may_move=len(self.towers) > 1)
            with self.meter.during("exchange") if self.control.size > 1 else contextlib.nullcontext():
                self.comm.broadcast_parameters(private=watch.guarded)
            self.store.conform_state()
            self.control.barrier()  # no tower may start on weights that are still being written
