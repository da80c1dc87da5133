"""A classifier's loss, errors and optimizer."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import towerflow as tf


def loss_and_errors(logits: torch.Tensor, label: torch.Tensor) -> dict[str, Any]:
    logits = logits.float()
    loss = F.cross_entropy(logits, label)
    misses = logits.topk(min(5, logits.shape[1])).indices != label[:, None]
    outputs = {"loss": loss, "xentropy-loss": loss, "wrong-top1": misses[:, 0], "wrong-top5": misses.all(1)}
    return outputs | {f"train-error-top{k}": outputs[f"wrong-top{k}"].float().mean() for k in (1, 5)}


def sgd(parameters: Iterator[torch.nn.Parameter], weight_decay: float, nesterov: bool) -> torch.optim.Optimizer:
    """Only the weights of convolutions and linear layers decay."""
    listed = list(parameters)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in listed if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in listed if p.ndim <= 1]},
    ]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=nesterov)


class DecayLoss(tf.Callback):
    """Logs the penalty whose gradient the optimizer's weight decay is."""

    def _after_epoch(self) -> None:
        group = self.trainer.optimizer.param_groups[0]
        squares = sum(weight.detach().square().sum() for weight in group["params"])
        self.trainer.monitors.put_scalar("l2_regularize_loss", group["weight_decay"] / 2 * squares)
