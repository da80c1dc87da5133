"""Switching a device's one model from tower to tower in the middle of their work, when they meet at collectives."""

import collections
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from towerflow.device.runner import TowerRunner
from towerflow.errors import TowerError
from towerflow.forward_state.cells import Path
from towerflow.torch_utils import model_tensors, private_torch, tensors
from towerflow.torch_utils.buffers import Added, Values
from towerflow.utils import linux, seeding

# Settings of the whole process that a `with` block in forward may change, each with how to get and to set it.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.mem_efficient_sdp_enabled, torch.backends.cuda.enable_mem_efficient_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    *(
        (partial(getattr, parametrize, name), partial(setattr, parametrize, name))
        for name in ("_cache_enabled", "_cache")
    ),
]
_IS_TRAINED = operator.attrgetter("requires_grad")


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
    variables: dict[Path, Any]
    switches: list[Any]
    weights: list[Any]  # what is in the places of parameters
    trained: list[bool]
    parameter_versions: list[int]


class ModelSwitcher:
    """Serves one step, whose towers all begin with the buffers in `starting`.

    Each tower has its own tensors for buffers, as copying at each switch would be slow. Only those that something
    else in the model refers to stay where they are, and have their values swapped.
    """

    def __init__(self, runner: TowerRunner, starting: Values | None) -> None:
        self._runner, self._starting = runner, starting or []
        self._gpu = runner.device if runner.device_type == "cuda" else None
        self._shared: dict[int, torch.Tensor] | None = None  # until the first switch
        self._switches, self._trained = [get() for get, _ in _SWITCHES], list(map(_IS_TRAINED, runner.parameters))
        runner.globals.accept()
        self._heap: tuple[int, int] | None = None  # as the running tower found it
        self._has_holes = False  # in the heap, as after a checkpointed forward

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
        if self._heap:
            self._has_holes |= linux.return_holes(self._heap)
            self._heap = None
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
        return Held(
            *(tower, generators, gradients, moved, buffers, _versions(buffers), values, added),
            variables=runner.globals.take(),
            switches=[get() for get, _ in _SWITCHES],
            weights=[places.get(name) for places, name, _ in runner.weight_places],
            trained=list(map(_IS_TRAINED, runner.parameters)),
            parameter_versions=_versions(runner.parameters),
        )

    def _set_temporaries(self, switches: list[Any], weights: list[Any], trained: list[bool]) -> None:
        """Set what forward may change for a while and then put back, as a GAN does when it freezes its critic."""
        for (get, put), value in zip(_SWITCHES, switches, strict=True):
            if get() is not value:
                put(value)
        for (places, name, _), weight in zip(self._runner.weight_places, weights, strict=True):
            if weight is not None:
                places[name] = weight
        for parameter, is_trained in zip(self._runner.parameters, trained, strict=True):
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)

    def resume(self, held: Held | None) -> None:
        """Put back what `suspend` returned or, for None, get ready for a tower that has not started."""
        runner, shared = self._runner, self._shared or {}
        self._heap = linux.read_heap() if not self._gpu and (held is None or self._has_holes) else None
        if held is None:
            weights = [weight for _, _, weight in runner.weight_places]
            self._set_temporaries([*self._switches[:-1], {}], weights, self._trained)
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
        self._set_temporaries(held.switches, held.weights, held.trained)
        runner.globals.take()  # what a tower has left at its end
        runner.globals.put(held.variables)
        runner.buffers.replace(held.buffers)
        runner.buffers.set_added(held.added)
        for parameter, gradient in held.gradients:
            parameter.grad = tensors.add(parameter.grad, gradient)
        runner.parameter_watch.take()
        if held.tower is not None and _versions(runner.parameters) != held.parameter_versions:  # as after a clamp
            for number in set(range(len(runner.parameters))) - set(runner.parameter_watch.guarded):
                private_torch.set_version(runner.parameters[number], held.parameter_versions[number])
        runner.parameter_watch.put(held.parameters)
        seeding.set_global_states(held.generators[0])
        if self._gpu:
            torch.cuda.set_rng_state(held.generators[1], self._gpu)
        if held.tower is not None:
            runner.tower_state.enter(held.tower)


def _versions(buffers: Sequence[torch.Tensor | None]) -> list[int]:
    return [0 if buffer is None else private_torch.version_of(buffer) for buffer in buffers]
