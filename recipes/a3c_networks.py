"""The actor-critic networks of a3c.py. Each returns the logits of the actions and the value of a state."""

from typing import Any

import torch
from torch import nn


class TwoPerceptrons(nn.Module):
    """An actor and a critic for vectors. They share no layer, as the critic's gradients would swamp the actor's."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (actions, 1)
        )

    def forward(self, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Returns reach 100, which is far for an output that starts near 0.
        return self.actor(state.float()), 10 * self.critic(state.float())[..., 0]

    def groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups. The critic learns five times as fast, as one that lags misleads the actor."""
        return [{"params": self.actor.parameters(), "lr": 1e-3}, {"params": self.critic.parameters(), "lr": 5e-3}]


class Convnet(nn.Module):
    """An actor and a critic for Atari frames, which share a convolutional body."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(12, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        )
        self.actor, self.critic = nn.Linear(512, actions), nn.Linear(512, 1)

    def forward(self, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`state` is uint8, with any leading axes and then frame, row, column and colour."""
        pixels = state.movedim(-1, -3).reshape(-1, 12, 84, 84) / 255
        features = self.body(pixels).unflatten(0, state.shape[:-4])
        return self.actor(features), self.critic(features)[..., 0]

    def groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's one parameter group."""
        return [{"params": self.parameters(), "lr": 1e-3}]
