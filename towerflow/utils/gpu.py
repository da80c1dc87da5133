"""Counting GPUs, and finding them in NVML."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import pynvml


def get_num_gpu() -> int:
    """Return the number of entries in CUDA_VISIBLE_DEVICES if it is set, or else of the machine's GPUs."""
    if (entries := _visible_entries()) is not None:
        return len(entries)
    import torch

    return torch.cuda.device_count()


def _visible_entries() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES. Like CUDA, stop at the first that names no GPU, such as -1."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    entries = (entry.strip() for entry in listed.split(","))
    return list(itertools.takewhile(lambda entry: entry.isdigit() or entry[:4] in ("GPU-", "MIG-"), entries))


@contextlib.contextmanager
def nvml_cards() -> Iterator[dict[int, Any]]:
    """Open NVML and yield its handle for each GPU, by the index that nvidia-smi shows. No driver gives none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield {}
        return
    try:
        cards = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # a container may be denied some cards
                cards[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        yield cards
    finally:
        pynvml.nvmlShutdown()


def visible_cards(cards: dict[int, Any], cuda_indices: list[int] | None = None) -> list[int]:
    """Return the keys of `cards` that stand for the given CUDA devices, or for all visible ones.

    CUDA may number the cards differently, so they are matched by UUID wherever CUDA can tell it.
    """
    import torch

    if torch.cuda.is_available():
        indices = cuda_indices or range(torch.cuda.device_count())
        entries: list[str] | None = [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in indices]
    else:
        entries = _visible_entries()
    if entries is None:
        return list(cards)
    uuids = {index: pynvml.nvmlDeviceGetUUID(handle) for index, handle in cards.items()}
    found = (i for entry in entries for i, uuid in uuids.items() if entry == str(i) or uuid.startswith(entry))
    return list(dict.fromkeys(found))
