"""Choosing channels_last, and putting a model back as it came."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from towerflow.towers import outputs
from towerflow.towers.replica import Replica
from towerflow.utils import seeding

_CONVOLUTIONS = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)


def has_convolutions(model: torch.nn.Module) -> bool:
    return any(isinstance(module, _CONVOLUTIONS) for module in model.modules())


def set_channels_last(model: torch.nn.Module, on: bool) -> None:
    """Convolutions follow their weights' format, so the inputs need no change."""
    for module in model.modules():
        if isinstance(module, _CONVOLUTIONS):
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(
                        memory_format=torch.channels_last if on else torch.contiguous_format
                    )


def takes_channels_last(replica: Replica, datapoint: Any, loss: str) -> bool:
    """Try a tower on a copy of the model. A fault of another kind will show in the real step."""
    try:
        with seeding.preserved_globals():
            named = replica.forward(replica.stager.to_host(datapoint), copy.deepcopy(replica.model))
            outputs.find_loss(named, loss).backward()
    except Exception:
        return False
    return True


@contextlib.contextmanager
def returning(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards the model has its first device and memory format, and memory of its own."""
    origins = {id(p): (p, p.device, p.stride(), p.data_ptr()) for p in model.parameters()}
    home = next((device for _, device, _, _ in origins.values()), torch.device("cpu"))
    try:
        yield
    finally:
        for parameter, device, strides, address in origins.values():
            parameter.grad = None
            if parameter.data_ptr() != address or parameter.stride() != strides:
                parameter.data = restrided(parameter, strides, device)
        if len({device for _, device, _, _ in origins.values()}) <= 1:
            model.to(home)


def laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse or tensor.stride() == parameter.stride():
        return tensor
    return restrided(tensor, parameter.stride(), tensor.device)


def restrided(tensor: torch.Tensor, strides: tuple[int, ...], device: torch.device) -> torch.Tensor:
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return result.copy_(tensor.detach())
