"""Channels between machines over TCP: the rendezvous, which admits only holders of a token, and keep-alive probes."""

import contextlib
import hmac
import ipaddress
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from towerflow.processes.channel import Channel, PeerLost
from towerflow.utils import checks, linux

LOOPBACK = "127.0.0.1"
LINK_TIMEOUT_VARIABLE = "TOWERFLOW_LINK_TIMEOUT"
_GREETING = struct.Struct("<32sI")  # the token, and the connection's number
_WELCOME = b"+"
_GREETING_SECONDS = 10


def link_timeout() -> float:
    """Return the seconds after which a machine that does not answer counts as lost."""
    text = os.environ.get(LINK_TIMEOUT_VARIABLE) or "30"
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 86400:
            return float(text)
    raise ValueError(f"{LINK_TIMEOUT_VARIABLE} must be a number of seconds from 1 to 86400, not {text!r}.")


class NetworkChannel(Channel):
    """A channel over TCP, which knows the IP addresses of both its ends."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address, self.peer_address = _plain(end.getsockname()[0]), _plain(end.getpeername()[0])

    def keep_alive(self, seconds: float) -> None:
        """Count the peer as lost once its kernel has ignored probes for `seconds`. It may compute for hours.

        Use this only on a channel that both ends keep reading, as a full buffer counts as silence too.
        """
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


@dataclass(frozen=True)
class Endpoint:
    """Where a `Listener` is, with the secret `token` that it asks for."""

    address: str
    port: int
    token: bytes
    link_timeout: float

    def connect(self, number: int) -> NetworkChannel:
        """Return a channel that the listener knows as `number`. Raise PeerLost if it is not there, or another is."""
        try:
            with socket.create_connection((self.address, self.port), self.link_timeout) as end:
                end.sendall(_GREETING.pack(self.token, number), socket.MSG_NOSIGNAL)
                if end.recv(1) != _WELCOME:
                    raise ConnectionRefusedError("the token was refused")
                return NetworkChannel(end.dup())
        except OSError as error:
            raise PeerLost(f"No connection to {self.address}, port {self.port}: {error}") from error


class Listener:
    """Admits the processes that know its `endpoint`, and unpickles nothing from a stranger.

    It takes a free port of the address `listen_on`, or with None of every interface. Others connect to `reach_at`.
    """

    def __init__(self, listen_on: str | None, reach_at: str) -> None:
        timeout, self._socket = link_timeout(), listen(listen_on)
        self.endpoint = Endpoint(reach_at, self._socket.getsockname()[1], secrets.token_bytes(32), timeout)
        self._pending: dict[int, tuple[socket.socket, float]] = {}  # by descriptor, with the deadline for a greeting
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    @contextlib.contextmanager
    def rendezvous(
        self, ranks: range, each: int, check: Callable[[str, float], None]
    ) -> Iterator[dict[int, list[NetworkChannel]]]:
        """Yield `each` channels for each of the `ranks`, which number them from `each * rank`. Close them afterwards.

        While it waits, `check(missing ranks, seconds waited)` may raise. Listening ends before the block begins.
        """
        numbers = {rank: range(each * rank, each * (rank + 1)) for rank in ranks}
        channels: dict[int, NetworkChannel] = {}
        started = time.monotonic()
        try:
            with contextlib.closing(self):
                while missing := [str(rank) for rank in ranks if not channels.keys() >= set(numbers[rank])]:
                    check(checks.abridge(missing), time.monotonic() - started)
                    channels |= self.admit(0.1)
            yield {rank: [channels[number] for number in numbers[rank]] for rank in ranks}
        finally:
            for channel in channels.values():
                channel.close()

    def admit(self, seconds: float) -> dict[int, NetworkChannel]:
        """Return the channels that show the token within `seconds`, by number. A silent stranger holds nobody up."""
        channels = {}
        for fd, _ in self._poller.poll(seconds * 1000):
            with contextlib.suppress(OSError):
                if fd == self._socket.fileno():
                    end = self._socket.accept()[0]
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GREETING.size)  # poll waits for all of it
                    self._pending[end.fileno()] = end, time.monotonic() + _GREETING_SECONDS
                    self._poller.register(end, select.POLLIN)
                else:
                    channels.update(self._read_greeting(fd))
        for fd in [fd for fd, (_, deadline) in self._pending.items() if time.monotonic() > deadline]:
            self._pop_pending(fd).close()
        return channels

    def _read_greeting(self, fd: int) -> dict[int, NetworkChannel]:
        with self._pop_pending(fd) as end:
            greeting = end.recv(_GREETING.size, socket.MSG_DONTWAIT)
            if len(greeting) < _GREETING.size or not hmac.compare_digest(greeting[:32], self.endpoint.token):
                return {}
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            end.sendall(_WELCOME, socket.MSG_NOSIGNAL)
            return {_GREETING.unpack(greeting)[1]: NetworkChannel(end.dup())}

    def _pop_pending(self, fd: int) -> socket.socket:
        self._poller.unregister(fd)
        return self._pending.pop(fd)[0]

    def close(self) -> None:
        """Stop listening. The channels that were admitted stay open."""
        for fd in list(self._pending):
            self._pop_pending(fd).close()
        self._socket.close()


def listen(address: str | None) -> socket.socket:
    """Return a socket that listens on a free port of `address`, or with None of every interface."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    family = socket.AF_INET6 if ":" in (address or "") else socket.AF_INET
    return socket.create_server((address or "", 0), family=family, backlog=socket.SOMAXCONN)


def _plain(address: str) -> str:
    return str(getattr(ipaddress.ip_address(address), "ipv4_mapped", None) or address)


def is_loopback(address: str) -> bool:
    """Return whether the IP `address` reaches only this machine."""
    return ipaddress.ip_address(address).is_loopback


def address_towards(address: str) -> str:
    """Return this machine's own address on the way to `address`. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return probe.getsockname()[0]


def interface_towards(address: str) -> str | None:
    """Return the name of the interface by which this machine reaches `address`."""
    if is_loopback(address):
        return "lo"
    return linux.interface_addresses().get(ipaddress.ip_address(address_towards(address)).packed)
