"""Small host-side messages among the devices, passed through the chief."""

from typing import Any, NamedTuple

from towerflow.meter import Meter
from towerflow.processes.channel import Channel
from towerflow.processes.error_context import error_context
from towerflow.processes.serialization import Serialized

SPIN_SECONDS = 0.005


class _InTower(NamedTuple):
    """A value that is sent from within a tower, where not every device may be."""

    value: Any


class ControlChannel:
    """One device's end. The chief has a channel to each worker, and a worker has one, to the chief."""

    def __init__(self, rank: int, size: int, channels: list[Channel], meter: Meter) -> None:
        self.rank, self.size, self.channels, self.meter = rank, size, channels, meter

    def receive_all(self) -> list[Any]:
        """Wait for a message on each channel, and return them in rank order."""
        if not self.channels:
            return []
        with error_context(""), self.meter.during("waiting"):
            return [channel.receive(SPIN_SECONDS) for channel in self.channels]

    def send_all(self, value: Any) -> None:
        """Send a value on each channel."""
        parcel = Serialized.pack(value)
        with error_context(""):
            for channel in self.channels:
                channel.send_parcel(parcel)

    def gather(self, value: Any) -> list[Any]:
        """Return every device's value, in rank order, on every device."""
        if self.size == 1:
            return [value]
        while _InTower in map(type, values := self._round(value)):  # other devices' towers are still meeting
            pass
        return values

    def gather_in_tower(self, value: Any) -> list[Any]:
        """Return what `gather` would, but with None for a device that is past its towers and waits in a `gather`."""
        if self.size == 1:
            return [value]
        return [each.value if type(each) is _InTower else None for each in self._round(_InTower(value))]

    def _round(self, value: Any) -> list[Any]:
        if self.size == 2 and self.rank == 0:  # nothing to pass on, so there is no need to wait first
            parcel = Serialized.pack([value, None])
            if parcel.size < 32768:  # fits the socket's buffer, so both sides can send at once
                self.channels[0].send_parcel(parcel)
                return [value, *self.receive_all()]
        if self.rank == 0:
            values = [value, *self.receive_all()]
            self.send_all(values)
        else:
            self.send_all(value)
            values = self.receive_all()[0]
            values[self.rank] = value
        return values

    def barrier(self) -> None:
        """Return once every device has got here."""
        self.gather(None)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return the value of device `source` on every device."""
        if source != 0:
            return self.gather(value if self.rank == source else None)[source]
        if self.rank != 0:
            return self.receive_all()[0]
        if self.size > 1:
            self.send_all(value)
        return value
