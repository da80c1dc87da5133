"""A trainer forwards to its launch, whatever a subclass declares or overrides."""

import dataclasses

import pytest

import towerflow as tf
from tests.support.kit import Crash, Line, assert_same_bits, crash_at, on, on_one_and_two_devices, seeded, sync, train


def test_class_attributes_are_only_defaults(logdir):
    class Declaring(tf.SimpleTrainer):
        global_step, max_epoch, model = 0, 100, None

    assert Declaring.max_epoch == Declaring().max_epoch == 100
    trainer = train(tf.ModelSaver(), trainer=Declaring(), model=(model := Line()))
    assert (trainer.global_step, trainer.max_epoch, trainer.model) == (10, 1, model)
    assert (logdir / "model-10.pt").exists() and Declaring.max_epoch == Declaring().max_epoch == 100


def test_a_dataclass_can_be_a_trainer():
    @dataclasses.dataclass
    class Counting(tf.Trainer):
        max_epoch: int
        seen: list
        global_step: int = dataclasses.field(default=0)

        def run_step(self):
            self.seen.append(self.global_step)

    trainer = Counting(2, [])
    trainer.train_with_defaults(steps_per_epoch=2, max_epoch=trainer.max_epoch)
    assert trainer.seen == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["broadcast", "check_in", "load_state_dict", "log_means", "looping", "read_scalars"])
def test_a_resumed_run_calls_an_override(name, logdir):
    calls = []

    def override(self, *arguments):
        calls.append(name)
        return getattr(tf.SimpleTrainer, name)(self, *arguments)

    with pytest.raises(Crash):
        train(tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=2), crash_at(3), trainer=tf.SimpleTrainer())
    trainer = type("Own", (tf.SimpleTrainer,), {name: override})()
    train(tf.ModelSaver(), trainer=trainer, kind=tf.AutoResumeTrainConfig, extra_callbacks=[], monitors=[])
    assert calls


@on_one_and_two_devices
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (tf.ParameterAveragingTrainer, {"averaging_frequency": 2}),
        (tf.SyncMultiGPUTrainerReplicated, {"average": False}),
        (tf.SharedGradientsTrainer, {"average": False}),
    ],
)
def test_a_setting_that_a_callback_changes_takes_effect(kind, setting, devices):
    change = on(before_train=lambda self: setattr(self.trainer, *next(iter(setting.items()))))
    changed = train(change, model=seeded(Line), trainer=sync(2, devices, kind))
    assert_same_bits(changed.model, train(model=seeded(Line), trainer=sync(2, devices, kind, **setting)).model)


def test_launching_a_finished_run_again_keeps_the_trainers_state(logdir):
    fields = {"trainer": sync(), "model": Line(), "kind": tf.AutoResumeTrainConfig}
    optimizer = train(tf.ModelSaver(), **fields).optimizer
    again = train(tf.ModelSaver(), **fields)
    assert again.optimizer is optimizer and again.state_dict()["optimizer"]["param_groups"][0]["lr"] == 0.1
