"""The devices' side of asynchronous training: one datapoint and the weights in, one gradient out."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from towerflow.comm.mailboxes import Mailboxes, Slip, Tensors
from towerflow.device.runner import Order, StepResult, TowerRunner
from towerflow.device.worker import Group
from towerflow.errors import TowerError
from towerflow.processes.error_context import error_context
from towerflow.torch_utils import tensors
from towerflow.torch_utils.buffers import Packed, packed_size
from towerflow.torch_utils.snapshot import snapshot
from towerflow.utils import seeding
from towerflow.utils.concurrency import join_briefly


@dataclass
class Task:
    order: Order
    tower: int
    datapoint: Any
    scale: float
    share: float  # the part of `scale` that is not the loss scale
    only: list[int] | None


@dataclass
class Outcome:
    weight: float
    gradients: dict[int, Any]  # by parameter number; from a worker, a slip
    buffers: Packed
    result: StepResult
    reading: dict[str, Any] | None = None  # of a worker's meter


def compute(replica: TowerRunner, task: Task) -> Outcome:
    inputs, (weight,) = replica.prepare(task.order, [task.tower], [task.datapoint])
    fetched = []
    replica.clear_gradients()
    if weight:
        only = None if task.only is None else [replica.parameters[number] for number in task.only]
        values = replica.run_tower(task.order, task.tower, inputs[task.tower], weight, task.scale, only, task.share)
        fetched.append((weight, values))
        replica.finish_hooks(task.order, [task.tower])
        if failure := replica.read_scalars():
            raise TowerError(failure[-1])
    gradients = {number: p.grad for number, p in enumerate(replica.parameters) if p.grad is not None}
    replica.clear_gradients()
    return Outcome(weight, gradients, replica.buffers.pack(), replica.result(fetched))


def _take_weights(replica: TowerRunner, weights: Tensors) -> None:
    with torch.no_grad():
        tensors.write_each([replica.parameters[number] for number in weights], list(weights.values()))


def compute_in_worker(
    group: Group, changes: list[dict[str, Any]], weights: Slip, buffers: Packed, task: Task
) -> Outcome:
    mailboxes, rank, meter = cast(Mailboxes, group.transport), group.link.rank, group.meter
    meter.switch("data")
    meter.switch("exchange")
    for change in changes:
        group.mirror.apply(change, is_chief=False)
    _take_weights(group.replica, mailboxes.collect(rank, weights))
    group.replica.buffers.unpack(buffers)
    meter.switch("compute")
    outcome = compute(group.replica, task)
    meter.switch("exchange")
    meter.samples += outcome.weight
    meter.count_sent(packed_size(outcome.buffers))
    outcome.gradients = mailboxes.post(rank, outcome.gradients)
    outcome.reading = meter.read(in_passing=True)
    return outcome


class TowerThread:
    """Runs device 0's towers on a copy of the model, so that the chief's own thread is free to apply gradients.

    While it has a task, it alone may seed the global generators.
    """

    def __init__(self, group: Group, on_failure: Callable[[str], None]) -> None:
        self._live, self._on_failure = group.replica, on_failure
        self.twin: TowerRunner | None = None
        self._chief = threading.current_thread()
        self._default_device = torch.get_default_device()  # each thread has its own
        self.seconds = 0.0  # spent computing
        self._tasks: queue.SimpleQueue[tuple[TowerRunner, Task] | None] = queue.SimpleQueue()
        self._outcome: Outcome | BaseException | None = None
        self._bell, self._ringer = socket.socketpair()
        self.thread = threading.Thread(target=self._serve, name="towerflow-tower", daemon=True)
        self.thread.start()

    def fileno(self) -> int:
        return self._bell.fileno()

    def submit(self, weights: Tensors, task: Task) -> None:
        if self.twin is None:
            with error_context("copying the model for device 0"):
                self.twin = TowerRunner(
                    snapshot(self._live.model, keep_modes=True), self._live.device, self._live.settings
                )
            self.twin.hooks = self._live.hooks
        else:
            _take_weights(self.twin, weights)
            self.twin.buffers.assign(self._live.buffers.current())
            for own, live in zip(self.twin.parameters, self._live.parameters, strict=True):
                own.requires_grad_(live.requires_grad)
        self._chief = seeding.hand_globals_to(self.thread)
        self._tasks.put((self.twin, task))

    def receive(self) -> Outcome:
        self._bell.recv(1)
        seeding.hand_globals_to(self._chief)
        outcome, self._outcome = self._outcome, None
        if not isinstance(outcome, Outcome):
            raise outcome or RuntimeError("The tower's thread gave no answer.")
        return outcome

    def _serve(self) -> None:
        if self._live.device.type == "cuda":
            torch.cuda.set_device(self._live.device)
        with self._ringer, self._default_device if self._default_device.type == "cuda" else contextlib.nullcontext():
            while work := self._tasks.get():
                started = time.perf_counter()
                try:
                    self._outcome = compute(*work)
                except BaseException as error:
                    self._outcome = error
                    if isinstance(error, TowerError):  # at once, though the chief may be in a long callback
                        self._on_failure(str(error))
                self.seconds += time.perf_counter() - started
                try:
                    self._ringer.send(b"!")
                except OSError:
                    return

    def close(self) -> None:
        self._tasks.put(None)
        join_briefly([self.thread])
        seeding.hand_globals_to(self._chief)
        self._bell.close()
        self.twin = None
