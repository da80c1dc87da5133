"""The games of a3c.py, their n-step returns and the simulator process, which stays small by not importing torch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

GAMMA = 0.99
# This is half an hour of Atari. It also ends an evaluation in a game that has no limit of its own.
LONGEST_EPISODE = 27_000


class Outcome(NamedTuple):
    """What a step led to, with a row for each of a simulator's games."""

    state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Turn(NamedTuple):
    """An Outcome, with the value and the action that the model chose for its state."""

    state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    value: np.ndarray
    action: np.ndarray
    action_prob: np.ndarray


def n_step_samples(turns: list[Turn]) -> Iterator[list[Any]]:
    """Yield a datapoint for each move in all turns but the last, whose values stand in for the rest of the game."""
    future = turns[-1].value
    for turn, following in zip(turns[-2::-1], turns[:0:-1], strict=True):
        # A time limit ends the episode, but the state that it ends in still had a future.
        future = np.where(following.truncated, following.value, future)
        future = np.clip(following.reward, -1, 1) + GAMMA * np.where(following.terminated, 0, future)
        for row in np.flatnonzero(~(turn.terminated | turn.truncated)):  # A final state has no move.
            yield [turn.state[row], turn.action[row], future[row], turn.action_prob[row]]


def is_atari(name: str) -> bool:
    """Return whether `name` is an Atari game."""
    return name.startswith("ALE/")


def requirements(name: str) -> dict[str, str]:
    """Return the modules that the game `name` needs, each with the package that provides it."""
    atari = {"ale_py": "ale-py", "cv2": "opencv-python-headless"}
    return {"gymnasium": "gymnasium"} | (atari if is_atari(name) else {})


def make_game(name: str) -> Any:
    """Return the gymnasium game `name`. Its states are vectors or, for Atari, the last four RGB frames at 84x84."""
    import gymnasium as gym

    if is_atari(name):
        import ale_py
        import cv2

        cv2.setNumThreads(0)
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    try:
        game = gym.make(name, frameskip=1) if is_atari(name) else gym.make(name)
    except gym.error.Error as error:
        raise ValueError(f"Cannot make {name}: {error}") from error
    if not isinstance(game.action_space, gym.spaces.Discrete) or game.action_space.start:
        raise ValueError(f"This recipe needs actions numbered from 0, but {name} takes {game.action_space}.")
    if is_atari(name):
        game = gym.wrappers.AtariPreprocessing(game, frame_skip=4, screen_size=84, grayscale_obs=False)
        game = gym.wrappers.FrameStackObservation(game, 4)
    elif len(game.observation_space.shape or ()) != 1:
        game = gym.wrappers.FlattenObservation(game)
    return gym.wrappers.TimeLimit(game, LONGEST_EPISODE)


def choose_actions(policy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an action for each row of probabilities in `policy`."""
    return (policy.cumsum(1)[:, :-1] <= rng.random((len(policy), 1))).sum(1)


def simulate(channel: Any) -> None:
    """Run in a `ChildProcess`, and answer each array of actions from `channel` with an Outcome.

    The step after an episode's last ignores its action and resets the game, so final states are sent too.
    """
    import gymnasium as gym

    name, count, seed = channel.receive()
    games = gym.vector.SyncVectorEnv([functools.partial(make_game, name)] * count)
    state, _ = games.reset(seed=seed)
    channel.send(Outcome(state, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)))
    while True:
        channel.send(Outcome(*games.step(channel.receive())[:4]))
