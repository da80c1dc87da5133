"""The chief's handle on all devices: it starts them, and has them do each piece of work together."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from towerflow.channels_last import layout
from towerflow.checkpoint import encoding
from towerflow.cluster.supervisor import Supervisor
from towerflow.comm.base import Transport
from towerflow.comm.control_channel import ControlChannel
from towerflow.device import optimizer_state
from towerflow.device.changes import pack_model
from towerflow.device.runner import Scalars, Settings
from towerflow.device.worker import Group, apply_changes, connect, leave, using_device
from towerflow.errors import TowerError
from towerflow.model import ModelDesc
from towerflow.placement import Placement
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.torch_utils.moving import warning_of_views_left_behind
from towerflow.torch_utils.process_settings import process_settings
from towerflow.utils import checks, logger


class WorkerPool:
    group: Group  # the chief's own

    def __init__(self, placement: Placement, watch: Supervisor) -> None:
        self.placement, self.watch = placement, watch
        self.count = len(placement.devices)
        self.before_run: Callable[[], None] = lambda: None  # for a trainer that keeps the devices busy
        self.live = False

    @contextlib.contextmanager
    def running(self, model: ModelDesc, settings: Settings) -> Iterator[None]:
        with self.watch.running(), using_device(self.placement, 0, settings), layout.borrowed(model):
            self._hand_out(model, settings)
            try:
                yield
                if self.live and self.count > 1 and self.watch.failure is None:
                    with contextlib.suppress(TowerError):  # the log has it, and the run's work is done
                        self._run(leave, [()] * self.count)
            finally:
                self.live = False
                self.watch.close()
                self.group.disconnect()

    def _hand_out(self, model: ModelDesc, settings: Settings) -> None:
        channels = [worker.channel for worker in self.watch.workers]
        parcel = pack_model(WithUserGlobals(model)) if channels else None  # as it is before `optimizer()` runs
        with warning_of_views_left_behind(model):
            self.group = Group(ControlChannel(0, self.count, channels), self.placement, model, settings)
        with self.watch:
            for rank, channel in enumerate(channels, 1):
                channel.send((rank, self.placement, settings, process_settings(), parcel))

    def connect(self, owners: list[int] | None, kind: type[Transport]) -> None:
        self._run(connect, [(owners, kind)] * self.count)
        self.watch.watch_collectives(self.group.transport)
        self.live = True
        # The weights move to where they will stay now, before a callback can take views of them.
        self._run(apply_changes, [(self.group.mirror.changes(for_workers=self.count > 1),)] * self.count)
        if self.count > 1:
            logger.info("The devices exchange gradients through %s.", self.group.transport.description)

    def run(self, function: Callable[..., Any], *arguments: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Call `function(group, *arguments)` on every device, adding its entry of `each` if that is given.

        Whatever callbacks have changed in the chief goes along, and is applied first.
        """
        if not self.live:
            raise RuntimeError("The trainer is not running. Use it from a callback, during the launch.")
        self.before_run()
        if changes := self.group.mirror.changes(for_workers=self.count > 1):
            function, arguments = _after_changes, (changes, function, *arguments)
        return self._run(function, [arguments] * self.count if each is None else [(*arguments, own) for own in each])

    def send_changes(self) -> None:
        """Apply what callbacks have changed in the chief now, and not with the next call."""
        self.run(_nothing)

    def _run(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        with self.watch:
            if self.count == 1:
                return [function(self.group, *arguments[0])]
            for channel, theirs in zip(self.group.link.channels, arguments[1:], strict=True):
                channel.send((function, theirs))
            self.group.transport.set_idle(False)
            results = [function(self.group, *arguments[0]), *self.group.link.receive_all()]
            self.group.transport.set_idle(True)
            return results

    @property
    def have_owners(self) -> bool:
        """Whether some of the updating is left to other devices."""
        return self.count > 1 and self.group.transport.owners is not None

    def unread_scalars(self) -> list[list[Scalars]]:
        """It raises for a non-finite loss that a GPU has not yet reported. CPUs report with each step."""
        if not self.live or self.placement.on_cpus:
            return []
        readings = self.run(_read_scalars)
        if failures := [failure for _, failure in readings if failure]:  # by now the first has spread to all towers
            self.watch.fail(min(failures)[-1])
            self.watch.check()
        return [rows for rows, _ in readings]

    def read_meters(self) -> list[dict[str, Any]]:
        return self._run(_read_meter, [()] * self.count)

    def _optimizer_states(self) -> list[dict[str, Any]]:
        export = optimizer_state.export_share
        return optimizer_state.join_shares(self.run(export) if self.live else [export(self.group)])

    def state_dict(self) -> dict[str, Any]:
        self.check_drift()
        names, wholes = list(self.group.updater.optimizers), self._optimizer_states()
        return {
            "model": encoding.plain(self.group.replica.model.state_dict(), "The model's state"),
            "optimizer": wholes[0] if names == [None] else dict(zip(names, wholes, strict=True)),
        }

    def load_optimizer_state(self, state: dict[Any, Any]) -> None:
        wholes = [state if name is None else state[name] for name in self.group.updater.optimizers]
        self.run(optimizer_state.load_share, wholes)

    def bring_optimizer_state_home(self) -> None:
        if self.have_owners:
            for optimizer, whole in zip(self.group.updater.optimizers.values(), self._optimizer_states(), strict=True):
                optimizer.load_state_dict(whole)

    def describe_drift(self) -> str | None:
        if not self.live or self.count == 1 or self.group.mirror.stale:
            return None
        names = self.group.replica.parameter_names()
        drifted = [names[number] for number in self.run(_drifted)[0]]
        if not drifted:
            return None
        return (
            f"The replicas have drifted apart in {checks.abridge(drifted)}. A step-level hook that changes "
            "weights must call trainer.broadcast(), and forward must not change them by a tower's own data."
        )

    def check_drift(self) -> None:
        if drift := self.describe_drift():
            self.watch.fail(drift)
            self.watch.check()


def _after_changes(group: Group, changes: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    apply_changes(group, changes)
    return function(group, *arguments)


def _nothing(group: Group) -> None:
    pass


def _read_scalars(group: Group) -> tuple[list[Scalars], tuple[int, int, str] | None]:
    failure = group.replica.read_scalars()
    return group.replica.take_scalars(), failure


def _read_meter(group: Group) -> dict[str, Any]:
    return group.meter.read()


def _drifted(group: Group) -> list[int]:
    return group.transport.drifted()
