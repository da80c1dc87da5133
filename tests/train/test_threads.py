"""A launch leaves none of its threads behind."""

import contextlib
import threading
import time

import pytest

import towerflow as tf
from tests.support.kit import Crash, crash_at, line_flow, train


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    ("role", "flow"),
    [
        ("watchdog", line_flow),
        ("writer", line_flow),
        ("data", lambda: tf.MultiThreadMapData(line_flow(), 2, list)),
        ("data", lambda: tf.MultiThreadRunner(line_flow, 4, 2)),
        ("data", lambda: tf.StagingInput(tf.QueueInput(tf.MapData(line_flow(), list)))),
    ],
    ids=["watchdog", "writer", "map", "runner", "input sources"],
)
def test_a_launch_waits_for_threads_that_are_slow_to_end(role, flow, crashes, logdir, monkeypatch):
    lingering, run = [], threading.Thread.run

    def run_and_linger(thread):
        if slow := thread.name == f"towerflow-{role}":
            lingering.append(thread)
        run(thread)
        time.sleep(0.2 * slow)

    monkeypatch.setattr(threading.Thread, "run", run_and_linger)
    with pytest.raises(Crash) if crashes else contextlib.nullcontext():
        train(tf.ModelSaver(), crash_at(4 if crashes else -1), dataflow=flow(), steps_per_epoch=3, max_epoch=2)
    assert lingering and not any(thread.is_alive() for thread in lingering)
