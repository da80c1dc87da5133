"""One rank's process on Ray or Spark: rank 0 leads the job, and the others work for it."""

import contextlib
import os
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from towerflow.cluster.base import Shards
from towerflow.errors import TowerError
from towerflow.processes import network, process
from towerflow.processes.channel import Channel, PeerLost
from towerflow.processes.serialization import Serialized

own_shards: Shards = {}  # what the engine has dealt to this process


@dataclass
class Station:
    """From the agent."""

    rank: int
    gpu: int | None
    cores: int
    address: str
    shards: Shards


@dataclass
class Briefing:
    """From the driver. Only rank 0 gets the `job`, a function of the team and of the channel that brings signals."""

    launcher: str
    size: int
    folder: str
    path: list[str]
    link_timeout: float
    job: Serialized | None


def main(channel: Channel) -> None:
    with process.importing_quickly():
        from towerflow.cluster import member, team  # they import torch, which the agent should not pay for

    station, briefing = channel.receive(), channel.receive()
    own_shards.update(station.shards)
    sys.path += [entry for entry in briefing.path if entry not in sys.path]
    os.environ[network.LINK_TIMEOUT_VARIABLE] = str(briefing.link_timeout)
    with contextlib.suppress(OSError):  # this machine may not have it
        os.chdir(briefing.folder)
    seat = team.WorkerInfo.here(station.gpu, station.cores)
    if station.rank:
        try:
            membership = member.Membership(channel.receive(), station.rank, seat, _say_goodbye)
        except PeerLost as error:
            raise TowerError(f"Rank {station.rank} cannot reach the chief. {error}. Check the firewall.") from None
        membership.work()
    else:
        door, crew = network.Listener(station.address), None
        process.tell_parent("invitation", door.invitation(station.address))
        try:
            job = unpack(briefing.job)
            with team.assembled(door, briefing.size, seat, briefing.launcher, process.START_SECONDS) as crew:
                process.tell_parent("started", None)
                result = job(crew, channel)
            process.tell_parent("result", Serialized.pack(result))
        except BaseException as error:
            lost = crew is not None and any(worker.is_lost for worker in crew.members)
            process.tell_parent("error", (_pack_error(error), traceback.format_exc(), lost))
    _say_goodbye()


def unpack(parcel: Serialized, known: Any = ()) -> Any:
    try:
        return parcel.open(known)
    except (ImportError, AttributeError) as error:
        raise TowerError(
            f"The config cannot be unpacked on the cluster: {error}. Every machine needs the modules that it uses: "
            "install them, or send them with Ray's runtime_env or Spark's --py-files."
        ) from error


def _pack_error(error: BaseException) -> Serialized | None:
    with contextlib.suppress(Exception):
        return Serialized.pack(error)
    return None


def _say_goodbye(*_: Any) -> None:
    process.tell_parent("left", None)
