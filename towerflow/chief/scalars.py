"""Collecting the scalars that the towers' forward passes return."""

import operator
from collections.abc import Callable
from typing import Any

from towerflow.chief.bad_steps import BadSteps
from towerflow.cluster.pool import WorkerPool
from towerflow.device.messages import Fault, Record, Scalars, StepResult
from towerflow.utils.means import Means


class _CurrentMeans(Means):
    """Means that call `catch_up` whenever they are looked at, so that no callback sees them lag."""

    def __init__(self, catch_up: Callable[[], None]) -> None:
        self._catch_up = catch_up
        super().__init__()

    @property
    def sums(self) -> dict[str, list[float]]:
        self._catch_up()
        return self._sums

    @sums.setter
    def sums(self, value: dict[str, list[float]]) -> None:
        self._sums = value


class ScalarLog:
    """Keeps the epoch's `means`, and passes each tower's scalars to the `listeners`.

    If they `come_late`, as on a GPU, they stay on the devices until `read`. If the workers `may_run_on` without
    answering each step, they stay on CPUs too, until `read` or a look at the `means`.
    A skipped step's scalars go only to the `listeners_to_skipped`.
    """

    def __init__(
        self,
        pool: WorkerPool,
        bad_steps: BadSteps,
        put_scalar: Callable[[str, Any], None],
        come_late: bool,
        may_run_on: bool = False,
    ) -> None:
        self._may_run_on = may_run_on and pool.count > 1
        self.means = _CurrentMeans(self._catch_up) if self._may_run_on else Means()
        self.listeners: list[Callable[[list[Scalars]], None]] = [self.means.add]
        self.listeners_to_skipped: list[Callable[[list[Scalars]], None]] = []
        self.names: set[str] = set()  # of the scalars whose means have been logged
        self.norm_wanted_at: int | None = None  # the `global_step` at which a callback wants the gradient's norm logged
        self._pool, self._bad_steps, self._put_scalar, self._come_late = pool, bad_steps, put_scalar, come_late
        self._records: list[Record] = []
        self._is_behind = False  # whether CPUs have the scalars of unanswered steps

    def expect_step(self, has_fetches: bool) -> bool:
        """Return whether the workers must answer the next step, as they do for tower hooks and users' listeners too."""
        if not self._may_run_on:
            self._catch_up()
            return True
        homes = (str(getattr(listener, "__module__", "")) for listener in self.listeners)
        are_own = all(home.startswith(("towerflow.callbacks.", Means.__module__)) for home in homes)
        if is_answered := has_fetches or not are_own or bool(self._pool.worker.runner.hooks.listed):
            self._catch_up()  # or the earlier steps' scalars would be added up in another order
        return is_answered

    def add(self, results: list[StepResult], is_answered: bool = True) -> None:
        """Take in the devices' answers to a step. If it had none, they are asked only if one has found a fault."""
        if not is_answered and not self._come_late:
            self._is_behind, worker = True, self._pool.worker
            if worker.comm.has_bad_loss or worker.runner.scalars.faults:
                self.read()
        rows: list[Scalars] = []
        faults: list[Fault] = []
        for result in results:
            rows += result.scalars
            faults += result.faults
            self._records += result.records
        self._pass_on(rows, faults)

    def _catch_up(self) -> None:
        if self._is_behind and self._pool.supervisor.failure is None:
            self._fetch()

    def read(self) -> None:
        """Fetch the scalars that are still on the devices, and end the run if a loss among them is not finite."""
        self._fetch() if self._come_late else self._catch_up()

    def _fetch(self) -> None:
        if not self._pool.supervisor.is_chiefs_thread:  # it watches the run, so keep the means up to date from now on
            self._may_run_on = False
        if self._pool.is_free:
            self._is_behind = False
            readings = self._pool.ask(self._pool.worker.runner.scalars.read)
            self._pass_on([row for rows, _ in readings for row in rows], [f for _, faults in readings for f in faults])

    def _pass_on(self, rows: list[Scalars], faults: list[Fault]) -> None:
        if faults:
            skipped = self._bad_steps.judge(faults, rows)
            for listener in self.listeners_to_skipped:
                listener([row for row in rows if row[0] in skipped])
            rows = [row for row in rows if row[0] not in skipped]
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
        self.names.update(values)
        if with_rate and store.runner.settings.skips_nonfinite:
            values["skipped_steps"] = self._bad_steps.count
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
