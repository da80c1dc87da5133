"""Where one device's time goes, and what it sends."""

import collections
import math
import time
from typing import Any

import torch

from towerflow.utils import linux

PHASES = ("data", "compute", "exchange", "waiting", "callbacks")
MOST_NORMS = 1000
_MOST_UNREAD_MARKS = 256


class Meter:
    """Times one device, which is always in one of `PHASES`. The count starts with the first step's data.

    A GPU's phases are timed by events on its stream, so the host never waits, and work that it hides costs nothing.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._gpu = device if device is not None and device.type == "cuda" else None
        self._phase: str | None = None
        self._since = 0.0
        self._stream: Any = None  # the towers', as `fully_shard` exchanges in others, whose events are in no order
        self._peak = (-math.inf, 0.0)  # when it was read, and the bytes
        self._marks: collections.deque[tuple[str, Any]] = collections.deque()
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.bytes_sent = self.samples = 0.0
        self.norms: collections.deque[tuple[torch.Tensor, torch.Tensor]] = collections.deque(maxlen=MOST_NORMS)

    def switch(self, phase: str) -> str:
        """Enter a phase, and return the one that ends."""
        previous = self._phase
        if phase == previous or (previous is None and phase != "data"):
            return phase
        self._phase = phase
        if self._gpu:
            self._mark(phase)
        else:
            now = time.perf_counter()
            if previous:
                self.seconds[previous] += now - self._since
            self._since = now
        return previous or "callbacks"

    def during(self, phase: str) -> "_During":
        """Return a context in which the device is in this phase."""
        return _During(self, phase)

    def count_sent(self, size: float) -> None:
        """Count bytes that the device has sent."""
        if self._phase:
            self.bytes_sent += size

    def count_samples(self, batch_weight: float) -> None:
        """Count samples that the device has trained on."""
        self.samples += batch_weight

    def reset_gpu_peak(self) -> None:
        """Begin to look for the GPU's peak memory afresh."""
        torch.cuda.reset_peak_memory_stats(self._gpu)

    def peak_memory(self) -> float:
        """Return the most bytes that the GPU's tensors, or else the process, have taken."""
        return torch.cuda.max_memory_allocated(self._gpu) if self._gpu else linux.peak_memory()

    def _mark(self, phase: str) -> None:
        event = torch.cuda.Event(enable_timing=True)
        if self._stream is None or phase == "data":
            self._stream = torch.cuda.current_stream(self._gpu)
        event.record(self._stream)
        self._marks.append((phase, event))
        if len(self._marks) > _MOST_UNREAD_MARKS:
            self._read_marks()

    def _read_marks(self) -> None:
        while len(self._marks) > 1 and self._marks[1][1].query():
            phase, start = self._marks.popleft()
            self.seconds[phase] += start.elapsed_time(self._marks[0][1]) / 1000

    def read(self, in_passing: bool = False) -> dict[str, Any]:
        """Return the device's entry of `get_stats`. `in_passing` allows the memory, a slow read, to be a second old."""
        if not in_passing or time.monotonic() - self._peak[0] > 1:
            self._peak = time.monotonic(), self.peak_memory()
        seconds = self.seconds
        if self._gpu and self._phase:
            self._mark(self._phase)
            self._marks[-1][1].synchronize()
            self._read_marks()
        elif self._phase:
            seconds = {**seconds, self._phase: seconds[self._phase] + time.perf_counter() - self._since}
        before, after = (
            (torch.stack(norms).tolist() for norms in zip(*self.norms, strict=True)) if self.norms else ([], [])
        )
        return {
            "samples": self.samples,
            "data_time_ms": 1000 * seconds["data"],
            "computation_time_ms": 1000 * seconds["compute"],
            "communication_time_ms": 1000 * seconds["exchange"],
            "waiting_time_ms": 1000 * seconds["waiting"],
            "callback_time_ms": 1000 * seconds["callbacks"],
            "bytes_sent": round(self.bytes_sent),
            "memory_usage_mb": self._peak[1] / 1e6,
            "gradient_norms_before": before,
            "gradient_norms_after": after,
        }


class _During:
    """A context for one phase. It is a class because `contextmanager` costs too much for every step."""

    def __init__(self, meter: Meter, phase: str) -> None:
        self._meter, self._phase = meter, phase

    def __enter__(self) -> None:
        self._phase = self._meter.switch(self._phase)

    def __exit__(self, *_: object) -> None:
        self._meter.switch(self._phase)
