"""An optimizer's whole state, though each owner holds only its share."""

from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.device.worker import Group


def _numbers(group: Group, optimizer: torch.optim.Optimizer) -> list[int]:
    """For each index in the optimizer's state_dict, the model's number for that parameter."""
    return [n for settings in optimizer.param_groups for n in group.updater.numbers_of(settings["params"])]


def _owned(group: Group, optimizer: torch.optim.Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
    if group.transport.owners is None or "state" not in whole:
        return whole
    numbers = _numbers(group, optimizer)
    owned = {k: v for k, v in whole["state"].items() if not isinstance(k, int) or group.transport.owns(numbers[k])}
    return {**whole, "state": owned}


def export_share(group: Group) -> list[dict[str, Any]] | None:
    if group.link.rank > 0 and (group.transport.owners is None or not group.transport.is_owner):
        return None
    shares = [_owned(group, optimizer, optimizer.state_dict()) for optimizer in group.updater.optimizers.values()]
    # A worker's share is copied on its way to the chief.
    return (
        encoding.plain(shares, "The optimizer's state")
        if group.link.rank == 0 or not group.placement.on_cpus
        else shares
    )


def join_shares(shares: list[list[dict[str, Any]] | None]) -> list[dict[str, Any]]:
    wholes, *others = (share for share in shares if share is not None)
    for index, whole in enumerate(wholes) if others else ():
        state = {**whole["state"], **{k: v for other in others for k, v in other[index]["state"].items()}}
        whole["state"] = dict(sorted(state.items()))
    return wholes


def load_share(group: Group, wholes: list[dict[str, Any]]) -> None:
    for optimizer, whole in zip(group.updater.optimizers.values(), wholes, strict=True):
        held = list(optimizer.param_groups)
        optimizer.load_state_dict(encoding.plain(_owned(group, optimizer, whole), "The optimizer's state"))
        for index, settings in enumerate(held):  # a callback may be holding on to the groups
            settings.update(optimizer.param_groups[index])
            optimizer.param_groups[index] = settings
    group.updater.conform_state()


def set_loss_scale(group: Group, scale: float, steps_since_overflow: int) -> None:
    group.updater.loss_scale, group.updater.steps_since_overflow = scale, steps_since_overflow
