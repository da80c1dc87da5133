"""One rank on Ray or Spark: the task that the engine runs, and the fresh process that this task starts.

Engines reuse and fork their workers, so the task only relays messages between the rank's process and the driver.
"""

import contextlib
import os
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from towerflow.cluster.base import Shards
from towerflow.errors import TowerError
from towerflow.processes import network, process
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.serialization import Known, Serialized

_own_shards: Shards = {}


class RankSetup(NamedTuple):
    """The driver's first message to a rank. Only rank 0 gets the `job`, which `Driver` describes."""

    launcher: str
    world_size: int
    working_dir: str
    sys_path: list[str]
    link_timeout: float
    job: Serialized | None


class _RankProcess(process.Child):
    """A rank's process, whose events all go to the driver until it says that it is about to exit."""

    def __init__(self, name: str, driver: Channel) -> None:
        self._driver = driver
        super().__init__(name, _main)

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "exiting":
            self._stopping = True
        elif not self._stopping:
            self._driver.post(kind, detail)


def run_task(endpoint: network.Endpoint, rank: int, gpu: int | None, cores: int, fetch: Callable[[], Shards]) -> None:
    """Run a `base.Task` for the driver at `endpoint`. The rank's process ends when the driver hangs up or is lost."""
    with contextlib.closing(endpoint.connect(rank)) as driver:
        driver.keep_alive(endpoint.link_timeout)
        child = _RankProcess(f"Rank {rank}, on {socket.gethostname()},", driver)
        try:
            with contextlib.suppress(PeerLost):
                setup = driver.receive()  # before the slow fetch, as a large job that stays unread breaks the link
                child.send((setup, rank, gpu, cores, driver.own_address, fetch()))
                while True:
                    child.send(driver.receive())
        finally:
            child.stop()


def _main(channel: Channel) -> None:
    """Rank 0 becomes the chief and runs the job. The other ranks are sent its endpoint, and work for it."""
    with process.importing_quickly():  # this imports torch, which the task should not pay for
        from towerflow.cluster.remote_workers import ChiefConnection, WorkerInfo, gather_workers

    setup: RankSetup
    setup, rank, gpu, cores, address, shards = channel.receive()
    _own_shards.update(shards)
    sys.path += [entry for entry in setup.sys_path if entry not in sys.path]
    os.environ[network.LINK_TIMEOUT_VARIABLE] = str(setup.link_timeout)
    with contextlib.suppress(OSError):  # this machine may not have the folder
        os.chdir(setup.working_dir)
    info = WorkerInfo.here(gpu, cores)
    if setup.job is None:
        try:
            chief = ChiefConnection(channel.receive(), rank, info, lambda *_: process.tell_parent("exiting", None))
        except PeerLost as error:
            raise TowerError(f"Rank {rank} cannot reach the chief. {error}. Check the firewall.") from None
        chief.serve()
    else:
        listener, world = network.Listener(address, address), None
        process.tell_parent("endpoint", listener.endpoint)
        try:
            job = unpack(setup.job)
            with gather_workers(listener, setup.world_size, info, setup.launcher, process.START_SECONDS) as world:
                process.tell_parent("started", None)
                result = job(world, channel)
            process.tell_parent("result", Serialized.pack(result))
        except BaseException as error:
            packed, lost_worker = None, world is not None and any(worker.is_lost for worker in world.workers)
            with contextlib.suppress(Exception):  # one that cannot be pickled is told by its traceback
                packed = Serialized.pack(error)
            process.tell_parent("error", (packed, traceback.format_exc(), lost_worker))
    process.tell_parent("exiting", None)


def take_shards(name: str) -> list[Any]:
    """Return the shards of the dataset `name` that the engine has assigned to this rank. They are given only once."""
    return _own_shards.pop(name)


def unpack(packed: Serialized, known: Known = ()) -> Any:
    """Return `packed.open(known)`, or raise a TowerError that says how to get a missing module to the cluster."""
    try:
        return packed.open(known)
    except (ImportError, AttributeError) as error:
        raise TowerError(
            f"The config cannot be unpacked on the cluster: {error}. Every machine needs the modules that it uses: "
            "install them, or send them with Ray's runtime_env or Spark's --py-files."
        ) from error
