"""The task that Ray or Spark runs for each rank. It starts a fresh process, and passes messages to and from it."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from towerflow.cluster import rank as rank_process
from towerflow.cluster.base import Shards
from towerflow.processes import process
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.network import Endpoint


class _Relayed(process.Child):
    def __init__(self, name: str, driver: Channel) -> None:
        self._driver = driver
        super().__init__(name, rank_process.main)

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "left":
            self._stopping = True
        elif not self._stopping:
            self._driver.post(kind, detail)


def run(invitation: Endpoint, rank: int, gpu: int | None, cores: int, fetch_shards: Callable[[], Shards]) -> None:
    """Returns when the driver hangs up or is lost. The rank's process does not outlive that."""
    with contextlib.closing(invitation.accept(rank)) as driver:
        driver.expect_answers(invitation.link_timeout)
        child = _Relayed(f"Rank {rank}, on {socket.gethostname()},", driver)
        try:
            message = rank_process.Station(rank, gpu, cores, driver.own_address, fetch_shards())
            driver.post("ready", None)
            with contextlib.suppress(PeerLost):
                while True:
                    with contextlib.suppress(PeerLost):  # its watcher tells the driver why
                        child.channel.send(message)
                    message = driver.receive()
        finally:
            child.stop()
