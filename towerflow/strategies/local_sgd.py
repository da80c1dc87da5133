"""Towers that train their own copies of the weights, and the average of those copies."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.device.runner import Order, StepResult
from towerflow.device.worker import Group, Share
from towerflow.strategies.per_tower_optimizer import Turns
from towerflow.torch_utils import tensors
from towerflow.torch_utils.buffers import Values
from towerflow.torch_utils.tensors import same_values

MakeOptimizer = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]
# ("weight", number), ("buffer", index) or ("state", optimizer, number, name)
Key = tuple[Any, ...]


class Copies(Turns):
    """Between turns the model holds the last average, so callbacks see the same weights on every device."""

    def __init__(self, group: Group, average_state: bool, make_outer: MakeOptimizer | None) -> None:
        super().__init__(group)
        self._average_state = average_state
        self._outer = make_outer(list(group.replica.parameters)) if make_outer else None
        if make_outer and not isinstance(self._outer, torch.optim.Optimizer):
            raise TypeError(f"outer_optimizer must return a torch optimizer, not {self._outer!r}.")
        self._may_move: dict[int, bool] = {}
        self._generation = group.mirror.generation
        self._start_round()

    def _start_round(self) -> None:
        towers = self.group.towers
        self._weights: dict[int, dict[int, torch.Tensor]] = {tower: {} for tower in towers}  # frozen ones are shared
        self._buffers: dict[int, dict[int, torch.Tensor | None]] = {tower: {} for tower in towers}
        self._samples = dict.fromkeys(towers, 0.0)

    @contextlib.contextmanager
    def _model_of(self, tower: int, changing: list[int]) -> Iterator[None]:
        parameters, buffers, own = self.group.replica.parameters, self.group.replica.buffers, self._weights[tower]
        own.update({number: parameters[number].detach().clone() for number in changing if number not in own})
        common_buffers = buffers.copy()
        self._swap_weights(own)
        buffers.assign([self._buffers[tower].get(index, value) for index, value in enumerate(common_buffers)])
        try:
            yield
        finally:
            self._swap_weights(own)
            self._buffers[tower] = dict(enumerate(buffers.copy()))
            buffers.assign(common_buffers)

    def _swap_weights(self, other: dict[int, torch.Tensor]) -> None:
        """Exchange the parameters' memory for these or, where something has a view of that memory, the values."""
        parameters = self.group.replica.parameters
        if self._generation != self.group.mirror.generation:
            self._generation, self._may_move = self.group.mirror.generation, {}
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

    def step(self, order: Order, share: Share) -> StepResult:
        inputs, weights = self.group.prepare(order, share)
        changing = self.changing(order)
        fetched, self.alike = [], False
        for tower, weight in zip(self.group.towers, weights, strict=True):
            if weight:
                with self._model_of(tower, changing):
                    fetched.append((weight, self.train(order, tower, inputs.pop(tower), weight)))
                self._samples[tower] += weight
        self.group.replica.seed("update", order.number)  # for the callbacks, whichever tower ran last here
        return self.group.replica.result(fetched)

    def forget(self, numbers: list[int], buffers: list[int]) -> None:
        """The towers take these parameters and buffers from the model again."""
        for held, keys in ((self._weights, numbers), (self._buffers, buffers)):
            for own in held.values():
                for key in keys:
                    own.pop(key, None)

    def _contribution(self, tower: int) -> dict[Key, Any]:
        """Weights go as differences, so that one which no tower moved stays exactly as it is."""
        replica, updater = self.group.replica, self.group.updater
        parts: dict[Key, Any] = {
            ("weight", n): _change(replica.parameters[n].data, w) for n, w in self._weights[tower].items()
        }
        common = replica.buffers.current()
        parts |= {("buffer", i): own for i, own in self._buffers[tower].items() if not same_values(own, common[i])}
        if self._average_state:
            with self.optimizer_of(tower) as states:
                for index, state in enumerate(states):
                    for parameter in (key for key in state if isinstance(key, torch.Tensor)):
                        (number,) = updater.numbers_of([parameter])
                        parts |= {("state", index, number, name): value for name, value in state[parameter].items()}
        return parts

    @torch.no_grad()
    def average(self) -> None:
        with self.group.meter.during("exchange"):
            own = {tower: self._contribution(tower) for tower, samples in self._samples.items() if samples}
            means = self._weighted_means(own)
        with self.group.meter.during("compute"):
            self._adopt(means)
        self._start_round()

    def _weighted_means(self, own: dict[int, dict[Key, Any]]) -> dict[Key, Any]:
        """Counters, and whatever else has no mean, come from the first tower that has them."""
        reports = [
            (self._samples[tower], {key: _describe(key, value) for key, value in parts.items()})
            for tower, parts in own.items()
        ]
        everyone = [report for device in self.group.link.gather(reports) for report in device]
        first = {key: told for _, parts in reversed(everyone) for key, told in parts.items()}
        sums, buffers, device = {}, self.group.replica.buffers.current(), self.group.replica.device
        for key, (has_mean, kind) in first.items():
            if has_mean:
                total = sum(n for n, parts in everyone if key[0] == "weight" or _fits(parts.get(key), kind))
                sums[key] = torch.zeros(kind[0], dtype=kind[1], device=device)
                if key[0] == "buffer" and _fits(_describe(key, buffers[key[1]]), kind):
                    unchanged = sum(n for n, parts in everyone if key not in parts)
                    total += unchanged
                    if unchanged and self.group.link.rank == 0:
                        sums[key].add_(buffers[key[1]].to(device), alpha=unchanged / total)  # type: ignore[union-attr]
                for tower, parts in own.items():
                    if key in parts and _fits(_describe(key, parts[key]), kind):
                        sums[key].add_(parts[key].to(device), alpha=self._samples[tower] / total)
        self.group.transport.sum_everywhere(list(sums.values()))
        return {key: sums.get(key, told[1]) for key, told in first.items()}

    def _adopt(self, means: dict[Key, Any]) -> None:
        replica = self.group.replica
        parameters, buffers = replica.parameters, replica.buffers.current()
        # All are worked out before any is written, as two parameters may be the same memory.
        stepped = {key[1]: value for key, value in means.items() if key[0] == "weight" and not self._outer}
        for number, value in stepped.items():
            value.add_(parameters[number])
        tensors.write_each([parameters[number] for number in stepped], list(stepped.values()))
        for (kind, *place), value in means.items():
            if kind == "buffer":
                buffers[place[0]] = value if value is None else value.to(replica.device)
            elif kind == "weight" and self._outer:
                parameters[place[0]].grad = tensors.laid_out_as(parameters[place[0]], -value)
        replica.buffers.assign(buffers)
        if self._outer and means:
            self._outer.step()
            replica.clear_gradients()
        if self._average_state:
            states = self._live_states()
            for (kind, *place), value in means.items():
                if kind == "state":
                    states[place[0]][parameters[place[1]]][place[2]] = copy.deepcopy(value)
            self.group.updater.conform_state()
            self.copy_first_state()

    def export(self, tower: int) -> dict[str, Any]:
        own = {"weights": self._weights[tower], "buffers": self._buffers[tower], "samples": self._samples[tower]}
        outer = self._outer.state_dict() if self._outer and tower == 0 else None
        return super().export(tower) | encoding.plain({**own, "outer": outer}, "A tower's state")

    def load(self, tower: int, saved: dict[str, Any]) -> None:
        super().load(tower, saved)
        parameters, device = self.group.replica.parameters, self.group.replica.device
        self._weights[tower] = {n: torch.empty_like(parameters[n]).copy_(w) for n, w in saved["weights"].items()}
        self._buffers[tower] = {i: b if b is None else b.to(device) for i, b in saved["buffers"].items()}
        self._samples[tower] = saved["samples"]
        if tower == self.group.towers[0] and (outer := self.group.link.broadcast(saved["outer"])) and self._outer:
            self._outer.load_state_dict({**self._outer.state_dict(), "state": outer["state"]})


def _change(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return (after - before).masked_fill_(after == before, 0)  # also where both are infinite


def _describe(key: Key, value: Any) -> tuple[bool, Any]:
    """Whether it has a mean; and then its shape and type, or else the value itself."""
    is_strided = isinstance(value, torch.Tensor) and tensors.is_strided(value)
    if is_strided and (value.is_floating_point() or value.is_complex()) and key[-1] != "step":
        return True, (tuple(value.shape), value.dtype)
    return False, value


def _fits(told: tuple[bool, Any] | None, kind: Any) -> bool:
    return told is not None and told[0] and told[1] == kind


def differing(now: Values, before: Values) -> list[int]:
    if len(now) != len(before):
        return list(range(max(len(now), len(before))))
    return [index for index, pair in enumerate(zip(now, before, strict=True)) if not same_values(*pair)]
