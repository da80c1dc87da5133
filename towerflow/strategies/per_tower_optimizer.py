"""The base of the strategies whose towers take their own optimizer steps, in turn, with their device's optimizer."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from towerflow.checkpoint import encoding
from towerflow.device.messages import StepRequest
from towerflow.device.step import DeviceStep
from towerflow.device.worker import DeviceWorker
from towerflow.processes.error_context import error_context
from towerflow.strategies.base import Strategy

States = list[dict[Any, Any]]  # each optimizer's `state`


class PerTowerOptimizer(Strategy):
    """Each tower has its own optimizer state and loss scale. Between turns, the optimizer holds the first tower's."""

    has_common_gradient = False

    def setup(self, worker: DeviceWorker) -> None:
        self._scales = dict.fromkeys(worker.towers, (worker.store.loss_scale, 0))
        self.copy_first_state()

    def _live_states(self) -> States:
        return [optimizer.state for optimizer in self.worker.store.optimizers.values()]

    def copy_first_state(self) -> None:
        """Give each of this device's towers a copy of the state that the optimizer holds."""
        live = self._live_states()
        self._states = {
            tower: [{key: copy.deepcopy(value) for key, value in state.items()} for state in live]
            for tower in self.worker.towers[1:]
        }
        self._conformed: dict[int, int] = {}
        self._alike = True  # whether all towers, on all devices, have the same optimizer state

    def _swap_state(self, tower: int) -> None:
        if tower in self._states:
            live = self._live_states()
            held, self._states[tower] = self._states[tower], [dict(state) for state in live]
            for state, own in zip(live, held, strict=True):
                state.clear()
                state.update(own)

    @contextlib.contextmanager
    def _optimizer_of(self, tower: int) -> Iterator[States]:
        store = self.worker.store
        store.set_loss_scale(*self._scales[tower])
        self._swap_state(tower)
        try:
            yield self._live_states()
        finally:
            self._swap_state(tower)
            self._scales[tower] = store.loss_scale, store.steps_since_overflow

    def _changing(self, request: StepRequest) -> list[int]:
        """Return the parameters that a tower's step may change, and that the towers must therefore bring together."""
        runner, irregular = self.worker.runner, self.worker.comm.irregular
        for number in irregular:
            if runner.parameters[number].requires_grad:
                raise ValueError(
                    f"{runner.parameter_names()[number]} is not a dense tensor, so the towers' own versions of it "
                    "cannot be combined. Use a synchronous trainer, or train its values as a dense parameter."
                )
        return [number for number in self.worker.store.changed_by(request.optimizer) if number not in irregular]

    def _train(self, step: DeviceStep, tower: int) -> None:
        """Take one step of plain training, on the model as it stands and with the tower's optimizer state."""
        worker, request = self.worker, step.request
        activity = f"updating tower {tower} at step {request.step}"
        with self._optimizer_of(tower), error_context(activity), worker.runner.tower_state.turn(tower):
            if self._conformed.get(tower) != worker.changes.broadcast_version:
                self._conformed[tower] = worker.changes.broadcast_version
                worker.store.conform_state()
            worker.runner.clear_gradients()
            step.run_tower(tower)
            worker.store.update(request.optimizer)
            worker.runner.finish_hooks(request)
            worker.runner.clear_gradients()

    def after_load(self, weights: bool, optimizer: bool) -> None:
        if optimizer:
            self.chief.pool.run(self.copy_first_state)

    def state_dict(self) -> dict[str, Any]:
        return {"towers": [state for device in self.chief.pool.run(self.export_towers) for state in device]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chief.pool.run(self.load_towers, each=self.worker.placement.by_device(state["towers"]))

    def export_towers(self) -> list[dict[str, Any]]:
        """Return the state of each of this device's towers."""
        return [self._export(tower) for tower in self.worker.towers]

    def load_towers(self, states: list[dict[str, Any]]) -> None:
        """Load the state of each of this device's towers."""
        for tower, saved in zip(self.worker.towers, states, strict=True):
            self._load(tower, saved)

    def _export(self, tower: int) -> dict[str, Any]:
        saved: dict[str, Any] = {"loss_scale": self._scales[tower], "optimizers": None}
        if not self._alike:
            with self._optimizer_of(tower):
                wholes = [optimizer.state_dict() for optimizer in self.worker.store.optimizers.values()]
                saved["optimizers"] = encoding.plain(wholes, "The optimizer's state")
        return saved

    def _load(self, tower: int, saved: dict[str, Any]) -> None:
        if saved["optimizers"] is not None:
            with self._optimizer_of(tower):
                self.worker.store.load_state(saved["optimizers"], self.worker.comm)
            self._alike = False
        if self.worker.runner.settings.precision == "fp16" and saved["loss_scale"][0] != 1:
            self._scales[tower] = saved["loss_scale"]

    def close(self) -> None:
        self._states = {}
