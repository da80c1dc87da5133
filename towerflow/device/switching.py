"""Switching a device's one model from tower to tower in the middle of their work, when they meet at collectives."""

import collections
from typing import Any, NamedTuple

import torch

from towerflow.device.runner import TowerRunner
from towerflow.errors import TowerError
from towerflow.torch_utils import model_tensors, private_torch, tensors
from towerflow.torch_utils.buffers import Added, Values
from towerflow.utils import linux, seeding


class Held(NamedTuple):
    """All that a tower has of its own while another runs."""

    tower: int | None  # None between turns
    generators: tuple[dict[str, Any], Any]  # the host's, and the GPU's
    gradients: list[tuple[torch.nn.Parameter, torch.Tensor]]
    parameters: dict[int, torch.Tensor]
    buffers: Values
    versions: list[int]
    shared_values: dict[int, torch.Tensor]
    added: Added


class ModelSwitcher:
    """Serves one step, whose towers all begin with the buffers in `starting`.

    Each tower has its own tensors for buffers, as copying at each switch would be slow. Only those that something
    else in the model refers to stay where they are, and have their values swapped.
    """

    def __init__(self, runner: TowerRunner, starting: Values | None) -> None:
        self._runner, self._starting = runner, starting or []
        self._gpu = runner.device if runner.device_type == "cuda" else None
        self._shared: dict[int, torch.Tensor] | None = None  # until the first switch
        self._heap: linux.HeapGrowth | None = None

    def _find_shared(self) -> dict[int, torch.Tensor]:
        runner = self._runner
        dense = {i: b for i, b in enumerate(runner.buffers.current()) if b is not None and tensors.is_strided(b)}
        others = [*runner.parameters, *model_tensors.in_attributes(runner.model)] if dense else []
        each = filter(tensors.is_strided, (*dense.values(), *others))
        users = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in each)
        return {i: b for i, b in dense.items() if b.numel() and users[b.untyped_storage().data_ptr()] > 1}

    def suspend(self, with_gradients: bool = True) -> Held:
        """Take the running tower's share out of the model, and return it."""
        runner = self._runner
        if self._shared is None:
            self._shared = self._find_shared()
            self._heap = None if self._gpu else linux.HeapGrowth()
        elif self._heap:  # as after a checkpointed forward
            self._heap.return_holes()
        if (tower := runner.tower_state.active) is not None:
            runner.tower_state.leave()
        gradients = [(p, g) for p in runner.parameters if (g := p.grad) is not None] if with_gradients else []
        for parameter, _ in gradients:
            parameter.grad = None
        if added := runner.buffers.added():
            runner.buffers.set_added({})
        generators = seeding.global_states(), self._gpu and torch.cuda.get_rng_state(self._gpu)
        buffers, values = runner.buffers.current(), {i: b.detach().clone() for i, b in self._shared.items()}
        moved = runner.parameter_watch.take()
        return Held(tower, generators, gradients, moved, buffers, _versions(buffers), values, added)

    def resume(self, held: Held | None) -> None:
        """Put back what `suspend` returned or, for None, get ready for a tower that has not started."""
        runner, shared = self._runner, self._shared or {}
        if held is None:
            for index, buffer in shared.items():
                if (value := self._starting[index]) is not None and value.shape == buffer.shape:
                    tensors.write(buffer.data, value)
            runner.buffers.replace([shared.get(i, own) for i, own in enumerate(runner.buffers.copy(self._starting))])
            return
        for index, value in held.shared_values.items():
            tensors.write(shared[index].data, value)
            if held.buffers[index] is shared[index]:
                private_torch.set_version(shared[index], held.versions[index])
        if _versions(held.buffers) != held.versions:
            raise TowerError(
                "forward writes to a buffer through a global or a closure, so towers that share a device and meet "
                "at a collective would write to the same one. Reach it through its module, as self.name."
            )
        runner.buffers.replace(held.buffers)
        runner.buffers.set_added(held.added)
        for parameter, gradient in held.gradients:
            parameter.grad = tensors.add(parameter.grad, gradient)
        runner.parameter_watch.take()  # what a tower has left at its end
        runner.parameter_watch.put(held.parameters)
        seeding.set_global_states(held.generators[0])
        if self._gpu:
            torch.cuda.set_rng_state(held.generators[1], self._gpu)
        if held.tower is not None:
            runner.tower_state.enter(held.tower)


def _versions(buffers: Values) -> list[int]:
    return [0 if buffer is None else private_torch.version_of(buffer) for buffer in buffers]
