"""Choosing a model's *units*: the modules whose weights are gathered together, for as long as the module runs."""

import collections
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from towerflow.forward_state.watch import weight_places
from towerflow.torch_utils import model_tensors, tensors
from towerflow.utils import checks

Wanted = type[nn.Module] | Sequence[type[nn.Module]] | Callable[[nn.Module], bool] | None
Units = dict[str | None, list[int]]  # parameters' numbers, by the unit's name; None is the whole model
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
UNSHARDED = "or use SyncMultiGPUTrainer"


def as_predicate(wanted: Wanted) -> Callable[[nn.Module], bool] | None:
    """Return the trainer's `units` argument as a function of a module, or raise a TypeError."""
    classes = tuple(wanted) if isinstance(wanted, (list, tuple, set, frozenset)) else (wanted,)
    if all(isinstance(each, type) and issubclass(each, nn.Module) for each in classes):
        return lambda module: isinstance(module, classes)  # type: ignore[arg-type]
    if wanted is None or (callable(wanted) and not isinstance(wanted, (type, nn.Module))):
        return wanted
    raise TypeError(f"units takes module classes, such as [Block], or a function of a module, not {wanted!r:.60}.")


def choose(model: nn.Module, wanted: Wanted) -> Units:
    """Return the units. A parameter belongs to the innermost one that contains all the modules that hold it."""
    root, is_wanted = next(model.modules()), as_predicate(wanted)
    if is_wanted is None:
        chosen = list(_repeated(root, _CONTAINERS)) or list(_repeated(root, nn.Module))
    else:
        chosen = [part for module in root.modules() if is_wanted(module) for part in _callable_parts(module)]
        if not chosen and wanted not in ((), []):
            kinds = checks.abridge(sorted({type(module).__name__ for module in root.modules()}))
            raise ValueError(f"units matches no module that has parameters. The model has {kinds}.")
    ids = set(map(id, chosen))
    names = {id(module): name for name, module in root.named_modules() if id(module) in ids}
    around: dict[int, list[str]] = {}

    def visit(module: nn.Module, outer: list[str]) -> None:
        outer = [*outer, names[id(module)]] if id(module) in names else outer
        for parameter in module.parameters(recurse=False):
            around[id(parameter)] = [name for name in around.get(id(parameter), outer) if name in outer]
        for child in module.children():
            visit(child, outer)

    visit(root, [])
    units: Units = {None: []}
    for number, parameter in enumerate(model.parameters()):
        units.setdefault([None, *around[id(parameter)]][-1], []).append(number)
    return units


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """A list of modules is never called itself, so its members take its place."""
    if type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from _callable_parts(child)
    elif any(True for _ in module.parameters()):
        yield module


def _repeated(parent: nn.Module, within: type | tuple[type, ...]) -> Iterator[nn.Module]:
    """Yield the outermost modules that have a sibling of their class, in a parent of the kind `within`."""
    counts = collections.Counter(map(type, parent.children()))
    for child in parent.children():
        if isinstance(parent, within) and counts[type(child)] > 1:
            yield from _callable_parts(child)
        else:
            yield from _repeated(child, within)


def check_model(model: nn.Module) -> None:
    """Raise a ValueError for parameters that cannot be cut into pieces and put together again."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ValueError(f"TorchScript modules cannot be sharded. Use the Python module, {UNSHARDED}.")
    if odd := [names[id(p)] for p in model.parameters() if not tensors.is_strided(p) or tensors.is_expanded(p)]:
        raise ValueError(f"Only dense parameters can be sharded, not {checks.abridge(odd)}. Make them so, {UNSHARDED}.")
    derived = {id(table.get(name)) for table, name, parameter in weight_places(model) if parameter is None}
    for group in model_tensors.overlapping(t for t in model_tensors.tensors_of(model) if id(t) not in derived):
        if id(group[0]) in names:
            raise ValueError(
                f"{names[id(group[0])]} shares its memory with another of the model's tensors, which sharding would "
                f"separate. Tie weights by giving both modules the same Parameter, take views in forward, {UNSHARDED}."
            )
