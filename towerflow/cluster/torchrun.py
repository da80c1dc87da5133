"""Under torchrun, every process runs the script as far as the launch. There rank 0 becomes the chief."""

import contextlib
import dataclasses
import datetime
import json
import os
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from towerflow.cluster.remote_workers import ChiefConnection, WorkerInfo, World, gather_workers
from towerflow.errors import TowerError
from towerflow.placement import DEVICES_VARIABLE, forced_devices
from towerflow.processes import network, process
from towerflow.processes.channel import PeerLost
from towerflow.utils import linux, logger, torchrun_env

_KEY = "towerflow/endpoint"  # in torchrun's store, where rank 0 tells the others how to reach it


@contextlib.contextmanager
def joined(devices: int | list[torch.device] | None, timeout: float | None) -> Iterator[World | None]:
    """Yield all ranks to rank 0, or None without torchrun, given the trainer's settings. Other ranks exit in here."""
    rank = torchrun_env.torchrun_rank()
    if rank is None:
        if torchrun_env.ranks_have_left() and os.environ.get("WORLD_SIZE", "1") != "1":
            logger.warning("torchrun's other ranks left after the first launch, so this one uses only this machine.")
        yield None
        return
    size, local_size = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if (forced := forced_devices()) and forced != size:
        raise ValueError(f"{DEVICES_VARIABLE}={forced}, but torchrun has started {size} processes. Use plain python.")
    if size > 1 and not linux.is_linux():
        raise RuntimeError("Several processes need Linux. Run the script with plain python.")
    info = WorkerInfo.here(_own_gpu(devices, local_size), max(linux.usable_cores() // local_size, 1))
    seconds = None if timeout is None else max(timeout, process.START_SECONDS)
    store = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=seconds or 1e7)))[0]
    if rank:
        chief = _connect_to_chief(store, rank, info, seconds)
        chief.forward_signals()
        raise SystemExit(chief.serve())
    torchrun_env.spend_ranks()
    addresses = (network.LOOPBACK, network.LOOPBACK) if size == local_size else (None, os.environ["MASTER_ADDR"])
    listener = network.Listener(*addresses)
    store.set(_KEY, json.dumps({**dataclasses.asdict(listener.endpoint), "token": listener.endpoint.token.hex()}))
    with gather_workers(listener, size, info, "torchrun", seconds) as world:
        yield world


def _own_gpu(devices: int | list[torch.device] | None, local_size: int) -> int | None:
    if not torch.cuda.is_available() or (isinstance(devices, list) and devices[0].type == "cpu"):
        return None
    if local_size > (count := torch.cuda.device_count()):
        raise ValueError(f"torchrun has started {local_size} processes on {count} GPU(s). Use --nproc-per-node gpu.")
    return int(os.environ.get("LOCAL_RANK", 0))


def _connect_to_chief(store: dist.Store, rank: int, info: WorkerInfo, seconds: float | None) -> ChiefConnection:
    deadline, problem = time.monotonic() + (seconds or 1e7), "It has not got as far as the launch"
    while time.monotonic() < deadline:
        try:  # after a restart, the store may still hold the last chief's endpoint
            if store.check([_KEY]):
                fields = json.loads(store.get(_KEY))
                endpoint = network.Endpoint(**{**fields, "token": bytes.fromhex(fields["token"])})
                return ChiefConnection(endpoint, rank, info, _say_why)
        except PeerLost as error:
            problem = str(error)
        except RuntimeError as error:
            raise TowerError(f"Rank {rank} stops, as rank 0's machine was lost before the launch: {error}") from None
        time.sleep(0.05)
    raise TowerError(
        f"Rank {rank} did not reach the chief within {seconds:g} seconds. {problem}. Check rank 0's log, and that "
        "no firewall stands between the machines. If its start is just slow, raise the trainer's timeout."
    )


def _say_why(status: int, text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        if text:
            print(text, file=sys.stderr, flush=True)
