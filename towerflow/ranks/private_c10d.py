"""The private parts of torch.distributed and of the compiler that towers need in order to act as ranks."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d

from towerflow.torch_utils import private_torch

Function = TypeVar("Function", bound=Callable[..., Any])
# The compiler takes their results for constants, so towers that share compiled code would share a rank.
_ASK_THE_GROUP = ("is_initialized", "get_rank", "get_world_size")
_TRACED_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")


@contextlib.contextmanager
def default_group_from(find: Callable[[], Any], group: Any, name: str) -> Iterator[None]:
    """Within the block, the default group is what `find` returns, which is `group` or else None for the usual one."""
    world: Any = c10d._world
    usual: Any = type(world)
    own = property(lambda self: find() or usual.default_pg.fget(self), usual.default_pg.fset)
    if is_new := group not in world.pg_map:
        native._register_process_group(name, group)  # type: ignore[arg-type]
    world.__class__ = type(usual.__name__, (usual,), {"default_pg": own})
    # It is not among `pg_names`, all of which torch ends together with the engine's own group.
    world.pg_map[group], world.pg_backend_config[group] = (name, None), name
    try:
        yield
    finally:
        world.__class__ = usual
        if is_new:
            native._unregister_process_group(name)  # type: ignore[arg-type]
            for table in (world.pg_map, world.pg_backend_config, world.pg_group_ranks):
                table.pop(group, None)


def list_ranks(group: Any) -> None:
    """Tell torch the ranks that `group` now has."""
    if len(c10d._world.pg_group_ranks.get(group, ())) != group.size():
        c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}


def finished_work(results: list[torch.Tensor]) -> Any:
    """Return the handle of a collective that is over."""
    future: Any = torch.futures.Future()
    future.set_result(results)
    return native._create_work_from_future(future)  # type: ignore[attr-defined]


@contextlib.contextmanager
def ranks_unknown_to_compiler() -> Iterator[None]:
    """Within the block, compiled code leaves its graph to ask for its rank and to run a collective."""
    if (frames := sys.modules.get("torch._dynamo.convert_frame")) is None:
        yield
        return
    if frames.input_codes.seen:  # what it has compiled may have the answers in it
        torch.compiler.reset()
    refused = sys.modules["torch._dynamo.trace_rules"]._disallowed_callable_ids
    added = [key for name in (*_ASK_THE_GROUP, *_TRACED_COLLECTIVES) if (key := id(getattr(dist, name))) not in refused]
    for key in added:
        refused.add(key)
    try:
        yield
    finally:
        for key in added:
            refused.remove(key)


def outside_compiler(function: Function) -> Function:
    """Keep the compiler out of a function and of all that it calls, without importing the compiler now."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_in_accumulation_hook() -> bool:
    """Return whether backward is at a parameter that has a user's hook for after its gradient is accumulated."""
    parameter = getattr(torch._C._current_autograd_node(), "variable", None)
    return isinstance(parameter, torch.Tensor) and bool(private_torch.gradient_hooks(parameter)[1])
