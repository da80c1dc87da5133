"""The caller's side of one attempt on Ray or Spark: introduce the ranks, then pass on what they say."""

import contextlib
import dataclasses
import functools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from towerflow.cluster import agent
from towerflow.cluster.base import Cluster, Offer
from towerflow.cluster.rank import Briefing
from towerflow.errors import Interrupted, TowerError
from towerflow.processes import network
from towerflow.processes.channel import PeerLost
from towerflow.processes.serialization import Serialized
from towerflow.utils import checks, logger

_TICK_SECONDS = 0.1
_ARRIVAL_SECONDS = 600  # once there is room; the engine may still have an environment to install
_WIND_DOWN_SECONDS = 10  # for the chief to finish a checkpoint, after a worker is lost
_CAUSE_SECONDS = 1  # for a better account of a loss than the first


class WorkerLost(TowerError):
    """A process or a machine of the cluster is gone, through no fault of the user's code."""


class Attempt:
    """`own_signal` gives the stop signal that the caller has had, if any."""

    def __init__(
        self, job: Serialized, own_signal: Callable[[], int | None], on_stat: Callable[[int, str, float], None]
    ) -> None:
        self._job, self._own_signal, self._on_stat = job, own_signal, on_stat
        self._agents: dict[int, network.NetworkChannel] = {}
        self._inbox: queue.SimpleQueue[tuple[int, str, Any]] = queue.SimpleQueue()
        self._ready: set[int] = set()
        self._invitation: network.Endpoint | None = None
        self._started = self._told_to_stop = False
        self._loss: tuple[bool, str] | None = None  # whether it is an account at first hand, and the account
        self._give_up_at = float("inf")
        self.outside_signal: str | None = None  # says which rank was told to stop, if one was

    def run(self, cluster: Cluster, offer: Offer) -> Any:
        """Returns what the job does."""
        with contextlib.ExitStack() as stack:
            door = stack.enter_context(contextlib.closing(network.Listener(offer.listen_on)))
            task = functools.partial(agent.run, door.invitation(offer.reach_at))
            engine_failure = stack.enter_context(cluster.running(offer, task))
            stack.callback(self._hang_up)
            stack.callback(door.close)
            self._admit(door, offer, engine_failure)
            door.close()
            path = [os.path.abspath(entry) for entry in sys.path]
            self._briefing = Briefing(cluster.name, offer.count, os.getcwd(), path, network.link_timeout(), None)
            return self._listen(engine_failure)

    def _admit(self, door: network.Listener, offer: Offer, engine_failure: Callable[[], str | None]) -> None:
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while len(self._agents) < offer.count:
            for rank, channel in door.admit(_TICK_SECONDS).items():
                self._agents[rank] = channel
                channel.expect_answers(network.link_timeout())
                threading.Thread(target=self._read, args=(rank, channel), daemon=True).start()
            if self._own_signal():
                raise Interrupted
            if (problem := engine_failure()) or time.monotonic() > deadline:
                missing = checks.abridge(str(rank) for rank in range(offer.count) if rank not in self._agents)
                raise TowerError(
                    f"Rank {missing} did not start. Every machine needs towerflow, and must be able to connect to "
                    f"this one at {offer.reach_at}.\n{problem or ''}".strip()
                )

    def _read(self, rank: int, channel: network.NetworkChannel) -> None:
        try:
            while True:
                kind, detail = channel.receive()
                self._inbox.put((rank, kind, detail))
        except PeerLost:
            self._inbox.put((rank, "gone", f"Rank {rank}, at {channel.peer_address}, was lost."))
        except Exception as error:
            self._inbox.put((rank, "failed", f"A message from rank {rank} could not be read: {error!r}"))

    def _listen(self, engine_failure: Callable[[], str | None]) -> Any:
        while time.monotonic() < self._give_up_at or not self._inbox.empty():
            if number := self._own_signal():
                if not self._started:
                    raise Interrupted
                self._stop_chief(number)
            with contextlib.suppress(queue.Empty):
                rank, kind, detail = self._inbox.get(timeout=_TICK_SECONDS)
                if kind == "result":
                    return detail.open()
                self._hear(rank, kind, detail)
        first_hand, account = self._loss or (False, "")
        raise WorkerLost(account if first_hand else f"{account}\n{engine_failure() or ''}".strip())

    def _hear(self, rank: int, kind: str, detail: Any) -> None:
        if kind == "log":
            logger.log(detail[0], "%s", detail[1])
        elif kind == "stat":
            self._on_stat(*detail)
        elif kind == "ready":
            self._ready.add(rank)
            self._send(rank, dataclasses.replace(self._briefing, job=None if rank else self._job))
            self._invite([rank])
        elif kind == "invitation":
            self._invitation = detail
            self._invite(sorted(self._ready))
        elif kind == "started":
            self._started = True
        elif kind == "signal":
            self.outside_signal = self.outside_signal or f"Rank {rank} was sent {signal.Signals(detail).name}."
            self._stop_chief(detail)
        elif kind in ("lost", "gone"):
            self._note_loss(kind == "lost", detail, _WIND_DOWN_SECONDS if rank and self._started else _CAUSE_SECONDS)
        elif kind == "error" and (detail[2] or self._loss):
            self._note_loss(False, str(_unpack_error(*detail[:2])), _CAUSE_SECONDS)
        elif kind == "error":
            raise _unpack_error(*detail[:2])
        elif kind == "failed" and not self._loss:
            raise TowerError(detail)

    def _note_loss(self, first_hand: bool, account: str, seconds: float) -> None:
        if self._loss is None or first_hand > self._loss[0]:
            self._loss = first_hand, account
        self._give_up_at = min(self._give_up_at, time.monotonic() + seconds)

    def _invite(self, ranks: list[int]) -> None:
        for rank in filter(None, ranks if self._invitation else ()):
            self._send(rank, self._invitation)

    def _stop_chief(self, number: int) -> None:
        if not self._told_to_stop and 0 in self._ready:
            self._told_to_stop = True
            self._send(0, number)

    def _send(self, rank: int, message: Any) -> None:
        with contextlib.suppress(PeerLost):  # its reader says so
            self._agents[rank].send(message)

    def _hang_up(self) -> None:
        for channel in self._agents.values():
            channel.close()


def _unpack_error(packed: Serialized | None, trace: str) -> BaseException:
    """The chief's own exception if it can be had, with the chief's traceback as its cause."""
    remote = TowerError(f"In the chief:\n{trace}")
    with contextlib.suppress(Exception):
        if packed and isinstance(error := packed.open(), BaseException):
            error.__cause__ = None if isinstance(error, TowerError) else remote
            return error
    return remote
