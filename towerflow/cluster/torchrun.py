"""Under torchrun, every process runs the script as far as the launch. There rank 0 leads, and the others work."""

import contextlib
import dataclasses
import datetime
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from towerflow.cluster.member import Membership
from towerflow.cluster.team import Team, WorkerInfo, assembled
from towerflow.errors import TowerError
from towerflow.processes import network, process
from towerflow.processes.channel import PeerLost
from towerflow.utils import linux, logger, torchrun_env

_KEY = "towerflow/invitation"


@contextlib.contextmanager
def joined(devices: int | list[torch.device] | None, timeout: float | None) -> Iterator[Team | None]:
    """Yields the team to rank 0, and None without torchrun. The other ranks exit in here."""
    rank = torchrun_env.torchrun_rank()
    if rank is None:
        if torchrun_env.ranks_have_left() and os.environ.get("WORLD_SIZE", "1") != "1":
            logger.warning("torchrun's other ranks left after the first launch, so this one uses only this machine.")
        yield None
        return
    size, here = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if size > 1 and not linux.is_linux():
        raise RuntimeError("Several processes need Linux. Run the script with plain python.")
    seat = WorkerInfo.here(_own_gpu(devices, here), max(linux.usable_cores() // here, 1))
    seconds = None if timeout is None else max(timeout, process.START_SECONDS)
    store = _open_store(seconds)
    if rank:
        _work(store, rank, seat, seconds)
    torchrun_env.spend_ranks()
    door = network.Listener(network.LOOPBACK if size == here else None)
    invitation = door.invitation(network.LOOPBACK if size == here else os.environ["MASTER_ADDR"])
    store.set(_KEY, json.dumps({**dataclasses.asdict(invitation), "token": invitation.token.hex()}))
    with assembled(door, size, seat, "torchrun", seconds) as team:
        yield team


def _own_gpu(devices: int | list[torch.device] | None, here: int) -> int | None:
    if not torch.cuda.is_available() or (isinstance(devices, list) and devices[0].type == "cpu"):
        return None
    if here > (count := torch.cuda.device_count()):
        raise ValueError(f"torchrun has started {here} processes on {count} GPU(s). Use --nproc-per-node gpu.")
    return int(os.environ.get("LOCAL_RANK", 0))


def _open_store(seconds: float | None) -> Any:
    return next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=seconds or 1e7)))[0]


def _work(store: Any, rank: int, seat: WorkerInfo, seconds: float | None) -> NoReturn:
    deadline, problem = time.monotonic() + (seconds or 1e7), "It has not got as far as the launch"
    while time.monotonic() < deadline:
        try:  # after a restart, the store may still hold the last chief's invitation
            if store.check([_KEY]):
                fields = json.loads(store.get(_KEY))
                invitation = network.Endpoint(**{**fields, "token": bytes.fromhex(fields["token"])})
                membership = Membership(invitation, rank, seat, _say_why)
                break
        except PeerLost as error:
            problem = str(error)
        except RuntimeError as error:
            raise TowerError(f"Rank {rank} stops, as rank 0's machine was lost before the launch: {error}") from None
        time.sleep(0.05)
    else:
        raise TowerError(
            f"Rank {rank} did not reach the chief within {seconds:g} seconds. {problem}. Check rank 0's log, and that "
            "no firewall stands between the machines. If its start is just slow, raise the trainer's timeout."
        )
    membership.pass_signals_on()
    raise SystemExit(membership.work())


def _say_why(status: int, text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        if text:
            print(text, file=sys.stderr, flush=True)
