"""Answering the chief's calls. A call names an object, of which every device has its own, and one of its methods."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from towerflow.comm.base import CommPlan
from towerflow.device.changes import Changes
from towerflow.device.messages import StepRequest
from towerflow.device.settings import using_device
from towerflow.device.worker import DeviceWorker
from towerflow.processes import debugger, process
from towerflow.processes.channel import Channel
from towerflow.processes.error_context import error_context
from towerflow.torch_utils.process_settings import adopt_process_settings


class Handle(NamedTuple):
    """An argument that stands for each device's own object."""

    handle: int


class Call(NamedTuple):
    """What the chief asks of every worker."""

    changes: Changes | None
    handle: int
    method: str
    arguments: Sequence[Any]
    has_own_argument: bool = False  # whether a last one comes on each worker's own channel
    is_answered: bool = True

    def following(self) -> "Call | None":
        """If this is the call for a step whose data the devices find by its number, return that for the next step."""
        if tuple(map(type, self.arguments)) != (StepRequest, int) or self.has_own_argument:
            return None
        request, step = self.arguments
        return Call(None, self.handle, self.method, (request.following(), step + 1), False, self.is_answered)


GO_ON = b""  # stands for the call that is `following` the last step's


class Service:
    """One device's objects. An object's *handle* is its index, which is the same on every device."""

    def __init__(self, worker: DeviceWorker, strategy: object) -> None:
        self._worker = worker
        self.objects: list[object] = [self, strategy, *worker.parts()]
        self._standing: Any = None  # what `GO_ON` now means

    def answer_next_call(self) -> None:
        """Wait for a call, apply the changes that come with it, make it, and send its result if that is wanted."""
        control = self._worker.control
        message = control.broadcast(None)
        call: Call = self._standing if message == GO_ON else message
        self._standing = call.following() or self._standing
        own = [self.objects[each.handle] if type(each) is Handle else each for each in call.arguments]
        own += control.receive_all() if call.has_own_argument else ()
        if call.changes:
            self._worker.apply(call.changes)
        result = getattr(self.objects[call.handle], call.method)(*own)
        if call.is_answered:
            control.send_all(result)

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
                service.answer_next_call()
