"""The update under sharding: each device's optimizer steps on its pieces of the weights.

Between updates the optimizer holds the user's own parameters, and its `state` shows whole, lazy tensors.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import optim

from towerflow.comm.base import Communicator
from towerflow.device.parameters import ParameterStore
from towerflow.meter import Meter
from towerflow.sharded import elementwise
from towerflow.sharded.runner import ShardedRunner
from towerflow.sharded.shards import Key, Sharded, source_of
from towerflow.sharded.state_view import StateView, is_piece, refuse_change
from towerflow.torch_utils import lazy, private_torch
from towerflow.utils import nested

_COUNTERS = ("step", "mu_product", "eta", "mu")  # these are scalars even for a parameter that is one too


def _refuse_whole_state(optimizer: optim.Optimizer, state: Any) -> None:
    if isinstance(optimizer.state, StateView):
        refuse_change()


class ShardedStore(ParameterStore):
    """The optimizers of one device. They are built on the user's parameters, and so see the whole shapes."""

    runner: ShardedRunner

    def __init__(self, runner: ShardedRunner, meter: Meter) -> None:
        super().__init__(runner, meter)
        self._shards = runner.shards
        for optimizer in self._all:
            elementwise.check(optimizer)

    def connect(self, comm: Communicator) -> None:
        """Take over the pieces of the weights, and cut up any state that the optimizers were born with."""
        shards, self._comm, self._updated = self._shards, comm, self._shards.weights
        self._numbers |= {id(piece): number for number, piece in enumerate(shards.weights)}
        self._views = [StateView(shards, self.runner.parameters, index) for index in range(len(self._all))]
        for optimizer, view in zip(self._all, self._views, strict=True):
            shards.states.append(collections.defaultdict(dict))
            own = shards.states[-1]
            while optimizer.state:
                parameter, entry = optimizer.state.popitem()
                if id(parameter) not in self._numbers:
                    elementwise.refuse(optimizer, "it keeps state that belongs to no parameter")
                piece = shards.weights[number := self._numbers[id(parameter)]]
                cut = self._cut(optimizer, number, entry)[shards.rank]
                own[piece] = {k: v.to(piece.device, copy=True) if is_piece(v) else v for k, v in cut.items()}
            optimizer.state = view  # type: ignore[assignment]
            optimizer.register_load_state_dict_pre_hook(_refuse_whole_state)
        with self._on_pieces():
            self._choose_steps(shards.weights[0].device)

    def disconnect(self) -> None:
        """Let go of the pieces."""
        self._updated, self._kept_gradients = self.runner.parameters, {}
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._updated)}

    @contextlib.contextmanager
    def _on_pieces(self) -> Iterator[None]:
        """Within the block, the optimizers hold this device's pieces and their state."""
        self._check_views()
        self._hold(self._shards.weights, self._shards.states)
        try:
            yield
        finally:
            self._shards.states[:] = [optimizer.state for optimizer in self._all]
            self._hold(self.runner.parameters, self._views)

    def _check_views(self) -> None:
        if any(optimizer.state is not view for optimizer, view in zip(self._all, self._views, strict=True)):
            refuse_change()

    def _hold(self, parameters: list[Any], states: list[Any]) -> None:
        for optimizer, state in zip(self._all, states, strict=True):
            optimizer.state = state
            for group in optimizer.param_groups:
                group["params"][:] = [parameters[number] for number in self.numbers_of(group["params"])]

    def _step(self, optimizer: optim.Optimizer, sparse: bool) -> None:
        self._shards.before_change()
        if not elementwise.is_known(optimizer):
            with self._as_pieces(optimizer):
                optimizer.step()
            return
        with self._on_pieces():
            super()._step(optimizer, sparse)
        changed = (number for number in self._held_by([optimizer]) if self._updated[number].grad is not None)
        self._shards.versions.update(Key("weight", number) for number in changed)

    @contextlib.contextmanager
    def _as_pieces(self, optimizer: optim.Optimizer) -> Iterator[None]:
        """Turn the user's very parameters into their pieces, for code that may know them by identity or attributes."""
        self._check_views()
        index, pairs = self._all.index(optimizer), list(zip(self.runner.parameters, self._updated, strict=True))
        state, lazies = self._shards.states[index], []
        for parameter, piece in pairs:
            lazies.append(lazy.become(parameter, piece.detach()))
            parameter.grad = piece.grad
        optimizer.state = collections.defaultdict(dict, {p: state[piece] for p, piece in pairs if piece in state})
        try:
            with elementwise.watched(optimizer):
                yield
            for key, entry in optimizer.state.items():
                values = entry.values() if id(key) in self._numbers else [nested.leaves(entry)]
                if any(is_piece(leaf) and leaf is not value for value in values for leaf in nested.leaves(value)):
                    elementwise.refuse(optimizer, "its state is not a dict of tensors for each parameter")
            for number, (parameter, piece) in enumerate(pairs):
                self._take_back(number, parameter, optimizer.state.get(parameter, {}))
                if parameter in optimizer.state:
                    state[piece] = optimizer.state[parameter]
        finally:
            optimizer.state = self._views[index]  # type: ignore[assignment]
            for parameter, own in zip(self.runner.parameters, lazies, strict=True):
                lazy.become(parameter, own)

    def _take_back(self, number: int, parameter: torch.Tensor, entry: dict[str, Any]) -> None:
        piece = self._updated[number]
        if parameter.data_ptr() != piece.data_ptr():  # it was given new data, and the state may have kept the old
            entry.update({k: v.clone() for k, v in entry.items() if is_piece(v) and v.data_ptr() == piece.data_ptr()})
            piece.detach().copy_(parameter.detach())
        piece.grad = parameter.grad
        self._shards.versions[Key("weight", number)] += 1

    def _before_update(self) -> None:
        shards, parameters, sources = self._shards, self.runner.parameters, []
        for number, (parameter, piece) in enumerate(zip(parameters, shards.weights, strict=True)):
            if piece.grad is not None:
                sources.append(Sharded(shards, Key("gradient", number), parameter.shape, parameter.dtype))
                parameter.grad = lazy.Lazy(sources[-1])
        with self.runner.in_step_with_all():
            super()._before_update()
            assigned: dict[int, torch.Tensor | None] = {}
            for number, parameter in enumerate(parameters):
                gradient, parameter.grad = parameter.grad, None
                if gradient is None:
                    assigned[number] = None
                elif (source := source_of(gradient)) is None or source.key != Key("gradient", number):
                    own = shards.padded(lazy.fetched(gradient).to_dense())[shards.rank]
                    assigned[number] = own.to(shards.weights[number].device, copy=True)
            gradient = None
            for kept in sources:  # which the next step's gradients would show through
                kept.detach_views()
        for number, gradient in assigned.items():
            shards.weights[number].grad = gradient

    def _norm(self, parameters: list[Any], comm: Communicator | None) -> torch.Tensor:
        norms = private_torch.norm_of_each([p.grad for p in parameters if p.grad is not None])
        own = torch.stack([norm.float() for norm in norms]) if norms else torch.zeros(1, dtype=torch.float32)
        square = own.square().sum().reshape(1).to(self.runner.device)
        self._comm.all_reduce([square])
        return square.sqrt()[0].to(self._shards.weights[0].device)

    def kept_gradients(self, comm: Communicator) -> dict[int, torch.Tensor]:
        wholes = {}
        for number, piece in self._kept_gradients.items():
            parameter, pieces = self.runner.parameters[number], comm.all_gather([piece])
            if comm.rank == 0:
                wholes[number] = torch.cat(pieces)[: parameter.numel()].view(parameter.shape)
        return wholes

    def why_host_must_decide(self, name: str | None, sparse: bool) -> str | None:
        if self._shards.weights[0].is_cpu:
            return "the shards are offloaded"
        with self._on_pieces():
            return super().why_host_must_decide(name, sparse)

    def describe_kernels(self) -> str:
        with self._on_pieces():
            return super().describe_kernels()

    def conform_state(self) -> None:
        """Pieces are flat and never move."""

    def shares_of(self, index: int, key: Any, entry: Any, comm: Communicator) -> list[Any]:
        number = self._number_at(index, key)
        return [entry] * self._shards.size if number is None else self._cut(self._all[index], number, entry)

    def _cut(self, optimizer: optim.Optimizer, number: int, entry: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each device's part of one parameter's whole state."""
        shape, shares = self.runner.parameters[number].shape, [dict(entry) for _ in range(self._shards.size)]
        for name, value in entry.items():
            is_scalar = getattr(value, "ndim", 0) == 0 and (len(shape) > 0 or name in _COUNTERS)
            if isinstance(value, torch.Tensor) and not is_scalar:
                if value.shape != shape:
                    elementwise.refuse(optimizer, f"its {name} does not have its parameter's shape, {tuple(shape)}")
                for share, piece in zip(shares, self._shards.padded(lazy.fetched(value).to_dense()), strict=True):
                    share[name] = piece
        return shares

    def drop_state(self) -> None:
        self._shards.before_change()
        with self._on_pieces():
            super().drop_state()

    def load_received(self, outlines: list[dict[str, Any]]) -> None:
        with self._on_pieces():
            super().load_received(outlines)
            super().conform_state()

    def bring_home(self) -> None:
        """In the chief, make the optimizers' state whole, so that it outlives the devices."""
        for optimizer in self._all:
            state = {p: {name: lazy.fetched(v) for name, v in entry.items()} for p, entry in optimizer.state.items()}
            optimizer.state = collections.defaultdict(dict, state)
