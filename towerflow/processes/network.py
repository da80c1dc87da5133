"""Channels between machines: who may connect, and noticing a peer that has vanished."""

import contextlib
import hmac
import ipaddress
import os
import secrets
import select
import socket
import struct
import time
from dataclasses import dataclass

from towerflow.processes.channel import Channel, PeerLost
from towerflow.utils import linux

LOOPBACK = "127.0.0.1"
LINK_TIMEOUT_VARIABLE = "TOWERFLOW_LINK_TIMEOUT"
_GREETING = struct.Struct("<32sI")  # the token, and the guest's number
_WELCOME = b"+"
_GREETING_SECONDS = 10


def link_timeout() -> float:
    """The seconds after which a machine that does not answer counts as lost."""
    text = os.environ.get(LINK_TIMEOUT_VARIABLE) or "30"
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 86400:
            return float(text)
    raise ValueError(f"{LINK_TIMEOUT_VARIABLE} must be a number of seconds from 1 to 86400, not {text!r}.")


class NetworkChannel(Channel):
    """Shared blocks travel as their bytes, and arrive as new blocks."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address, self.peer_address = _plain(end.getsockname()[0]), _plain(end.getpeername()[0])

    def expect_answers(self, seconds: float) -> None:
        """The kernels probe each other, so a peer that computes for hours is not lost, and one that is cut off is.

        Only for a channel that both ends keep reading, as a full buffer counts as silence too.
        """
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))

    def _write(self, frame: bytes, blocks: list[linux.SharedBlock]) -> None:
        self._socket.sendall(frame, socket.MSG_NOSIGNAL)
        for block in blocks:
            self._socket.sendall(block.map(), socket.MSG_NOSIGNAL)

    def _read_blocks(self, sizes: list[int]) -> list[linux.SharedBlock]:
        blocks = [linux.SharedBlock.allocate(size) for size in sizes]
        for block in blocks:
            self._fill(memoryview(block.map()))
        return blocks


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    token: bytes
    link_timeout: float

    def accept(self, guest: int) -> NetworkChannel:
        """Raises PeerLost if nobody is there, or somebody else is."""
        with contextlib.ExitStack() as on_failure:
            try:
                end = on_failure.enter_context(socket.create_connection((self.address, self.port), self.link_timeout))
                end.sendall(_GREETING.pack(self.token, guest), socket.MSG_NOSIGNAL)
                if end.recv(1) != _WELCOME:
                    raise ConnectionRefusedError("the invitation was not honoured")
                channel = NetworkChannel(end)
            except OSError as error:
                raise PeerLost(f"No connection to {self.address}, port {self.port}: {error}") from error
            on_failure.pop_all()
        return channel


class Listener:
    """Listens on a free port of `address`, or with None of every interface. Nothing is unpickled from a stranger."""

    def __init__(self, address: str | None) -> None:
        self._token, self._link_timeout = secrets.token_bytes(32), link_timeout()
        self._listener = listen(address)
        self._waiting: dict[int, tuple[socket.socket, bytes, float]] = {}  # with what each has said, and since when
        self._poller = select.poll()
        self._poller.register(self._listener, select.POLLIN)

    def invitation(self, address: str) -> Endpoint:
        return Endpoint(address, self._listener.getsockname()[1], self._token, self._link_timeout)

    def admit(self, seconds: float) -> dict[int, NetworkChannel]:
        """The guests who come within that time, by their numbers. A silent stranger holds nobody up."""
        guests = {}
        for fd, _ in self._poller.poll(seconds * 1000):
            with contextlib.suppress(OSError):
                if fd == self._listener.fileno():
                    end = self._listener.accept()[0]
                    self._waiting[end.fileno()] = end, b"", time.monotonic()
                    self._poller.register(end, select.POLLIN)
                else:
                    guests.update(self._hear(fd))
        for fd in [fd for fd, (_, _, since) in self._waiting.items() if time.monotonic() - since > _GREETING_SECONDS]:
            self._stop_waiting(fd).close()
        return guests

    def _hear(self, fd: int) -> dict[int, NetworkChannel]:
        end, said, since = self._waiting[fd]
        more = b""
        with contextlib.suppress(OSError):
            more = end.recv(_GREETING.size - len(said))
        if more and len(said := said + more) < _GREETING.size:
            self._waiting[fd] = end, said, since
            return {}
        self._stop_waiting(fd)
        if not more or not hmac.compare_digest(said[:32], self._token):
            end.close()
            return {}
        end.sendall(_WELCOME, socket.MSG_NOSIGNAL)
        return {_GREETING.unpack(said)[1]: NetworkChannel(end)}

    def _stop_waiting(self, fd: int) -> socket.socket:
        self._poller.unregister(fd)
        return self._waiting.pop(fd)[0]

    def close(self) -> None:
        for fd in list(self._waiting):
            self._stop_waiting(fd).close()
        self._listener.close()


def listen(address: str | None) -> socket.socket:
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    family = socket.AF_INET6 if ":" in (address or "") else socket.AF_INET
    return socket.create_server((address or "", 0), family=family, backlog=socket.SOMAXCONN)


def _plain(address: str) -> str:
    return str(getattr(ipaddress.ip_address(address), "ipv4_mapped", None) or address)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_towards(address: str) -> str | None:
    """The interface by which this machine reaches `address`. Nothing is sent."""
    if is_loopback(address):
        return "lo"
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return linux.interface_addresses().get(ipaddress.ip_address(probe.getsockname()[0]).packed)
