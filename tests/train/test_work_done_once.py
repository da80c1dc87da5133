"""A resume loads the weights once, and a run writes its last checkpoint once."""

import pytest
import torch

import towerflow as tf
from tests.support.kit import Crash, Line, assert_same_bits, crash_at, on, seeded, train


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


@pytest.mark.parametrize("stops_early", [False, True])
def test_the_last_checkpoint_is_written_once_and_has_the_later_callbacks_work(stops_early, logdir, capsys):
    before = on(trigger_step=lambda self: stops_early and self.global_step == 10 and self.trainer.stop())
    after = on(trigger=lambda self: self.trainer.model.linear.weight.data.fill_(self.epoch_num))
    train(before, tf.ModelSaver(), after, max_epoch=3 if stops_early else 2)
    assert capsys.readouterr().out.count("model-10.pt") == 1
    assert torch.load(logdir / "model-10.pt")["model"]["linear.weight"].eq(2).all()


def test_it_is_written_even_if_a_later_callback_fails(logdir):
    with pytest.raises(Crash):
        train(tf.ModelSaver(), crash_at(5, "trigger"))
    assert torch.load(logdir / "model-5.pt")["global_step"] == 5
