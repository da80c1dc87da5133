"""Running a sharded model: each unit's weights are gathered for its forward, and again for its backward.

`fully_shard` learns of backward from hooks on a module's inputs and outputs, which miss a loss that the module has
stored, or an output that is changed in place. So it is shown a pair of empty *tokens* instead, one made before the
unit runs and one after. Backward starts from all of them as well as from the loss, and as autograd works in the reverse
order of creation, they enclose exactly the unit's part of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from towerflow.ranks.private_c10d import outside_compiler
from towerflow.sharded.comm import ShardComm
from towerflow.sharded.holder import Collective, Holder, Weight
from towerflow.sharded.shards import Shards
from towerflow.sharded.units import Units
from towerflow.torch_utils import private_torch, tensors
from towerflow.utils import nested, notices

_CALL = "_compiled_call_impl"  # what `Module.__call__` runs, if it is set; unlike `forward`, it includes the hooks


class Unit:
    """A module, and a holder for each type among its weights."""

    def __init__(self, name: str | None, weights: list[Weight]) -> None:
        self.name, self.weights = name, weights
        self.holders: list[Any] = []
        self.module: nn.Module | None = None
        self.parts: list[nn.Module] = []
        self.compiled: Callable[..., Any] | None = None
        self.is_running = self.is_pinned = False

    def guard(self, is_on: bool) -> None:
        """Do as `Weight.guard` does, for all of its weights."""
        for weight in self.weights:
            weight.guard(is_on)


class Gatherer:
    """Gathers and frees the weights of one device's model. `compile` is applied to the innermost units."""

    def __init__(self, model: nn.Module, units: Units, shards: Shards, compile: Callable[..., Any] | None) -> None:
        self._model, self._shards, self._compile = model, shards, compile
        self.weights = [
            Weight(number, parameter, shards.size * shards.length(parameter.shape), self._take_gradient)
            for number, parameter in enumerate(model.parameters())
        ]
        self._root, *self._units = (Unit(name, [self.weights[n] for n in own]) for name, own in units.items())
        self._tokens: list[torch.Tensor] = []
        self._hooked: dict[nn.Module, Any] = {}  # with the call that each had before
        self._wanted: set[int] | None = None
        self._share: float | None = None
        self._is_in_backward = False

    def shard(self, comm: ShardComm, offload: bool) -> None:
        """Apply `fully_shard`, and give the device its pieces of the weights, which are NaN until they are filled."""
        shards, mesh = self._shards, comm.mesh()
        policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
        self._top: Any = Holder([])
        for unit in (self._root, *self._units):
            for dtype in dict.fromkeys(weight.lazy.dtype for weight in unit.weights):
                weights = [weight for weight in unit.weights if weight.lazy.dtype == dtype]
                holder: Any = Holder(weights)
                # The root's would be gathered again at once, for backward.
                fsdp.fully_shard(holder, mesh=mesh, reshard_after_forward=unit is not self._root, offload_policy=policy)
                holder.set_custom_all_gather(Collective(comm, "gather", weights))
                holder.set_custom_reduce_scatter(Collective(comm, "reduce", weights))
                holder.set_gradient_divide_factor(1)  # each tower's loss has its share already
                holder.set_force_sum_reduction_for_comms(True)
                unit.holders.append(holder)
                self._top.add_module(f"holder{len(self._top._modules)}", holder)
        fsdp.fully_shard(self._top, mesh=mesh, offload_policy=policy)
        self._top.to_empty(device="cpu" if offload else shards.device)
        self._token = torch.empty(0, device=shards.device, requires_grad=True)
        with torch.no_grad():
            self._top(lambda _: None, None)  # which finishes the set-up, and may move the pieces
            for holder in self._top.children():
                for name, weight in holder.weights.items():
                    weight.sharded = holder._parameters[name]
            shards.weights = [nn.Parameter(w.sharded.to_local(), w.sharded.requires_grad) for w in self.weights]
            for weight, piece in zip(self.weights, shards.weights, strict=True):
                piece.zero_()
                if piece.requires_grad:
                    shards.values(weight.lazy.source.key, weight.lazy.shape).fill_(torch.nan)  # type: ignore[attr-defined]

    def take_stock(self) -> None:
        """Find the units' modules and the parameters' places, which callbacks may have changed."""
        modules, by_id = dict(self._model.named_modules()), {id(weight.lazy): weight for weight in self.weights}
        for weight in self.weights:
            weight.places = []
        for module in modules.values():
            for name, parameter in module._parameters.items():
                if id(parameter) in by_id:
                    by_id[id(parameter)].places.append((module, name))
        self._root.parts = list(modules.values())
        for unit in self._units:
            if (module := modules.get(unit.name)) is not unit.module:  # type: ignore[arg-type]
                unit.module, unit.compiled = module, None
            unit.parts = list(module.modules()) if module is not None else []
        every = {id(unit.module) for unit in self._units}
        for unit in self._units if self._compile else ():
            if unit.parts and unit.compiled is None and every.isdisjoint(map(id, unit.parts[1:])):
                unit.compiled = self._compile(unit.parts[0]._call_impl)  # type: ignore[misc]

    def forward(self, call: Callable[[], Any]) -> Any:
        """Return `call()`, the model's forward. `backward` or `release` must follow."""
        for unit in self._units:
            if (module := unit.module) is not None and module not in self._hooked:
                own = self._hooked[module] = vars(module).get(_CALL)
                vars(module)[_CALL] = functools.partial(self._run, unit, own or unit.compiled or module._call_impl)
        return self._under_top(lambda: self._run(self._root, call))

    def _under_top(self, call: Callable[[], Any]) -> Any:
        """`fully_shard` moves the inputs of the outermost holder to the GPU, so that must be one without any."""
        results = []
        self._top(lambda _: results.append(call()), None)
        return results.pop()

    @outside_compiler
    def _run(self, unit: Unit, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            self._pin(unit)
        if unit.is_running or torch._C._are_functorch_transforms_active():
            return call(*args, **kwargs)
        is_recomputed, results = torch._C._current_graph_task_id() != -1, []

        def run_again(inputs: Any) -> Any:
            """Re-entrant checkpointing runs a backward of its own, which knows nothing of tokens."""
            return _map_tensors(call(*inputs[0], **inputs[1]), lambda tensor: tensor._base is not None, torch.clone)

        def run(token: torch.Tensor) -> torch.Tensor:
            results.append(self._after_forward(unit, call(*args, **kwargs)))
            if (end := token.clone()).requires_grad:
                end.register_hook(lambda _: unit.guard(False))  # before the hook that gathers
            return end

        job: Any = run_again if is_recomputed else run
        for holder in unit.holders:
            job = functools.partial(holder, job)
        unit.is_running = True
        unit.guard(False)
        try:
            result = self._under_top(lambda: job((args, kwargs))) if is_recomputed else job(self._token)
        finally:
            unit.is_running = False
        if is_recomputed:
            return result
        unit.guard(True)
        self._tokens += [result] if result.requires_grad else []
        return results.pop()

    def _after_forward(self, unit: Unit, result: Any) -> Any:
        """Copy any view of the weights that would outlive them, and prepare for a gradient taken within forward."""
        for weight in unit.weights:
            weight.look_for_write()
        freed = {weight.flat.data_ptr() for weight in unit.weights}

        def is_view(tensor: torch.Tensor) -> bool:
            return tensors.is_strided(tensor) and tensor.untyped_storage().data_ptr() in freed

        for module in unit.parts:
            for table in (vars(module), module._buffers):
                table.update({k: v.clone() for k, v in table.items() if type(v) is torch.Tensor and is_view(v)})
        result = _map_tensors(result, is_view, torch.clone)
        torch.clear_autocast_cache()
        for leaf in nested.leaves(result) if unit is not self._root else ():
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: None if self._is_in_backward else self._pin(unit))
        return result

    def _pin(self, unit: Unit) -> None:
        """Keep a unit's weights whole until the tower ends, as tokens cannot tell when they are needed."""
        if not unit.is_pinned and unit is not self._root:
            notices.warn_once(
                "forward takes gradients through some units, so their weights stay whole until the tower ends. "
                "That needs more memory."
            )
            self._set_pinned(unit, True)
            unit.guard(False)
            for holder in unit.holders:
                holder.unshard()

    def _set_pinned(self, unit: Unit, is_pinned: bool) -> None:
        unit.is_pinned = is_pinned
        for holder in unit.holders:
            holder.set_reshard_after_forward(not is_pinned, recurse=False)
            holder.set_reshard_after_backward(not is_pinned, recurse=False)

    def begin_tower(self, wanted: set[int] | None, share: float | None) -> None:
        """Keep only the `wanted` gradients, or all. `share` is the tower's, which users' hooks must not see."""
        self._wanted, self._share = wanted, share

    def backward(self, loss: torch.Tensor, scale: float) -> None:
        """Add `scale` times the loss's gradient to the devices' pieces."""
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        self._is_in_backward = True
        with torch.autograd.set_multithreading_enabled(False):  # so that one queue orders all the nodes
            torch.autograd.backward([loss, *self._tokens], [None, *[self._token.detach()] * len(self._tokens)])  # type: ignore[arg-type]
        for weight in self.weights:
            if weight.whole is not None and weight.whole.grad is not None:  # only that earlier backward has used it
                self._take_gradient(weight, weight.whole)
        self._is_in_backward = False

    def _take_gradient(self, weight: Weight, whole: nn.Parameter) -> None:
        """Move a gradient to the stand-in, where `fully_shard` finds it."""
        if not self._is_in_backward:  # forward has called backward itself, and may yet read or drop the result
            return
        if whole.grad is not None and (self._wanted is None or weight.number in self._wanted):
            with torch._C.DisableTorchFunctionSubclass():
                before, after = private_torch.gradient_hooks(weight.lazy)
            if before or after:
                whole.grad = whole.grad / (self._share or 1)
                for hook in before:
                    whole.grad = whole.grad if (changed := hook(whole.grad)) is None else changed
                for hook in after:
                    hook(whole)
                whole.grad = None if whole.grad is None else whole.grad * (self._share or 1)
            if whole.grad is not None:
                flat = self._shards.padded(whole.grad.to_dense()).view(-1)
                weight.flat.grad = flat if weight.flat.grad is None else weight.flat.grad + flat
                weight.has_gradient = True
        whole.grad = None

    def take_leftovers(self) -> dict[int, torch.Tensor]:
        """Return the whole gradients that `fully_shard` has not reduced: those of weights used outside their units."""
        found: dict[int, torch.Tensor] = {}
        for weight in self.weights:
            for holder in (weight.lazy, weight.flat):
                if holder is not None and holder.grad is not None:
                    rows, holder.grad = self._shards.padded(holder.grad.to_dense()), None
                    if self._wanted is None or weight.number in self._wanted:
                        found[weight.number] = rows + found[weight.number] if weight.number in found else rows
            weight.has_gradient = False
        return found

    def has_new_hooks(self) -> bool:
        """Return whether `forward` has left a hook on a gathered weight's gradient."""
        return any(weight.whole is not None and weight.whole._backward_hooks for weight in self.weights)

    @torch.no_grad()
    def add_gradient(self, number: int, piece: torch.Tensor) -> None:
        """Add to this device's piece of a gradient, beside what `fully_shard` adds."""
        sharded = self.weights[number].sharded
        piece = piece.to(self._shards.weights[number].device)
        if sharded.grad is None:
            sharded.grad = DTensor(piece, sharded._spec, requires_grad=False)
        else:
            sharded.grad.to_local().add_(piece)

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """After the last tower, move the gradients to the device's pieces of the weights."""
        for weight, piece in zip(self.weights, self._shards.weights, strict=True):
            if weight.sharded.grad is not None:
                piece.grad, weight.sharded.grad = weight.sharded.grad.to_local(), None

    def release(self) -> None:
        """Free all gathered weights, and leave the user's modules as they were."""
        for unit in (self._root, *self._units):
            if unit.is_pinned:
                self._set_pinned(unit, False)
            for holder in unit.holders:
                holder.reshard()
            unit.guard(True)
        self.withdraw()

    def withdraw(self) -> None:
        """Leave the user's modules as they were, even after a failure."""
        for weight in self.weights:
            weight.withdraw()
        for module, own in self._hooked.items():
            vars(module).update({_CALL: own}) if own else vars(module).pop(_CALL, None)
        self._hooked, self._tokens = {}, []


def _map_tensors(value: Any, is_wanted: Callable[[torch.Tensor], bool], function: Callable[..., Any]) -> Any:
    """Return `value` with `function` applied to the wanted tensors in it, or `value` itself if it has none."""
    wanted = {id(leaf) for leaf in nested.leaves(value) if isinstance(leaf, torch.Tensor) and is_wanted(leaf)}
    return nested.map_leaves(lambda leaf: function(leaf) if id(leaf) in wanted else leaf, value) if wanted else value
