"""Tracking memory."""

import re
from collections.abc import Sequence

from towerflow.callbacks.base import Callback
from towerflow.utils import checks, linux, logger


class GPUMemoryTracker(Callback):
    """Logs `PeakMemory(MB)/gpu:<id>`: the most that tensors have taken since the launch. Ids are CUDA's."""

    _needs_towers = True
    _trigger_is_quick = True

    def __init__(self, devices: Sequence[int | str] = (0,)) -> None:
        self._wanted = [_gpu_id(device) for device in ([devices] if isinstance(devices, (int, str)) else devices)]

    def _before_train(self) -> None:
        in_use = sorted({device.index for device in self.trainer.placement.devices_here if device.type == "cuda"})
        self._ids = [index for index in self._wanted if index in in_use]
        if not in_use:
            logger.warning("GPUMemoryTracker found no GPU in use, so it tracks nothing.")
            return
        if self._ids != self._wanted:
            logger.warning("GPUMemoryTracker was given the GPUs %s, but the run uses %s.", self._wanted, in_use)
        pool = self.trainer.train_session.pool
        pool.run(pool.worker.meter.reset_gpu_peak)

    def _trigger(self) -> None:
        pool, placement = self.trainer.train_session.pool, self.trainer.placement
        peaks = pool.run(pool.worker.meter.peak_memory) if self._ids else []
        for index in self._ids:
            own = (peaks[rank] for rank in placement.ranks_beside(0) if placement.devices[rank].index == index)
            self.trainer.monitors.put_scalar(f"PeakMemory(MB)/gpu:{index}", sum(own) / 1e6)


PeakMemoryTracker = GPUMemoryTracker


def _gpu_id(device: int | str) -> int:
    match = re.fullmatch(r"(?:/?(?:device:)?(?:gpu|cuda):)?(\d+)", str(device), re.IGNORECASE)
    if not match:
        raise ValueError(f"A GPU is named by a number or as 'gpu:0', not {device!r}.")
    return int(match[1])


class HostMemoryTracker(Callback):
    """Logs `HostFreeMemory (GB)`, the machine's available memory in GiB."""

    _trigger_is_quick = True

    def _setup_graph(self) -> None:
        logger.info("The machine has %.2f GiB of memory available.", self._available())

    def _available(self) -> float:
        if linux.is_linux():
            return linux.available_memory() / 2**30
        return checks.import_extra("psutil", "psutil").virtual_memory().available / 2**30

    def _trigger(self) -> None:
        self.trainer.monitors.put_scalar("HostFreeMemory (GB)", self._available())
