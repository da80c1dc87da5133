import sys
import threading

import numpy as np
import pytest

import a3c
import a3c_games
import towerflow as tf
from tests.support.kit import checkpoints_in, is_gone, on, stats_in, sync


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    threads = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= threads  # conftest.py checks for processes


def run(*arguments):
    a3c.main(["--logdir", "log", *map(str, arguments)])
    return stats_in("log")


def launch(*arguments, callback):
    tf.logger.set_logger_dir("log")
    config = a3c.get_config(a3c.parse_arguments(list(map(str, arguments))))
    config.callbacks.append(callback)
    tf.launch_train_with_config(config, sync(1, timeout=60))


def test_help(capsys):
    with pytest.raises(SystemExit) as stop:
        a3c.main(["--help"])
    assert stop.value.code == 0
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in ("--env", "--logdir", "--seed", "--towers", "--devices"))


@pytest.mark.parametrize(
    ("env", "missing", "message"),
    [
        ("CartPole-v1", "gymnasium", "pip install gymnasium$"),
        ("ALE/Pong-v5", "ale_py", "pip install gymnasium ale-py"),
        ("CartPol-v1", None, "Cannot make CartPol-v1"),
        ("Pendulum-v1", None, "needs actions numbered from 0"),
    ],
)
def test_a_game_that_cannot_be_played_is_explained(monkeypatch, env, missing, message):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SystemExit, match=message):
        run("--env", env)


def test_actions_follow_the_policy():
    policy = np.float32([0.2, 0, 0.7, 0.1])
    actions = a3c_games.choose_actions(np.tile(policy, (10_000, 1)), np.random.default_rng(0))
    assert np.bincount(actions) / len(actions) == pytest.approx(policy, rel=0.1)


def test_n_step_returns_are_the_plain_formula():
    rng, length, games = np.random.default_rng(0), 6, 200
    reward, value, prob = rng.normal(size=(3, length, games))
    terminated, truncated = rng.random((2, length, games)) < 0.2
    action = rng.integers(4, size=(length, games))
    state = np.stack(np.indices((length, games)), axis=-1)  # names its turn and its game
    turns = [
        a3c_games.Turn(*row) for row in zip(state, reward, terminated, truncated, value, action, prob, strict=True)
    ]

    expected = {}
    for start, game in np.ndindex(length - 1, games):
        over = terminated[:, game] | truncated[:, game]
        if not over[start]:
            end = next((t for t in range(start + 1, length) if over[t]), length - 1)
            total = sum(0.99**k * min(max(r, -1), 1) for k, r in enumerate(reward[start + 1 : end + 1, game]))
            if not terminated[end, game]:
                total += 0.99 ** (end - start) * value[end, game]
            expected[start, game] = [action[start, game], pytest.approx(total), prob[start, game]]

    samples = list(a3c_games.n_step_samples(turns))
    assert len(samples) == len(expected)
    assert {tuple(state): rest for state, *rest in samples} == expected


@pytest.mark.slow
def test_it_learns_stops_at_the_target_and_resumes():
    # Random play scores 22. The epochs are only a bound: the target comes within the first few.
    stats = run("--target", 80, "--steps-per-epoch", 50, "--epochs", 20)
    *earlier, last = (entry["mean_score"] for entry in stats)
    assert max(earlier, default=0) < 80 <= last <= stats[-1]["max_score"]

    assert run("--target", 80, "--steps-per-epoch", 50, "--epochs", 20, "--simulators", 1) == stats

    longer = run("--target", "inf", "--steps-per-epoch", 50, "--epochs", len(stats) + 1, "--simulators", 1)
    assert longer[:-1] == stats
    assert longer[-1]["global_step"] == checkpoints_in("log")[-1] == 50 * len(longer)


@pytest.mark.slow
@pytest.mark.fresh_workers
def test_a_killed_simulator_ends_the_run_and_the_others(census):
    started = []

    def kill_one(self):
        if self.global_step == 2:
            started.extend(census.running())
            assert not any("libtorch" in mapped.path for mapped in started[0].memory_maps())
            started[0].kill()

    with pytest.raises(tf.TowerError, match=r"Simulator \d was killed by SIGKILL while playing CartPole-v1"):
        launch("--epochs", 1, callback=on(trigger_step=kill_one))
    assert len(started) == 2
    assert all(map(is_gone, started))


@pytest.mark.slow
def test_an_error_in_the_master_ends_the_run(monkeypatch, census):
    monkeypatch.setattr(a3c, "n_step_samples", lambda *_: 1 / 0)
    with pytest.raises(tf.TowerError, match=r"(?s)SimulatorMaster failed.*ZeroDivisionError"):
        launch("--simulators", 1, callback=tf.Callback())
    assert not census.running()


@pytest.mark.slow
def test_a_few_steps_on_atari(monkeypatch):
    monkeypatch.setattr(a3c, "ATARI", a3c.ATARI._replace(eval_every=1, games_each=2))
    monkeypatch.setattr(a3c, "EVAL_EPISODES", 1)
    seen = []
    callback = on(
        before_run=lambda *_: ["state", "entropy"], after_run=lambda _, __, values: seen.append(values.results)
    )
    launch("--env", "ALE/Breakout-v5", "--simulators", 1, "--epochs", 1, "--steps-per-epoch", 2, callback=callback)
    (state, entropy), _ = seen
    assert state.shape == (128, 4, 84, 84, 3) and state.dtype == np.uint8 and state.any()
    assert entropy == pytest.approx(np.log(4), abs=0.01)  # a new policy is uniform over Breakout's four actions
    (stats,) = stats_in("log")
    assert np.isfinite(stats["loss"]) and 0 <= stats["mean_score"] == stats["max_score"]
