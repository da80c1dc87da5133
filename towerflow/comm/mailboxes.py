"""The communicator for asynchronous training. Only the chief updates, so workers need nothing from each other."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from towerflow.comm.base import Communicator
from towerflow.comm.shared_memory import NoSharedMemory, allocate
from towerflow.torch_utils import private_torch, tensors
from towerflow.utils import linux, logger

Tensors = dict[int, torch.Tensor]  # by parameter number
Posted = dict[int, torch.Tensor | None]  # None for a tensor that is in the mailbox
_HOST = torch.device("cpu")


class Mailboxes(Communicator):
    """Each worker has a shared tensor for each parameter, which takes the weight to it and the gradient back.

    What has no place there, such as a sparse gradient, travels in the message.
    """

    description = "a mailbox for each worker"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        numbers = [
            n for n, parameter in enumerate(self.parameters) if parameter.requires_grad and n not in self.irregular
        ]
        keys = [(rank, number) for rank in range(1, self.control.size) for number in numbers]
        try:
            self._slots = dict(zip(keys, allocate(self.control, [self.parameters[n] for _, n in keys]), strict=True))
        except NoSharedMemory as error:
            self._slots = {}
            if self.rank == 0:
                logger.warning("%s. Using messages instead, which is slower.", error)

    def post(self, worker: int, values: Tensors) -> Posted:
        """Put tensors into a worker's mailbox, and return the message with which the other side collects them."""
        boxed = [n for n, tensor in values.items() if (worker, n) in self._slots and tensor.layout is torch.strided]
        _send([self._slots[worker, number] for number in boxed], [values[number] for number in boxed])
        self.control.meter.count_sent(_size_of(values.values()))
        return {**values, **dict.fromkeys(boxed)}

    def collect(self, worker: int, posted: Posted) -> Tensors:
        """Return the tensors that were posted. On CPUs they are the mailbox itself, and hold until the next `post`."""
        device = self.device
        arrived = iter(_receive([self._slots[worker, n] for n, tensor in posted.items() if tensor is None], device))
        return {number: next(arrived) if tensor is None else tensor.to(device) for number, tensor in posted.items()}

    def broadcast_parameters(self, private: Collection[int] = ()) -> None:
        self._take_chiefs_strides()
        for (worker, number), slot in self._slots.items():  # the first step may have changed the memory format
            self._slots[worker, number] = slot.as_strided(slot.shape, tensors.dense_strides(self.parameters[number]))
        weights = [parameter.detach() for parameter in self.parameters]
        if self.rank == 0:
            self.control.meter.count_sent(_size_of(weights) * (self.control.size - 1))
        weights = self.control.broadcast(weights)
        for parameter, value in zip(self.parameters, weights, strict=True) if self.rank else ():
            tensors.write(parameter, value)

    def close(self) -> None:
        self._slots = {}


def _size_of(values: Iterable[torch.Tensor]) -> int:
    parts = (tensors.sparse_parts(value) if tensors.is_sparse(value) else [value] for value in values)
    return sum(part.nbytes for each in parts for part in each)


def _send(slots: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """A GPU's values are gathered into one block, which comes down to pinned memory in one copy."""
    if values and values[0].is_cuda:
        block = _block_for(slots, values[0].device)
        private_torch.copy_each(_views_in(block, slots), values)
        values = _views_in(_block_for(slots, _HOST).copy_(block), slots)
    private_torch.copy_each(slots, values)


def _receive(slots: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The reverse of `_send`. The host does not wait for the upload."""
    if not slots or device.type != "cuda":
        return [slot.to(device) for slot in slots]
    block = _block_for(slots, _HOST)
    private_torch.copy_each(_views_in(block, slots), slots)
    return _views_in(block.to(device, non_blocking=True), slots)


def _block_for(likes: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    size = sum(linux.aligned(like.nbytes) for like in likes)
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=device == _HOST)


def _views_in(block: torch.Tensor, likes: list[torch.Tensor]) -> list[torch.Tensor]:
    pieces = zip(likes, block.split([linux.aligned(like.nbytes) for like in likes]), strict=True)
    return [piece.view(like.dtype).as_strided(like.shape, like.stride()) for like, piece in pieces]
