"""Adding up the gradients of the towers that share a GPU, in a few kernels instead of one for each parameter."""

from collections.abc import Iterable, Sequence

import torch

from towerflow.torch_utils import private_torch, tensors

# A gradient that is set aside needs its memory twice, so only the smallest are.
_MOST_BYTES = 128 << 20


class GradientSums:
    """Holds the earlier towers' sum outside `.grad`, so that autograd finds nothing there to add to."""

    def __init__(self, parameters: Sequence[torch.Tensor], numbers: Iterable[int]) -> None:
        self._parameters = parameters
        self._sums: dict[int, torch.Tensor] = {}
        self._small, room = [], _MOST_BYTES
        dense = (number for number in numbers if tensors.is_dense(parameters[number]))
        for number in sorted(dense, key=lambda number: parameters[number].nbytes):
            if (room := room - parameters[number].nbytes) >= 0:
                self._small.append(number)

    def set_aside(self) -> None:
        """Move the sum so far out of `.grad`, before a tower's backward."""
        self.put_back(self._small)
        for number in self._small:
            parameter = self._parameters[number]
            if parameter.grad is not None and parameter.grad.layout is torch.strided:
                self._sums[number], parameter.grad = parameter.grad, None

    def put_back(self, numbers: Iterable[int]) -> None:
        """Leave the sum over all towers so far in these parameters' `.grad`."""
        sums, newest = [], []
        for number in self._sums.keys() & numbers if self._sums else ():
            parameter, earlier = self._parameters[number], self._sums.pop(number)
            if parameter.grad is not None:
                sums.append(earlier)
                newest.append(parameter.grad)
            parameter.grad = earlier
        private_torch.add_each(sums, newest)
