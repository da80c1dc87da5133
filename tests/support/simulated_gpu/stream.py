"""The work that the device is still to finish, and the host's waits for it. The cards of a process share streams.

Kernels compute at once. Only `torch.cuda._sleep`, non-blocking copies and stalled collectives stay in the queue.
"""

import collections
import contextlib
import signal
import threading
import time

import torch

from tests.support.simulated_gpu import order

_CYCLES_A_SECOND = 1e9
_HANG_SECONDS = 20


class Hang(BaseException):
    """A real device would never have come back."""


def block_until(event, why):
    """Like a wait inside CUDA or NCCL, which no signal ends."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if not event.wait(_HANG_SECONDS):
            raise Hang(why)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _bytes_of(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


class Queue:
    def __init__(self):
        self.launches = collections.Counter()  # by operator
        self.waits = collections.Counter()  # by cause
        self.forbids_waiting = False
        self.idle_from = 0.0
        self.unstalled = threading.Event()
        self.unstalled.set()
        self._copies = []
        self._finishing = threading.RLock()

    def keep_busy(self, cycles):
        self.idle_from = max(self.idle_from, time.perf_counter()) + cycles / _CYCLES_A_SECOND

    def upload_later(self, source):
        """The host must leave its memory alone until it has waited."""
        sent = _bytes_of(source)

        def check():
            if not torch.equal(_bytes_of(source), sent):
                raise RuntimeError("Pinned memory was written to while it was being uploaded.")

        self._later(check)

    def download_later(self, target):
        """Until the host has waited, it finds nonsense there."""
        values = target.clone()
        target.fill_(torch.nan if target.is_floating_point() else 113)
        self._later(lambda: target.copy_(values))

    def _later(self, finish):
        with self._finishing:
            self._copies.append((order.current(), order.current().reached.get(order.current(), 0), finish))

    def wait(self, why, until=None, reached=None):
        """Wait for the operations in `reached`, or else for the current stream."""
        self.waits[why] += 1
        if self.forbids_waiting:
            raise RuntimeError(f"called a synchronizing CUDA operation: {why}")
        if not self.unstalled.is_set():
            block_until(self.unstalled, f"{why} waits for a collective that cannot end")
        if (seconds := (until or self.idle_from) - time.perf_counter()) > 0:
            time.sleep(seconds)
        self.finish(reached)

    def finish(self, reached):
        """The host has learnt that the operations in `reached` are over."""
        with self._finishing:
            order.host.follow(order.current().reached if reached is None else reached)
            copies, self._copies = self._copies, []
            for clock, count, finish in copies:
                finish() if order.host.is_after({clock: count}) else self._copies.append((clock, count, finish))


queue = Queue()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, clock=None):
        stream = super().__new__(cls, stream_id=0, device_index=0, device_type=int(torch.autograd.DeviceType.CUDA))
        stream.clock = clock or order.Clock()
        return stream

    def wait_stream(self, other):
        self.clock.follow(other.clock.reached)

    def wait_event(self, event):
        self.clock.follow(event.reached)

    def record_event(self):
        (event := Event()).record(self)
        return event

    def synchronize(self):
        queue.wait("Stream.synchronize", reached=self.clock.reached)

    def is_capturing(self):
        return False


def current_stream(device=None):
    return Stream(clock=order.current())


@contextlib.contextmanager
def on_stream(stream):
    previous = order.switch(stream.clock)
    try:
        yield
    finally:
        order.switch(previous)


class Event:
    def __init__(self, enable_timing=False):
        self._reached_at, self.reached = 0.0, {}

    def record(self, stream=None):
        self.reached = dict((stream.clock if stream else order.current()).reached)
        self._reached_at = max(queue.idle_from, time.perf_counter())

    def query(self):
        if is_over := queue.unstalled.is_set() and time.perf_counter() >= self._reached_at:
            queue.finish(self.reached)
        return is_over

    def synchronize(self):
        queue.wait("Event.synchronize", self._reached_at, self.reached)

    def elapsed_time(self, end):
        if any(count > end.reached.get(clock, 0) for clock, count in self.reached.items()):
            raise order.Race("The event that ends this time may come before the one that starts it.")
        return 1000 * (end._reached_at - self._reached_at)
