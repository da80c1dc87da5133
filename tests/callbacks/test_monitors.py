import io
import json
import sys
import time

import pytest

import towerflow as tf
from tests.support.kit import on, stats_in, train


def put_each_step(name, value):
    return on(trigger_step=lambda self: self.trainer.monitors.put_scalar(name, value(self)))


def test_stats_json_has_a_record_for_each_step_or_epoch_with_stats(logdir):
    monitors = train(put_each_step('a "b"', lambda self: self.global_step), steps_per_epoch=2, max_epoch=2).monitors
    losses = dict(monitors.get_history("loss"))
    assert stats_in(logdir) == [
        {'a "b"': step, "epoch_num": (step + 1) // 2, "global_step": step}
        | ({"loss": losses[step], "learning_rate": 0.1} if step % 2 == 0 else {})
        for step in (1, 2, 3, 4)
    ]
    assert monitors.get_history("absent") == []
    with pytest.raises(KeyError, match=r"Did you mean .*loss"):
        monitors.get_latest("los")


def test_stats_json_stays_valid_json(logdir):
    train(put_each_step("bad", lambda _: float("nan")), steps_per_epoch=1)
    assert json.loads((logdir / "stats.json").read_text(), parse_constant=pytest.fail)[0]["bad"] is None


def test_stats_json_is_continued_by_the_next_epoch_and_otherwise_set_aside(logdir):
    train(max_epoch=2)
    train(starting_epoch=3, max_epoch=3)
    assert [record["epoch_num"] for record in stats_in(logdir)] == [1, 2, 3]
    train()
    assert len(stats_in(logdir)) == 1 and len(json.loads(next(logdir.glob("stats.json.*")).read_text())) == 3


def test_the_table_is_sorted_rounded_and_filtered(capsys):
    printer = tf.ScalarPrinter(whitelist=["rate", "^a"], blacklist=["hidden"])
    train(put_each_step("a", lambda _: 1 / 3), put_each_step("a-hidden", lambda _: 1), monitors=[printer])
    rows = [line.split() for line in capsys.readouterr().out.split("step 5:\n")[1].splitlines()[2:-1]]
    assert rows == [["a", "0.33333"], ["learning_rate", "0.1"]]


@pytest.fixture
def clock(monkeypatch):
    """Each step takes 4 seconds, and each epoch's triggers 100."""
    now = [0.0]
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return on(before_run=lambda *_: now.__setitem__(0, now[0] + 4), trigger=lambda _: now.__setitem__(0, now[0] + 100))


def test_throughput_leaves_out_the_time_between_epochs_and_time_left_does_not(clock, capsys):
    trackers = tf.ThroughputTracker(), tf.ThroughputTracker(8), tf.EstimatedTimeLeft()
    monitors = train(clock, *trackers, max_epoch=3).monitors
    assert monitors.get_history("Throughput (steps/sec)") == [(5, 0.25), (10, 0.25), (15, 0.25)]
    assert monitors.get_latest("Throughput (samples/sec)") == 2
    assert [line[-7:] for line in capsys.readouterr().out.splitlines() if "time left" in line] == ["0:04:00", "0:02:00"]


def test_progress_is_a_few_lines_without_a_terminal(clock, capsys):
    train(clock, extra_callbacks=[tf.ProgressBar(["loss"])], steps_per_epoch=200)
    out, err = capsys.readouterr()
    assert out.count("of 200, 0.25 steps a second, loss ") == 3 and "\r" not in out + err


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    train(extra_callbacks=[tf.ProgressBar(["loss"])])
    assert "5/5" in terminal.getvalue() and "loss=" in terminal.getvalue()


def test_stats_from_before_training_have_a_record_of_their_own(logdir, capsys):
    def put(name):
        return lambda self: self.trainer.monitors.put_scalar(name, 7)

    train(on(setup_graph=put("size"), before_train=put("baseline")))
    assert stats_in(logdir)[0] == {"size": 7, "baseline": 7, "epoch_num": 0, "global_step": 0}
    assert "baseline" not in stats_in(logdir)[1] and "Epoch 0, step 0" in capsys.readouterr().out
