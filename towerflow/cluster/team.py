"""The chief's side of workers that another program has started: torchrun, Ray or Spark."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from towerflow.errors import TowerError
from towerflow.placement import Placement, default_threads
from towerflow.processes import network, process
from towerflow.processes.channel import PeerLost
from towerflow.processes.network import Listener, NetworkChannel
from towerflow.utils import checks, logger
from towerflow.utils.concurrency import join_briefly

_REMIND_SECONDS = 30


@dataclass(frozen=True)
class WorkerInfo:
    """What one process offers to the run."""

    host: str
    device: torch.device
    card: str  # tells GPUs apart where each process sees only its own
    cores: int

    @classmethod
    def here(cls, gpu: int | None, cores: int) -> "WorkerInfo":
        if gpu is None:
            return cls(socket.gethostname(), torch.device("cpu"), "", cores)
        card = str(torch.cuda.get_device_properties(gpu).uuid)
        return cls(socket.gethostname(), torch.device("cuda", gpu), card, cores)


def guest_numbers(rank: int) -> tuple[int, int]:
    """A worker connects twice: for its work, and for the events that must get through while it works."""
    return 2 * rank, 2 * rank + 1


class Member:
    """Stands in for a `process.Child`."""

    def __init__(self, rank: int, channel: NetworkChannel, events: NetworkChannel) -> None:
        self.name, self.channel, self._events = f"Rank {rank}", channel, events
        self.is_lost = self._stopping = False
        self._answers: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._watcher = threading.Thread(target=self._watch, name="towerflow-member", daemon=True)
        events.expect_answers(network.link_timeout())
        self.seat: WorkerInfo = events.receive()

    def start_watching(self, name: str) -> None:
        self.name = name
        self._watcher.start()

    def _watch(self) -> None:
        try:
            while True:
                self._hear(*self._events.receive())
        except PeerLost as error:
            self.is_lost = not self._stopping
            self._hear("lost", f"{self.name} was lost: {describe_loss(error)}")

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "log":
            logger.log(detail[0], "%s", detail[1])
        elif kind == "whereabouts":
            self._answers.put(detail)
        elif not self._stopping:
            process.report(kind, detail)

    def whereabouts(self) -> tuple[str, str]:
        self._events.post("whereabouts", None)
        with contextlib.suppress(queue.Empty):
            return self._answers.get(timeout=2)
        return "", ""

    def kill(self, cause: str | None = None) -> None:
        """Without a cause it waits for `dismiss`, which knows how the run has ended."""
        self._stopping = True
        if cause is not None:
            self._events.post("leave", (1, cause))
        self.channel.hang_up()

    def stop(self) -> None:
        self.channel.close()

    def dismiss(self, status: int, cause: str) -> None:
        self._stopping = True
        self._events.post("leave", (status, cause))
        self.channel.close()

    def close(self) -> None:
        join_briefly([self._watcher] if self._watcher.ident else [])  # for its last log lines
        self._events.close()


def describe_loss(error: PeerLost) -> str:
    if isinstance(error.__cause__, ConnectionError):
        return "its connection closed, so its process has ended. That machine's log has the cause."
    return (
        f"it has not answered for {network.link_timeout():g} seconds, so its machine or the network is down. "
        f"To wait longer, set {network.LINK_TIMEOUT_VARIABLE}."
    )


class Team:
    def __init__(self, seat: WorkerInfo, members: list[Member], launcher: str) -> None:
        self.members, self._launcher = members, launcher
        self._seats = [seat, *(member.seat for member in members)]

    def place(self, towers: int, wanted: int | list[torch.device] | None, threads: int | None) -> Placement:
        count, seats = len(self._seats), self._seats[:towers]
        if len({seat.device.type for seat in seats}) > 1:
            without = checks.abridge(dict.fromkeys(seat.host for seat in seats if seat.device.type == "cpu"))
            raise ValueError(f"There is no GPU on {without}, though other machines have one. Give them all the same.")
        if wanted is not None and (len(wanted) if isinstance(wanted, list) else wanted) != count:
            logger.info("%s has started %d process(es), which takes the place of `devices`.", self._launcher, count)
        if count > towers:
            logger.warning("There are only %d tower(s), so %d of the %d processes idle.", towers, count - towers, count)
        threads = threads or default_threads(seats[0].device, min(seat.cores for seat in seats))
        own = [member.channel.own_address for member in self.members[: towers - 1]]
        address = next((one for one in own if not network.is_loopback(one)), network.LOOPBACK)
        devices, hosts, cards = zip(*((seat.device, seat.host, seat.card) for seat in seats), strict=True)
        return Placement(towers, devices, threads, hosts, cards, address if own else None)

    def enlist(self, placement: Placement) -> list[Member]:
        working = self.members[: len(placement.devices) - 1]
        for rank, member in enumerate(working, 1):
            member.start_watching(placement.name_of(rank))
        return working


@contextlib.contextmanager
def assembled(door: Listener, size: int, seat: WorkerInfo, launcher: str, seconds: float | None) -> Iterator[Team]:
    """Waits for ranks 1 and up. Afterwards they leave, with the chief's own exit status."""
    guests: dict[int, NetworkChannel] = {}
    members: list[Member] = []
    status, cause = 0, ""
    try:
        with contextlib.closing(door):
            _admit_all(door, size, guests, seconds)
        for rank in range(1, size):
            try:
                members.append(Member(rank, *(guests.pop(number) for number in guest_numbers(rank))))
            except PeerLost as error:
                raise TowerError(f"Rank {rank} was lost: {describe_loss(error)}") from None
        yield Team(seat, members, launcher)
    except BaseException as error:
        code = error.code or 0 if isinstance(error, SystemExit) else 130 if isinstance(error, KeyboardInterrupt) else 1
        status, cause = code if isinstance(code, int) else 1, f"{type(error).__name__}: {error}"
        raise
    finally:
        for member in members:
            member.dismiss(status, cause)
        for channel in guests.values():
            channel.close()
        for member in members:
            member.close()


def _admit_all(door: Listener, size: int, guests: dict[int, NetworkChannel], seconds: float | None) -> None:
    def missing() -> str:
        return checks.abridge(str(rank) for rank in range(1, size) if not guests.keys() >= {*guest_numbers(rank)})

    started = reminded = time.monotonic()
    while len(guests) < 2 * (size - 1):
        guests.update(door.admit(0.5))
        if seconds is not None and time.monotonic() - started > seconds:
            raise TowerError(
                f"Rank {missing()} did not reach the chief within {seconds:g} seconds. Check that machine's log, and "
                "that no firewall stands between the machines. If its start is just slow, raise the trainer's timeout."
            )
        if time.monotonic() - reminded > _REMIND_SECONDS:
            reminded = time.monotonic()
            logger.info("Waiting for rank %s.", missing())
