"""The learning rates of real launches, against Tensorpack's schedules as formulas of the epochs done."""

from unittest import mock

import pytest
import torch
from torch import nn

import cifar10_resnet
import imagenet_alexnet
import imagenet_resnet
import imagenet_shufflenet
import imagenet_vgg16
import towerflow as tf
from image_utils import noise
from tests.recipes.image_kit import config_for, frugal, replace_network  # noqa: F401
from tests.support.kit import Crash, Line, crash_at, line_flow, on, sync


def resnet(done, batch):
    base = 0.1 * batch / 256
    if batch > 256 and done < 5:
        return 0.1 + (base - 0.1) * done / 5
    return base * 0.1 ** ((done >= 30) + (done >= 60) + (done >= 90) + (done >= 100))


def vgg(done, batch):
    base = 0.01 * batch / 256
    return 0.01 + (base - 0.01) * done / 3 if done < 3 else base * 0.1 ** ((done >= 30) + (done >= 60) + (done >= 80))


def alexnet(done, batch):
    return 0.01 * batch / 128 * 0.1 ** ((done >= 30) + (done >= 60) + (done >= 80))


def shufflenet(done, batch):
    return 0.5 * (1 - done * (1_280_000 // batch) / 300_000)


def cifar(done, batch):
    return 0.01 if done < 1 else 0.1 if done < 32 else 0.01 if done < 48 else 0.001


def config_of(module, flags, flow):
    """The recipe's own config, but for its network and images."""

    stand_ins = {
        "get_model": lambda args, classes: Line(),
        "get_training_data": lambda args, classes: flow,
        "get_validation": lambda args, classes: tf.Callback(),
    }
    with mock.patch.multiple(module, **stand_ins), mock.patch("image_utils.find_classes", return_value=["a", "b"]):
        return config_for(module, f"--data unread {flags}")


def setters_of(config):
    return [callback for callback in config.callbacks if isinstance(callback, tf.HyperParamSetter)]


def rates_by_epoch(module, flags, crashes=()):
    """At each epoch's first step, of two. The run dies in the middle of each epoch in `crashes`, and is resumed."""
    rates = []

    def note(self, context):
        if self.local_step == 0:
            rates.append(self.trainer.optimizer.param_groups[0]["lr"])

    def launch(*more):
        config = config_of(module, flags, line_flow(4, rows=8))
        callbacks = [*setters_of(config), on(before_run=note), *more]
        model = Line()
        model.gain = 0.01  # so that the highest rates do not diverge
        config = config.replace(model=model, callbacks=callbacks, extra_callbacks=[], monitors=[], channels_last=None)
        tf.launch_train_with_config(config, sync(1))

    tf.logger.set_logger_dir("log")
    for epoch in crashes:
        with pytest.raises(Crash):
            launch(tf.PeriodicTrigger(tf.ModelSaver(), every_k_epochs=epoch - 1), crash_at(2 * epoch - 1))
        rates.pop()  # that epoch is run again
    launch(*([tf.PeriodicTrigger(tf.ModelSaver(), every_k_epochs=1000)] if crashes else []))
    return rates


@pytest.mark.parametrize("crashes", [(), (3, 42)], ids=["unbroken", "resumed"])
@pytest.mark.parametrize("batch", [256, 1024])
@pytest.mark.parametrize(
    ("module", "formula", "epochs"),
    [
        pytest.param(imagenet_resnet, resnet, {256: 105, 1024: 105}, id="resnet"),
        pytest.param(imagenet_vgg16, vgg, {256: 100, 1024: 100}, id="vgg16"),
        pytest.param(imagenet_alexnet, alexnet, {256: 100, 1024: 100}, id="alexnet"),
        pytest.param(imagenet_shufflenet, shufflenet, {256: 60, 1024: 240}, id="shufflenet"),
    ],
)
def test_imagenet_rates(module, formula, epochs, batch, crashes):
    """One crash is within the warm-up. The other is after the first drop, which Tensorpack's resuming undoes."""
    expected = [formula(done, batch) for done in range(epochs[batch])]
    assert rates_by_epoch(module, f"--batch {batch}", crashes) == pytest.approx(expected)


def test_cifar_rates():
    expected = [cifar(done, 128) for done in range(64)]
    assert rates_by_epoch(cifar10_resnet, "--steps-per-epoch 2") == pytest.approx(expected)


def test_fewer_epochs_shorten_the_schedule_and_a_small_batch_has_no_warm_up():
    expected = [resnet(5 * done, 128) for done in range(21)]
    assert rates_by_epoch(imagenet_resnet, "--batch 128 --epochs 21") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("module", "batch", "steps", "last_point"),
    [
        (imagenet_resnet, 256, 5004, 100 * 5004),
        (imagenet_vgg16, 256, 5004, 80 * 5004),
        (imagenet_alexnet, 128, 10009, 80 * 10009),
        (imagenet_shufflenet, 1024, 1250, 300_000),
        (imagenet_shufflenet, 256, 5000, 300_000),
        (cifar10_resnet, 128, 1000, 48_000),
    ],
)
def test_the_steps_on_as_many_images_as_imagenet_has(module, batch, steps, last_point):
    config = config_of(module, f"--batch {batch}", tf.FakeData([[1]], 1_281_167 // batch))
    (setter,) = setters_of(config)
    assert (config.steps_per_epoch, setter.schedule[-1][0]) == (steps, last_point)


@pytest.mark.parametrize("halving", [False, True], ids=["no schedule", "torch's scheduler"])
@pytest.mark.parametrize(
    ("module", "flags", "rate"),
    [
        (imagenet_resnet, "--rate 0.003", 0.003),
        (imagenet_vgg16, "--rate 0.003", 0.003),
        (imagenet_alexnet, "--rate 0.003", 0.003),
        (imagenet_shufflenet, "--rate 0.003", 0.003),
        (imagenet_resnet, "", 0.1 * 2 / 256),
    ],
)
def test_the_rate_reaches_the_optimizer_whatever_the_schedule(module, flags, rate, halving, monkeypatch):
    replace_network(monkeypatch, module, lambda: nn.Sequential(nn.Flatten(), nn.Linear(3, 1000)))
    monkeypatch.setattr("image_utils.noise", lambda batch, size, classes: noise(batch, 1, classes))
    rates = []
    callbacks = [on(before_run=lambda self, _: rates.append([g["lr"] for g in self.trainer.optimizer.param_groups]))]
    if halving:
        callbacks.append(tf.LRSchedulerCallback(lambda sgd: torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5), True))
    config = config_for(module, f"--fake --batch 2 {flags}")
    config = config.replace(callbacks=callbacks, extra_callbacks=[], monitors=[], steps_per_epoch=2)
    tf.launch_train_with_config(config, sync(1))
    assert rates == [[rate] * 2, [rate / 2 if halving else rate] * 2]
