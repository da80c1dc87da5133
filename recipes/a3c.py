#!/usr/bin/env python
"""Train an actor-critic (A3C) on a gymnasium game, which simulator processes play. Run it again to resume."""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import towerflow as tf
from a3c_games import is_atari, make_game
from a3c_play import Evaluator, SimulatorMaster
from flags import add_common, positive
from towerflow import logger

BATCH = 128  # for each tower
EVAL_EPISODES = 50


class Settings(NamedTuple):
    epochs: int
    steps_per_epoch: int
    eval_every: int  # epochs
    games_each: int  # in a simulator
    return_steps: int
    learning_rate: list[tuple[int, float]]
    entropy_beta: list[tuple[int, float]]


VECTORS = Settings(40, 100, 1, 8, 20, [(0, 6e-4), (6, 3e-4), (15, 1e-4)], [(0, 0.01), (6, 0.005)])
ATARI = Settings(1000, 6000, 3, 8, 5, [(0, 1e-3), (20, 3e-4), (120, 1e-4)], [(0, 0.01), (80, 0.005)])


class TwoPerceptrons(nn.Module):
    """Apart, as the critic's much larger gradients would swamp the actor's in so small a shared body."""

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
        """A critic that lags misleads the actor, so it learns five times as fast. The setter keeps that ratio."""
        return [{"params": self.actor.parameters(), "lr": 1e-3}, {"params": self.critic.parameters(), "lr": 5e-3}]


class Convnet(nn.Module):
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
        return [{"params": self.parameters(), "lr": 1e-3}]


class Model(tf.ModelDesc):
    def __init__(self, net: TwoPerceptrons | Convnet) -> None:
        super().__init__()
        self.net = net
        self.entropy_beta = 0.01

    def forward(
        self, state: torch.Tensor, action: Any = None, future_reward: Any = None, action_prob: Any = None
    ) -> dict[str, torch.Tensor]:
        logits, value = self.net(state)
        policy, log_policy = logits.softmax(-1), logits.log_softmax(-1)
        if action is None:
            return {"policy": policy, "value": value}
        log_prob = log_policy.gather(1, action[:, None])[:, 0]
        advantage = future_reward - value
        # The weights have moved on since the action was drawn, while it waited in the queue.
        importance = (log_prob.exp() / action_prob).clamp(max=10)
        policy_loss = -(log_prob * (importance * advantage).detach()).mean()
        value_loss = advantage.square().mean() / 2
        entropy = -(policy * log_policy).sum(1).mean()
        loss = policy_loss + value_loss - self.entropy_beta * entropy
        return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.net.groups(), eps=1e-3)


class StopAtScore(tf.Callback):
    def __init__(self, target: float) -> None:
        self.target = target

    def _before_epoch(self) -> None:
        """By now the last epoch has been saved and printed."""
        for _, score in self.trainer.monitors.get_history("mean_score")[-1:]:
            if score >= self.target:
                raise tf.StopTraining(f"The mean score is {score:.1f}, and the target was {self.target:g}.")


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--env",
        default="CartPole-v1",
        help="a game with discrete actions, such as ALE/Breakout-v5 (default: CartPole-v1)",
    )
    add("--target", type=float, help="stop at this mean score; inf never does (default: the game's own, if it has one)")
    add("--epochs", type=positive, help=f"default: {VECTORS.epochs}; {ATARI.epochs} for Atari")
    add(
        "--steps-per-epoch",
        type=positive,
        help=f"default: {VECTORS.steps_per_epoch}; {ATARI.steps_per_epoch} for Atari",
    )
    add("--simulators", type=positive, default=2, help="processes, each of which plays several games (default: 2)")
    add("--towers", type=positive, default=1, help=f"each takes {BATCH} moves a step (default: 1)")
    add_common(parser)
    return parser.parse_args(argv)


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    settings = ATARI if is_atari(args.env) else VECTORS
    torch.manual_seed(args.seed)
    with make_game(args.env) as game:
        actions = int(game.action_space.n)
        net = Convnet(actions) if is_atari(args.env) else TwoPerceptrons(game.observation_space.shape[0], actions)
        target = game.spec.reward_threshold if args.target is None else args.target
    # A short queue, so that the moves in it were made by nearly the present policy.
    queue_size = 2 * BATCH * args.towers
    master = SimulatorMaster(args.env, args.simulators, settings.games_each, settings.return_steps, queue_size)
    evaluator = Evaluator(EVAL_EPISODES, ["state"], ["policy"], functools.partial(make_game, args.env))
    return tf.AutoResumeTrainConfig(
        model=Model(net),
        dataflow=tf.BatchData(tf.DataFromQueue(master.queue), BATCH),
        callbacks=[
            master,
            tf.ScheduledHyperParamSetter("learning_rate", settings.learning_rate),
            tf.ScheduledHyperParamSetter("entropy_beta", settings.entropy_beta),
            tf.PeriodicTrigger(evaluator, every_k_epochs=settings.eval_every),
            tf.ThroughputTracker(BATCH * args.towers),
            tf.ModelSaver(),  # after the evaluator, so that a run that met its target knows it when run again
            *([] if target is None else [StopAtScore(target)]),
        ],
        steps_per_epoch=args.steps_per_epoch or settings.steps_per_epoch,
        max_epoch=args.epochs or settings.epochs,
        seed=args.seed,
    )


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.backends.cudnn.benchmark = True  # cuDNN times its kernels for each shape, and keeps the fastest
    try:
        config = get_config(args)
    except (ImportError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    logger.set_logger_dir(args.logdir or Path("train_log", f"a3c-{args.env.replace('/', '-')}-seed{args.seed}"))
    threads = None if is_atari(args.env) else 1  # more would only take cores from the simulators
    tf.launch_train_with_config(config, tf.AsyncMultiGPUTrainer(args.towers, devices=args.devices, threads=threads))


if __name__ == "__main__":
    main()
