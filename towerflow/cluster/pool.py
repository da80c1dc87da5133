"""The chief's handle on all devices. It starts them, and calls a method on each and waits for their results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from towerflow.channels_last import layout
from towerflow.cluster.supervisor import Supervisor
from towerflow.comm.base import CommPlan
from towerflow.device.changes import Changes, pack_model
from towerflow.device.service import GO_ON, Call, Handle, Service
from towerflow.device.settings import Settings, using_device
from towerflow.device.worker import DeviceWorker
from towerflow.errors import TowerError
from towerflow.model import ModelDesc
from towerflow.placement import Placement
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.torch_utils.moving import warning_of_views_left_behind
from towerflow.torch_utils.process_settings import process_settings
from towerflow.utils import logger

T = TypeVar("T")


class WorkerPool:
    """`worker` is device 0, which runs in the chief itself. `is_live` says whether the devices can be called."""

    worker: DeviceWorker

    def __init__(self, placement: Placement, supervisor: Supervisor) -> None:
        self.placement, self.supervisor, self.count = placement, supervisor, len(placement.devices)
        self.is_live = self.is_calling = False
        self._handles: dict[int, int] = {}  # of the chief's objects, by id
        self._wait_for_devices: Callable[[], None] | None = None
        self._standing: Call | None = None  # what the workers take `GO_ON` to mean

    @contextlib.contextmanager
    def running(self, model: ModelDesc, strategy: Any, settings: Settings) -> Iterator[None]:
        """Start the workers and give each a copy of the model and of the strategy. Leaving the block ends them."""
        with self.supervisor.running(), using_device(self.placement, 0, settings), layout.borrowed(model):
            self._start(model, strategy, settings)
            try:
                with self.worker.running():
                    yield
                if self.is_live and self.count > 1 and self.supervisor.failure is None:
                    with contextlib.suppress(TowerError):  # the log has it, and the run's work is done
                        self._call(None, self.worker.comm.leave)
            finally:
                self.is_live, self._wait_for_devices = False, None
                self.supervisor.close()
                self.worker.disconnect()
                self._service.objects.clear()

    def _start(self, model: ModelDesc, strategy: Any, settings: Settings) -> None:
        channels = [process.channel for process in self.supervisor.workers]
        serialized = pack_model(WithUserGlobals((model, strategy))) if channels else None  # before `optimizer()` runs
        with warning_of_views_left_behind(model):
            self.worker = strategy.make_worker(0, channels, self.placement, model, settings)
        self._service = Service(self.worker, strategy)
        self._note_handles()
        with self.supervisor:
            for rank, channel in enumerate(channels, 1):
                channel.send((rank, self.placement, settings, process_settings(), serialized))

    def _note_handles(self) -> None:
        self._handles = {id(own): handle for handle, own in enumerate(self._service.objects)}

    def connect(self, plan: CommPlan) -> None:
        """Connect the devices to each other, after which they can be called."""
        self._call(None, self._service.connect, (plan,))
        self._note_handles()
        self.supervisor.watch_collectives(self.worker.comm)
        self.is_live = True
        self.send_changes()  # the weights move to where they will stay now, before a callback can take views of them
        if self.count > 1 and self.worker.runner.settings.trains:
            logger.info("The devices exchange gradients through %s.", self.worker.comm.description)

    def run(
        self, method: Callable[..., T], *arguments: Any, each: Sequence[Any] | None = None, is_answered: bool = True
    ) -> list[T]:
        """Call a method on every device, and return the results in rank order.

        `method` is bound to one of the chief's objects: the strategy, `worker` or one of its parts, or what `create`
        returned. Each device uses its own in its place, also among the `arguments`. `each` adds one more argument,
        which differs by rank. What the chief's `ChangeLog` has collected goes along, and is applied first.
        A call that is not `is_answered` returns only the chief's result, without waiting for the workers to finish.
        """
        if not self.is_live:
            raise RuntimeError("The trainer is not running. Use it from a callback, during the launch.")
        holder = getattr(method, "__self__", None)
        if id(holder) not in self._handles or getattr(holder, method.__name__, None) != method:
            raise TypeError(f"Workers cannot find {method!r} by name. Pass a method of the strategy, as self.name.")
        self.is_calling = True
        try:
            self.wait_for_devices()
            changes = self.worker.changes.collect(for_workers=self.count > 1)
            return self._call(changes, method, arguments, each, is_answered)
        finally:
            self.is_calling = False

    @property
    def is_free(self) -> bool:
        """Whether this thread may call the devices now. Its messages must not get among those of another call."""
        return self.is_live and (self.count == 1 or (self.supervisor.is_chiefs_thread and not self.is_calling))

    def create(self, factory: Callable[..., T], *arguments: Any) -> T:
        """Make `factory(*arguments)` on every device, as `run` would call it, and return the chief's."""
        self.run(self._service.create, factory, *arguments)
        self._note_handles()
        return cast(T, self._service.objects[-1])

    def send_changes(self) -> None:
        """Apply what callbacks have changed in the chief now, and not with the next call."""
        self.run(self._service.do_nothing)

    def ask(self, method: Callable[..., T], *arguments: Any, each: Sequence[Any] | None = None) -> list[T]:
        """Do as `run` does, but send no changes along, so that asking disturbs nothing."""
        return self._call(None, method, arguments, each)

    def read_meters(self) -> list[dict[str, Any]]:
        """Return each device's meter reading."""
        return self.ask(self.worker.meter.read)

    def start_on(self, rank: int, method: Callable[..., Any], *arguments: Any) -> None:
        """Start a call on one worker process. The caller reads the result from that worker's channel."""
        self.worker.control.channels[rank - 1].send(Call(None, *self._message(method, arguments)))

    def before_each_run(self, wait: Callable[[], None]) -> None:
        """Name the function that waits for the calls that `start_on` began."""
        self._wait_for_devices = wait

    def wait_for_devices(self) -> None:
        """Return once no device is busy with a call of its own."""
        if self._wait_for_devices:
            self._wait_for_devices()

    def _message(self, method: Any, arguments: Sequence[Any]) -> tuple[int, str, tuple[Any, ...]]:
        """A bound method travels as its object's handle and its name."""
        handles = self._handles
        sent = [Handle(handles[id(each)]) if id(each) in handles else each for each in arguments]
        return handles[id(method.__self__)], method.__name__, tuple(sent)

    def _call(
        self,
        changes: Changes | None,
        method: Callable[..., T],
        arguments: Sequence[Any] = (),
        each: Any = None,
        is_answered: bool = True,
    ) -> list[T]:
        worker = self.worker
        with self.supervisor:  # turns a failure on any device into one TowerError
            own = arguments if each is None else (*arguments, each[0])
            if self.count == 1 and not changes:  # a small model's step would notice the rest
                return [method(*own)]
            differs = each is not None and not (type(each[0]) is int and len(set(each)) == 1)
            self._send(Call(changes, *self._message(method, arguments if differs else own), differs, is_answered))
            for channel, argument in zip(worker.control.channels, each[1:], strict=True) if differs else ():
                channel.send(argument)
            if changes:
                worker.apply(changes)
            return [method(*own), *(worker.control.receive_all() if is_answered else ())]

    def _send(self, call: Call) -> None:
        """One request stands for all the steps that follow it unchanged, each of which then takes an empty message."""
        following = call.following()
        self.worker.control.broadcast(GO_ON if following and call == self._standing else call)
        self._standing = following or self._standing
