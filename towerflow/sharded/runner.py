"""Towers on a device that has only its pieces of the weights."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from towerflow.device.hooks import Hooks
from towerflow.device.inputs import Inputs
from towerflow.device.messages import StepRequest
from towerflow.device.runner import TowerRunner
from towerflow.device.settings import Settings
from towerflow.errors import TowerError
from towerflow.forward_state.parameters import LASTING_HOOK, ParameterWatch
from towerflow.model import ModelDesc
from towerflow.sharded.comm import Request, ShardComm
from towerflow.sharded.gathering import Gatherer
from towerflow.sharded.shards import Access, Key, Sharded, Shards
from towerflow.torch_utils import lazy
from towerflow.torch_utils.moving import move_buffers
from towerflow.utils import notices


class _Together(Access):
    """Every device runs the same code, as in `before_update`, and so keeps its own piece of whatever that writes."""

    def __init__(self, shards: Shards, comm: ShardComm, gatherer: Gatherer) -> None:
        self._shards, self._comm, self._gatherer = shards, comm, gatherer

    def read(self, source: Sharded) -> torch.Tensor:
        wholes: list[torch.Tensor] = []
        self._comm.request(("gather", (tuple(source.key),)), lambda: wholes.append(self.gather((source.key,))))
        return wholes.pop()[: source.shape.numel()].view(source.shape)

    def write(self, source: Sharded, whole: torch.Tensor) -> None:
        self._shards.put(source.key, self._shards.padded(whole)[self._shards.rank])

    def gather(self, keys: tuple[Key, ...]) -> torch.Tensor:
        """Take part in a gather, and return every device's pieces."""
        own = torch.cat([self._shards.piece(key) for key in keys]).to(self._shards.device)
        self._comm.gather_pieces(wholes := own.new_empty(self._shards.size * len(own)), own)
        return wholes

    def reduce(self, keys: tuple[Key, ...], wholes: torch.Tensor | None = None) -> None:
        """Take part in a sum of gradients, with `wholes` or else with zeros, and keep this device's pieces of it."""
        shards, pieces = self._shards, [self._shards.piece(key) for key in keys]
        own = torch.empty(sum(map(len, pieces)), dtype=pieces[0].dtype, device=shards.device)
        self._comm.reduce_pieces(own, own.new_zeros(shards.size * len(own)) if wholes is None else wholes.view(-1))
        for key, piece in zip(keys, own.split([len(piece) for piece in pieces]), strict=True):
            self._gatherer.add_gradient(key.number, piece)

    def serve(self, request: Request) -> None:
        """Take part in a collective that only other devices want."""
        kind, keys = request[0], tuple(Key(*key) for key in request[1])
        self.gather(keys) if kind == "gather" else self.reduce(keys)


class _InTower(_Together):
    """A tower uses a weight outside its unit. What it writes holds until the tower ends."""

    def read(self, source: Sharded) -> torch.Tensor:
        if source.key.kind == "weight":
            weight = self._gatherer.weights[source.key.number]
            if (own := weight.whole if weight.is_placed else weight.written) is not None:
                return own.detach().clone(memory_format=torch.contiguous_format)
        notices.warn_once(
            "forward uses some weights outside the call of their unit, so they are gathered for each operation and "
            "their gradients are whole. That is slower, and needs more memory. Other `units` may avoid it."
        )
        return super().read(source)

    def write(self, source: Sharded, whole: torch.Tensor) -> None:
        if source.key.kind != "weight":
            raise RuntimeError("A tower cannot change a sharded optimizer's state. Do that in before_update().")
        self._gatherer.weights[source.key.number].write(whole.to(source.device))

    def leaves(self, source: Sharded) -> list[torch.Tensor]:
        whole = self._gatherer.weights[source.key.number].whole if source.key.kind == "weight" else None
        return [whole] if whole is not None and whole.requires_grad else []


class _AfterUpdate(_Together):
    """Tower hooks run a different number of times on each device."""

    def write(self, source: Sharded, whole: torch.Tensor) -> None:
        raise RuntimeError("post_update cannot change sharded weights. Do that in a callback's _after_run.")


class ShardedRunner(TowerRunner):
    """Takes a model whose parameters are on the meta device, and makes them stand for the sharded weights."""

    def __init__(
        self, model: ModelDesc, shards: Shards, settings: Settings, hooks: Hooks, first: int, units: Any
    ) -> None:
        self.shards = shards
        for number, parameter in enumerate(model.parameters()):
            lazy.become(parameter, lazy.Lazy(Sharded(shards, Key("weight", number), parameter.shape, parameter.dtype)))
        move_buffers(model, shards.device)
        mode = settings.compile if isinstance(settings.compile, str) else "default"
        compile = functools.partial(torch.compile, mode=mode) if settings.compile else None
        self.gatherer = Gatherer(model, units, shards, compile)
        super().__init__(model, shards.device, settings, hooks, first)
        self.parameter_watch = ParameterWatch([], self.parameter_names)  # the gatherer sees all writes
        if len(units) > 1:  # a graph cannot span the gathering of a unit
            self._call = model
        self._written: dict[int, torch.Tensor] = {}
        self._overwritten: dict[Key, torch.Tensor] = {}  # the pieces as they were before this step's towers

    def connect(self, comm: ShardComm, offload: bool) -> None:
        """Shard the model. Every device must be making this call."""
        self._comm, parts = comm, (self.shards, comm, self.gatherer)
        self._together, self._in_tower, self._after_update = _Together(*parts), _InTower(*parts), _AfterUpdate(*parts)
        comm.serve = self._together.serve
        self.gatherer.shard(comm, offload)

    def disconnect(self) -> None:
        """Let go of the weights and of the process group, though the user still holds the trainer."""
        for weight in self.gatherer.weights:
            weight.close()
        for name in ("gatherer", "_comm", "_together", "_in_tower", "_after_update"):
            vars(self).pop(name, None)

    def take_stock(self) -> None:
        super().take_stock()
        self.gatherer.take_stock()

    @contextlib.contextmanager
    def _serving(self, access: Access) -> Iterator[None]:
        outer, self.shards.access = self.shards.access, access
        try:
            with self._comm.serving():
                yield
            if self.device_type == "cuda" and self.shards.weights[0].is_cpu:  # they may still be being uploaded
                torch.cuda.synchronize(self.device)
        finally:
            self.shards.access = outer

    @contextlib.contextmanager
    def in_use(self, first: int = 0) -> Iterator[None]:
        """Afterwards, what tower `first` has written to parameters holds on all devices. It is 0 in a validation."""
        self._first, self._written, self._overwritten = first, {}, {}
        with self._serving(self._in_tower):
            yield
        written, self._written = self._written, {}
        for number, whole in self._comm.control.broadcast(written, self._comm.placement.rank_of(first)).items():
            key = Key("weight", number)
            if self.settings.skips_nonfinite:
                self._overwritten[key] = self.shards.piece(key).clone()
            self.shards.put(key, self.shards.padded(whole)[self.shards.rank])

    def undo_writes(self, only_if: torch.Tensor | None = None) -> None:
        for key, earlier in self._overwritten.items():
            self.shards.put(key, earlier if only_if is None else torch.where(only_if, earlier, self.shards.piece(key)))

    def in_step_with_all(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for code that every device runs alike, and that may use any sharded tensor."""
        return self._serving(self._together)

    def forward(self, inputs: Inputs, model: torch.nn.Module | None = None) -> Mapping[str, Any]:
        named = self.gatherer.forward(functools.partial(super().forward, inputs, model))
        if not torch.is_grad_enabled():
            self._written |= self._end_tower()
        return named

    def run_tower(
        self, request: StepRequest, tower: int, *args: Any, only: Any, share: Any, **kwargs: Any
    ) -> list[Any]:  # type: ignore[override]
        wanted = None if only is None else set(map(id, only))
        numbers = None if wanted is None else {n for n, p in enumerate(self.parameters) if id(p) in wanted}
        self.gatherer.begin_tower(numbers, share)
        return super().run_tower(request, tower, *args, only=only, share=share, **kwargs)

    def _backward(self, loss: torch.Tensor, scale: float, only: list[Any] | None) -> None:
        self.gatherer.backward(loss, scale)
        if self.settings.towers > 1 and self.gatherer.has_new_hooks():
            raise TowerError(LASTING_HOOK)
        for number, rows in self.gatherer.take_leftovers().items():
            run = functools.partial(self._together.reduce, (Key("weight", number),), rows.clone())
            self._comm.request(("reduce", (("weight", number),)), run)
        written = self._end_tower()
        self._written = written if self.tower_state.active == self._first else self._written

    def _end_tower(self) -> dict[int, torch.Tensor]:
        self.gatherer.release()
        written = {weight.number: weight.written for weight in self.gatherer.weights if weight.written is not None}
        for number in written:
            self.gatherer.weights[number].written = None
        return written

    def clear_gradients(self) -> None:
        for piece in self.shards.weights:
            piece.grad = None

    def finish_hooks(self, request: StepRequest) -> None:
        with self._serving(self._after_update):
            super().finish_hooks(request)
