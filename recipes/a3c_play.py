"""The two callbacks of a3c.py that play: one to make training data, and one to keep score."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import towerflow as tf
from a3c_games import Outcome, choose_actions, simulate
from towerflow.processes import process
from towerflow.processes.channel import PeerLost
from towerflow.utils import seeding
from towerflow.utils.concurrency import StoppableThread

GAMMA = 0.99


class Turn(NamedTuple):
    """An Outcome, and what the model made of its state."""

    state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    value: np.ndarray
    action: np.ndarray
    action_prob: np.ndarray


def n_step_samples(turns: list[Turn]) -> Iterator[list[Any]]:
    """A datapoint for each move in all turns but the last, whose values stand in for the rest of the game."""
    future = turns[-1].value
    for turn, following in zip(turns[-2::-1], turns[:0:-1], strict=True):
        # A time limit ends the episode, but the state that it ends in still had a future.
        future = np.where(following.truncated, following.value, future)
        future = np.clip(following.reward, -1, 1) + GAMMA * np.where(following.terminated, 0, future)
        for row in np.flatnonzero(~(turn.terminated | turn.truncated)):  # a final state has no move
            yield [turn.state[row], turn.action[row], future[row], turn.action_prob[row]]


class SimulatorMaster(StoppableThread, tf.Callback):
    """Chooses the simulators' actions, and puts what comes of them into `queue`."""

    def __init__(self, env: str, simulators: int, games_each: int, return_steps: int, queue_size: int) -> None:
        super().__init__()
        self.name, self.daemon = "a3c-master", True
        self.env, self.count, self.games_each, self.return_steps = env, simulators, games_each, return_steps
        self.queue: queue.Queue[list[Any]] = queue.Queue(queue_size)
        self.simulators: list[process.Child] = []

    def _setup_graph(self) -> None:
        predictor = self.trainer.get_predictor(["state"], ["policy", "value"])
        self.predictor = tf.MultiThreadAsyncPredictor([predictor], batch_size=self.count)

    def _before_train(self) -> None:
        self.seed = seeding.derive(self.trainer.seed, "master", self.global_step)  # new games after resuming
        for number in range(self.count):
            # A Child dies with this process, and its own death ends the run with a TowerError.
            self.simulators.append(process.Child(f"Simulator {number}", simulate))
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
        rng = np.random.default_rng(self.seed)
        histories: list[list[Turn]] = [[] for _ in self.simulators]
        for simulator in self.simulators:
            _tell(simulator, (self.env, self.games_each, int(rng.integers(2**30))))
        while not self.stopped():
            outcomes: list[Outcome] = [simulator.receive() for simulator in self.simulators]
            tasks = [self.predictor.put_task([outcome.state]) for outcome in outcomes]
            for simulator, outcome, task, turns in zip(self.simulators, outcomes, tasks, histories, strict=True):
                policy, value = task.result()
                action = choose_actions(policy, rng)
                _tell(simulator, action)
                turns.append(Turn(*outcome, value, action, policy[np.arange(len(action)), action]))
            for turns in histories:
                if len(turns) > self.return_steps:
                    for sample in n_step_samples(turns):
                        self.queue_put_stoppable(self.queue, sample)
                    del turns[:-1]


def _tell(simulator: process.Child, message: Any) -> None:
    with contextlib.suppress(PeerLost):  # the next `receive` says what became of it
        simulator.channel.send(message)


class Evaluator(tf.Callback):
    """Plays `nr_eval` episodes side by side, drawing actions as in training, and logs their unclipped scores."""

    def __init__(
        self, nr_eval: int, input_names: list[str], output_names: list[str], get_player_fn: Callable[[], Any]
    ) -> None:
        self.nr_eval, self.names, self.get_player_fn = nr_eval, (input_names, output_names), get_player_fn

    def _setup_graph(self) -> None:
        self.predictor = self.trainer.get_predictor(*self.names)

    def _trigger(self) -> None:
        rng = np.random.default_rng(seeding.derive(self.trainer.seed, "evaluator", self.global_step))
        scores = np.zeros(self.nr_eval)
        with contextlib.ExitStack() as stack:
            games = [stack.enter_context(self.get_player_fn()) for _ in scores]
            playing = {index: game.reset(seed=int(rng.integers(2**30)))[0] for index, game in enumerate(games)}
            while playing:
                self.trainer.check_in()  # Ctrl-C or a dead simulator need not wait for the last episode
                (policy,) = self.predictor(np.stack(list(playing.values())))
                for index, action in zip(list(playing), choose_actions(policy, rng).tolist(), strict=True):
                    playing[index], reward, terminated, truncated, _ = games[index].step(action)
                    scores[index] += reward
                    if terminated or truncated:
                        del playing[index]
        self.trainer.monitors.put_scalar("mean_score", scores.mean())
        self.trainer.monitors.put_scalar("max_score", scores.max())
