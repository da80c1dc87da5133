"""Asynchronous training: the chief holds the weights and the optimizer, and applies each gradient as it arrives."""

import dataclasses
import functools
import math
import multiprocessing.connection
from typing import Any, NoReturn, cast

from towerflow.checkpoint import encoding
from towerflow.chief.chief import Chief
from towerflow.comm.base import CommPlan
from towerflow.comm.mailboxes import Mailboxes, Posted
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.device import outputs
from towerflow.device.changes import Changes
from towerflow.device.messages import Pending, StepRequest, StepResult
from towerflow.device.worker import DeviceWorker
from towerflow.errors import CheckpointError, TowerError
from towerflow.meter import Meter
from towerflow.processes.error_context import error_context
from towerflow.strategies.async_tasks import Outcome, Task, TowerThread, compute, take_weights
from towerflow.strategies.base import Strategy
from towerflow.strategies.batch_queue import BatchQueue
from towerflow.torch_utils.buffers import Packed, packed_size
from towerflow.utils import logger


@dataclasses.dataclass
class InFlightBatch:
    """A datapoint that a device has, or whose gradient has not been applied."""

    task: Task
    updates: int  # how many its weights had had
    loss_scale: float
    version: int  # of the change log
    state_version: int  # of the towers' attributes and metrics
    outcome: Outcome | None = None
    has_newest_buffers: bool = True


class Asynchronous(Strategy):
    """A step is one update for each tower, as `AsyncMultiGPUTrainer` describes. Devices get tasks one by one.

    If it `runs_ahead`, they get the next step's tasks before this step has ended.
    """

    name = "asynchronous"
    is_asynchronous = True
    live_settings = ("scale_gradient", "max_staleness")

    def __init__(self, scale_gradient: bool, max_staleness: int | None, runs_ahead: bool) -> None:
        self.scale_gradient, self.max_staleness, self._runs_ahead = scale_gradient, max_staleness, runs_ahead
        self._tower_thread: TowerThread | None = None

    def describe(self) -> str:
        return "asynchronous" if self.scale_gradient else "asynchronous, with whole gradients"

    def choose_comm(self, worker: DeviceWorker) -> CommPlan:
        return CommPlan(Mailboxes, [0] * len(worker.runner.parameters))

    def start(self, chief: Chief) -> None:
        self._pool, self._towers, count = chief.pool, chief.pool.placement.towers, chief.pool.count
        self._queue = BatchQueue(chief.feed, count)
        self._in_flight: dict[int, InFlightBatch] = {}  # by device, oldest first
        self._sent = self._updates = self._updates_everywhere = self._stalest = 0
        self._trained: set[int] = set()
        self._asked: dict[str, None] = {}
        self._turns, self._unsent = [0] * count, [list[Changes]() for _ in range(count)]
        self._readings: list[Any] = [Meter().read()] * count
        if count > 1:
            self._tower_thread = TowerThread(self.worker.runner, chief.pool.supervisor.fail)
            chief.pool.supervisor.watch_thread(self._tower_thread.thread)
            chief.pool.before_each_run(self._hold)
            if not self._runs_ahead:
                logger.info("run_step is overridden, so each call of minimize waits for all its gradients.")

    def run_step(self, request: StepRequest) -> list[StepResult]:
        self._asked.update(dict.fromkeys(request.fetches))
        self.worker.runner.clear_gradients()
        queue, towers, read_step = self._queue, self._towers, functools.partial(self._read_step, request)
        if is_given := self.chief.feed.given is not None:
            self._recall()
            queue.put_first(read_step())
        self._pass_changes_on()
        most = towers * (request.steps_left if self._runs_ahead and not is_given else 1)
        results: list[StepResult] = []
        while len(results) < towers:
            if (rank := self._next_to_apply()) is not None:
                results += self._apply(self._in_flight.pop(rank), request)
                if len(results) == towers:
                    break
            while (idle := self._idle_device()) is not None and (taken := len(results) + len(self._in_flight)) < most:
                queue.fill(read_step, min(queue.stock if idle == 0 else 1, most - taken), taken < towers)
                if not queue.points:
                    break
                self._send(idle, request, needed=taken < towers)
            if (wait := self._next_to_apply() is None) and len(results) + len(self._in_flight) < most:
                queue.fill(read_step, 1, needed=False)  # now, and not while a device waits for it
            self._receive(wait)
        self.worker.runner.seed("update", request.number)
        return results

    def _idle_device(self) -> int | None:
        if self.max_staleness is not None and len(self._in_flight) > self.max_staleness:
            return None
        idle = [rank for rank in range(self._pool.count) if rank not in self._in_flight]
        return min(idle, key=self._turns.__getitem__, default=None)

    def _next_to_apply(self) -> int | None:
        """Return the device of the oldest gradient that has arrived, if the others can follow it in time."""
        for rank, batch in self._in_flight.items():
            if batch.outcome is not None:
                others = (other for other in self._in_flight.values() if other is not batch)
                staleness = (self._updates + place - other.updates for place, other in enumerate(others, 1))
                return rank if self.max_staleness is None or max(staleness, default=0) <= self.max_staleness else None
        return None

    def _read_step(self, request: StepRequest) -> list[Any]:
        with self.worker.meter.during("data"):
            points = [point for batches in self.chief.deal(request) for point in cast(list[Any], batches)]
            return points if self.chief.feed.indexed else copy_arrays(points)  # a stream may reuse its arrays

    def _pass_changes_on(self) -> None:
        """Small changes go along with each device's next datapoint. A broadcast needs all devices at once."""
        self.worker.changes.follow_untrained()
        if self.worker.changes.needs_broadcast:
            self._pool.send_changes()
        elif changes := self.worker.changes.collect(for_workers=self._pool.count > 1):
            for unsent in self._unsent[1:]:
                unsent.append(changes)
            if self._tower_thread and (changes.assignments or changes.attributes):
                self._tower_thread.drop_copy()

    def _send(self, rank: int, request: StepRequest, needed: bool) -> None:
        if self.worker.changes.needs_broadcast:  # the first datapoint has just decided the memory format
            self._pass_changes_on()
        runner, store, meter = self.worker.runner, self.worker.store, self.worker.meter
        towers, share = self._pool.placement.towers_of(rank), 1 / self._towers if self.scale_gradient else 1
        # It may come back in a later step, so it fetches all that was ever wanted, with ... for what is absent.
        known: dict[str, Any] = {name: ... for name in self._asked if not (needed and name in request.fetches)}
        known["learning_rate"] = store.learning_rate if "learning_rate" in self._asked else None
        known["grad_norm"] = Pending.NORM
        task = Task(
            request._replace(number=self._sent, fetches=list(self._asked), known=known),
            tower := towers[self._turns[rank] % len(towers)],
            self._queue.points.popleft(),
            store.loss_scale * share,
            share,
            None if store.backward_inputs(request.optimizer) is None else store.trained_by(request.optimizer),
            runner.tower_state.export(tower),
        )
        versions = self.worker.changes.version, runner.tower_state.version
        self._in_flight[rank] = InFlightBatch(task, self._updates, store.loss_scale, *versions)
        self._turns[rank] += 1
        self._sent += 1
        with self._pool.supervisor, meter.during("exchange" if self._tower_thread else "compute"):
            if self._tower_thread is None:
                outcome = self._in_flight[rank].outcome = compute(runner, task)
                meter.count_samples(outcome.weight)
                return
            weights = {number: runner.parameters[number].detach() for number in self._trained}
            if rank == 0:
                self._tower_thread.submit(weights, task)
            else:
                changes, self._unsent[rank] = self._unsent[rank], []
                posted, buffers = self._mailboxes.post(rank, weights), runner.buffers.pack()
                task = task._replace(state=self.worker.changes.pack(task.state))
                self._pool.start_on(rank, self.compute_in_worker, changes, posted, buffers, task)
                meter.count_sent(packed_size(buffers))

    def compute_in_worker(self, changes: list[Changes], weights: Posted, buffers: Packed, task: Task) -> Outcome:
        """Bring a worker's model up to date, run a task on it, and post the gradients. It runs in that worker."""
        worker, meter = self.worker, self.worker.meter
        meter.switch("data")  # which starts the meter
        meter.switch("exchange")
        for change in changes:
            worker.apply(change)
        take_weights(worker.runner, self._mailboxes.collect(worker.rank, weights))
        worker.runner.buffers.unpack(buffers)
        meter.switch("compute")
        outcome = compute(worker.runner, task._replace(state=worker.changes.unpack(task.state)))
        meter.switch("exchange")
        meter.count_samples(outcome.weight)
        meter.count_sent(packed_size(outcome.buffers))
        posted = self._mailboxes.post(worker.rank, outcome.gradients)
        return outcome._replace(
            gradients=posted, state=worker.changes.pack(outcome.state), reading=meter.read(in_passing=True)
        )

    @property
    def _mailboxes(self) -> Mailboxes:
        return cast(Mailboxes, self.worker.comm)

    def _receive(self, wait: bool) -> None:
        sources: list[Any] = [self._tower_thread, *self.worker.control.channels]
        busy = {sources[rank]: rank for rank, batch in self._in_flight.items() if batch.outcome is None}
        if not busy:
            return
        with self._pool.supervisor, self.worker.meter.during("waiting"):
            ready: list[Any] = multiprocessing.connection.wait(list(busy), None if wait else 0)
            for source in ready:
                self.worker.meter.switch("exchange")
                rank, outcome = busy[source], source.receive()
                if source is self._tower_thread:
                    self.worker.meter.count_samples(outcome.weight)
                else:
                    self._readings[rank] = outcome.reading
                    outcome = outcome._replace(gradients=self._mailboxes.collect(rank, outcome.gradients))
                self._in_flight[rank].outcome = outcome

    def _apply(self, batch: InFlightBatch, request: StepRequest) -> list[StepResult]:
        """If it lacks a value that callbacks want, or they have reset its tower's state, it is queued again instead."""
        outcome = cast(Outcome, batch.outcome)
        fetched, scalars, records, faults = outcome.result
        if not outcome.weight:
            return [outcome.result]
        by_name = dict(zip(batch.task.request.fetches, fetched[0][1], strict=True))
        is_outdated = self._tower_thread and batch.state_version != self.worker.runner.tower_state.version
        if is_outdated or any(by_name.get(name, ...) is ... for name in request.fetches):
            self._queue.put_first([batch.task.datapoint])
            return []
        if faults:
            inputs = {batch.task.tower: self.worker.runner.stager.to_host(batch.task.datapoint).by_name()}
            self.chief.bad_steps.end_run([fault._replace(step=request.step) for fault in faults], scalars, inputs)
        self.worker.store.norms = [] if request.needs_norm else None
        activity = f"applying tower {batch.task.tower}'s gradient at step {request.step}"
        with self._pool.supervisor, self.worker.meter.during("compute"), error_context(activity):
            self._take_buffers(batch, outcome)
            self._take_state(batch, outcome)
            self._update(outcome.gradients, batch.loss_scale, request)
            self.worker.runner.parameter_watch.accept()
        staleness = self._updates - batch.updates
        self._updates, self._stalest = self._updates + 1, max(self._stalest, staleness)
        more: dict[str, float] = {"staleness": staleness}
        fetched = [(outcome.weight, [by_name[name] for name in request.fetches])]
        if norms := self.worker.store.norms:
            fetched = outputs.with_norms(fetched, norms)
            more |= {request.norm_name: float(norms[0])} if request.logs_norm and math.isfinite(norms[0]) else {}
        return [
            StepResult(fetched, [(request.number, t, weight, own | more) for _, t, weight, own in scalars], records)
        ]

    def _take_buffers(self, batch: InFlightBatch, outcome: Outcome) -> None:
        """Those that a callback has changed in the meantime stay as they are."""
        if batch.has_newest_buffers:
            newer = self.worker.changes.assigned_since(batch.version)
            values = [getattr(*key).detach().clone() for key in newer]
            self.worker.runner.buffers.unpack(outcome.buffers)
            for key, value in zip(newer, values, strict=True):
                getattr(*key).data.copy_(value)

    def _take_state(self, batch: InFlightBatch, outcome: Outcome) -> None:
        runner = self.worker.runner
        runner.tower_state.load({batch.task.tower: self.worker.changes.unpack(outcome.state)})
        runner.tower_state.end_step()
        if batch.has_newest_buffers:
            runner.parameter_watch.put(outcome.moved)
        self._trained.update(outcome.moved)

    def _update(self, gradients: dict[int, Any], loss_scale: float, request: StepRequest) -> None:
        runner, store = self.worker.runner, self.worker.store
        if any(parameter.grad is not None for parameter in runner.parameters):
            raise TowerError(
                "forward reaches the model's parameters through a global or a helper object, but asynchronous "
                "towers run on copies. Use self, or the module that the loss function is given."
            )
        rescale = store.loss_scale / loss_scale
        for number, gradient in gradients.items():
            if (parameter := runner.parameters[number]).requires_grad:
                parameter.grad = gradient if rescale == 1 else gradient * rescale
        store.update(request.optimizer)
        self._trained.update(store.changed_by(request.optimizer))
        runner.clear_gradients()

    def _wait_for_all(self) -> None:
        while any(batch.outcome is None for batch in self._in_flight.values()):
            self._receive(wait=True)

    def _hold(self) -> None:
        """Runs before the devices work together, as in validation. Gradients wait, so the weights are still."""
        self._wait_for_all()
        self.worker.changes.follow_untrained()
        for batch in self._in_flight.values():
            batch.has_newest_buffers &= not self.worker.changes.needs_broadcast
        if self._updates != self._updates_everywhere or any(self._unsent):
            self.worker.changes.mark_all(settings_too=True)
            self._updates_everywhere, self._unsent = self._updates, [[] for _ in self._unsent]
        if self._tower_thread:
            self._tower_thread.drop_copy()

    def _recall(self) -> None:
        """Drop the work in flight, whose datapoints are then sent again."""
        self._wait_for_all()
        self._queue.put_first([batch.task.datapoint for batch in self._in_flight.values()])
        self._in_flight.clear()

    def end_epoch(self) -> None:
        self.chief.put_scalar("max_staleness", self._stalest)
        self._stalest = 0

    def after_load(self, weights: bool, optimizer: bool) -> None:
        if weights:
            self._recall()

    def read_meters(self) -> list[dict[str, Any]]:
        # A busy worker is not waited for: it sent a reading with its last gradient.
        readings = [self.worker.meter.read(), *self._readings[1:]] if self._in_flight else super().read_meters()
        if self._tower_thread:  # which computed while the chief's own thread waited
            readings[0]["computation_time_ms"] += 1000 * self._tower_thread.seconds
            readings[0]["waiting_time_ms"] = max(readings[0]["waiting_time_ms"] - 1000 * self._tower_thread.seconds, 0)
        return readings

    def state_dict(self) -> dict[str, Any]:
        # The dataflow's position is past the datapoints that have not been applied, so these are saved too.
        unapplied = [*(batch.task.datapoint for batch in self._in_flight.values()), *self._queue.points]
        try:
            encoding.encode(unapplied, "A datapoint")
        except CheckpointError as error:
            loss = "A run that resumes in mid-epoch will skip the datapoints that were in flight."
            self.chief.warn_once(f"{loss} {error}")
            unapplied = []
        return {"unapplied": unapplied, "lent": self._sent, "turns": self._turns, "stalest": self._stalest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._queue.replace(state["unapplied"])
        self._sent, self._stalest = state["lent"], state["stalest"]
        if len(state["turns"]) == len(self._turns):
            self._turns = state["turns"]

    def close(self) -> None:
        if self._tower_thread:
            self._tower_thread.close()


def refuse_other_machines() -> NoReturn:
    """Raise the error for asynchronous training on devices that another program has started."""
    raise ValueError(
        "AsyncMultiGPUTrainer shares memory with workers that it starts itself, so it runs neither on a cluster "
        "nor under torchrun. Over a slow network, use ParameterAveragingTrainer or SharedGradientsTrainer."
    )
