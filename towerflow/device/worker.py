"""One device's view of the run. Functions that the chief runs on every device get it as their first argument."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from towerflow.comm.base import Transport
from towerflow.comm.control_channel import ControlChannel
from towerflow.comm.distributed import Distributed
from towerflow.comm.shared_memory import NoSharedMemory, SharedMemory
from towerflow.device import batch_norm
from towerflow.device.changes import ChangeLog
from towerflow.device.parameters import ParameterStore
from towerflow.device.runner import Order, Prepared, Settings, TowerRunner
from towerflow.meter import Meter
from towerflow.model import ModelDesc
from towerflow.placement import Placement, name_towers
from towerflow.processes import process
from towerflow.processes.channel import Channel
from towerflow.processes.error_context import error_context
from towerflow.torch_utils.process_settings import adopt_process_settings
from towerflow.utils import linux, logger

# A device's share of a step: its towers' datapoints or, if it reads them itself, the step's number.
Share = list[Any] | int


class Group:
    def __init__(self, link: ControlChannel, placement: Placement, model: ModelDesc, settings: Settings) -> None:
        self.link = link
        self.placement = placement
        self.towers = placement.towers_of(link.rank)
        self.replica = TowerRunner(model, placement.devices[link.rank], settings)
        self.updater = ParameterStore(self.replica)
        self.replica.hooks.optimizer = self.updater.built
        self.meter = link.meter = Meter(self.replica.device)
        self.mirror = ChangeLog(self.updater, is_only_tower=placement.towers == 1)
        self.transport = Transport(link, placement, self.replica, None)
        self.local: dict[Any, Any] = {}  # what those functions keep on this device between calls
        self._peeked: list[Any] | None = None

    def peek(self, share: Share) -> list[Any]:
        """The datapoints that `prepare` will use, which are read only once."""
        if not isinstance(share, int):
            return share
        if self._peeked is None:
            with error_context(f"reading data for {name_towers(self.towers)}"):
                self._peeked = self.local["reader"].take(share)
        return self._peeked  # type: ignore[return-value]

    def prepare(self, order: Order, share: Share) -> Prepared:
        """How every step begins: this device's towers get their inputs, and are weighed."""
        self.meter.switch("data")
        datapoints, self._peeked = self.peek(share), None
        inputs, weights = self.replica.prepare(order, self.towers, datapoints)
        self.meter.samples += sum(weights)
        self.meter.switch("compute")
        return inputs, weights

    def all_weights(self, own: list[float]) -> list[float]:
        return own if self.link.size == 1 else [weight for theirs in self.link.gather(own) for weight in theirs]

    def weights_with_same_buffers(self, own: list[float]) -> list[float]:
        """`all_weights`. In the same message, buffers that one device has gained since the last step reach all."""
        if self.placement.towers == 1:
            return own
        reports = self.link.gather((own, self.replica.buffers.added()))
        if added := next((theirs for _, theirs in reports if theirs), None):
            self.replica.buffers.set_added(added)
            self.replica.take_stock()
        return [weight for theirs, _ in reports for weight in theirs]

    def disconnect(self) -> None:
        """Let go of the shared memory and the process group, though the user still holds the trainer."""
        self.transport.close()
        self.transport = Transport(self.link, self.placement, self.replica, None)
        self.local.clear()


def connect(group: Group, owners: list[int] | None, kind: type[Transport]) -> None:
    arguments = (group.link, group.placement, group.replica, owners)
    if kind is SharedMemory:
        try:
            group.transport = SharedMemory(*arguments)
            return
        except NoSharedMemory as error:
            if group.link.rank == 0:
                logger.warning(
                    "%s. Using torch.distributed instead, which is slower, and equal to other device counts "
                    "only to rounding.",
                    error,
                )
            kind = Distributed
    if group.link.size > 1:
        group.transport = kind(*arguments)


def leave(group: Group) -> None:
    """Every device's last call in a run that has not failed."""
    group.transport.leave()


def apply_changes(group: Group, changes: dict[str, Any]) -> None:
    group.mirror.apply(changes, is_chief=group.link.rank == 0)
    if "model" in changes:
        with group.meter.during("exchange") if group.link.size > 1 else contextlib.nullcontext():
            group.transport.share_weights()
        group.updater.conform_state()
        group.link.gather(None)  # no tower may start on weights that are still being written


@contextlib.contextmanager
def using_device(placement: Placement, rank: int, settings: Settings) -> Iterator[None]:
    """Set this process up for its device, and undo that afterwards."""
    device = placement.devices[rank]
    with contextlib.ExitStack() as stack:
        if placement.threads is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(placement.threads)
        if device.type == "cpu":
            stack.enter_context(linux.keeping_freed_memory())
            stack.enter_context(batch_norm.corrected_backward())
        if device.type == "cuda":
            stack.callback(torch.cuda.set_device, torch.cuda.current_device() if rank == 0 else device)
            torch.cuda.set_device(device)
            if settings.gpu_memory_fraction is not None:
                torch.cuda.set_per_process_memory_fraction(settings.gpu_memory_fraction, device)
                stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        stack.enter_context(torch.enable_grad())
        yield


def serve(channel: Channel) -> None:
    """A worker's life: build its device's group, then run what the chief sends."""
    with process.importing_quickly():
        import torch._dynamo  # noqa: F401  (the first optimizer needs it; the chief is importing it too)

    rank, placement, settings, inherited, model = channel.receive()
    adopt_process_settings(inherited)
    link = ControlChannel(rank, len(placement.devices), [channel])
    with using_device(placement, rank, settings):
        with error_context(f"building the model and its optimizer on device {rank}"):
            group = Group(link, placement, model.open(), settings)
        del model
        process.set_activity("working")
        while True:
            group.meter.switch("callbacks")  # unless it is a step, which says so
            function, arguments = link.receive_all()[0]
            link.send_all(function(group, *arguments))
