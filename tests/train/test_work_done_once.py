"""A resume loads the weights once, and a run writes its last checkpoint once."""

import pytest
import torch

import towerflow as tf
from tests.support.kit import Crash, Line, assert_same_bits, crash_at, on, seeded, train, wait_until
from towerflow.callbacks import saver


@pytest.fixture(autouse=True)
def patient_saver(monkeypatch):
    """A save that waits for the final one then waits on a busy machine too."""
    monkeypatch.setattr(saver, "_WAIT_FOR_FINAL_SECONDS", 600)


def stop_in_mid_epoch():
    with pytest.raises(Crash):
        train(tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=2), crash_at(3), model=seeded(Line))


def test_a_resume_loads_the_weights_once(logdir):
    stop_in_mid_epoch()
    model, loads = seeded(Line), []
    model.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    train(tf.ModelSaver(), model=model, kind=tf.AutoResumeTrainConfig)
    assert len(loads) == 1
    assert_same_bits(model, train(model=seeded(Line)).model)


@pytest.mark.parametrize("hook", ["before_train", "before_epoch"])
def test_it_loads_them_again_if_a_hook_has_changed_them(hook, logdir):
    stop_in_mid_epoch()
    wipe = on(**{hook: lambda self: self.trainer.model.linear.weight.data.zero_()})
    resumed = train(tf.ModelSaver(), wipe, model=seeded(Line), kind=tf.AutoResumeTrainConfig)
    assert_same_bits(resumed.model, train(model=seeded(Line)).model)


def test_a_load_hook_runs_again_after_a_users_hook(logdir):
    stop_in_mid_epoch()
    model, events = seeded(Line), []
    model.register_load_state_dict_post_hook(lambda *_: events.append("rebuilt"))
    train(
        tf.ModelSaver(), on(before_train=lambda _: events.append("reset")), model=model, kind=tf.AutoResumeTrainConfig
    )
    assert events[-1] == "rebuilt" and "reset" in events


@pytest.mark.parametrize("stops_early", [False, True])
def test_the_last_checkpoint_is_written_once(stops_early, logdir, capsys):
    stop = on(trigger_step=lambda self: stops_early and self.global_step == 10 and self.trainer.stop())
    train(stop, tf.ModelSaver(), tf.MinSaver("loss"), tf.EstimatedTimeLeft(), max_epoch=3 if stops_early else 2)
    assert capsys.readouterr().out.count("model-10.pt") == 1
    assert torch.load(logdir / "model-10.pt")["run"]["progress"]["stage"] == "between_epochs"


@pytest.mark.parametrize("saver_is_first", [False, True])
def test_it_does_not_wait_while_a_users_trigger_is_still_to_come(saver_is_first, logdir):
    look = on(trigger=lambda _: wait_until((logdir / "model-5.pt").exists, 60))
    train(*[look, tf.ModelSaver()][:: -1 if saver_is_first else 1])
    assert torch.load(logdir / "model-5.pt")["global_step"] == 5


def test_it_is_written_even_if_the_run_fails_before_the_final_save(logdir, monkeypatch):
    monkeypatch.setattr(tf.EstimatedTimeLeft, "_trigger", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tf.ModelSaver(), tf.EstimatedTimeLeft())
    assert torch.load(logdir / "model-5.pt")["global_step"] == 5
