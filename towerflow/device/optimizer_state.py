"""Loading, joining and moving an optimizer's state."""

from typing import Any

import torch

from towerflow.torch_utils import tensors


def join_shares(shares: list[list[dict[str, Any]] | None]) -> list[dict[str, Any]]:
    """Return each optimizer's whole `state_dict`, from what each device's `export_state` returned."""
    wholes, *others = (share for share in shares if share is not None)
    for index, whole in enumerate(wholes) if others else ():
        state = {**whole["state"], **{k: v for other in others for k, v in other[index]["state"].items()}}
        whole["state"] = dict(sorted(state.items()))
    return wholes


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load a `state_dict`, which is not copied. The groups stay the same objects, as a callback may hold them."""
    held = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    for index, group in enumerate(held):
        group.update(optimizer.param_groups[index])
        optimizer.param_groups[index] = group


def conform(optimizer: torch.optim.Optimizer) -> None:
    """Give the state its parameters' device and strides. torch keeps counters on the host, unless a kernel counts."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state = getattr(optimizer, "state", {}).get(parameter, {})
            for key, value in state.items():
                is_elsewhere = isinstance(value, torch.Tensor) and value.device != parameter.device
                if is_elsewhere and (counts_on_device or not value.is_cpu or key not in ("step", "mu_product")):
                    state[key] = value.to(parameter.device)
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            if key != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                state[key] = tensors.laid_out_as(parameter, value)
