"""The chief's side of the devices, as strategies and validation use it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from towerflow.chief.bad_steps import BadSteps
from towerflow.chief.feed import Feed
from towerflow.chief.scalars import ScalarLog
from towerflow.chief.shortcuts import Shortcuts
from towerflow.chief.signals import StopSignals
from towerflow.chief.tower_states import TowerStates
from towerflow.cluster.pool import WorkerPool
from towerflow.device.messages import Batches, StepRequest
from towerflow.errors import Interrupted, StopTraining, TowerError
from towerflow.predict import LivePredictors
from towerflow.utils import checks


@dataclass
class Chief:
    """The running devices, their data and their results. Of the loop it has only the signals and two ways to log."""

    pool: WorkerPool
    feed: Feed
    scalars: ScalarLog
    bad_steps: BadSteps
    shortcuts: Shortcuts
    tower_states: TowerStates
    predictors: LivePredictors
    signals: StopSignals
    put_scalar: Callable[[str, Any], None]
    warn_once: Callable[[str], None]
    requests: int = 0  # how many the devices have answered
    _last_step: int = -1

    def deal(self, request: StepRequest) -> list[Batches]:
        """Return each device's data for a request. The first data also decides the model's memory format."""
        is_given = self.feed.given is not None
        batches = self.feed.deal() if is_given else self._read(between_steps=request.global_step != self._last_step)
        if not self.shortcuts.are_settled:
            self.shortcuts.settle(batches)
        if self.pool.worker.changes.needs_broadcast:
            self.shortcuts.keep_format()
        return batches

    def _read(self, between_steps: bool) -> list[Batches]:
        with self.pool.supervisor:
            try:
                if self.feed.cannot_rewind and between_steps:  # the data may never come, and here the run can be saved
                    with self.signals.interruptible():
                        return self.feed.deal()
                return self.feed.deal()
            except StopTraining as reason:
                stop = reason  # raised below, as the devices are still in step
            except TowerError:
                # A signal to the whole group also ends the processes of a user's own loader.
                if self.signals.received and between_steps and not self.pool.supervisor.failure:
                    raise Interrupted from None
                raise
        raise stop

    def after_update(self, request: StepRequest) -> None:
        """Count a request as answered, and show its weights to the predictors."""
        self.requests, self._last_step = self.requests + 1, request.global_step
        self.pool.worker.changes.after_step()
        self.tower_states.after_step()
        self.predictors.publish()

    def mark_model_changed(self) -> None:
        """Have the next call to the devices carry over every change that was made to the chief's model."""
        self.tower_states.merge_metrics()
        self.shortcuts.keep_format()
        self.pool.worker.changes.mark_all()
        self.predictors.publish()

    @property
    def has_owners(self) -> bool:
        """Whether some of the updating is left to other devices."""
        return self.pool.count > 1 and self.pool.worker.comm.owners is not None

    def describe_drift(self) -> str | None:
        """Return a message if the devices no longer have the same weights."""
        pool, worker = self.pool, self.pool.worker
        if not pool.is_live or pool.count == 1 or worker.changes.needs_broadcast or worker.runner.settings.is_sharded:
            return None
        names = worker.runner.parameter_names()
        if not (drifted := [names[number] for number in pool.run(worker.comm.drifted)[0]]):
            return None
        return (
            f"The replicas have drifted apart in {checks.abridge(drifted)}. A step-level hook that changes "
            "weights must call trainer.broadcast(), and forward must not change them by a tower's own data."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the count of requests, which seeds the next one."""
        return {"minimize_calls": self.requests}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the count that `state_dict` returned."""
        self.requests = state["minimize_calls"]
