"""Parameter averaging, or local SGD: every tower trains its own copy of the weights, and then all take the mean."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.chief.chief import Chief
from towerflow.device.messages import Batches, StepRequest, StepResult
from towerflow.device.step import DeviceStep
from towerflow.device.worker import DeviceWorker
from towerflow.strategies.per_tower_optimizer import PerTowerOptimizer
from towerflow.torch_utils import tensors
from towerflow.torch_utils.buffers import Values
from towerflow.torch_utils.tensors import same_values
from towerflow.utils.means import Means

MakeOptimizer = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]
# ("weight", number), ("buffer", index) or ("state", optimizer, number, name)
Key = tuple[Any, ...]


class LocalSGD(PerTowerOptimizer):
    """A *round* is the `frequency` steps between two averages, which `ParameterAveragingTrainer` describes.

    Between turns the model holds the last average, so callbacks see the same weights on every device.
    """

    name = "averaging"
    live_settings = ("averaging_frequency", "report_score")

    def __init__(self, frequency: int, average_state: bool, report: bool, make_outer: MakeOptimizer | None) -> None:
        self.averaging_frequency, self.report_score = frequency, report
        self._average_state, self._make_outer = average_state, make_outer

    def describe(self) -> str:
        state, outer = " with the optimizer's state" * self._average_state, " and an outer optimizer"
        return f"averaging every {self.averaging_frequency} steps{state}{outer if self._make_outer else ''}"

    # In the chief: when to average, and what callbacks have changed in the meantime.

    def start(self, chief: Chief) -> None:
        self._losses: set[str] = set()
        self._round = Means()
        self._common: tuple[Values, Values] | None = None  # the parameters and buffers as this round found them
        self._seen_version = self.worker.changes.version
        chief.scalars.listeners.append(self._round.add)

    def run_step(self, request: StepRequest) -> list[StepResult]:
        self._follow_callbacks()
        changing = [*self.worker.store.changed_by(request.optimizer), *self._weights[0]]
        self._note_common(changing, afresh=self._common is None)
        self._losses.add(request.loss)
        return super().run_step(request)

    def _note_common(self, numbers: Sequence[int], afresh: bool) -> None:
        """Of the parameters, only those that towers have their own of are copied."""
        runner = self.worker.runner
        if afresh or self._common is None:
            self._common, self._copied = (list(runner.parameters), runner.buffers.copy()), set[int]()
        for number in set(numbers) - self._copied:
            self._common[0][number] = runner.parameters[number].detach().clone()
        self._copied.update(numbers)

    def _follow_callbacks(self) -> None:
        """A tensor that a callback has changed in mid-round replaces the towers' own. Validation changes none."""
        changes, runner = self.worker.changes, self.worker.runner
        if self._common and changes.version != self._seen_version:
            if changes.needs_broadcast:
                self.chief.pool.send_changes()  # takes stock of the buffers
            numbers = _differing([parameter.detach() for parameter in runner.parameters], self._common[0])
            buffers = _differing(runner.buffers.current(), self._common[1])
            if numbers or buffers:
                self.chief.pool.run(self.forget, numbers, buffers)
                self._note_common(list(self._copied), afresh=True)
        self._seen_version = changes.version

    def after_step(self, global_step: int, ends_epoch: bool) -> None:
        if global_step % self.averaging_frequency == 0 or ends_epoch:
            self.finish()

    def finish(self) -> None:
        if self._common is None or self.chief.pool.supervisor.failure:  # as after a StopTraining in mid-step
            return
        self._follow_callbacks()
        self.chief.pool.run(self.take_average)
        self._common = None
        self.chief.predictors.publish()
        if self.report_score:
            self.chief.scalars.read()
        for name, value in self._round.take().items():
            if self.report_score and name in self._losses:
                self.chief.put_scalar(f"averaged_{name}", value)

    def after_load(self, weights: bool, optimizer: bool) -> None:
        super().after_load(weights, optimizer)
        if weights and self._common:
            self.chief.pool.run(self.forget, *(list(range(len(values))) for values in self._common))

    def state_dict(self) -> dict[str, Any]:
        self._follow_callbacks()
        return super().state_dict() | {"round": self._round.sums, "losses": self._losses, "open": bool(self._common)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._round.restore(state["round"])
        self._losses, self._common = state["losses"], None
        if state["open"]:
            self._note_common([number for tower in state["towers"] for number in tower["weights"]], afresh=True)

    # On every device: the towers' own copies, and their mean.

    def setup(self, worker: DeviceWorker) -> None:
        super().setup(worker)
        self._outer = self._make_outer(list(worker.runner.parameters)) if self._make_outer else None
        if self._make_outer and not isinstance(self._outer, torch.optim.Optimizer):
            raise TypeError(f"outer_optimizer must return a torch optimizer, not {self._outer!r}.")
        self._may_move: dict[int, bool] = {}
        self._may_move_version = worker.changes.broadcast_version
        self._start_round()

    def _start_round(self) -> None:
        towers = self.worker.towers
        self._weights: dict[int, dict[int, torch.Tensor]] = {tower: {} for tower in towers}  # frozen ones are shared
        self._buffers: dict[int, dict[int, torch.Tensor | None]] = {tower: {} for tower in towers}
        self._samples = dict.fromkeys(towers, 0.0)

    @contextlib.contextmanager
    def _model_of(self, tower: int, changing: list[int]) -> Iterator[None]:
        parameters, buffers, own = self.worker.runner.parameters, self.worker.runner.buffers, self._weights[tower]
        own.update({number: parameters[number].detach().clone() for number in changing if number not in own})
        common_buffers = buffers.copy()
        self._swap_weights(own)
        buffers.assign([self._buffers[tower].get(index, value) for index, value in enumerate(common_buffers)])
        try:
            yield
        finally:
            moved = self.worker.runner.parameter_watch.take(but=own)  # by forward, and so averaged as buffers are
            self._swap_weights(own)
            own.update(moved)
            self._buffers[tower] = dict(enumerate(buffers.copy()))
            buffers.assign(common_buffers)

    def _swap_weights(self, other: dict[int, torch.Tensor]) -> None:
        """Exchange the parameters' memory for these or, where something has a view of that memory, the values."""
        parameters = self.worker.runner.parameters
        if self._may_move_version != self.worker.changes.broadcast_version:
            self._may_move_version, self._may_move = self.worker.changes.broadcast_version, {}
        for number in other.keys() - self._may_move.keys():
            parameter = parameters[number]
            self._may_move[number] = tensors.is_dense(parameter) and tensors.relocate(parameter, parameter.data.clone())
        held = {n: parameters[n].data if self._may_move[n] else parameters[n].data.clone() for n in other}
        for number, value in other.items():
            if self._may_move[number]:
                parameters[number].data = value
            else:
                tensors.write(parameters[number].data, value)
        other.update(held)

    def step(self, request: StepRequest, batches: Batches) -> StepResult:
        step, changing, self._alike = DeviceStep(self.worker, request, batches), self._changing(request), False
        for tower in step.towers:
            with self._model_of(tower, changing):
                self._train(step, tower)
            self._samples[tower] += step.batch_weights[tower]
        step.reseed()
        return step.finish()

    def forget(self, numbers: list[int], buffers: list[int]) -> None:
        """Have the towers take these parameters and buffers from the model again."""
        for held, keys in ((self._weights, numbers), (self._buffers, buffers)):
            for own in held.values():
                for key in keys:
                    own.pop(key, None)

    def _contribution(self, tower: int) -> dict[Key, Any]:
        """Weights go as differences, so that one which no tower moved stays exactly as it is."""
        runner, store = self.worker.runner, self.worker.store
        parts: dict[Key, Any] = {
            ("weight", n): _change(runner.parameters[n].data, w) for n, w in self._weights[tower].items()
        }
        common = runner.buffers.current()
        parts |= {("buffer", i): own for i, own in self._buffers[tower].items() if not same_values(own, common[i])}
        if self._average_state:
            with self._optimizer_of(tower) as states:
                for index, state in enumerate(states):
                    for parameter in (key for key in state if isinstance(key, torch.Tensor)):
                        (number,) = store.numbers_of([parameter])
                        parts |= {("state", index, number, name): value for name, value in state[parameter].items()}
        return parts

    @torch.no_grad()
    def take_average(self) -> None:
        """End the round: give the model the mean of all towers' copies, weighted by their samples."""
        with self.worker.meter.during("exchange"):
            own = {tower: self._contribution(tower) for tower, samples in self._samples.items() if samples}
            means = self._weighted_means(own)
        with self.worker.meter.during("compute"):
            self._adopt(means)
        self._start_round()

    def _weighted_means(self, own: dict[int, dict[Key, Any]]) -> dict[Key, Any]:
        """Counters, and whatever else has no mean, come from the first tower that has them."""
        reports = [
            (self._samples[tower], {key: _describe(key, value) for key, value in parts.items()})
            for tower, parts in own.items()
        ]
        everyone = [report for device in self.worker.control.gather(reports) for report in device]
        first = {key: told for _, parts in reversed(everyone) for key, told in parts.items()}
        sums, buffers, device = {}, self.worker.runner.buffers.current(), self.worker.runner.device
        for key, (has_mean, kind) in first.items():
            if has_mean:
                total = sum(n for n, parts in everyone if key[0] == "weight" or _fits(parts.get(key), kind))
                sums[key] = torch.zeros(kind[0], dtype=kind[1], device=device)
                if key[0] == "buffer" and _fits(_describe(key, buffers[key[1]]), kind):
                    unchanged = sum(n for n, parts in everyone if key not in parts)
                    total += unchanged
                    if unchanged and self.worker.rank == 0:
                        sums[key].add_(buffers[key[1]].to(device), alpha=unchanged / total)  # type: ignore[union-attr]
                for tower, parts in own.items():
                    if key in parts and _fits(_describe(key, parts[key]), kind):
                        sums[key].add_(parts[key].to(device), alpha=self._samples[tower] / total)
        self.worker.comm.all_reduce(list(sums.values()))
        return {key: sums.get(key, told[1]) for key, told in first.items()}

    def _adopt(self, means: dict[Key, Any]) -> None:
        runner = self.worker.runner
        parameters, buffers = runner.parameters, runner.buffers.current()
        # All are worked out before any is written, as two parameters may be the same memory.
        stepped = {key[1]: value for key, value in means.items() if key[0] == "weight" and not self._outer}
        for number, value in stepped.items():
            value.add_(parameters[number])
        tensors.write_each([parameters[number] for number in stepped], list(stepped.values()))
        for (kind, *place), value in means.items():
            if kind == "buffer":
                buffers[place[0]] = value if value is None else value.to(runner.device)
            elif kind == "weight" and self._outer:
                parameters[place[0]].grad = tensors.laid_out_as(parameters[place[0]], -value)
        runner.buffers.assign(buffers)
        if self._outer and means:
            self._outer.step()
            runner.clear_gradients()
        if self._average_state:
            states = self._live_states()
            for (kind, *place), value in means.items():
                if kind == "state":
                    states[place[0]][parameters[place[1]]][place[2]] = copy.deepcopy(value)
            self.worker.store.conform_state()
            self.copy_first_state()

    def close(self) -> None:
        super().close()
        self._common = self._outer = None
        self._start_round()

    def _export(self, tower: int) -> dict[str, Any]:
        own = {"weights": self._weights[tower], "buffers": self._buffers[tower], "samples": self._samples[tower]}
        outer = self._outer.state_dict() if self._outer and tower == 0 else None
        return super()._export(tower) | encoding.plain({**own, "outer": outer}, "A tower's state")

    def _load(self, tower: int, saved: dict[str, Any]) -> None:
        super()._load(tower, saved)
        parameters, device = self.worker.runner.parameters, self.worker.runner.device
        self._weights[tower] = {n: torch.empty_like(parameters[n]).copy_(w) for n, w in saved["weights"].items()}
        self._buffers[tower] = {i: b if b is None else b.to(device) for i, b in saved["buffers"].items()}
        self._samples[tower] = saved["samples"]
        if tower == self.worker.towers[0] and (outer := self.worker.control.broadcast(saved["outer"])) and self._outer:
            self._outer.load_state_dict({**self._outer.state_dict(), "state": outer["state"]})


def _change(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return (after - before).masked_fill_(after == before, 0)  # also where both are infinite


def _describe(key: Key, value: Any) -> tuple[bool, Any]:
    """Return whether it has a mean, and then its shape and type, or else the value itself."""
    is_strided = isinstance(value, torch.Tensor) and tensors.is_strided(value)
    if is_strided and (value.is_floating_point() or value.is_complex()) and key[-1] != "step":
        return True, (tuple(value.shape), value.dtype)
    return False, value


def _fits(told: tuple[bool, Any] | None, kind: Any) -> bool:
    return told is not None and told[0] and told[1] == kind


def _differing(now: Values, before: Values) -> list[int]:
    if len(now) != len(before):
        return list(range(max(len(now), len(before))))
    return [index for index, pair in enumerate(zip(now, before, strict=True)) if not same_values(*pair)]
