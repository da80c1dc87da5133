"""Small host-side messages among the devices."""

import contextlib
import marshal
import os
from typing import Any, NamedTuple

from towerflow.meter import Meter
from towerflow.processes import process
from towerflow.processes.channel import Channel, Parcel, open_parcel, pack_parcel, size_of
from towerflow.processes.error_context import error_context

# The variable that tells torch's threads not to spin, as on a machine that is shared, goes for the devices too.
SPIN_SECONDS = 0 if os.environ.get("OMP_WAIT_POLICY", "").upper() == "PASSIVE" else 0.005
_FITS_SOCKET_BYTES = 32768


class _InTower(NamedTuple):
    """A value that is sent from within a tower, where not every device may be."""

    value: Any


class ControlChannel:
    """One device's end. The chief has one of the `channels` to each worker, and a worker has one, to the chief.

    Gathers and broadcasts follow a tree with the chief at its root. Until `use_tree`, all workers are its children.
    """

    def __init__(self, rank: int, size: int, channels: list[Channel], meter: Meter) -> None:
        self.rank, self.size, self.channels, self.meter = rank, size, channels, meter
        self._parent = channels[0] if rank else None
        self._children = [] if rank else channels

    def use_tree(self, parent: Channel | None, children: list[Channel]) -> None:
        """From now on, talk to these neighbours. The `children` are in rank order."""
        self._parent, self._children = parent, children

    def close(self) -> None:
        """Close the channels to other workers, whose ends thus learn that the run is over."""
        for channel in (self._parent, *self._children):
            if channel is not None and channel not in self.channels:
                channel.close()

    def receive_all(self) -> list[Any]:
        """Wait for a message on each of the `channels`, and return them in rank order."""
        with error_context(""):
            return list(map(open_parcel, self._receive(self.channels)))

    def send_all(self, value: Any) -> None:
        """Send a value on each of the `channels`."""
        with error_context(""):
            self._send(self.channels, pack_parcel(value))

    def _receive(self, channels: list[Channel]) -> list[Parcel]:
        if not channels:
            return []
        activity, phase = process.set_activity(""), self.meter.switch("waiting")
        try:
            return [channel.receive_parcel(SPIN_SECONDS) for channel in channels]
        finally:
            self.meter.switch(phase)
            process.set_activity(activity)

    def _send(self, channels: list[Channel], parcel: Parcel) -> None:
        may_block = size_of(parcel) >= _FITS_SOCKET_BYTES  # and a device that waits must not seem to be stuck
        with error_context("") if may_block else contextlib.nullcontext():
            for channel in channels:
                channel.send_parcel(parcel)

    def _down(self, parcel: Parcel = b"") -> Parcel:
        """Return the chief's `parcel` on every device."""
        if self._parent is not None:
            (parcel,) = self._receive([self._parent])
        if self._children:
            self._send(self._children, parcel)
        return parcel

    def _up(self, value: Any) -> list[Any]:
        """Return the values of this device's subtree, which its parent gets too."""
        values = [value]
        for parcel in self._receive(self._children):
            values += _open_list(parcel)
        if self._parent is not None:
            self._send([self._parent], _pack_list(values))
        return values

    def gather(self, value: Any) -> list[Any]:
        """Return every device's value, in rank order, on every device."""
        if self.size == 1:
            return [value]
        while _InTower in map(type, values := self._round(value)):  # other devices' towers are still meeting
            pass
        return values

    def gather_plain(self, value: Any) -> list[Any]:
        """Do as `gather` does for flags and numbers in built-in containers, which travel as a few bytes.

        A value may hold tensors too, and is then pickled. It must not hold NumPy's arrays or numbers.
        """
        if self.size == 1:
            return [value]
        try:
            own: Any = marshal.dumps(value)
        except ValueError:
            own = (value,)
        return [marshal.loads(each) if type(each) is bytes else each[0] for each in self.gather(own)]

    def gather_in_tower(self, value: Any) -> list[Any]:
        """Return what `gather` would, but with None for a device that is past its towers and waits in a `gather`."""
        if self.size == 1:
            return [value]
        return [each.value if type(each) is _InTower else None for each in self._round(_InTower(value))]

    def _round(self, value: Any) -> list[Any]:
        is_one_of_two = self.size == 2 and self.rank == 0  # with nothing to pass on, there is no need to wait first
        if is_one_of_two and size_of(parcel := _pack_list([value, b""])) < _FITS_SOCKET_BYTES:
            self._children[0].send_parcel(parcel)
            return self._up(value)
        values = self._up(value)
        if self.rank == 0:
            self._down(_pack_list(values))
        else:
            values = _open_list(self._down())
            values[self.rank] = value
        return values

    def barrier(self) -> None:
        """Return once every device has got here."""
        self.gather(b"")

    def report_to_chief(self) -> None:
        """Return in the chief once every device has got here. Workers wait for their subtrees at most."""
        self._up(b"")

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return the value of device `source` on every device."""
        if source != 0:
            return self.gather(value if self.rank == source else None)[source]
        if self.rank != 0:
            return open_parcel(self._down())
        if self.size > 1:
            self._down(pack_parcel(value))
        return value


def _pack_list(values: list[Any]) -> Parcel:
    return marshal.dumps(values) if set(map(type, values)) == {bytes} else pack_parcel(values)


def _open_list(parcel: Parcel) -> list[Any]:
    return marshal.loads(parcel) if isinstance(parcel, bytes) else parcel.open()
