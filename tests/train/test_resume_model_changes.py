"""Resuming a run whose callbacks, or whose own validation, change the model."""

import signal

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import towerflow as tf
from tests.support.kit import Crash, Line, Noisy, assert_same_bits, crash_at, line_flow, on, seeded, stats_in, train


def launch(folder, make, *more):
    tf.logger.set_logger_dir(folder)
    torch.manual_seed(0)
    callbacks, fields = make()
    saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=7)
    return train(saver, *callbacks, *more, kind=tf.AutoResumeTrainConfig, max_epoch=4, **fields)


def tensor_attribute():
    (model := Line()).gain = torch.tensor(1.0)
    return [on(trigger=lambda self: self.trainer.model.gain.mul_(0.5))], {"model": model}


def new_buffer():
    def add(self):
        if self.epoch_num == 1:
            self.trainer.model.register_buffer("mask", torch.rand(3))

    return [on(trigger=add)], {}


def pruned():
    return [on(before_train=lambda self: prune.l1_unstructured(self.trainer.model.linear, "weight", 1))], {}


class Observing(Line):
    """Like a quantisation observer, it updates a buffer in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x, y):
        self.level += 0.01
        return super().forward(x, y + self.level.item())


def observing():
    return [tf.InferenceRunner(line_flow(), tf.ScalarStats("loss"))], {"model": Observing()}


def map_with_a_memory():
    rng = np.random.default_rng(0)
    return [], {"dataflow": tf.MapData(line_flow(), lambda dp: [dp[0] + rng.normal(size=dp[0].shape), dp[1]])}


def torch_scheduler():
    def start(self):
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.trainer.optimizer, 2, 0.1)

    return [on(before_train=start, trigger=lambda self: self.scheduler.step())], {}


class Averaged(tf.Callback):
    def _before_train(self):
        self.average = torch.optim.swa_utils.AveragedModel(self.trainer.model)

    def _trigger(self):
        self.average.update_parameters(self.trainer.model)
        self.trainer.monitors.put_scalar("average", self.average.module.bias)

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


def averaged_wrapped_model():
    model = tf.ModelDesc.wrap(torch.nn.Linear(3, 1), lambda net, x, y: net(x).square().mean(), torch.optim.Adam)
    return [Averaged()], {"model": model}


@pytest.mark.parametrize(
    "make",
    [tensor_attribute, new_buffer, pruned, observing, map_with_a_memory, torch_scheduler, averaged_wrapped_model],
)
def test_the_resumed_run_is_the_unbroken_one(make):
    with pytest.raises(Crash):
        launch("broken", make, crash_at(12))
    assert_same_bits(launch("broken", make).model, launch("unbroken", make).model)
    assert stats_in("broken") == stats_in("unbroken")


def test_the_same_objects_can_be_launched_again_after_a_crash():
    def make():
        rows = torch.utils.data.TensorDataset(torch.randn(40, 3), torch.randn(40))
        loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(1))
        double = on(trigger=lambda self: self.epoch_num == 2 and self.trainer.model.linear.train(False))
        return [tf.ScheduledHyperParamSetter("gain", [(2, 0.1)]), double], {"model": Line(), "dataflow": loader}

    same, modes = seeded(make), []
    with pytest.raises(Crash):
        launch("broken", lambda: same, crash_at(12))
    watch = on(trigger_step=lambda self: modes.append(self.trainer.model.linear.training))
    assert_same_bits(launch("broken", lambda: same, watch).model, launch("unbroken", make).model)
    assert modes[-13:] == [True] * 3 + [False] * 10


class Averaging(tf.InferenceRunner):
    """Validates a moving average of the weights, at the start as well."""

    def _before_train(self):
        self.average = self.trainer.state_dict()["model"]
        self.trigger()

    def _trigger_step(self):
        for name, value in self.trainer.model.state_dict().items():
            self.average[name].lerp_(value, 0.1)

    def _trigger(self):
        live = self.trainer.state_dict()["model"]
        self.trainer.model.load_state_dict(self.average)
        super()._trigger()
        self.trainer.model.load_state_dict(live)

    def state_dict(self):
        return self.average

    def load_state_dict(self, state):
        self.average = state


@pytest.mark.parametrize("signalled_at", [[0], [10], [10, 10]], ids=["start", "epoch", "start-of-resumed-run"])
def test_a_signal_in_a_users_validation_hook_lets_the_hook_finish(signalled_at):
    def make(step=None):
        class Signalling(tf.ScalarStats):
            def _on_fetches(self, results):
                super()._on_fetches(results)
                if self.trainer.global_step == step:
                    signal.raise_signal(signal.SIGTERM)

        setter = tf.ScheduledHyperParamSetter("learning_rate", [(0, 0.01)])
        return [Averaging(line_flow(), Signalling("loss")), tf.MinSaver("validation_loss"), setter], {}

    for step in signalled_at:
        with pytest.raises(SystemExit):
            launch("broken", lambda step=step: make(step))
    resumed, unbroken = launch("broken", make), launch("unbroken", make)
    assert_same_bits(resumed.model, unbroken.model)
    assert_same_bits(resumed.callbacks[1].average, unbroken.callbacks[1].average)
    assert stats_in("broken") == stats_in("unbroken")


def test_an_extended_run_follows_its_new_schedule(logdir, capsys):
    for last, schedule in ((3, [(0, 0.1), (2, 0.001)]), (7, [(0, 0.1), (5, 0.01)])):
        setter = tf.ScheduledHyperParamSetter("learning_rate", schedule)
        train(tf.ModelSaver(), setter, kind=tf.AutoResumeTrainConfig, max_epoch=last)
    assert [record["learning_rate"] for record in stats_in(logdir)] == [0.1, 0.1, 0.001, 0.1, 0.1, 0.01, 0.01]
    assert capsys.readouterr().out.count("schedule of learning_rate has changed") == 1


def test_edits_that_the_checkpoint_overrides_are_named_and_another_layer_is_refused(logdir, capsys):
    class Edited(Noisy):
        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), lr=0.5)

    train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig, model=Noisy())
    (model := Edited()).linear.requires_grad_(False)
    train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig, model=model, max_epoch=2)
    assert "other values for requires_grad, lr, but the checkpoint's hold" in capsys.readouterr().out
    (model := Noisy()).body[2] = torch.nn.Tanh()
    with pytest.raises(tf.CheckpointError, match=r"body\.2 was Dropout and is now Tanh"):
        train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig, model=model, max_epoch=3)


def test_a_finished_run_gets_its_stats_back_after_a_false_start(logdir):
    train(tf.ModelSaver(), max_epoch=2)
    stats = stats_in(logdir)
    with pytest.raises(Crash):
        train(tf.ModelSaver(), crash_at(2))
    train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig, max_epoch=2)
    assert stats_in(logdir) == stats
