"""The inputs of a device's latest steps, which are kept until the steps are known to have been sound."""

import contextlib
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from towerflow.dataflow import rows
from towerflow.device.inputs import Inputs, Stager
from towerflow.device.scalars import ScalarQueue
from towerflow.torch_utils import lazy, tensors
from towerflow.utils import nested

_MOST_BYTES = 512 << 20  # on a GPU, whose host may be many steps ahead of it
_MOST_FAULTS = 10  # among the steps that the chief has yet to hear of


def size_of(inputs: Any) -> int:
    """Return the number of bytes in the arrays and tensors that `inputs` holds."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in nested.leaves(inputs) if not getattr(leaf, "is_sparse", False))


def floating_tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors in `value` that could hold a NaN, but for sharded and nested ones."""
    found = (leaf for leaf in nested.leaves(value) if torch.is_tensor(leaf) and not isinstance(leaf, lazy.Lazy))
    return [leaf for leaf in found if (leaf.is_floating_point() or leaf.is_complex()) and not leaf.is_nested]


def is_all_finite(value: Any) -> bool:
    """Return whether no tensor in `value` has an infinity or a NaN."""
    with contextlib.suppress(RuntimeError):  # under vmap, a tensor has no value to look at
        return all(map(tensors.is_finite, floating_tensors(value)))
    return True


def as_saved(inputs: Any) -> Any:
    """Return `inputs` with paths and NumPy's values as plain ones, which `torch.load` takes without running code."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, (np.ndarray, np.generic)):
            return leaf.tolist()
        return str(leaf) if isinstance(leaf, PurePath) else leaf

    return nested.map_leaves(plain, rows.unmarked(inputs))


class RecentInputs:
    """By request and tower, what the towers were given. A CPU keeps the last two, and a GPU those still in doubt."""

    def __init__(self, stager: Stager, scalars: ScalarQueue, on_cpu: bool) -> None:
        self._stager, self._scalars, self._on_cpu = stager, scalars, on_cpu
        self._kept: dict[int, dict[int, Any]] = {}
        self._sizes: dict[int, int] = {}

    def keep(self, number: int, datapoints: dict[int, Any], inputs: dict[int, Inputs]) -> None:
        """Keep a request's inputs. On a CPU, `forward` may write to `inputs`, so the `datapoints` are kept instead."""
        if self._on_cpu:
            self._kept = {number - 1: self._kept.get(number - 1, {}), number: datapoints}
            return
        oldest_unread = self._scalars.poll()
        faulty = sorted({fault.number for fault in self._scalars.faults})[:_MOST_FAULTS]
        # Another device's fault shows here a step later.
        suspects = [faulty[0], faulty[0] - 1, *faulty[1:]] if faulty else []
        self._kept[number] = {tower: own.by_name() for tower, own in inputs.items()}
        self._sizes[number] = size_of(self._kept[number])
        unknown = range(number, (number if oldest_unread is None else oldest_unread) - 2, -1)
        wanted, room = {}, _MOST_BYTES
        for each in filter(self._kept.__contains__, dict.fromkeys([*suspects, *unknown])):
            if (room := room - self._sizes[each]) >= 0:
                wanted[each] = self._sizes[each]
        self._kept, self._sizes = {each: self._kept[each] for each in wanted}, wanted

    def sizes(self, number: int) -> dict[int, int]:
        """Return the bytes of each tower's inputs to a request, for those that are still here."""
        return {tower: size_of(own) for tower, own in self._kept.get(number, {}).items()}

    def take(self, number: int, towers: Collection[int]) -> dict[int, dict[str, Any]]:
        """Return the inputs of these towers, each under the name of its parameter in `forward`."""
        kept = {tower: own for tower, own in self._kept.get(number, {}).items() if tower in towers}
        return as_saved({t: self._stager.to_host(own).by_name() if self._on_cpu else own for t, own in kept.items()})

    def clear(self) -> None:
        """Let go of all inputs."""
        self._kept, self._sizes = {}, {}
