"""One step's towers on one device. Every strategy but the asynchronous one is written with this class."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from towerflow.device import outputs
from towerflow.device.messages import NO_RESULT, Batches, Fetched, StepRequest, StepResult
from towerflow.device.skipping import SkippableStep
from towerflow.device.switching import ModelSwitcher
from towerflow.device.worker import DeviceWorker
from towerflow.ranks.lockstep import World
from towerflow.torch_utils.buffers import Added, Values, as_buffers


class DeviceStep:
    """Making one reads the towers' datapoints and weighs them. `towers` are those that have something to run."""

    switcher = ModelSwitcher  # for towers that share the device and meet at a collective

    def __init__(self, worker: DeviceWorker, request: StepRequest, batches: Batches) -> None:
        self._worker, self._runner, self.request = worker, worker.runner, request
        worker.meter.switch("data")
        worker.runner.parameter_watch.accept()
        self._inputs, own_weights = worker.runner.prepare(request, worker.towers, worker.read(batches))
        self.towers = list(self._inputs)
        self.batch_weights = dict(zip(worker.towers, own_weights, strict=True))  # of this device's towers
        self._all_batch_weights = None if worker.undoes_writes else own_weights
        self._first: int | None = None  # the tower whose buffers `end_turns` has yet to hand to all
        self._first_buffers: Values | None = None  # as that tower left them, if a later one ran here
        self._first_added: Added | None = None  # those that its forward registered
        self._first_moved: dict[int, torch.Tensor] = {}  # the untrained parameters that it wrote to
        self._starting: Values | None = None  # the buffers as the step found them, if several towers run here
        self._world: World | None = None
        self._fetched: Fetched = []
        self._skippable: SkippableStep | None = None
        worker.comm.has_bad_loss = False
        worker.store.norms = [] if request.needs_norm else None
        worker.meter.count_samples(sum(own_weights))
        worker.meter.switch("compute")

    def gather_batch_weights(self) -> list[float]:
        """Return every tower's batch weight. All devices must make this call, or none."""
        if self._all_batch_weights is None:
            # The same message brings every device the buffers that one has gained since the last step.
            own = [*self.batch_weights.values()], self._runner.buffers.added()
            reports = self._worker.control.gather_plain(own)
            if added := next((theirs for _, theirs in reports if theirs), None):
                self._runner.buffers.set_added(added)
                self._runner.take_stock()
            self._all_batch_weights = [weight for theirs, _ in reports for weight in theirs]
            self._first = next((tower for tower, weight in enumerate(self._all_batch_weights) if weight), None)
        return self._all_batch_weights

    def take_turns(self) -> Iterator[int]:
        """Yield each of `towers`. As in DDP, all start from the same buffers, and the first one's changes are kept."""
        self.gather_batch_weights()
        buffers = self._runner.buffers
        if self._runner.settings.skips_nonfinite:
            self._skippable = SkippableStep(self._worker, self.request, self.towers)
        starting = self._starting = buffers.copy() if len(self.towers) > 1 else None
        for tower in self.towers:
            if starting and tower != self.towers[0]:
                buffers.assign(starting)
            yield tower
            if starting and tower == self._first:
                self._first_buffers = buffers.copy()
            if self._first is not None and (added := buffers.added()):
                self._first_added = added if tower == self._first else self._first_added
                buffers.set_added({})
            if (moved := self._runner.parameter_watch.take()) and tower == self._first:
                self._first_moved = moved

    def run_tower(self, tower: int, share: float | None = None) -> None:
        """Add a tower's gradient to `.grad`. If `share` is given, it is multiplied by that."""
        worker, request, weight = self._worker, self.request, self.batch_weights[tower]
        scale = worker.store.loss_scale * (1 if share is None else share)
        only = worker.store.backward_inputs(request.optimizer)
        worker.meter.switch("compute")
        takers = worker.comm.takers(tower)
        values = self._runner.run_tower(
            request, tower, self._inputs.pop(tower), weight, scale=scale, only=only, share=share, takers=takers
        )
        self._fetched.append((weight, values))
        if self._runner.has_bad_loss:
            worker.comm.has_bad_loss = True
        if request.number == 0:  # before gradients of another shape are exchanged
            worker.changes.check_parameters()
        if len(self._fetched) == len(self.towers):
            self._runner.tower_state.show()  # for the update

    def run_as_rank(self, tower: int, share_of_a_sample: float) -> None:
        """Do as `run_tower` does, as one rank among the running towers. A collective starts later ones early."""
        if self._world is None:
            worker, running = self._worker, [t for t, weight in enumerate(self.gather_batch_weights()) if weight]
            switcher = self.switcher(self._runner, self._starting) if len(self.towers) > 1 else None
            self._world = World(running, self.towers, switcher, worker.comm, worker.tower_threads, self.request.step)
        self._world.run(tower, lambda own: self.run_tower(own, self.batch_weights[own] * share_of_a_sample))

    def end_turns(self) -> None:
        """Give every device the first tower's buffers and moved parameters, and equal generators for the update."""
        if self._first is not None:
            buffers = self._runner.buffers
            if self._first_buffers:
                buffers.assign(self._first_buffers)
            if self._first_added:
                buffers.set_added(self._first_added)
            self._worker.comm.broadcast_buffers(buffers, self._worker.placement.rank_of(self._first))
            if self._runner.parameter_watch.guarded:
                self._share_moved(self._worker.placement.rank_of(self._first))
            self._first = None
            if self._worker.placement.towers > 1:
                self.reseed()

    def update(self, sparse: bool) -> None:
        """Once the gradients are summed, end the turns and apply the sum, unless the step has to be skipped."""
        self.end_turns()
        self._worker.meter.switch("compute")
        if self._skippable:
            self._skippable.update(sparse)
        else:
            self._worker.store.update(self.request.optimizer, self._worker.comm, sparse)

    def _share_moved(self, source: int) -> None:
        worker, watch = self._worker, self._runner.parameter_watch
        watch.put(self._first_moved)
        if worker.control.size > 1 and (numbers := worker.control.gather_plain(list(self._first_moved))[source]):
            worker.comm.broadcast_buffers(as_buffers([self._runner.parameters[n].data for n in numbers]), source)

    def reseed(self) -> None:
        """Seed the generators, so that what follows does not depend on which tower ran last on this device."""
        self._runner.seed("update", self.request.number)

    def finish(self) -> StepResult:
        """After the update, run the tower hooks that are still due, clear the gradients, and return the result."""
        self.end_turns()
        if self._runner.hooks.listed:
            self._worker.meter.switch("compute")
            self._runner.finish_hooks(self.request)
            self.reseed()
        self._runner.clear_gradients()
        self._runner.end_step()
        self._runner.parameter_watch.accept()
        if (norms := self._worker.store.norms) is not None:
            self._report_norms(norms)
        return self._runner.result(self._fetched) if self.request.is_answered else NO_RESULT

    def _report_norms(self, norms: list[Any]) -> None:
        """There is one for the step or, where each tower takes its own optimizer step, one for each tower."""
        norms = norms if len(norms) == len(self.towers) else (norms[-1:] or [math.nan]) * len(self.towers)
        self._fetched = outputs.with_norms(self._fetched, norms)
        for tower, norm in zip(self.towers, norms, strict=True) if self.request.logs_norm else ():
            self._runner.scalars.add_norm(self.request, tower, self.batch_weights[tower], norm)
