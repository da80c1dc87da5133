"""How tensors move between devices. This base class serves one device, where nothing has to."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from towerflow.comm.accumulation import GradientSums
from towerflow.comm.control_channel import ControlChannel
from towerflow.device.runner import TowerRunner
from towerflow.placement import Placement
from towerflow.torch_utils import tensors

Gradient = torch.Tensor | None


class Transport:
    """Every device makes the same calls in the same order. Parameters are named by their numbers."""

    description = "no transport"

    def __init__(
        self, link: ControlChannel, placement: Placement, replica: TowerRunner, owners: list[int] | None
    ) -> None:
        """Without `owners`, every device updates its own copy of every parameter."""
        self.link = link
        self.placement = placement
        self.replica = replica
        self.parameters = replica.parameters
        self.owners = owners
        self.is_owner = owners is None or link.rank == 0 or link.rank in owners
        # Those with no block of memory to share, such as sparse ones. They and their gradients travel in messages.
        self.irregular = {number for number, p in enumerate(self.parameters) if not tensors.is_strided(p)}

    def owns(self, number: int) -> bool:
        return self.owners is None or self.owners[number] == self.link.rank

    def mark(self, number: int, gradient: Gradient) -> Any:
        """What other devices are told of a gradient: None, True if it travels in a block, or else the tensor itself."""
        is_whole = gradient is None or gradient.layout is not torch.strided or number in self.irregular
        return gradient if is_whole else True

    def _share_irregular(self, numbers: Iterable[int], source: int | None = None) -> None:
        """From `source`, or else from their owners."""
        for number in sorted(self.irregular.intersection(numbers)):
            sender = self.owners[number] if source is None and self.owners else source or 0
            value = self.link.broadcast(self.parameters[number].detach() if self.link.rank == sender else None, sender)
            if self.link.rank != sender:
                tensors.write(self.parameters[number], value)

    def _take_chiefs_strides(self) -> None:
        own = [None if n in self.irregular else parameter.stride() for n, parameter in enumerate(self.parameters)]
        for parameter, ours, theirs in zip(self.parameters, own, self.link.broadcast(own), strict=True):
            if ours != theirs:
                parameter.data = tensors.restrided(parameter, theirs)

    def _new_sums(self, numbers: list[int], towers: Sequence[int]) -> GradientSums:
        return GradientSums(self.parameters, numbers if len(towers) > 1 and self.replica.device_type == "cuda" else ())

    def sum_gradients(self, numbers: list[int], towers: Sequence[int], backward: Callable[[int], None]) -> bool:
        """Run `backward` for this device's `towers`, and leave the sum over all devices in the owners' `.grad`.

        Returns whether any of the gradients is sparse.
        """
        sums = self._new_sums(numbers, towers)
        for tower in towers:
            sums.set_aside()
            backward(tower)
        sums.put_back(numbers)
        return self.replica.has_sparse_gradients()

    def merge(self, vector: torch.Tensor) -> torch.Tensor:
        """Join vectors in which each owner has filled in its own entries and left the rest zero."""
        return vector

    def sum_everywhere(self, values: list[torch.Tensor]) -> None:
        """Replace each tensor with its sum over all devices."""

    def share_messages(self, own: list[torch.Tensor]) -> list[torch.Tensor]:
        """Every device's tensors, of any shapes, in the devices' order."""
        return own

    def follow_chief(self, numbers: list[int]) -> None:
        """Before a step, where devices share their weights: pass on what a callback has written to these."""

    def share_updates(self, numbers: list[int]) -> None:
        """Give every device the owners' new weights."""

    def share_weights(self) -> None:
        """Give every device the chief's weights, in the chief's memory format."""

    def reclaim_weights(self) -> None:
        """Called after a user's update code, which may have given a parameter new memory."""

    def share_buffers(self, source: int) -> None:
        """Give every device the buffers of device `source`."""

    def drifted(self) -> list[int]:
        """The parameters that are no longer the same on every device."""
        return []

    def set_idle(self, idle: bool) -> None:
        """The chief is idle while it runs callbacks."""

    def queued_work(self) -> object:
        """For another thread: a token for the last collective, if the GPU has yet to get past it, or None."""

    def leave(self) -> None:
        """End the connection together with the other devices, after a run that has not failed."""

    def abort(self) -> None:
        """Called from another thread after a failure, to free the chief from a wait."""

    def close(self) -> None:
        """Let go of everything, without waiting for another device."""


def size_of(values: Sequence[torch.Tensor]) -> int:
    parts = (
        part for value in values for part in (tensors.sparse_parts(value) if tensors.is_sparse(value) else [value])
    )
    return sum(part.nbytes for part in parts)
