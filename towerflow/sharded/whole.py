"""The chief's use of whole tensors, between the calls that the devices share."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from towerflow.cluster.pool import WorkerPool
from towerflow.sharded.shards import Access, Key, Sharded, Shards, source_of
from towerflow.torch_utils import lazy
from towerflow.utils import notices

aten = torch.ops.aten
_PIECEWISE = {aten.copy_.default: "copy_", aten.lerp_.Scalar: "lerp_", aten._foreach_lerp_.Scalar: "lerp_"}


class ChiefAccess(Access):
    """Asks every device for its piece. `parameters` are the chief's."""

    def __init__(self, pool: WorkerPool, shards: Shards, parameters: list[Any]) -> None:
        self._pool, self._shards, self._parameters = pool, shards, parameters
        self.sources: list[Sharded] = [parameter.source for parameter in parameters]
        self.copies: weakref.WeakSet[Sharded] = weakref.WeakSet()
        self._thread, self._numbers = threading.current_thread(), itertools.count()
        self._unused: list[Key] = []
        self._is_whole = False

    def _ask(self, method: Any, *arguments: Any, each: Any = None) -> list[Any]:
        if threading.current_thread() is not self._thread or self._pool.supervisor.is_at_work:
            raise RuntimeError(
                "Sharded weights can be used in forward, in before_update, and in callbacks' own thread. "
                "For another thread, use trainer.get_predictor or trainer.state_dict()."
            )
        return self._pool.ask(method, *arguments, each=each)

    def read(self, source: Sharded) -> torch.Tensor:
        return torch.cat(self._ask(self._shards.read, source.key, source.shape)).view(source.shape)

    def write(self, source: Sharded, whole: torch.Tensor) -> None:
        self._ask(self._shards.put, source.key, each=list(self._shards.padded(whole).cpu()))

    def clone(self, source: Sharded, dtype: torch.dtype) -> torch.Tensor:
        copy = Sharded(self._shards, Key("copy", next(self._numbers)), source.shape, dtype)
        self._ask(self._shards.copy, source.key, copy.key, dtype)
        self.copies.add(copy)
        weakref.finalize(copy, self._unused.append, copy.key)
        return lazy.Lazy(copy)

    def free_unused(self) -> None:
        """Free the devices' pieces of the copies that nothing refers to any more."""
        if self._unused:
            self._ask(self._shards.free, [self._unused.pop() for _ in range(len(self._unused))])

    def is_finite(self, source: Sharded) -> bool:
        return all(self._ask(self._shards.is_finite, source.key, source.shape))

    def do_in_place(self, function: Any, args: Sequence[Any]) -> bool:
        if function not in _PIECEWISE:
            return False
        sides = [[source_of(tensor) for tensor in (each if isinstance(each, list) else [each])] for each in args[:2]]
        for pair in zip(*sides, strict=True):
            if not all(one and one.shards is self._shards and one.shape == pair[0].shape for one in pair):
                return False
        keys = [[source.key for source in side if source] for side in sides]
        self._ask(self._shards.combine, _PIECEWISE[function], *keys, *args[2:])
        return True

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[None]:
        """Within the block, the chief's parameters are ordinary ones. Changes to them go back to the devices."""
        if self._is_whole:
            yield
            return
        try:
            self._is_whole = True
            for parameter, source in zip(self._parameters, self.sources, strict=True):
                lazy.become(parameter, parameter.fetch().to(parameter.device))
                source.kept = parameter  # for the views that were taken earlier
            yield
        finally:
            self.shard_again()

    def shard_again(self) -> None:
        """End `whole_model`. If the devices are needed within it, the rest of the block has lazy tensors."""
        was_whole, self._is_whole = self._is_whole, False
        for parameter, source in zip(self._parameters, self.sources, strict=True) if was_whole else ():
            if not isinstance(parameter, lazy.Lazy):
                parameter.grad = source.kept = None
                whole = lazy.become(parameter, lazy.Lazy(source))
                if (whole.shape, whole.dtype) != (source.shape, source.dtype):
                    self._pool.supervisor.fail("A callback has changed the shape or the type of a sharded parameter.")
                if self._pool.supervisor.failure is None:
                    self.write(source, whole)
                memory = weakref.ref(whole.untyped_storage())
                del whole
                if memory() is not None:
                    notices.warn_once("Tensors that were taken inside whole_model() no longer follow the weights.")
