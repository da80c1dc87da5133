"""One device's pieces of the sharded tensors, and the lazy tensors that stand for the wholes.

A tensor is flattened, padded to a multiple of the number of devices, and cut into one piece for each.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from towerflow.torch_utils.lazy import Lazy, Source


class Key(NamedTuple):
    """Names a sharded tensor on every device."""

    kind: str  # "weight", "gradient", "state" or "copy"
    number: int  # of the parameter, or of the copy
    detail: Any = None  # for state, the optimizer's index and the name


class Access:
    """How a device reaches whole tensors at the moment. This base class serves while it cannot."""

    def __init__(self, reason: str = "") -> None:
        self._reason = reason

    def read(self, source: "Sharded") -> torch.Tensor:
        """Return the whole tensor."""
        raise RuntimeError(self._reason)

    def write(self, source: "Sharded", whole: torch.Tensor) -> None:
        """Replace the whole tensor."""
        raise RuntimeError(self._reason)

    def clone(self, source: "Sharded", dtype: torch.dtype) -> torch.Tensor:
        """Return a copy of the tensor, which may be sharded too."""
        return self.read(source).to(source.device, dtype)

    def is_finite(self, source: "Sharded") -> bool:
        """Return whether the tensor holds no infinity and no NaN."""
        return Source.is_finite(source)

    def do_in_place(self, function: Any, args: Sequence[Any]) -> bool:
        """Have each device apply `function` to its pieces of `args`, if possible. Return whether they did."""
        return False

    def leaves(self, source: "Sharded") -> list[torch.Tensor]:
        """Return what has stood for the tensor in the running tower's graph."""
        return []


class Sharded(Source):
    """The values of a tensor of which each device has a piece. After the run, they may be `kept` here whole."""

    no_memory = "This tensor is sharded, so no process has it in memory. Use it inside `with trainer.whole_model():`."

    def __init__(self, shards: "Shards", key: Key, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype, shards.device)
        self.shards, self.key = shards, key
        self.kept: torch.Tensor | None = None

    @property
    def version(self) -> int | None:
        return self.shards.versions[self.key] if self.key.kind == "weight" else None

    def read(self) -> torch.Tensor:
        if self.kept is None:
            return self.shards.access.read(self)
        return self.kept.detach().clone(memory_format=torch.contiguous_format)

    def write(self, whole: torch.Tensor) -> None:
        self.shards.access.write(self, whole) if self.kept is None else self.kept.detach().copy_(whole)

    def clone(self, dtype: torch.dtype) -> torch.Tensor:
        return self.shards.access.clone(self, dtype) if self.kept is None else super().clone(dtype)

    def is_finite(self) -> bool:
        return self.shards.access.is_finite(self) if self.kept is None else super().is_finite()

    def do_in_place(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return not kwargs and self.shards.access.do_in_place(function, args)

    def leaves(self) -> list[torch.Tensor]:
        return self.shards.access.leaves(self)


def source_of(value: Any) -> Sharded | None:
    """Return the source of `value` if it is the whole of a tensor that is sharded, or else None."""
    is_sharded = isinstance(value, Lazy) and isinstance(value.source, Sharded) and value.source.kept is None
    return value.source if is_sharded and value.is_whole else None


class Shards:
    """The pieces that device `rank` of `size` holds. `weights` are the parameters', by number."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.weights: list[torch.nn.Parameter] = []
        self.states: list[dict[Any, Any]] = []  # each optimizer's, by the piece of the weight
        self.versions: collections.Counter[Key] = collections.Counter()  # which grow when a weight may have changed
        self.before_change: Callable[[], None] = lambda: None
        self.access = Access(
            "optimizer() reads the parameters' values, which a sharded model does not have yet. "
            "Use an optimizer that makes its state in its first step, or SyncMultiGPUTrainer."
        )
        self._copies: dict[Key, torch.Tensor] = {}

    def length(self, shape: Sequence[int]) -> int:
        """Return the length of each piece of a tensor of this shape."""
        return max(-(-math.prod(shape) // self.size), 1)

    def padded(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a tensor's pieces as the rows of a matrix, which is a view if no padding is needed."""
        flat, missing = whole.detach().reshape(-1), self.size * self.length(whole.shape) - whole.numel()
        return (torch.cat([flat, flat.new_zeros(missing)]) if missing else flat).view(self.size, -1)

    def piece(self, key: Key) -> torch.Tensor:
        """Return this device's piece of a tensor, padding included."""
        if key.kind == "copy":
            return self._copies[key]
        weight: Any = self.weights[key.number]
        if key.kind == "state":
            return self.states[key.detail[0]][weight][key.detail[1]]
        return weight.grad if key.kind == "gradient" else weight.detach()

    def values(self, key: Key, shape: Sequence[int]) -> torch.Tensor:
        """Return that piece without its padding."""
        piece = self.piece(key)
        return piece[: max(math.prod(shape) - self.rank * len(piece), 0)]

    def put(self, key: Key, piece: torch.Tensor) -> None:
        """Replace this device's piece."""
        self.before_change()
        self.piece(key).copy_(piece)
        self.versions[key] += 1

    # What the chief asks every device for.

    def read(self, key: Key, shape: Sequence[int]) -> torch.Tensor:
        """Return `values`, on the host."""
        return self.values(key, shape).cpu()

    def is_finite(self, key: Key, shape: Sequence[int]) -> bool:
        """Return whether `values` are all finite."""
        return bool(self.values(key, shape).isfinite().all())

    def copy(self, key: Key, new: Key, dtype: torch.dtype) -> None:
        """Keep a copy of a piece as `new`."""
        self._copies[new] = self.piece(key).to(dtype, copy=True)

    def free(self, copies: Sequence[Key]) -> None:
        """Let go of these copies."""
        for key in copies:
            del self._copies[key]

    def combine(self, method: str, targets: Sequence[Key], others: Sequence[Key], *more: Any) -> None:
        """Call the in-place `method` of each target's piece with that of the other."""
        self.before_change()
        for target, other in zip(targets, others, strict=True):
            piece = self.piece(target)
            getattr(piece, method)(self.piece(other).to(piece.dtype), *more)
        self.versions.update(targets)

    def close(self, reason: str) -> None:
        """Free the pieces. `reason` is the error for whoever still asks for one."""
        self.weights, self.states, self._copies, self.access = [], [], {}, Access(reason)
