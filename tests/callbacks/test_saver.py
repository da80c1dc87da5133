import time

import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    Crash,
    assert_same_bits,
    checkpoints_in,
    crash_at,
    line_data,
    line_flow,
    on,
    slow_down_the_disk,
    train,
)


def test_only_the_newest_are_kept_across_restarts_too(logdir):
    for last in (3, 4):
        train(tf.ModelSaver(max_to_keep=2), max_epoch=last, kind=tf.AutoResumeTrainConfig)
    assert checkpoints_in(logdir) == [15, 20]


@pytest.mark.parametrize("keep", [1, 2])
def test_a_checkpoint_that_is_outdated_before_a_slow_disk_has_it_is_still_deleted(logdir, monkeypatch, keep):
    slow_down_the_disk(monkeypatch)
    train(tf.ModelSaver(max_to_keep=keep), max_epoch=4)
    assert checkpoints_in(logdir) == [15, 20][-keep:]


def test_a_failed_run_waits_for_a_save_in_after_train(logdir, monkeypatch):
    slow_down_the_disk(monkeypatch)
    saver = tf.ModelSaver()
    with pytest.raises(Crash):
        train(saver, on(after_train=lambda _: saver.save()), crash_at(7), max_epoch=2)
    assert checkpoints_in(logdir) == [5, 7]


def test_one_is_spared_every_n_hours(logdir, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    clock = on(before_epoch=lambda self: now.__setitem__(0, 3600 * self.epoch_num))
    train(clock, tf.ModelSaver(max_to_keep=1, keep_checkpoint_every_n_hours=3), max_epoch=8)
    assert checkpoints_in(logdir) == [15, 30, 40]


def test_periodic_saves_come_mid_epoch_and_are_not_forced_at_the_end(tmp_path):
    saver = tf.ModelSaver(checkpoint_dir=tmp_path / "own")
    train(tf.PeriodicTrigger(saver, every_k_steps=7, every_k_epochs=2, before_train=True), max_epoch=3)
    assert checkpoints_in(tmp_path / "own") == [0, 7, 10, 14]


def test_a_periodic_trigger_reaches_a_callback_with_only_trigger_epoch():
    epochs = []
    train(tf.PeriodicTrigger(on(trigger_epoch=lambda s: epochs.append(s.epoch_num)), every_k_epochs=2), max_epoch=5)
    assert epochs == [2, 4]


def test_a_new_run_neither_overwrites_nor_deletes_an_earlier_runs_files(logdir):
    train(tf.ModelSaver(), tf.MinSaver("loss"), max_epoch=3)
    earlier = {path.read_bytes() for path in logdir.iterdir() if path.suffix in (".pt", ".json")}
    train(tf.ModelSaver(max_to_keep=1), tf.MinSaver("loss"), max_epoch=2, seed=8)
    assert len(earlier) == 5 and earlier < {path.read_bytes() for path in logdir.iterdir()}
    assert train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig, max_epoch=3).starting_epoch == 3


@pytest.mark.parametrize("position", [0, 2, 3])
@pytest.mark.parametrize(("saver", "name", "best"), [(tf.MinSaver, "min", min), (tf.MaxSaver, "max", max)])
def test_the_best_saver_keeps_the_weights_that_earned_the_score(position, saver, name, best, logdir):
    """The weights are swapped for validation and back afterwards, as for a moving average."""

    def shift(sign):
        return on(trigger=lambda self: self.trainer.model.linear.bias.data.add_(sign * (self.epoch_num - 2)))

    callbacks = [shift(1), tf.InferenceRunner(line_flow(), tf.ScalarStats("loss", "val/x")), shift(-1)]
    callbacks.insert(position, saver("val/x_loss"))
    trainer = train(*callbacks, max_epoch=4)
    step, score = best(trainer.monitors.get_history("val/x_loss"), key=lambda entry: entry[1])
    saved = torch.load(logdir / f"{name}-val-x_loss.pt", weights_only=True)
    trainer.model.load_state_dict(saved["model"])
    assert saved["global_step"] == step
    assert trainer.model(*map(torch.tensor, line_data()))["loss"].item() == pytest.approx(score, rel=1e-5)


def test_ties_and_nan_are_not_better(logdir, capsys):
    scores = [float("nan"), 1, 1, float("nan")]
    score = on(trigger=lambda self: self.trainer.monitors.put_scalar("s", scores[self.epoch_num - 1]))
    train(tf.ModelSaver(), score, tf.MinSaver("s", filename="best"), tf.MinSaver("typo"), max_epoch=4)
    best, second = (torch.load(logdir / name, weights_only=True)["model"] for name in ("best.pt", "model-10.pt"))
    assert_same_bits(best, second)
    assert "no stat 'typo'" in capsys.readouterr().out


def test_the_best_saver_follows_step_based_validation(logdir):
    runner = tf.PeriodicTrigger(tf.InferenceRunner(line_flow(), tf.ScalarStats("loss")), every_k_steps=7)
    monitors = train(runner, tf.MinSaver("validation_loss"), max_epoch=3).monitors
    step, _ = min(monitors.get_history("validation_loss"), key=lambda entry: entry[1])
    assert torch.load(logdir / "min-validation_loss.pt", weights_only=True)["global_step"] == step


def test_a_wrapped_best_saver_judges_only_when_triggered(logdir):
    score = on(trigger=lambda self: self.trainer.monitors.put_scalar("s", -self.epoch_num))
    train(score, tf.PeriodicTrigger(tf.MinSaver("s"), every_k_epochs=2), max_epoch=3)
    assert torch.load(logdir / "min-s.pt", weights_only=True)["global_step"] == 10


def test_savers_that_share_a_folder_spare_each_others_files(logdir):
    train(tf.ModelSaver(3), tf.PeriodicTrigger(tf.ModelSaver(1), every_k_steps=1), max_epoch=4)
    assert checkpoints_in(logdir) == [10, 15, 20]
