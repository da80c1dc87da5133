"""The devices' side of asynchronous training: one datapoint and the weights in, one gradient out."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from towerflow.comm.mailboxes import Tensors
from towerflow.device.messages import StepRequest, StepResult
from towerflow.device.runner import TowerRunner
from towerflow.device.snapshot import snapshot
from towerflow.errors import TowerError
from towerflow.processes import process
from towerflow.processes.error_context import error_context
from towerflow.torch_utils import model_tensors, tensors
from towerflow.torch_utils.buffers import Packed
from towerflow.utils import seeding
from towerflow.utils.concurrency import join_briefly


class Task(NamedTuple):
    """One datapoint for one tower. `scale`, `share` and `only` are arguments of `TowerRunner.run_tower`."""

    request: StepRequest
    tower: int
    datapoint: Any
    scale: float
    share: float
    only: list[int] | None
    state: Any  # the tower's attributes and metrics, which the chief keeps between tasks


class Outcome(NamedTuple):
    """What a task gave: its batch weight, and the gradients, the buffers and the other state that it left."""

    weight: float
    gradients: dict[int, Any]  # by parameter number; from a worker, as its mailbox posted them
    buffers: Packed
    moved: Tensors  # the untrained parameters that it wrote to
    state: Any
    result: StepResult
    reading: dict[str, Any] | None = None  # of a worker's meter


def compute(runner: TowerRunner, task: Task) -> Outcome:
    """Run a task's forward and backward on the runner's model as it stands."""
    request, tower = task.request, task.tower
    runner.tower_state.load({tower: task.state})
    runner.parameter_watch.accept()
    inputs, (weight,) = runner.prepare(request, [tower], [task.datapoint])
    fetched = []
    runner.clear_gradients()
    if weight:
        only = None if task.only is None else [runner.parameters[number] for number in task.only]
        values = runner.run_tower(request, tower, inputs[tower], weight, scale=task.scale, only=only, share=task.share)
        fetched.append((weight, values))
        runner.finish_hooks(request)
    scalars, faults = runner.scalars.read()
    gradients = {number: p.grad for number, p in enumerate(runner.parameters) if p.grad is not None}
    runner.clear_gradients()
    moved, result = runner.parameter_watch.take(), runner.result(fetched)._replace(scalars=scalars, faults=faults)
    runner.end_step()
    return Outcome(weight, gradients, runner.buffers.pack(), moved, runner.tower_state.export(tower), result)


def take_weights(runner: TowerRunner, weights: Tensors) -> None:
    """Write weights, which are keyed by number, into the runner's model."""
    with torch.no_grad():
        tensors.write_each([runner.parameters[number] for number in weights], list(weights.values()))


class TowerThread:
    """Runs device 0's towers on a copy of the model, so that the chief's own thread is free to apply gradients.

    While it has a task, it alone may seed the global generators.
    """

    def __init__(self, live: TowerRunner, on_failure: Callable[[str], None]) -> None:
        self._live, self._on_failure = live, on_failure
        self._copy: TowerRunner | None = None
        self._is_outdated = False
        self._chief = threading.current_thread()
        self._default_device = torch.get_default_device()  # each thread has its own
        self.seconds = 0.0  # spent computing
        self._tasks: queue.SimpleQueue[tuple[TowerRunner, Task] | None] = queue.SimpleQueue()
        self._outcome: Outcome | BaseException | None = None
        self._bell, self._ringer = socket.socketpair()
        self.thread = threading.Thread(target=self._serve, name="towerflow-tower", daemon=True)
        self.thread.start()

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when the outcome is there."""
        return self._bell.fileno()

    def drop_copy(self) -> None:
        """Copy the model afresh for the next task, as more than its tensors has changed."""
        self._is_outdated = True

    def _free_copy(self) -> None:
        if self._copy:
            self._copy.parameter_watch.close()
        self._copy, self._is_outdated = None, False

    def submit(self, weights: Tensors, task: Task) -> None:
        """Start a task, on these weights and the live model's buffers."""
        if self._copy is None or self._is_outdated:
            self._free_copy()
            live = self._live
            with error_context("copying the model for device 0"), live.tower_state.hidden():
                held = [value for module in live.model.modules() for _, value in model_tensors.attributes_of(module)]
                model = snapshot(live.model, keep_modes=True, changing=held)
                self._copy = TowerRunner(model, live.device, live.settings, live.hooks, first=0)
            self._copy.parameter_watch.take_stock(live.parameter_watch.guarded, may_move=False)
        else:
            take_weights(self._copy, weights)
            self._copy.buffers.assign(self._live.buffers.current())
            for own, theirs in zip(self._copy.parameters, self._live.parameters, strict=True):
                own.requires_grad_(theirs.requires_grad)
        self._chief = seeding.hand_globals_to(self.thread)
        self._tasks.put((self._copy, task))

    def receive(self) -> Outcome:
        """Wait for the task's outcome and return it, or raise its error."""
        self._bell.recv(1)
        seeding.hand_globals_to(self._chief)
        outcome, self._outcome = self._outcome, None
        if not isinstance(outcome, Outcome):
            raise outcome or RuntimeError("The tower's thread gave no answer.")
        return outcome

    def _serve(self) -> None:
        if self._live.device.type == "cuda":
            torch.cuda.set_device(self._live.device)
        default_device = self._default_device if self._default_device.type == "cuda" else contextlib.nullcontext()
        with self._ringer, default_device, process.working_aside():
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
        """End the thread."""
        self._tasks.put(None)
        join_briefly([self.thread])
        seeding.hand_globals_to(self._chief)
        self._bell.close()
        self._free_copy()
