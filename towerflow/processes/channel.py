"""Messages between two processes. This kind is for one machine, and passes shared blocks by descriptor."""

import array
import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import threading
import time
from typing import Any, NoReturn

from towerflow.processes.serialization import Allocate, Serialized
from towerflow.utils.linux import SharedBlock

_HEADER = struct.Struct("<Q")
_MOST_BLOCKS = 64
_GONE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.EBADF)


class PeerLost(ConnectionError):
    """The process at the other end is gone. This is a symptom; its watcher knows the cause."""


def _raise_as_loss(error: OSError) -> NoReturn:
    if isinstance(error, (ConnectionError, TimeoutError)) or error.errno in _GONE:
        raise PeerLost from error
    raise error


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._socket = end
        self.allocate: Allocate | None = None  # for the large arrays that arrive
        self._posting = threading.Lock()
        self._poller = select.poll()
        self._poller.register(end, select.POLLIN)

    def send(self, value: Any) -> None:
        self.send_parcel(Serialized.pack(value))

    def post(self, kind: str, detail: Any) -> None:
        """An event, from any thread. Whoever reads this channel will notice if the other end is gone."""
        with self._posting, contextlib.suppress(PeerLost):
            self.send((kind, detail))

    def send_parcel(self, parcel: Serialized) -> None:
        body = pickle.dumps((parcel.payload, parcel.spans, [block.size for block in parcel.blocks]))
        try:
            self._write(_HEADER.pack(len(body)) + body, parcel.blocks)
        except OSError as error:
            _raise_as_loss(error)

    def _write(self, frame: bytes, blocks: list[SharedBlock]) -> None:
        descriptors = array.array("i", [block.fd for block in blocks])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if descriptors else []
        sent = self._socket.sendmsg([frame], rights, socket.MSG_NOSIGNAL)
        if sent < len(frame):
            self._socket.sendall(memoryview(frame)[sent:], socket.MSG_NOSIGNAL)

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
            passed = [SharedBlock(fd) for fd in descriptors]
            (size,) = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
            payload, spans, sizes = pickle.loads(self._read(size))
            blocks = passed or self._read_blocks(sizes)
        except OSError as error:
            _raise_as_loss(error)
        return Serialized(payload, blocks, spans).open(allocate=self.allocate)

    def _read_blocks(self, sizes: list[int]) -> list[SharedBlock]:
        """Those that did not come as descriptors."""
        return []

    def _read(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def _fill(self, rest: memoryview) -> None:
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]

    def hang_up(self) -> None:
        """Wake both ends, even where a forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()
