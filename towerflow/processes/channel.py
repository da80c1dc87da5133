"""Sending messages between two processes over a socket."""

import array
import contextlib
import errno
import functools
import mmap
import os
import pickle
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from towerflow.processes.serialization import Allocate, Serialized
from towerflow.utils.linux import SharedBlock

Parcel = Serialized | bytes  # bytes travel as they are, which takes a fraction of the time
_HEADER = struct.Struct("<Q?")  # the size, and whether it is plain bytes
_MOST_BLOCKS = 64
_GONE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.EBADF)


class PeerLost(ConnectionError):
    """The process at the other end is gone. This is a symptom; its watcher knows the cause."""


def pack_parcel(value: Any) -> Parcel:
    """Return `value` in the form in which channels send it."""
    return value if type(value) is bytes else Serialized.pack(value)


def open_parcel(parcel: Parcel, allocate: Allocate | None = None) -> Any:
    """Return the value that `pack_parcel` was given."""
    return parcel if isinstance(parcel, bytes) else parcel.open(allocate=allocate)


def size_of(parcel: Parcel) -> int:
    """Return the number of bytes in a parcel."""
    return len(parcel) if isinstance(parcel, bytes) else parcel.size


def spin(is_done: Callable[[], Any], seconds: float) -> None:
    """Stay awake for up to `seconds`, as a core is slow to wake. Other threads that want the core get it."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline and not is_done():
        os.sched_yield()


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
        self._has_message = functools.partial(self._poller.poll, 0)

    def send(self, value: Any) -> None:
        """Send any `value` that can be pickled."""
        self.send_parcel(pack_parcel(value))

    def post(self, kind: str, detail: Any) -> None:
        """Send the event (`kind`, `detail`) from any thread. A lost peer is left for the reader to notice."""
        with self._posting, contextlib.suppress(PeerLost):
            self.send((kind, detail))

    def send_parcel(self, parcel: Parcel) -> None:
        """Send a value that is packed already, so that several channels can share the work."""
        try:
            if isinstance(parcel, bytes):
                return self._socket.sendall(_HEADER.pack(len(parcel), True) + parcel, socket.MSG_NOSIGNAL)
            body = pickle.dumps((parcel.payload, parcel.spans, [block.size for block in parcel.blocks]))
            frame = _HEADER.pack(len(body), False) + body
            descriptors = array.array("i", [block.fd for block in parcel.blocks if self._is_local])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if descriptors else []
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
        """Return the next message. `spin` for it for `spin_seconds` before sleeping."""
        return open_parcel(self.receive_parcel(spin_seconds), self._allocate)

    def receive_parcel(self, spin_seconds: float = 0) -> Parcel:
        """Do as `receive` does, but leave the message packed, so that it can be passed on."""
        spin(self._has_message, spin_seconds)
        try:
            header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, _MOST_BLOCKS)
            blocks = [SharedBlock(fd) for fd in descriptors]
            if len(header) < _HEADER.size:
                header += self._fill(bytearray(_HEADER.size - len(header)))
            size, is_plain = _HEADER.unpack(header)
            if is_plain:
                return bytes(self._fill(bytearray(size)))
            payload, spans, sizes = pickle.loads(self._fill(bytearray(size)))
            for size in () if self._is_local else sizes:
                blocks.append(SharedBlock.allocate(size))
                self._fill(blocks[-1].map())
        except OSError as error:
            _raise_as_loss(error)
        return Serialized(payload, blocks, spans)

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
