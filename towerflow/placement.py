"""Which towers run on which devices."""

import functools
import numbers
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from towerflow.dataflow.datapoints import part_range
from towerflow.utils import checks, linux, logger

_MOST_THREADS_FOR_A_GPU = 4
DEVICES_VARIABLE = "TOWERFLOW_DEVICES"


class Hardware(NamedTuple):
    """What a trainer's arguments ask for. `place` turns it into a `Placement`."""

    towers: int
    gpu_ids: list[int] | None
    devices: int | list[torch.device] | None
    threads: int | None


@dataclass(frozen=True)
class Placement:
    """The devices of a launch, by rank. Each runs a run of consecutive towers, and rank 0 is the chief."""

    towers: int
    devices: tuple[torch.device, ...]
    threads: int | None  # for each device; None leaves torch's own choice
    # Where another program has started the workers: each one's machine and GPU, and how they reach the chief.
    hosts: tuple[str, ...] = ()
    cards: tuple[str, ...] = ()
    address: str | None = None

    def towers_of(self, rank: int) -> range:
        """Return the towers that a device runs."""
        return self._spans[rank]

    @functools.cached_property
    def _spans(self) -> list[range]:
        return [part_range(self.towers, rank, len(self.devices)) for rank in range(len(self.devices))]

    def by_device(self, each_towers: list[Any]) -> list[list[Any]]:
        """Cut a list with an entry for each tower into a list for each device."""
        return [each_towers[span.start : span.stop] for span in self._spans]

    def rank_of(self, tower: int) -> int:
        """Return the device that runs a tower."""
        return next(rank for rank, span in enumerate(self._spans) if tower in span)

    @property
    def on_cpus(self) -> bool:
        """Whether the devices are CPU processes."""
        return self.devices[0].type == "cpu"

    @property
    def is_networked(self) -> bool:
        """Whether the workers are reached over TCP, and so share no memory with the chief."""
        return self.address is not None

    @property
    def has_distinct_gpus(self) -> bool:
        """Whether each device is a GPU of its own."""
        return self.devices[0].type == "cuda" and len(set(self.cards or self.devices)) == len(self.devices)

    def ranks_beside(self, rank: int) -> list[int]:
        """Return the ranks on this rank's machine, itself included."""
        return [other for other in range(len(self.devices)) if not self.hosts or self.hosts[other] == self.hosts[rank]]

    @property
    def devices_here(self) -> tuple[torch.device, ...]:
        """The devices on the chief's machine."""
        return tuple(self.devices[rank] for rank in self.ranks_beside(0))

    def _where(self, rank: int) -> str:
        return f"{self.devices[rank]} on {self.hosts[rank]}" if self.hosts else str(self.devices[rank])

    def name_of(self, rank: int) -> str:
        """Return a device's name for messages."""
        return f"Device {rank} ({self._where(rank)}, {name_towers(self.towers_of(rank))})"

    def describe(self) -> None:
        """Log where each tower runs."""
        if self.on_cpus:
            reason = "The GPUs are not used" if torch.cuda.is_available() else "No GPU was found"
            logger.info("%s, so the model runs on the CPU, with %d thread(s) a device.", reason, self.threads)
        for rank in range(len(self.devices)):
            role = "a worker process" if rank else "the chief" if self.hosts else "this process"
            towers = name_towers(self.towers_of(rank))
            logger.info("Device %d (%s, in %s) runs %s.", rank, self._where(rank), role, towers)


def name_towers(towers: range) -> str:
    """Return the towers' names for messages."""
    return f"tower {towers[0]}" if len(towers) == 1 else f"towers {towers[0]} to {towers[-1]}"


def count_towers(gpus: Any) -> tuple[int, list[int] | None]:
    """Return the number of towers that a trainer's first argument means, and their GPU ids if it lists them."""
    if isinstance(gpus, (list, tuple, range)):
        ids = [checks.whole_number("A GPU id", gpu, minimum=0) for gpu in gpus]
        return max(len(ids), 1), ids or None
    return max(checks.whole_number("gpus, the number of towers,", gpus, minimum=0), 1), None


def check_devices(devices: Any) -> int | list[torch.device] | None:
    """Return a trainer's `devices` argument as a count, a list of torch devices or None, or raise."""
    if devices is None or isinstance(devices, numbers.Number):
        return None if devices is None else checks.whole_number("devices", devices)
    try:
        listed = [torch.device(d) for d in ([devices] if isinstance(devices, (str, torch.device)) else devices)]
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"devices must be a count or a list such as ['cuda:0', 'cuda:1']: {error}") from None
    if len({device.type for device in listed}) != 1:
        raise ValueError(f"devices must list one or more devices of one kind, not {devices!r}.")
    return listed


def forced_devices() -> int | None:
    """Return the number of this machine's devices that the environment limits every launch to, if it sets one."""
    if not (text := os.environ.get(DEVICES_VARIABLE, "").strip()):
        return None
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{DEVICES_VARIABLE} must be a number of devices, such as 1, not {text!r}.")
    return int(text)


def as_forced(hardware: Hardware) -> Hardware:
    """Return the hardware with the environment's number of devices. Listed GPUs give way if this machine has none."""
    if (count := forced_devices()) is None:
        return hardware
    logger.info("%s=%d overrides the trainer's devices and any cluster.", DEVICES_VARIABLE, count)
    listed = hardware.devices if isinstance(hardware.devices, list) else []
    is_usable = listed and (listed[0].type != "cuda" or _count_gpus())
    return hardware._replace(devices=listed[:count] if is_usable else count)


def place(
    towers: int, gpu_ids: list[int] | None, devices: int | list[torch.device] | None, threads: int | None
) -> Placement:
    """Choose this machine's devices for a trainer's settings."""
    chosen = devices if isinstance(devices, list) else _choose(gpu_ids, devices)
    chosen = [torch.device("cuda", device.index or 0) if device.type == "cuda" else device for device in chosen]
    if len(chosen) > towers and devices is not None:
        logger.info("There are only %d tower(s), so only as many of the %d devices are used.", towers, len(chosen))
    chosen = chosen[:towers]
    if len(chosen) > 1 and not linux.is_linux():
        logger.info("Several devices need Linux, so all towers take turns on %s.", chosen[0])
        chosen = chosen[:1]
    for device in chosen:
        if device.type == "cuda" and device.index >= _count_gpus():
            raise ValueError(
                f"There is no {device}: {_count_gpus()} GPU(s) are visible. Check CUDA_VISIBLE_DEVICES, "
                "or give a number of towers and let the trainer choose the devices."
            )
    return Placement(towers, tuple(chosen), threads or default_threads(chosen[0], linux.usable_cores() // len(chosen)))


def default_threads(device: torch.device, cores: int) -> int | None:
    """Return torch's thread count for a process with these cores. On a GPU they only copy, so few are enough."""
    if device.type == "cuda":
        return max(min(cores, torch.get_num_threads(), _MOST_THREADS_FOR_A_GPU), 1)
    return max(cores, 1) if device.type == "cpu" else None


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _choose(gpu_ids: list[int] | None, count: int | None) -> list[torch.device]:
    if _count_gpus():
        ids = list(dict.fromkeys(gpu_ids or range(_count_gpus())))
        if count is not None and count > len(ids):
            raise ValueError(f"devices={count}, but only {len(ids)} GPU(s) are visible or listed. Lower it.")
        return [torch.device("cuda", gpu) for gpu in ids[:count]]
    if torch.backends.mps.is_available():
        return [torch.device("mps")] * (count or 1)
    return [torch.device("cpu")] * (count or linux.usable_cores())
