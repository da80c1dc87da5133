"""The part of a config that every device needs, and setting a process up by it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from towerflow.device import batch_norm
from towerflow.placement import Placement
from towerflow.utils import linux

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# torch.compile's modes, each with its equivalent that records no CUDA graphs.
COMPILE_MODES = {
    "default": "default",
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
    "max-autotune-no-cudagraphs": "max-autotune-no-cudagraphs",
}


class Settings(NamedTuple):
    """`TrainConfig`'s fields, then what a user's own loop needs, and then what the trainer and its strategy are."""

    seed: int
    precision: str
    clip_grad_norm: float | None
    compile: bool | str
    gpu_memory_fraction: float | None
    cast_inputs: bool
    keeps_gradients: bool
    towers: int
    runs_in_lockstep: bool
    is_asynchronous: bool
    is_sharded: bool = False
    skips_nonfinite: bool = False
    trains: bool = True


def autocast(device: torch.device, precision: str) -> Any:
    """Return the context in which forward runs at this precision."""
    dtype = PRECISIONS[precision]
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextlib.contextmanager
def using_device(placement: Placement, rank: int, settings: Settings) -> Iterator[None]:
    """Set this process up for its device, and undo that afterwards."""
    device = placement.devices[rank]
    with contextlib.ExitStack() as stack:
        if placement.threads is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(placement.threads)
        if device.type == "cpu":
            stack.enter_context(linux.keeping_freed_memory())
            stack.enter_context(batch_norm.corrected_backward())
        if device.type == "cuda":
            stack.callback(torch.cuda.set_device, torch.cuda.current_device() if rank == 0 else device)
            torch.cuda.set_device(device)
            if settings.gpu_memory_fraction is not None:
                torch.cuda.set_per_process_memory_fraction(settings.gpu_memory_fraction, device)
                stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        stack.enter_context(torch.enable_grad())
        yield
