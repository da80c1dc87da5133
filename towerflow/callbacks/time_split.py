"""Splitting an epoch's time among its phases, and advising on what holds the run back."""

import collections
import statistics
from typing import TYPE_CHECKING

from towerflow.dataflow.stage import in_data_processes
from towerflow.launches import PHASES
from towerflow.utils import logger

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer

# One device's seconds in each phase, and its "samples".
Reading = dict[str, float]

_STAT_NAMES = ("data", "computation", "communication", "waiting", "callback")
_LEAST_SECONDS = 1  # shorter epochs are judged together
_DATA_SHARE, _EXCHANGE_SHARE, _SLOW_DEVICE_SHARE = 0.3, 0.5, 0.2
_SLOW_DEVICE_RATIO = 1.5
_MESSAGE_SECONDS = 0.001  # a data process cannot deliver a step's data much faster
_PROCESS_START_SECONDS = 30


def read_devices(trainer: "TowerTrainer") -> list[Reading]:
    """Return each device's totals since the launch's first step."""
    pairs = list(zip(PHASES, _STAT_NAMES, strict=True))
    return [
        {"samples": device["samples"], **{phase: device[f"{name}_time_ms"] / 1000 for phase, name in pairs}}
        for device in trainer.get_stats()["devices"]
    ]


def split(devices: list[Reading], seconds: float) -> dict[str, float]:
    """Divide `seconds` among the phases. Others wait for each phase's slowest device, so its time is the run's."""
    data, compute, callbacks = (max(device[phase] for device in devices) for phase in ("data", "compute", "callbacks"))
    exchange = min(device["exchange"] for device in devices)  # a quicker device waits inside its collectives
    if len(devices) > 1:
        exchange = max(exchange, seconds - data - compute - callbacks)
    parts = {"data": data, "compute": compute, "exchange": exchange, "callbacks": callbacks}
    total = sum(parts.values()) or 1  # more than `seconds` where phases overlap
    return {phase: seconds * part / total for phase, part in parts.items()}


class Adviser:
    """Logs each piece of advice once. Slow callbacks are named by the loop's clock, which times each of them."""

    def __init__(self, trainer: "TowerTrainer") -> None:
        self._trainer, self._is_asynchronous = trainer, trainer.make_strategy().is_asynchronous
        self._given: set[str] = set()
        self._is_first = True
        self._forget()

    def _forget(self) -> None:
        self._devices: list[Reading] = [collections.defaultdict(float) for _ in self._trainer.placement.devices]
        self._seconds, self._steps = 0.0, 0

    def consider(self, devices: list[Reading], seconds: float, steps: int) -> None:
        """Add an epoch's readings, `seconds` and `steps`, and log any advice once there is enough to judge by."""
        for total, device in zip(self._devices, devices, strict=True):
            for name, value in device.items():
                total[name] += value
        self._seconds += seconds
        self._steps += steps
        if self._seconds >= _LEAST_SECONDS:
            parts = split(self._devices, self._seconds)
            self._judge_data(parts["data"])
            self._judge_devices()
            self._judge_exchange(parts["exchange"])
            self._is_first = False
            self._forget()

    def _advise(self, topic: str, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            logger.info("%s", message)

    def _judge_data(self, seconds: float) -> None:
        if seconds < max(_DATA_SHARE * self._seconds, _MESSAGE_SECONDS * self._steps):
            return
        feed = self._trainer.feed
        may_be_starting = self._is_first and seconds < _PROCESS_START_SECONDS
        if may_be_starting and feed.flow is not None and in_data_processes(feed.flow):
            return
        if feed.flow is None:
            fix = "That is your loop between its steps. Prepare its batches ahead, in a MultiProcessRunner."
        elif feed.indexed:
            fix = "Use more data workers: MultiProcessRunner(dataflow, num_prefetch=16, num_proc=4), or raise num_proc."
        else:
            fix = (
                "The dataflow is streamed, so MultiProcessRunner only reads it ahead. Use more data workers for its "
                "costly part: MultiProcessMapData's num_proc, a DataLoader's num_workers, or a queue's producers."
            )
        cores = (
            " Unless they wait for a disk or a network, they need spare cores."
            if self._trainer.placement.on_cpus
            else ""
        )
        self._advise("data", f"Data takes {seconds / self._seconds:.0%} of the time. {fix}{cores}")

    def _judge_devices(self) -> None:
        """Name a slow device, by its time for a sample, as devices may have unequal numbers of towers."""
        paces = {rank: d["compute"] / d["samples"] for rank, d in enumerate(self._devices) if d["samples"]}
        for rank, pace in paces.items():
            others = [other for number, other in paces.items() if number != rank]
            if not others or (self._is_asynchronous and rank == 0):  # whose time includes everyone's updates
                continue
            usual = statistics.median(others)
            lost = (pace - usual) * self._devices[rank]["samples"]
            if pace >= _SLOW_DEVICE_RATIO * usual > 0 and lost >= _SLOW_DEVICE_SHARE * self._seconds:
                name = self._trainer.placement.name_of(rank)
                instead = "" if self._is_asynchronous else " AsyncMultiGPUTrainer would not wait for it."
                self._advise(
                    name,
                    f"{name} is slow: it takes {pace / usual:.1f} times as long for a sample as the others. "
                    f"Look for another program on it, or leave it out of devices.{instead}",
                )

    def _judge_exchange(self, seconds: float) -> None:
        if len(self._devices) > 1 and seconds >= _EXCHANGE_SHARE * self._seconds:
            self._advise(
                "exchange",
                f"Exchange takes {seconds / self._seconds:.0%} of the time. Use larger batches or fewer devices, "
                "or exchange less often: ParameterAveragingTrainer with a higher averaging_frequency.",
            )
