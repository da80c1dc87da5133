"""The base of the trainers whose towers each take their own optimizer steps."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from towerflow.comm.distributed import Distributed
from towerflow.device.runner import Order, StepResult
from towerflow.device.worker import Group, Share
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.strategies.per_tower_optimizer import Turns
from towerflow.train.trainers import Choice, TowerTrainer


class TurnTakingTrainer(TowerTrainer):
    """Each device has a `Turns` as `group.local["turns"]`. What is saved is keyed by tower, never by device."""

    _has_common_gradient = _towers_run_in_step = False

    def _make_turns(self) -> Callable[[Group], Turns]:
        raise NotImplementedError

    def _step_on_device(self) -> Callable[..., StepResult]:
        return _step

    def _choose_transport(self) -> Choice:
        return None, Distributed

    @contextlib.contextmanager
    def _running(self, *arguments: Any) -> Iterator[None]:
        with super()._running(*arguments):
            make = self._make_turns()
            self.devices.run(_install, each=[make] + [WithUserGlobals(make)] * (self.devices.count - 1))
            yield

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "optimizer" in state:
            self.devices.run(_copy_first_state)

    def _own_state(self) -> dict[str, Any]:
        return {"towers": [saved for device in self.devices.run(_export) for saved in device]}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self.devices.run(_load, each=self.placement.by_device(state["towers"]))


def _install(group: Group, make: Callable[[Group], Turns]) -> None:
    group.local["turns"] = make(group)


def _step(group: Group, order: Order, share: Share) -> StepResult:
    return group.local["turns"].step(order, share)


def _copy_first_state(group: Group) -> None:
    group.local["turns"].copy_first_state()


def _export(group: Group) -> list[dict[str, Any]]:
    return [group.local["turns"].export(tower) for tower in group.towers]


def _load(group: Group, saved: list[dict[str, Any]]) -> None:
    for tower, own in zip(group.towers, saved, strict=True):
        group.local["turns"].load(tower, own)
