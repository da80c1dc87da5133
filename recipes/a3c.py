#!/usr/bin/env python
"""Train an actor-critic (A3C) on a gymnasium game, which simulator processes play. Run it again to resume."""

import argparse
import contextlib
import functools
import queue
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import towerflow as tf
from a3c_games import Outcome, Turn, choose_actions, is_atari, make_game, n_step_samples, requirements, simulate
from a3c_networks import Convnet, TwoPerceptrons
from towerflow import logger

BATCH = 128  # Each tower takes this many moves in a step.
EVAL_EPISODES = 50


class Settings(NamedTuple):
    """The settings for a kind of game. `eval_every` counts epochs, and `games_each` the games in one simulator."""

    epochs: int
    steps_per_epoch: int
    eval_every: int
    games_each: int
    return_steps: int
    learning_rate: list[tuple[int, float]]
    entropy_beta: list[tuple[int, float]]


VECTORS = Settings(40, 100, 1, 8, 20, [(0, 6e-4), (6, 3e-4), (15, 1e-4)], [(0, 0.01), (6, 0.005)])
ATARI = Settings(1000, 6000, 3, 8, 5, [(0, 1e-3), (20, 3e-4), (120, 1e-4)], [(0, 0.01), (80, 0.005)])


class Model(tf.ModelDesc):
    """Returns the policy and the value of a state, or the A3C loss if it is also given the move that was made."""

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


class SimulatorMaster(tf.StoppableThread, tf.Callback):
    """Chooses the simulators' actions, and puts what comes of them into `queue`."""

    def __init__(self, env: str, simulators: int, games_each: int, return_steps: int, queue_size: int) -> None:
        super().__init__()
        self.name, self.daemon = "a3c-master", True
        self.env, self.count, self.games_each, self.return_steps = env, simulators, games_each, return_steps
        self.queue: queue.Queue[list[Any]] = queue.Queue(queue_size)
        self.simulators: list[tf.ChildProcess] = []

    def _setup_graph(self) -> None:
        predictor = self.trainer.get_predictor(["state"], ["policy", "value"])
        self.predictor = tf.MultiThreadAsyncPredictor([predictor], batch_size=self.count)

    def _before_train(self) -> None:
        self.seed = tf.derive_seed(self.trainer.seed, "master", self.global_step)  # A resumed run plays new games.
        for number in range(self.count):
            # A simulator dies with this process, and its own death ends the run with a TowerError.
            self.simulators.append(tf.ChildProcess(f"Simulator {number}", simulate, activity=f"playing {self.env}"))
        self.predictor.start()
        self.start()

    def _after_train(self) -> None:
        self.stop()
        for simulator in self.simulators:
            simulator.kill()
        if self.is_alive():
            self.join()
        self.predictor.stop()
        for simulator in self.simulators:
            simulator.stop()

    def run(self) -> None:
        """If this raises, the run fails, so the trainer never waits for an empty queue."""
        try:
            self.play()
        except Exception:
            if not self.stopped():
                raise

    def play(self) -> None:
        """Answer the simulators' states with actions, and queue the finished moves, until the thread is stopped."""
        rng = np.random.default_rng(self.seed)
        histories: list[list[Turn]] = [[] for _ in self.simulators]
        for simulator in self.simulators:
            simulator.send((self.env, self.games_each, int(rng.integers(2**30))))
        while not self.stopped():
            outcomes: list[Outcome] = [simulator.receive() for simulator in self.simulators]
            tasks = [self.predictor.put_task([outcome.state]) for outcome in outcomes]
            for simulator, outcome, task, turns in zip(self.simulators, outcomes, tasks, histories, strict=True):
                policy, value = task.result()
                action = choose_actions(policy, rng)
                simulator.send(action)
                turns.append(Turn(*outcome, value, action, policy[np.arange(len(action)), action]))
            for turns in histories:
                if len(turns) > self.return_steps:
                    for sample in n_step_samples(turns):
                        self.queue_put_stoppable(self.queue, sample)
                    del turns[:-1]


class Evaluator(tf.Callback):
    """Plays `nr_eval` episodes side by side, drawing actions as in training, and logs their unclipped scores."""

    def __init__(
        self, nr_eval: int, input_names: list[str], output_names: list[str], get_player_fn: Callable[[], Any]
    ) -> None:
        self.nr_eval, self.names, self.get_player_fn = nr_eval, (input_names, output_names), get_player_fn

    def _setup_graph(self) -> None:
        self.predictor = self.trainer.get_predictor(*self.names)

    def _trigger(self) -> None:
        rng = np.random.default_rng(tf.derive_seed(self.trainer.seed, "evaluator", self.global_step))
        scores = np.zeros(self.nr_eval)
        with contextlib.ExitStack() as stack:
            games = [stack.enter_context(self.get_player_fn()) for _ in scores]
            playing = {index: game.reset(seed=int(rng.integers(2**30)))[0] for index, game in enumerate(games)}
            while playing:
                self.trainer.check_in()  # Ctrl-C or a dead simulator need not wait for the last episode.
                (policy,) = self.predictor(np.stack(list(playing.values())))
                for index, action in zip(list(playing), choose_actions(policy, rng).tolist(), strict=True):
                    playing[index], reward, terminated, truncated, _ = games[index].step(action)
                    scores[index] += reward
                    if terminated or truncated:
                        del playing[index]
        self.trainer.monitors.put_scalar("mean_score", scores.mean())
        self.trainer.monitors.put_scalar("max_score", scores.max())


class StopAtScore(tf.Callback):
    """Stops the run once `mean_score` has reached `target`."""

    def __init__(self, target: float) -> None:
        self.target = target

    def _before_epoch(self) -> None:
        """By now the last epoch has been saved and printed."""
        for _, score in self.trainer.monitors.get_history("mean_score")[-1:]:
            if score >= self.target:
                raise tf.StopTraining(f"The mean score is {score:.1f}, and the target was {self.target:g}.")


def positive(text: str) -> int:
    """Parse the value of a flag that takes a whole number above 0."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    """Return the flags."""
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
    add("--devices", type=positive, help="default: all GPUs, or else all cores, and at most one for each tower")
    add("--logdir", type=Path, help="default: a folder under train_log/ that is named for the settings")
    add("--seed", type=int, default=0, help="default: 0")
    return parser.parse_args(argv)


def get_config(args: argparse.Namespace) -> tf.TrainConfig:
    """Return the model, the data and the callbacks for the flags in `args`."""
    for module in (packages := requirements(args.env)):
        tf.import_extra(module, " ".join(packages.values()))
    settings = ATARI if is_atari(args.env) else VECTORS
    torch.manual_seed(args.seed)
    with make_game(args.env) as game:
        actions = int(game.action_space.n)
        net = Convnet(actions) if is_atari(args.env) else TwoPerceptrons(game.observation_space.shape[0], actions)
        target = game.spec.reward_threshold if args.target is None else args.target
    # The queue is short, so that its moves were made by nearly the present policy.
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
            tf.ModelSaver(),  # It follows the evaluator, so that a run that met its target knows it when run again.
            *([] if target is None else [StopAtScore(target)]),
        ],
        steps_per_epoch=args.steps_per_epoch or settings.steps_per_epoch,
        max_epoch=args.epochs or settings.epochs,
        seed=args.seed,
    )


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.backends.cudnn.benchmark = True  # cuDNN times its kernels for each shape, and keeps the fastest.
    try:
        config = get_config(args)
    except (ImportError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    logger.set_logger_dir(args.logdir or Path("train_log", f"a3c-{args.env.replace('/', '-')}-seed{args.seed}"))
    threads = None if is_atari(args.env) else 1  # More would only take cores from the simulators.
    tf.launch_train_with_config(config, tf.AsyncMultiGPUTrainer(args.towers, devices=args.devices, threads=threads))


if __name__ == "__main__":
    main()
