"""The process group that `torch.distributed` finds within a tower, and nowhere else."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from towerflow.ranks import private_c10d
from towerflow.ranks.calls import kind_of
from towerflow.ranks.lockstep import Parts, collective, here
from towerflow.torch_utils import tensors

_NAME = "towers"
_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": tensors.add,  # type: ignore[dict-item]
    "AVG": Tensor.add_,
    "PRODUCT": Tensor.mul_,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": Tensor.bitwise_and_,
    "BOR": Tensor.bitwise_or_,
    "BXOR": Tensor.bitwise_xor_,
}


def _refuse(name: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(
        f"torch.distributed's {name} is not supported among towers. Use a collective that all of them call, "
        "such as all_gather, all_reduce, all_to_all or broadcast."
    )


def _operation(options: Any) -> str:
    name = "SUM" if options is None else options.reduceOp.op.name
    return name if name in _OPERATIONS else _refuse(f"ReduceOp.{name}")


def _reduce(operation: str, parts: Parts, notes: Any) -> list[Tensor]:
    """Reduce each of the towers' tensors, in tower order."""
    totals = [functools.reduce(_OPERATIONS[operation], column) for column in zip(*parts, strict=True)]
    if operation == "AVG":
        return [
            total.div_(len(parts), rounding_mode=None if total.is_floating_point() else "trunc") for total in totals
        ]
    return totals


def _as_they_are(parts: Parts, notes: Any) -> Parts:
    return parts


def _deliver(name: str, outputs: Sequence[Tensor], values: Sequence[Tensor]) -> Any:
    """Write the results, and return a work that is done. As with a real back end, autograd does not see the write."""
    if len(outputs) != len(values):
        raise ValueError(f"{name} needs {len(values)} output tensors, one for each rank, but has {len(outputs)}.")
    for output, value in zip(outputs, values, strict=True):
        if (output.numel(), output.dtype) != (value.numel(), value.dtype):
            raise ValueError(f"{name} has {kind_of(value)} to put into an output of {kind_of(output)}.")
        if output.is_sparse:
            output.detach().copy_(value)
        else:
            tensors.write(output.data, value.view(output.shape))
    return private_c10d.finished_work(list(outputs))


class TowerGroup(dist.ProcessGroup):
    """Its rank and size are those of the calling thread's tower. The methods are those that torch calls on a group."""

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg, arg-type]

    def rank(self) -> int:
        """Return the tower's place among those that run in this step."""
        return here.rank

    def size(self) -> int:
        """Return the number of towers that run in this step."""
        return here.world.size if here.world else 1

    def getBackendName(self) -> str:
        """Return what `get_backend` does."""
        return _NAME

    def getGroupName(self) -> str:
        """Return the name by which the functional collectives find the group."""
        return _NAME

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        """Wait for all towers."""
        collective("barrier", (), [], _as_they_are)
        return _deliver("barrier", [], [])

    def broadcast(self, values: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        """Give every tower the root's values."""
        root, arguments = self._root(opts), (*map(kind_of, values), f"src={opts.rootRank}")
        parts = collective("broadcast", arguments, values if here.rank == root else [], _as_they_are)
        return _deliver("broadcast", values, parts[root])

    def _root(self, opts: Any) -> int:
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"There is no rank {opts.rootRank}, as {self.size()} tower(s) run in this step.")
        return opts.rootRank

    def _reduced(self, name: str, values: Sequence[Tensor], opts: Any, *more: str) -> list[Tensor]:
        operation = _operation(opts)
        arguments = (*map(kind_of, values), operation, *more)
        return collective(name, arguments, values, functools.partial(_reduce, operation))

    def allreduce(self, values: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        """Replace the values with their reduction over all towers."""
        return _deliver("all_reduce", values, self._reduced("all_reduce", values, opts))

    def reduce(self, values: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        """Replace the root's values with their reduction over all towers."""
        totals = self._reduced("reduce", values, opts, f"dst={self._root(opts)}")
        return _deliver("reduce", *((values, totals) if here.rank == opts.rootRank else ([], [])))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        """Give each tower the reduction of the inputs that are meant for it."""
        return _deliver("reduce_scatter", outputs, [self._reduced("reduce_scatter", inputs[0], opts)[here.rank]])

    def reduce_scatter_tensor_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        """Give each tower its equal part of each input's reduction."""
        totals = self._reduced("reduce_scatter_tensor", inputs, opts)
        return _deliver("reduce_scatter_tensor", outputs, [total.view(self.size(), -1)[here.rank] for total in totals])

    def _reduce_scatter_base(self, output: Tensor, value: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_tensor_coalesced([output], [value], opts)

    def allgather(self, outputs: list[list[Tensor]], values: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        """Give every tower all towers' values. They may differ in shape only if the outputs do too."""
        arguments = tuple(dict.fromkeys(map(kind_of, outputs[0])))
        parts = collective("all_gather", arguments, values, _as_they_are)
        return _deliver("all_gather", outputs[0], [part[0] for part in parts])

    def allgather_into_tensor_coalesced(self, outputs: list[Tensor], values: list[Tensor], opts: Any = None) -> Any:
        """Give every tower all towers' values, joined in one tensor for each."""

        def join(parts: Parts, notes: Any) -> list[Tensor]:
            return [torch.stack(column) for column in zip(*parts, strict=True)]

        name = "all_gather_into_tensor"
        return _deliver(name, outputs, collective(name, tuple(map(kind_of, values)), values, join))

    def _allgather_base(self, output: Tensor, value: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.allgather_into_tensor_coalesced([output], [value])

    def gather(self, outputs: list[list[Tensor]], values: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        """Give the root all towers' values."""
        parts = collective("gather", (kind_of(values[0]), f"dst={self._root(opts)}"), values, _as_they_are)
        return _deliver("gather", *((outputs[0], [p[0] for p in parts]) if here.rank == opts.rootRank else ([], [])))

    def scatter(self, outputs: list[Tensor], values: list[list[Tensor]], opts: Any) -> Any:  # type: ignore[override]
        """Give each tower one of the root's values."""
        root, arguments = self._root(opts), (kind_of(outputs[0]), f"src={opts.rootRank}")
        parts = collective("scatter", arguments, values[0] if here.rank == root else [], _as_they_are)
        return _deliver("scatter", outputs, [parts[root][here.rank]])

    def alltoall(self, outputs: list[Tensor], values: Sequence[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        """Give each tower the value that every tower has meant for it."""
        parts = collective("all_to_all", (f"{len(values)} tensors",), values, _as_they_are)
        return _deliver("all_to_all", outputs, [part[here.rank] for part in parts])

    def alltoall_base(  # type: ignore[override]
        self, output: Tensor, value: Tensor, output_sizes: list[int], sizes: list[int], opts: Any = None
    ) -> Any:
        """Do as `alltoall` does, with runs of rows for the values."""
        outputs = output.data.split(output_sizes or [len(output) // self.size()] * self.size())
        self.alltoall(list(outputs), value.split(sizes or [len(value) // self.size()] * self.size()))
        return private_c10d.finished_work([output])

    def _get_backend(self, device: torch.device) -> NoReturn:
        _refuse(sys._getframe(1).f_code.co_name)  # such as batch_isend_irecv

    # torch has renamed these between releases.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced  # type: ignore[assignment]
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced  # type: ignore[assignment]
    all_to_all_single, allreduce_coalesced = alltoall_base, allreduce  # type: ignore[assignment]


for _method, _name in {
    **dict.fromkeys(("recv", "recv_anysource"), "recv"),
    **{name: name for name in ("send", "new_group", "gather_single")},
    "allgather_coalesced": "all_gather_coalesced",
    "_start_coalescing": "coalescing manager",
}.items():
    setattr(TowerGroup, _method, staticmethod(functools.partial(_refuse, _name)))

# There is only ever one, as code that is first imported in a tower keeps it as a default argument.
_group = functools.cache(TowerGroup)


def _find() -> TowerGroup | None:
    if here.world is None:
        return None
    private_c10d.list_ranks(group := _group())
    return group


@contextlib.contextmanager
def visible_in_towers() -> Iterator[None]:
    """Make the group the default one, in the threads of towers only. Data and callbacks go on seeing none."""
    with private_c10d.default_group_from(_find, _group(), _NAME), private_c10d.ranks_unknown_to_compiler():
        yield
