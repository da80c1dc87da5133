"""Naming the remedy that fits when memory runs out. Data processes import this too, so it does without torch."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from towerflow.errors import TowerError
from towerflow.utils import linux, logger

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# How the activities begin in which no activations are alive. A worker is "working" when it connects, saves or loads.
_WITHOUT_ACTIVATIONS = ("building", "copying", "sharding", "updating", "applying", "encoding", "sharing", "working")
_NOTABLE_SHARE = 0.1
_MORE_TOWERS = (
    "Use more towers: with split_batch=True they share the same batch and take turns, so each needs less. "
    "A run with split_batch=True and a synchronous trainer can be resumed with them."
)
_SHARD = "Use SyncMultiGPUTrainerSharded, which divides them among the devices."
_SHARD_FURTHER = "more devices, smaller units or, on GPUs, offload=True."


class Budget(NamedTuple):
    """What a device needs besides activations, in bytes, and how much less it would with towers summed in place."""

    needed: int
    spared_in_place: int
    is_sharded: bool


_budget: Budget | None = None


def note(budget: Budget | None) -> None:
    """Tell this process what its device needs in the launch under way, or with None that this is not known."""
    global _budget
    _budget = budget


@contextlib.contextmanager
def for_one_launch() -> Iterator[None]:
    """Log the remedy if the chief runs out of memory outside its devices' work, and forget the budget afterwards."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, TowerError) and (advice := advice_on(error, "" if _budget else "building")):
            logger.error("%s", advice.strip())
        raise
    finally:
        note(None)


def describe_size(size: float) -> str:
    """Return a number of bytes in the unit that suits it."""
    name, unit = next((item for item in reversed(_UNITS.items()) if size >= item[1]), ("bytes", 1))
    return f"{size / unit:.{1 if unit > 1 else 0}f} {name}"


def advice_on(error: BaseException, activity: str) -> str:
    """Return a line to append to the message of an `error` that says that memory ran out, or else an empty string."""
    text, torch = str(error), sys.modules.get("torch")
    is_typed = isinstance(error, (MemoryError, getattr(torch, "OutOfMemoryError", MemoryError)))
    if not (is_typed or "out of memory" in text or "can't allocate memory" in text):
        return ""
    held = torch.cuda.memory_allocated() if torch and "CUDA" in text else linux.peak_memory()
    asked = re.search(rf"to allocate ([\d.]+) ({'|'.join(_UNITS)})", text)
    wanted = held + (float(asked[1]) * _UNITS[asked[2]] if asked else 0)
    return f"\nThe device is out of memory. {remedy(activity, wanted)}"


def remedy(activity: str, wanted: float) -> str:
    """Return what to change if a device could not have `wanted` bytes in all, during `activity`."""
    budget, is_the_model = _budget, activity.startswith(_WITHOUT_ACTIVATIONS)
    if budget is None:  # the trainer is not known either
        sharding = f"The weights do not fit. {_SHARD} If you do already, use {_SHARD_FURTHER}"
        return sharding if is_the_model else _MORE_TOWERS
    sentences = [_MORE_TOWERS]
    if is_the_model or budget.needed > wanted / 2:
        sentences = [f"Weights, gradients and optimizer state take {describe_size(budget.needed)} on a device."]
        sentences.append(f"Use {_SHARD_FURTHER}" if budget.is_sharded else _SHARD)
    if budget.spared_in_place > _NOTABLE_SHARE * (budget.needed if is_the_model else wanted):
        spared = describe_size(budget.spared_in_place)
        sentences.append(f"Or use SyncMultiGPUTrainerReplicated, which sums the towers in place, in {spared} less.")
    return " ".join(sentences)
