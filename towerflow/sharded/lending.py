"""Taking the weights out of the user's model for a sharded run, and giving them back."""

import weakref

import torch

from towerflow.sharded.whole import ChiefAccess
from towerflow.torch_utils import lazy, tensors
from towerflow.torch_utils.moving import move_buffers
from towerflow.utils import checks, logger

_MOST_SPARE_BYTES = 64 << 20
# Models that have been trained, and whose weights are now only in checkpoints.
emptied: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def has_weights(model: torch.nn.Module) -> bool:
    """Return whether the model has its weights, which after a sharded run it may not."""
    return not any(parameter.is_meta for parameter in model.parameters())


def check_has_weights(model: torch.nn.Module) -> None:
    """Raise unless the model has its weights."""
    if not has_weights(model):
        raise RuntimeError(
            "The sharded run has ended, and its weights are only in its checkpoints. Load one with read_weights or "
            "SmartInit, or use the weights in a callback's _after_train."
        )


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


class Loan:
    """Moves a model's parameters to the meta device, so that workers get no copy of them, and keeps their values.

    A model that came whole gets its trained weights back. One with any parameter on the meta device stays there.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._parameters = model, list(model.parameters())
        self._layouts = [(p.device, tensors.dense_strides(p)) for p in self._parameters]
        self._home = next((t.device for t in (*self._parameters, *model.buffers()) if not t.is_meta), None)
        self.came_whole, self.has_trained = not any(p.is_meta for p in self._parameters), False
        self._values: dict[int, torch.Tensor] = {}
        self._memory: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        for number, parameter in enumerate(self._parameters):
            parameter.grad = None
            if not parameter.is_meta:
                self._values[number] = lazy.become(parameter, _blank(parameter))

    def deal(self, access: ChiefAccess) -> None:
        """Send the values to the devices. Unless that would cost much, keep them in case the first step is refused."""
        is_spare = sum(value.nbytes for value in self._values.values()) <= _MOST_SPARE_BYTES
        for number in list(self._values):
            self._memory[number] = weakref.ref(self._values[number].untyped_storage())
            source = access.sources[number]
            source.write(self._values[number])
            if not is_spare and self._values[number].device == source.device:
                del self._values[number]

    def after_step(self) -> None:
        """Let go of the starting weights."""
        if not self.has_trained:
            self._values, self.has_trained = {}, True
            names = [name for name, _ in self._model.named_parameters()]
            held = (
                n for n, memory in self._memory.items() if memory() is not None and self._parameters[n].requires_grad
            )
            if viewed := [names[number] for number in held]:
                logger.warning(
                    "Something shares memory with the starting values of %s, as a state_dict() does. It will not "
                    "follow the sharded weights. If it should, take it in a callback's _setup_graph.",
                    checks.abridge(viewed),
                )

    def bring_home(self, access: ChiefAccess) -> None:
        """Gather the weights, and the copies of them that callbacks still hold."""
        for number, (source, (device, strides)) in enumerate(zip(access.sources, self._layouts, strict=True)):
            source.kept = self._values[number] = tensors.restrided(source.read(), strides, device)
        for source in list(access.copies):
            source.kept = source.read()

    def end(self) -> None:
        """Put into the model whatever values there are."""
        has_all = len(self._values) == len(self._parameters)
        for number, parameter in enumerate(self._parameters):
            lazy.become(parameter, self._values[number].detach() if number in self._values else _blank(parameter))
        move_buffers(self._model, self._home or torch.device("cpu"))
        if not has_all and (self.has_trained or self.came_whole):
            emptied.add(self._model)
        if self.came_whole and not has_all:
            logger.warning(
                "The weights were lost with the devices, so the model is on the meta device. Resume the run."
            )
        self._values = {}
