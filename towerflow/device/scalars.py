"""The scalars of a device's towers, from when `forward` returns them until the chief has them."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import torch

from towerflow.device.messages import Fault, Scalars, StepRequest


class _Download:
    """A copy of some scalars that is on its way from the GPU. `forward` may return a tensor that later steps change."""

    def __init__(self, scalars: Mapping[str, Any], device: torch.device) -> None:
        by_kind: dict[Any, dict[str, torch.Tensor]] = {}
        for name, value in scalars.items():
            if isinstance(value, torch.Tensor):
                by_kind.setdefault((value.device, value.dtype), {})[name] = value.reshape(())
        self._stacks = [(list(alike), torch.stack(list(alike.values()))) for alike in by_kind.values()]
        self._numbers = {name: value if isinstance(value, float) else math.nan for name, value in scalars.items()}
        self._arrival = None
        if device.type == "cuda":
            self._stacks = [(names, stack.to("cpu", non_blocking=True)) for names, stack in self._stacks]
            self._arrival = torch.cuda.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        """Return whether `read` would return at once."""
        return self._arrival is not None and self._arrival.query()

    def read(self) -> dict[str, float]:
        """Wait for the GPU, and return the scalars as floats by name."""
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        for names, stack in self._stacks:
            self._numbers.update(zip(names, map(float, stack.tolist()), strict=True))
        return self._numbers


class ScalarQueue:
    """Holds the scalars, and notes the `faults` among them.

    On a CPU both are known at once. On a GPU, reading them would make the host wait, so they are kept until `read`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._come_late = device, device.type != "cpu"
        self._rows: list[Scalars] = []
        self.faults: list[Fault] = []
        self._downloads: collections.deque[tuple[Any, StepRequest, int, float, _Download]] = collections.deque()

    def add_outputs(self, request: StepRequest, tower: int, weight: float, scalars: dict[str, Any]) -> None:
        """Add the scalars that a tower's forward has returned, with its loss among them."""
        if request.logs_norm and request.norm_name in scalars:
            raise ValueError("forward returns 'grad_norm', which GradientNormTracker logs too. Rename that output.")
        self._add(self._take_outputs, request, tower, weight, scalars)

    def add_norm(self, request: StepRequest, tower: int, weight: float, norm: Any) -> None:
        """Add the gradient's norm to a tower's scalars."""
        self._add(self._take_norm, request, tower, weight, {request.norm_name: self._as_scalar(norm)})

    def add_verdict(self, request: StepRequest, was_skipped: Any) -> None:
        """Note whether the update was skipped, which may be a tensor on the GPU."""
        self._add(self._take_verdict, request, 0, 0, {"skipped": self._as_scalar(was_skipped)})

    def _as_scalar(self, value: Any) -> Any:
        return value if self._come_late and torch.is_tensor(value) else float(value)

    def _add(self, take: Any, request: StepRequest, tower: int, weight: float, values: dict[str, Any]) -> None:
        if self._come_late:
            self._downloads.append((take, request, tower, weight, _Download(values, self._device)))
        else:
            take(request, tower, weight, values)

    def add_numbers(self, request: StepRequest, tower: int, weight: float, values: Mapping[str, float]) -> None:
        """Add more numbers to a tower's scalars."""
        self._rows.append((request.number, tower, weight, {name: float(value) for name, value in values.items()}))

    def _take_norm(self, request: StepRequest, tower: int, weight: float, values: dict[str, float]) -> None:
        if all(map(math.isfinite, values.values())):  # fp16 overflows now and then, which must not spoil the mean
            self.add_numbers(request, tower, weight, values)

    def _take_outputs(self, request: StepRequest, tower: int, weight: float, values: dict[str, float]) -> None:
        self._rows.append((request.number, tower, weight, values))
        if not math.isfinite(values[request.loss]):
            self.faults.append(Fault(request.number, request.step, tower, request.loss))

    def _take_verdict(self, request: StepRequest, tower: int, weight: float, values: dict[str, float]) -> None:
        if values["skipped"]:
            self.faults.append(Fault(request.number, request.step, None, request.loss))

    def poll(self, wait: bool = False) -> int | None:
        """Take in what has arrived from the GPU. Return the number of the oldest request that is still on its way."""
        while self._downloads and (wait or self._downloads[0][-1].has_arrived()):
            take, request, tower, weight, download = self._downloads.popleft()
            take(request, tower, weight, download.read())
        return self._downloads[0][1].number if self._downloads else None

    def take(self) -> tuple[list[Scalars], list[Fault]]:
        """Return the scalars and the faults that go with the answer to a step. On a GPU there are none."""
        return ([], []) if self._come_late else self.read()

    def read(self) -> tuple[list[Scalars], list[Fault]]:
        """Wait for the GPU, and return all the scalars and faults that the chief does not have yet."""
        self.poll(wait=True)
        rows, faults, self._rows, self.faults = self._rows, self.faults, [], []
        return rows, faults
