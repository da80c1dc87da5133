"""Asynchronous training: the chief holds the weights and the optimizer, and applies each gradient as it arrives."""

import collections
import contextlib
import dataclasses
import multiprocessing.connection
from collections.abc import Iterator, Sequence
from typing import Any, cast

from towerflow.checkpoint import encoding
from towerflow.comm.mailboxes import Mailboxes
from towerflow.dataflow.datapoints import copy_arrays
from towerflow.device.runner import Order, StepResult
from towerflow.errors import CheckpointError, TowerError
from towerflow.meter import Meter
from towerflow.processes.error_context import error_context
from towerflow.strategies import async_tasks
from towerflow.strategies.batch_queue import Supply
from towerflow.torch_utils.buffers import packed_size
from towerflow.torch_utils.tensors import laid_out_as
from towerflow.train.trainers import Choice, TowerTrainer
from towerflow.utils import checks, logger


@dataclasses.dataclass
class _Loan:
    """A datapoint that a device has, or whose gradient has not been applied."""

    task: async_tasks.Task
    version: int  # how many updates its weights had had
    loss_scale: float
    tensors_set: int
    outcome: async_tasks.Outcome | None = None
    has_newest_buffers: bool = True


class AsyncMultiGPUTrainer(TowerTrainer):
    """A step is one update for each tower, from whichever devices are ready. Only an epoch's end waits for all.

    `scale_gradient` divides each gradient by the number of towers. A gradient's staleness is the number of updates
    since its weights were read; with `max_staleness`, devices wait rather than let one exceed it.
    """

    _chief_reads_all = True
    _towers_run_in_step = False

    def __init__(
        self, gpus: int | Sequence[int], scale_gradient: bool = True, max_staleness: int | None = None, **keywords: Any
    ) -> None:
        super().__init__(gpus, **keywords)
        checks.one_of("scale_gradient", scale_gradient, (False, True))
        self.scale_gradient = scale_gradient
        self.max_staleness = None if max_staleness is None else checks.whole_number("max_staleness", max_staleness, 0)

    def _algorithm(self) -> str:
        return "asynchronous" if self.scale_gradient else "asynchronous, with whole gradients"

    def _check_may_spread(self) -> None:
        raise ValueError(
            "AsyncMultiGPUTrainer shares memory with workers that it starts itself, so it runs neither on a cluster "
            "nor under torchrun. Over a slow network, use ParameterAveragingTrainer or SharedGradientsTrainer."
        )

    def _choose_transport(self) -> Choice:
        return [0] * len(self.group.replica.parameters), Mailboxes

    @contextlib.contextmanager
    def _running(self, *arguments: Any) -> Iterator[None]:
        self._supply = Supply(self.feed, len(self.placement.devices))
        self._loans: dict[int, _Loan] = {}  # by device, oldest first
        self._lent = self._version = self._version_everywhere = self._stalest = 0
        self._trained: set[int] = set()
        self._asked: dict[str, None] = {}
        with super()._running(*arguments), contextlib.ExitStack() as stack:
            count = self.devices.count
            self._turns, self._unsent = [0] * count, [list[Any]() for _ in range(count)]
            self._readings = [Meter().read()] * count
            self._tower_thread = async_tasks.TowerThread(self.group, self.devices.watch.fail) if count > 1 else None
            if self._tower_thread:
                stack.callback(self._tower_thread.close)
                self.devices.watch.watch_thread(self._tower_thread.thread)
                self.devices.before_run = self._hold
                if type(self).run_step is not TowerTrainer.run_step:
                    logger.info("run_step is overridden, so each call of minimize waits for all its gradients.")
            yield

    def _run_towers(self, order: Order) -> list[StepResult]:
        self._asked.update(dict.fromkeys(order.fetches))
        self.group.replica.clear_gradients()
        supply, read_step = self._supply, self._read_step
        if self._given is not None:
            self._recall()
            supply.put_first(read_step())
        self._pass_changes_on()
        runs_ahead = type(self).run_step is TowerTrainer.run_step and self._given is None
        most = self.towers * (self.steps_per_epoch - self.progress.steps_done if runs_ahead else 1)
        results: list[StepResult] = []
        while len(results) < self.towers:
            if (rank := self._next_to_apply()) is not None:
                results += self._apply(self._loans.pop(rank), order)
                if len(results) == self.towers:
                    break
            while (idle := self._idle_device()) is not None and (taken := len(results) + len(self._loans)) < most:
                supply.fill(read_step, min(supply.stock if idle == 0 else 1, most - taken), taken < self.towers)
                if not supply.points:
                    break
                self._lend(idle, order, needed=taken < self.towers)
            if (wait := self._next_to_apply() is None) and len(results) + len(self._loans) < most:
                supply.fill(read_step, 1, needed=False)  # now, and not while a device waits for it
            self._receive(wait)
        self.group.replica.seed("update", order.number)
        return results

    def _idle_device(self) -> int | None:
        if self.max_staleness is not None and len(self._loans) > self.max_staleness:
            return None
        idle = [rank for rank in range(self.devices.count) if rank not in self._loans]
        return min(idle, key=self._turns.__getitem__, default=None)

    def _next_to_apply(self) -> int | None:
        """The oldest gradient that has arrived, if all others can still follow it within the bound."""
        for rank, loan in self._loans.items():
            if loan.outcome is not None:
                others = (other for other in self._loans.values() if other is not loan)
                staleness = (self._version + place - other.version for place, other in enumerate(others, 1))
                return rank if self.max_staleness is None or max(staleness, default=0) <= self.max_staleness else None
        return None

    def _read_step(self) -> list[Any]:
        with self.group.meter.during("data"):
            points = [point for share in self._deal() for point in cast(list[Any], share)]
            return points if self.feed and self.feed.indexed else copy_arrays(points)  # a stream may reuse its arrays

    def _pass_changes_on(self) -> None:
        """Small changes go along with each device's next datapoint. A broadcast needs all devices at once."""
        if self.group.mirror.stale:
            self.devices.send_changes()
        elif changes := self.group.mirror.changes(for_workers=self.devices.count > 1):
            for unsent in self._unsent[1:]:
                unsent.append(changes)
            if self._tower_thread and "assignments" in changes:
                self._tower_thread.twin = None

    def _lend(self, rank: int, order: Order, needed: bool) -> None:
        if self.group.mirror.stale:  # the first datapoint has just decided the memory format
            self._pass_changes_on()
        replica, updater, meter = self.group.replica, self.group.updater, self.group.meter
        towers, chosen = self.placement.towers_of(rank), updater.choose(order.optimizer)
        # It may come back in a later step, so it fetches all that was ever wanted, with ... for what is absent.
        known: dict[str, Any] = {name: ... for name in self._asked if not (needed and name in order.fetches)}
        known["learning_rate"] = self.hyperparameters.learning_rate if "learning_rate" in self._asked else None
        task = async_tasks.Task(
            dataclasses.replace(order, number=self._lent, fetches=list(self._asked), known=known),
            towers[self._turns[rank] % len(towers)],
            self._supply.points.popleft(),
            updater.loss_scale / (self.towers if self.scale_gradient else 1),
            1 / self.towers if self.scale_gradient else 1,
            None if updater.only(chosen) is None else updater.trained_by(chosen),
        )
        loan = self._loans[rank] = _Loan(task, self._version, updater.loss_scale, self.group.mirror.tensors_set)
        self._turns[rank] += 1
        self._lent += 1
        with self.devices.watch, meter.during("exchange" if self._tower_thread else "compute"):
            if self._tower_thread is None:
                loan.outcome = async_tasks.compute(replica, task)
                meter.samples += loan.outcome.weight
                return
            weights = {number: replica.parameters[number].detach() for number in self._trained}
            if rank == 0:
                self._tower_thread.submit(weights, task)
            else:
                changes, self._unsent[rank] = self._unsent[rank], []
                slip, buffers = self._mailboxes.post(rank, weights), replica.buffers.pack()
                self.group.link.channels[rank - 1].send((async_tasks.compute_in_worker, (changes, slip, buffers, task)))
                meter.count_sent(packed_size(buffers))

    @property
    def _mailboxes(self) -> Mailboxes:
        return cast(Mailboxes, self.group.transport)

    def _receive(self, wait: bool) -> None:
        sources: list[Any] = [self._tower_thread, *self.group.link.channels]
        busy = {sources[rank]: rank for rank, loan in self._loans.items() if loan.outcome is None}
        if not busy:
            return
        with self.devices.watch, self.group.meter.during("waiting"):
            ready: list[Any] = multiprocessing.connection.wait(list(busy), None if wait else 0)
            for source in ready:
                self.group.meter.switch("exchange")
                outcome = self._loans[busy[source]].outcome = source.receive()
                if source is self._tower_thread:
                    self.group.meter.samples += outcome.weight
                else:
                    self._readings[busy[source]] = outcome.reading
                    outcome.gradients = self._mailboxes.collect(busy[source], outcome.gradients)

    def _apply(self, loan: _Loan, order: Order) -> list[StepResult]:
        """Nothing, if it lacks a value that this step's callbacks want. Its datapoint is then lent again."""
        outcome = cast(async_tasks.Outcome, loan.outcome)
        fetched, scalars, records = outcome.result
        if not outcome.weight:
            return [outcome.result]
        by_name = dict(zip(loan.task.order.fetches, fetched[0][1], strict=True))
        if any(by_name.get(name, ...) is ... for name in order.fetches):
            self._supply.put_first([loan.task.datapoint])
            return []
        activity = f"applying tower {loan.task.tower}'s gradient at step {order.global_step}"
        with self.devices.watch, self.group.meter.during("compute"), error_context(activity):
            self._take_buffers(loan, outcome)
            self._update(outcome.gradients, loan.loss_scale, order)
        staleness = self._version - loan.version
        self._version, self._stalest = self._version + 1, max(self._stalest, staleness)
        rows = [(order.number, tower, weight, {**own, "staleness": staleness}) for _, tower, weight, own in scalars]
        return [([(outcome.weight, [by_name[name] for name in order.fetches])], rows, records)]

    def _take_buffers(self, loan: _Loan, outcome: async_tasks.Outcome) -> None:
        """But for those that a callback has changed in the meantime."""
        if loan.has_newest_buffers:
            newer = [key for key, count in self.group.mirror.last_set.items() if count > loan.tensors_set]
            values = [getattr(*key).detach().clone() for key in newer]
            self.group.replica.buffers.unpack(outcome.buffers)
            for key, value in zip(newer, values, strict=True):
                getattr(*key).data.copy_(value)

    def _update(self, gradients: dict[int, Any], loss_scale: float, order: Order) -> None:
        replica, updater = self.group.replica, self.group.updater
        if any(parameter.grad is not None for parameter in replica.parameters):
            raise TowerError(
                "forward reaches the model's parameters through a global or a helper object, but asynchronous "
                "towers run on copies. Use self, or the module that the loss function is given."
            )
        chosen, rescale = updater.choose(order.optimizer), updater.loss_scale / loss_scale
        for number, gradient in gradients.items():
            if (parameter := replica.parameters[number]).requires_grad:
                parameter.grad = laid_out_as(parameter, gradient if rescale == 1 else gradient * rescale)
        updater.update(chosen, self.group.transport, replica.has_sparse_gradients())
        self._trained.update(updater.changed_by(chosen))
        replica.clear_gradients()

    def _wait_for_all(self) -> None:
        while any(loan.outcome is None for loan in self._loans.values()):
            self._receive(wait=True)

    def _hold(self) -> None:
        """Before the devices work together, as in validation. Gradients wait, so the weights are still."""
        self._wait_for_all()
        for loan in self._loans.values():
            loan.has_newest_buffers &= not self.group.mirror.stale
        if self._version != self._version_everywhere or any(self._unsent):
            self.group.mirror.resend()
            self._version_everywhere, self._unsent = self._version, [[] for _ in self._unsent]
        if self._tower_thread:
            self._tower_thread.twin = None

    def _recall(self) -> None:
        """Drop the work in flight, whose datapoints are then lent again."""
        self._wait_for_all()
        self._supply.put_first([loan.task.datapoint for loan in self._loans.values()])
        self._loans.clear()

    def read_scalars(self) -> None:
        """They come with each gradient."""

    def _end_steps(self) -> None:
        super()._end_steps()
        if self.steps_per_epoch:
            self.monitors.put_scalar("max_staleness", self._stalest)
        self._stalest = 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "model" in state:
            self._recall()
        super().load_state_dict(state)

    def _read_meters(self) -> list[dict[str, Any]]:
        """A busy worker is not waited for: it sent a reading with its last gradient."""
        readings = [self.group.meter.read(), *self._readings[1:]] if self._loans else super()._read_meters()
        if self._tower_thread:  # which computed while the chief's own thread waited
            readings[0]["computation_time_ms"] += 1000 * self._tower_thread.seconds
            readings[0]["waiting_time_ms"] = max(readings[0]["waiting_time_ms"] - 1000 * self._tower_thread.seconds, 0)
        return readings

    def _own_state(self) -> dict[str, Any]:
        """The dataflow's position is past the datapoints that have not been applied, so these are saved too."""
        unapplied = [*(loan.task.datapoint for loan in self._loans.values()), *self._supply.points]
        try:
            encoding.encode(unapplied, "A datapoint")
        except CheckpointError as error:
            self.warn_once(f"A run that resumes in mid-epoch will skip the datapoints that were in flight. {error}")
            unapplied = []
        return {"unapplied": unapplied, "lent": self._lent, "turns": self._turns, "stalest": self._stalest}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._supply.points = collections.deque(state["unapplied"])
        self._lent, self._stalest = state["lent"], state["stalest"]
        if len(state["turns"]) == len(self._turns):
            self._turns = state["turns"]


AsyncMultiGPU = AsyncMultiGPUTrainer
