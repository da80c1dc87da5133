"""Collecting the scalars that the towers' forward passes return."""

import operator
from collections.abc import Callable
from typing import Any

from towerflow.cluster.pool import WorkerPool
from towerflow.device.messages import Record, Scalars, StepResult
from towerflow.utils.means import Means


class ScalarLog:
    """Keeps the epoch's `means`, and passes each tower's scalars to the `listeners`.

    If they `come_late`, as on a GPU, they stay on the devices until `read`.
    """

    def __init__(self, pool: WorkerPool, put_scalar: Callable[[str, Any], None], come_late: bool) -> None:
        self.means = Means()
        self.listeners: list[Callable[[list[Scalars]], None]] = [self.means.add]
        self._pool, self._put_scalar, self._come_late = pool, put_scalar, come_late
        self._records: list[Record] = []

    def add(self, results: list[StepResult]) -> None:
        """Take in the devices' answers to a step."""
        rows: list[Scalars] = []
        for result in results:
            rows += result.scalars
            self._records += result.records
        self._pass_on(rows)

    def read(self) -> None:
        """Fetch the scalars that are still on the devices, and end the run if a loss among them is not finite."""
        if self._come_late and self._pool.is_live:
            readings = self._pool.run(self._pool.worker.runner.read_scalars)
            if failures := [failure for _, failure in readings if failure]:  # by now the first has reached all towers
                self._pool.supervisor.fail(min(failures)[-1])
                self._pool.supervisor.check()
            self._pass_on([row for rows, _ in readings for row in rows])

    def _pass_on(self, rows: list[Scalars]) -> None:
        if rows:
            rows.sort(key=operator.itemgetter(0, 1))  # by step and tower, so that the bits do not depend on the devices
            for listener in self.listeners:
                listener(rows)

    def log_records(self) -> None:
        """Put what tower hooks have recorded in this step among the stats."""
        if self._records:
            records, self._records = self._records, []
            for tower, name, value in sorted(records, key=operator.itemgetter(0)):
                self._put_scalar(f"{name}/tower{tower}", value)

    def log_means(self, means: Means, with_rate: bool) -> None:
        """Put the means among the stats and reset them. `with_rate` adds the learning rate of the last step."""
        values, store = means.take(), self._pool.worker.store
        rate = store.learning_rate if store.rate_used is None else store.rate_used  # a scheduler may have moved on
        if with_rate and rate is not None:
            values.setdefault("learning_rate", float(rate))
        for name, value in values.items():
            self._put_scalar(name, value)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums of the epoch so far."""
        return {"means": self.means.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the sums that `state_dict` returned."""
        self.means.restore(state["means"])
