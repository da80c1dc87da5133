"""Answering the chief's calls. A call names an object, of which every device has its own, and one of its methods."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from towerflow.comm.base import CommPlan
from towerflow.device.changes import Changes
from towerflow.device.settings import using_device
from towerflow.device.worker import DeviceWorker
from towerflow.processes import debugger, process
from towerflow.processes.channel import Channel
from towerflow.processes.error_context import error_context
from towerflow.torch_utils.process_settings import adopt_process_settings


class Handle(NamedTuple):
    """An argument that stands for each device's own object."""

    handle: int


class Service:
    """One device's objects. An object's *handle* is its index, which is the same on every device."""

    def __init__(self, worker: DeviceWorker, strategy: object) -> None:
        self._worker = worker
        self.objects: list[object] = [self, strategy, *worker.parts()]

    def call(self, changes: Changes | None, handle: int, method: str, arguments: Sequence[Any]) -> Any:
        """Apply the changes that came with a call, then make the call and return its result."""
        if changes:
            self._worker.apply(changes)
        own = [self.objects[each.handle] if type(each) is Handle else each for each in arguments]
        return getattr(self.objects[handle], method)(*own)

    def create(self, factory: Callable[..., object], *arguments: Any) -> None:
        """Add `factory(*arguments)` to the objects."""
        self.objects.append(factory(*arguments))

    def connect(self, plan: CommPlan) -> None:
        """Connect the device, and add its communicator to the objects."""
        self._worker.connect(plan)
        self.objects.append(self._worker.comm)

    def do_nothing(self) -> None:
        """Serve a call that only brings changes."""


def serve(channel: Channel) -> None:
    """Run a worker process: build its device, and then answer the chief on `channel` until the process is ended."""
    with process.importing_quickly():
        import torch._dynamo  # noqa: F401  (the first optimizer needs it; the chief is importing it too)

    debugger.refuse_breakpoints(debugger.IN_WORKER)
    rank, placement, settings, inherited, serialized = channel.receive()
    adopt_process_settings(inherited)
    with using_device(placement, rank, settings):
        with error_context(f"building the model and its optimizer on device {rank}"):
            model, strategy = serialized.open()
            worker = strategy.make_worker(rank, [channel], placement, model, settings)
        del serialized
        service = Service(worker, strategy)
        process.set_activity("working")
        with worker.running():
            while True:
                worker.meter.switch("callbacks")  # unless it is a step, which says so
                worker.control.send_all(service.call(*worker.control.receive_all()[0]))
