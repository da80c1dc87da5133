"""Sending pickled messages between two processes over a socket."""

import array
import contextlib
import errno
import mmap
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
    """One `end` of a connection. Sending and receiving raise PeerLost once the other end is gone.

    Shared memory blocks pass as descriptors on a Unix socket, and on any other as their bytes, after the message.
    """

    def __init__(self, end: socket.socket, allocate: Allocate | None = None) -> None:
        end.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._socket, self._is_local = end, end.family == socket.AF_UNIX
        self._allocate = allocate  # gives the memory for the large arrays that arrive
        self._posting = threading.Lock()
        self._poller = select.poll()
        self._poller.register(end, select.POLLIN)

    def send(self, value: Any) -> None:
        """Pickle `value` and send it."""
        self.send_parcel(Serialized.pack(value))

    def post(self, kind: str, detail: Any) -> None:
        """Send the event (`kind`, `detail`) from any thread. A lost peer is left for the reader to notice."""
        with self._posting, contextlib.suppress(PeerLost):
            self.send((kind, detail))

    def send_parcel(self, parcel: Serialized) -> None:
        """Send a `parcel` that is pickled already, so that several channels can share the work."""
        body = pickle.dumps((parcel.payload, parcel.spans, [block.size for block in parcel.blocks]))
        frame = _HEADER.pack(len(body)) + body
        descriptors = array.array("i", [block.fd for block in parcel.blocks if self._is_local])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if descriptors else []
        try:
            if (sent := self._socket.sendmsg([frame], rights, socket.MSG_NOSIGNAL)) < len(frame):
                self._socket.sendall(memoryview(frame)[sent:], socket.MSG_NOSIGNAL)
            for block in () if self._is_local else parcel.blocks:
                self._socket.sendall(block.map(), socket.MSG_NOSIGNAL)
        except OSError as error:
            _raise_as_loss(error)

    def fileno(self) -> int:
        """Return the socket's descriptor, for `select`."""
        return self._socket.fileno()

    def ready(self, seconds: float) -> bool:
        """Return whether a message or a hang-up arrives within `seconds`."""
        return bool(self._poller.poll(seconds * 1000))

    def receive(self, spin_seconds: float = 0) -> Any:
        """Return the next message. Spin for it for `spin_seconds` before sleeping, as a core is slow to wake."""
        deadline = time.perf_counter() + spin_seconds
        while time.perf_counter() < deadline and not self._poller.poll(0):
            os.sched_yield()
        try:
            header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, _MOST_BLOCKS)
            blocks = [SharedBlock(fd) for fd in descriptors]
            (size,) = _HEADER.unpack(header + self._fill(bytearray(_HEADER.size - len(header))))
            payload, spans, sizes = pickle.loads(self._fill(bytearray(size)))
            for size in () if self._is_local else sizes:
                blocks.append(SharedBlock.allocate(size))
                self._fill(blocks[-1].map())
        except OSError as error:
            _raise_as_loss(error)
        return Serialized(payload, blocks, spans).open(allocate=self._allocate)

    def _fill(self, buffer: bytearray | mmap.mmap) -> memoryview:
        whole = rest = memoryview(buffer)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return whole

    def hang_up(self) -> None:
        """Wake both ends, even where a forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Hang up, and close the socket."""
        self.hang_up()
        self._socket.close()
