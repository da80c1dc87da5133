"""What `trainer.get_stats()` returns."""

import collections
import statistics
from typing import Any

from towerflow.placement import Placement

Reading = dict[str, Any]  # of one device's meter


class RunStats:
    """The user's own timings, and the devices' `last_readings` once a run has ended without a failure."""

    def __init__(self) -> None:
        self.last_readings: list[Reading] | None = None
        self._own_seconds: dict[str, float] = collections.defaultdict(float)

    def keep(self, readings: list[Reading]) -> None:
        """Keep the devices' last readings."""
        self.last_readings = readings

    def add_time(self, name: str, seconds: float) -> None:
        """Add to one of the user's own timings."""
        self._own_seconds[name] += float(seconds)

    def summarise(self, readings: list[Reading], placement: Placement) -> dict[str, Any]:
        """Return the stats of the whole run, with each device's under "devices"."""
        devices = [
            {"device": str(device), "towers": list(placement.towers_of(rank)), **reading}
            for rank, (device, reading) in enumerate(zip(placement.devices, readings, strict=True))
        ]
        busy = [device["computation_time_ms"] for device in devices]
        return {
            **{name: statistics.fmean(d[name] for d in devices) for name in devices[0] if name.endswith("_time_ms")},
            **{name: sum(device[name] for device in devices) for name in ("samples", "bytes_sent")},
            "memory_usage_mb": max(device["memory_usage_mb"] for device in devices),
            **{name: devices[0][name] for name in ("gradient_norms_before", "gradient_norms_after")},
            "load_balance_efficiency": statistics.fmean(busy) / max(busy) if any(busy) else 1.0,
            "own_time_ms": {name: 1000 * seconds for name, seconds in self._own_seconds.items()},
            "devices": devices,
        }
