"""Messages between two processes on one machine."""

import array
import contextlib
import os
import pickle
import select
import socket
import struct
import time
from typing import Any

from towerflow.utils.linux import SharedBlock
from towerflow.utils.parcel import Parcel

_HEADER = struct.Struct("<Q")
_MOST_BLOCKS = 64


class PeerLost(ConnectionError):
    """The process at the other end is gone. This is a symptom; its watcher knows the cause."""


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._socket = end
        self._poller = select.poll()
        self._poller.register(end, select.POLLIN)

    def send(self, value: Any) -> None:
        self.send_parcel(Parcel.pack(value))

    def send_parcel(self, parcel: Parcel) -> None:
        body = pickle.dumps((parcel.payload, parcel.spans))
        frame = _HEADER.pack(len(body)) + body
        descriptors = array.array("i", [block.fd for block in parcel.blocks])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if descriptors else []
        try:
            sent = self._socket.sendmsg([frame], rights, socket.MSG_NOSIGNAL)
            if sent < len(frame):
                self._socket.sendall(memoryview(frame)[sent:], socket.MSG_NOSIGNAL)
        except ConnectionError as error:
            raise PeerLost from error

    def fileno(self) -> int:
        return self._socket.fileno()

    def ready(self, seconds: float) -> bool:
        return bool(self._poller.poll(seconds * 1000))

    def receive(self, spin_seconds: float = 0) -> Any:
        """Waking a sleeping core is slow, so a reply that is due soon is worth spinning for."""
        deadline = time.perf_counter() + spin_seconds
        while time.perf_counter() < deadline and not self._poller.poll(0):
            os.sched_yield()
        try:
            header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, _MOST_BLOCKS)
            blocks = [SharedBlock(fd) for fd in descriptors]
            (size,) = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
            payload, spans = pickle.loads(self._read(size))
        except ConnectionError as error:
            raise PeerLost from error
        return Parcel(payload, blocks, spans).open()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]
        return data

    def hang_up(self) -> None:
        """Wake both ends, even where a forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()
