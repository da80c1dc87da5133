"""The games of a3c.py, and the main function of a simulator process. Nothing here imports torch."""

import functools
from typing import Any, NamedTuple

import numpy as np

from towerflow.processes.channel import Channel
from towerflow.processes.process import set_activity
from towerflow.utils.checks import import_extra

# Half an hour of Atari. It also ends an evaluation in a game that has no limit of its own.
LONGEST_EPISODE = 27_000


class Outcome(NamedTuple):
    """What a step led to, with a row for each of a simulator's games."""

    state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def is_atari(name: str) -> bool:
    return name.startswith("ALE/")


def make_game(name: str) -> Any:
    """Its states are vectors or, for Atari, the last four RGB frames at 84x84."""
    packages = "gymnasium ale-py opencv-python-headless" if is_atari(name) else "gymnasium"
    gym = import_extra("gymnasium", packages)
    if is_atari(name):
        import_extra("cv2", packages).setNumThreads(0)
        ale = import_extra("ale_py", packages)
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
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
    """One draw from each row of probabilities."""
    return (policy.cumsum(1)[:, :-1] <= rng.random((len(policy), 1))).sum(1)


def simulate(channel: Channel) -> None:
    """Answer each array of actions with an Outcome.

    The step after an episode's last ignores its action and resets the game, so final states are sent too.
    """
    name, count, seed = channel.receive()
    set_activity(f"playing {name}")  # for the message if it dies
    gym = import_extra("gymnasium", "gymnasium")
    games = gym.vector.SyncVectorEnv([functools.partial(make_game, name)] * count)
    state, _ = games.reset(seed=seed)
    channel.send(Outcome(state, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)))
    while True:
        channel.send(Outcome(*games.step(channel.receive())[:4]))
