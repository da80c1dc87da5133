"""What `trainer.get_stats()` returns."""

import statistics
from typing import Any

from towerflow.placement import Placement


def summarise(readings: list[dict[str, Any]], placement: Placement, own_seconds: dict[str, float]) -> dict[str, Any]:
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
        "own_time_ms": {name: 1000 * seconds for name, seconds in own_seconds.items()},
        "devices": devices,
    }
