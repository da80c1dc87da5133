"""The collectives that move tensors between devices. This base class serves one device, where nothing has to move."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from towerflow.comm.accumulation import GradientSums
from towerflow.comm.control_channel import ControlChannel
from towerflow.placement import Placement
from towerflow.torch_utils import tensors
from towerflow.torch_utils.buffers import Buffers

Gradient = torch.Tensor | None
TowerMessages = dict[int, tuple[Any, list[torch.Tensor]]]  # by tower: a small value, and tensors


class Communicator:
    """One device's end of the collectives. Every device must make the same calls in the same order.

    A parameter's *number* is its index in `parameters`. `owners` gives, for each, the rank that updates it.
    Without `owners`, every device updates its own copy of every parameter, as in DDP.
    """

    description = "no transport"
    matters_on_one_device = False
    has_bad_loss = False  # in this step. `finish_reduce` sets it on all devices if one has set it.

    def __init__(
        self, control: ControlChannel, placement: Placement, parameters: list[Any], owners: list[int] | None = None
    ) -> None:
        self.control, self.placement, self.parameters, self.owners = control, placement, parameters, owners
        self.rank, self.device = control.rank, placement.devices[control.rank]
        self.is_owner = owners is None or self.rank == 0 or self.rank in owners
        # Those with no block of memory to share, such as sparse ones. They and their gradients travel in messages.
        self.irregular = {number for number, p in enumerate(parameters) if not tensors.is_strided(p)}

    def owns(self, number: int) -> bool:
        """Return whether this device updates that parameter."""
        return self.owners is None or self.owners[number] == self.rank

    def start_reduce(self, numbers: list[int], towers: Sequence[int]) -> None:
        """Begin to sum these parameters' gradients over all towers, of which this device will run `towers`."""
        self._reducing = numbers
        self._sums = GradientSums(self.parameters, numbers) if len(towers) > 1 and self.device.type == "cuda" else None

    def before_tower(self, tower: int) -> None:
        """Get ready for a tower's backward."""
        if self._sums:
            self._sums.set_aside()

    def takers(self, tower: int) -> dict[int, Callable[[], None]]:
        """Return, by a parameter's id, what may be called in a tower's backward as soon as `.grad` is complete."""
        return {}

    def after_tower(self, tower: int) -> None:
        """Take in the gradients that a tower's backward has left in `.grad`."""

    def finish_reduce(self) -> bool:
        """Leave each sum in `.grad`, on its owner or else on every device. Return whether any of them is sparse."""
        self._complete(self._reducing)
        return has_sparse_gradients(self.parameters)

    def all_reduce(self, values: list[torch.Tensor]) -> None:
        """Replace each tensor's values with their sum over all devices."""

    def all_gather(self, own: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return every device's tensors, which may have any shapes, in one list in rank order."""
        return own

    def exchange(self, own: TowerMessages) -> list[TowerMessages | None]:
        """Return every device's messages for a collective among towers, or None for a device whose towers make none."""
        if self.control.size > 1:
            self.control.meter.count_sent(
                sum(tensors.stored_values(t).nbytes for _, each in own.values() for t in each)
            )
        return self.control.gather_in_tower(own)

    def merge_owned(self, vector: torch.Tensor) -> torch.Tensor:
        """Return the whole of a vector in which each owner has filled in its own entries and left the rest zero."""
        return vector

    def copy_chiefs_writes(self, numbers: list[int]) -> None:
        """Before a step, copy the chief's edits of any of these parameters that are kept outside shared memory."""

    def broadcast_updates(self, numbers: list[int]) -> None:
        """Give every device the owners' new values of these parameters."""

    def broadcast_parameters(self, private: Collection[int] = ()) -> None:
        """Give every device the chief's parameters, in its memory format. Devices share no memory of the `private`."""

    def broadcast_buffers(self, buffers: Buffers, source: int) -> None:
        """Give every device the buffers of device `source`."""

    def reclaim_parameters(self) -> None:
        """Put back into shared memory any parameter that a user's update code has given new memory."""

    def drifted(self) -> list[int]:
        """Return the parameters that are no longer the same on every device."""
        return []

    def queued_work(self) -> object:
        """Return a token for the last collective if the GPU has yet to get past it, or None. Any thread may ask."""

    def leave(self) -> None:
        """End the connection together with the other devices, after a run that has not failed."""

    def abort(self) -> None:
        """Free the chief from a wait after a failure. Another thread calls it."""

    def close(self) -> None:
        """Let go of everything, without waiting for another device."""

    def _complete(self, numbers: list[int]) -> None:
        """Leave the sum over this device's towers in these parameters' `.grad`."""
        if self._sums:
            self._sums.put_back(numbers)

    def _announce(self, number: int, gradient: Gradient) -> Any:
        """Other devices hear None for no gradient, True for one that travels in a block, or else the tensor itself."""
        is_whole = gradient is None or gradient.layout is not torch.strided or number in self.irregular
        return gradient if is_whole else True

    def _broadcast_irregular(self, numbers: Iterable[int], source: int | None = None) -> None:
        """They come from `source`, or else from their owners."""
        for number in sorted(self.irregular.intersection(numbers)):
            sender = self.owners[number] if source is None and self.owners else source or 0
            value = self.control.broadcast(self.parameters[number].detach() if self.rank == sender else None, sender)
            if self.rank != sender:
                tensors.write(self.parameters[number], value)

    def _take_chiefs_strides(self) -> None:
        own = [None if n in self.irregular else parameter.stride() for n, parameter in enumerate(self.parameters)]
        for parameter, ours, theirs in zip(self.parameters, own, self.control.broadcast(own), strict=True):
            if ours != theirs:
                parameter.data = tensors.restrided(parameter, theirs)


class CommPlan(NamedTuple):
    """How the devices of a run are connected: the kind of communicator, and each parameter's owner."""

    kind: type[Communicator]
    owners: list[int] | None = None


def has_sparse_gradients(parameters: Iterable[torch.Tensor]) -> bool:
    """Return whether any of the parameters has a sparse `.grad`."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.layout is not torch.strided:
            return True
    return False
