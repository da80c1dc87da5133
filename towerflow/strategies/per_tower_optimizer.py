"""Towers that take their own optimizer steps, in turn, with their device's one model and optimizer."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from towerflow.checkpoint import encoding
from towerflow.comm.base import Transport
from towerflow.device import optimizer_state
from towerflow.device.inputs import Inputs
from towerflow.device.runner import Order
from towerflow.device.worker import Group
from towerflow.processes.error_context import error_context

States = list[dict[Any, Any]]  # each optimizer's `state`


class Turns:
    """Each tower has its own optimizer state and loss scale. Between turns, the optimizer holds the first tower's."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._alone = Transport(group.link, group.placement, group.replica, None)
        self._scales = dict.fromkeys(group.towers, (group.updater.loss_scale, 0))
        self.copy_first_state()

    def _live_states(self) -> States:
        return [optimizer.state for optimizer in self.group.updater.optimizers.values()]

    def copy_first_state(self) -> None:
        live = self._live_states()
        self._states = {
            tower: [{key: copy.deepcopy(value) for key, value in state.items()} for state in live]
            for tower in self.group.towers[1:]
        }
        self._conformed: dict[int, int] = {}
        self.alike = True  # whether all towers, on all devices, have the same optimizer state

    def _swap_state(self, tower: int) -> None:
        if tower in self._states:
            live = self._live_states()
            held, self._states[tower] = self._states[tower], [dict(state) for state in live]
            for state, own in zip(live, held, strict=True):
                state.clear()
                state.update(own)

    @contextlib.contextmanager
    def optimizer_of(self, tower: int) -> Iterator[States]:
        updater = self.group.updater
        updater.loss_scale, updater.steps_since_overflow = self._scales[tower]
        self._swap_state(tower)
        try:
            yield self._live_states()
        finally:
            self._swap_state(tower)
            self._scales[tower] = updater.loss_scale, updater.steps_since_overflow

    def changing(self, order: Order) -> list[int]:
        """The parameters that a tower's step may change, and that the towers must therefore bring together."""
        updater, replica = self.group.updater, self.group.replica
        for number in self._alone.irregular:
            if replica.parameters[number].requires_grad:
                raise ValueError(
                    f"{replica.parameter_names()[number]} is not a dense tensor, so the towers' own versions of it "
                    "cannot be combined. Use a synchronous trainer, or train its values as a dense parameter."
                )
        return [n for n in updater.changed_by(updater.choose(order.optimizer)) if n not in self._alone.irregular]

    def train(self, order: Order, tower: int, inputs: Inputs, weight: float) -> list[Any]:
        """One step of plain training on the model as it stands. Returns the fetches."""
        replica, updater = self.group.replica, self.group.updater
        chosen = updater.choose(order.optimizer)
        with self.optimizer_of(tower), error_context(f"updating tower {tower} at step {order.global_step}"):
            if self._conformed.get(tower) != self.group.mirror.generation:
                self._conformed[tower] = self.group.mirror.generation
                updater.conform_state()
            replica.clear_gradients()
            fetched = replica.run_tower(order, tower, inputs, weight, updater.loss_scale, updater.only(chosen))
            updater.update(chosen, self._alone, replica.has_sparse_gradients())
            replica.finish_hooks(order, [tower])
            replica.clear_gradients()
        return fetched

    def export(self, tower: int) -> dict[str, Any]:
        saved: dict[str, Any] = {"loss_scale": self._scales[tower], "optimizers": None}
        if not self.alike:
            with self.optimizer_of(tower):
                wholes = [optimizer.state_dict() for optimizer in self.group.updater.optimizers.values()]
                saved["optimizers"] = encoding.plain(wholes, "The optimizer's state")
        return saved

    def load(self, tower: int, saved: dict[str, Any]) -> None:
        if saved["optimizers"] is not None:
            with self.optimizer_of(tower):
                optimizer_state.load_share(self.group, saved["optimizers"])
            self.alike = False
        if self.group.replica.settings.precision == "fp16" and saved["loss_scale"][0] != 1:
            self._scales[tower] = saved["loss_scale"]
