"""One device's model, and one tower's forward and backward on it."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from towerflow.model import ModelDesc
from towerflow.towers import outputs
from towerflow.towers.blame import doing
from towerflow.towers.buffers import Buffers
from towerflow.towers.hooks import Hooks
from towerflow.towers.inputs import Inputs, Stager
from towerflow.utils import linux, seeding
from towerflow.utils.errors import TowerError

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# Such a tower leaves large holes in the heap, and beside its arithmetic, faulting pages in again costs little.
_LARGE_TOWER_SECONDS = 2


def autocast(device: torch.device, precision: str) -> Any:
    dtype = PRECISIONS[precision]
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@dataclass(frozen=True)
class Settings:
    """The part of a config that every device needs."""

    seed: int
    precision: str
    clip_grad_norm: float | None
    compile: bool
    gpu_memory_fraction: float | None
    own_loop: bool


@dataclass
class Order:
    """What the chief asks of every device in one step."""

    number: int  # of this call to `minimize`, which seeds it
    global_step: int
    epoch: int
    loss: str
    optimizer: str | None
    fetches: Sequence[str]
    known: Mapping[str, Any]  # what can be fetched besides inputs and outputs


# The order's number, the tower, its weight, and its scalar outputs.
Scalars = tuple[int, int, float, dict[str, float]]


class Replica:
    def __init__(self, model: ModelDesc, device: torch.device, settings: Settings) -> None:
        self.model = model.to(device)
        self.device = device
        self.settings = settings
        self.parameters = list(model.parameters())
        self.buffers = Buffers(model)
        self.stager = Stager(model, device)
        self.hooks = Hooks()
        self._call: Any = torch.compile(model) if settings.compile else model
        self._unread: list[tuple[Order, int, float, dict[str, Any]]] = []
        self._read: list[Scalars] = []

    def seed(self, *parts: int | str) -> None:
        seed = seeding.derive(self.settings.seed, *parts)
        seeding.seed_globals(seed)
        if not seeding.owns_globals():
            return
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def autocast(self) -> Any:
        return autocast(self.device, self.settings.precision)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def has_sparse_gradients(self) -> bool:
        return any(p.grad is not None and p.grad.is_sparse for p in self.parameters)

    def weigh(self, inputs: Inputs) -> float:
        if inputs.is_empty():
            return 0.0
        weight = float(self.model.batch_weight(*inputs.args, **inputs.kwargs))
        if not 0 <= weight < math.inf:
            raise ValueError(f"batch_weight returned {weight}. Return a count, or 0 to sit the step out.")
        return weight

    def forward(self, inputs: Inputs) -> Mapping[str, Any]:
        args, kwargs = self.stager.to_device(inputs)
        with self.autocast():
            return outputs.by_name(self._call(*args, **kwargs))

    def run_tower(
        self, order: Order, tower: int, inputs: Inputs, weight: float, scale: float, only: list[Any] | None
    ) -> list[Any]:
        """Add `scale` times the loss's gradient to `.grad` (of `only`, if given); return the fetches."""
        started = time.monotonic()
        with doing(f"running tower {tower} at step {order.global_step}"):
            if self.hooks.listed:
                self.seed("pre_update", order.number, tower)
                hooked = self.hooks.before(tower, order.global_step, self.model, inputs)
            self.seed("tower", order.number, tower)
            named = self.forward(inputs)
            if self.hooks.listed:
                self.hooks.keep(hooked, named)
            loss = outputs.find_loss(named, order.loss)
            self._unread.append((order, tower, weight, {**outputs.scalars_of(named), order.loss: loss.detach()}))
            if self.device.type == "cpu":  # elsewhere reading would stall the device, so it waits for the log
                self.read_scalars()
            fetched = (
                outputs.fetch(order.fetches, {**order.known, **inputs.by_name(), **named}) if order.fetches else []
            )
            del named  # whatever backward does not need can be freed
            if only is None or only:
                (loss if scale == 1 else loss * scale).backward(inputs=only)
        if self.device.type == "cpu" and time.monotonic() - started > _LARGE_TOWER_SECONDS:
            linux.return_freed_memory()
        return fetched

    def finish_hooks(self, order: Order, towers: Sequence[int]) -> None:
        for tower in towers if self.hooks.listed else ():
            self.seed("post_update", order.number, tower)
            self.hooks.after(tower)

    def add_scalars(self, order: Order, tower: int, weight: float, values: Mapping[str, float]) -> None:
        self._read.append((order.number, tower, weight, {name: float(value) for name, value in values.items()}))

    def read_scalars(self) -> None:
        unread, self._unread = self._unread, []
        for order, tower, weight, scalars in unread:
            values = {name: float(value) for name, value in scalars.items()}
            if not math.isfinite(values[order.loss]):
                raise TowerError(
                    f"The loss is not finite: {order.loss!r} is {values[order.loss]} in tower {tower} at step "
                    f"{order.global_step}. No checkpoint was replaced. Check that step's data, lower the "
                    "learning rate, or set clip_grad_norm."
                )
            self._read.append((order.number, tower, weight, values))

    def take_scalars(self) -> list[Scalars]:
        read, self._read = self._read, []
        return read
