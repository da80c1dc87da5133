"""Subclasses of ImageNetRecipe, written as the first release's manual describes."""

import os
from typing import ClassVar

import pytest
import torch
from torch import nn

import image_data
import image_utils
import imagenet_alexnet
import imagenet_resnet
import towerflow as tf
from classifier import loss_and_errors
from flags import positive
from imagenet import ImageNetRecipe
from rate_schedules import stretched, tenfold_drops, warm_up
from tests.recipes import subclassed_alexnet
from tests.recipes.image_kit import frugal, replace_network, run, write_colours  # noqa: F401
from tests.support.kit import stats_in


def small_net(classes=4):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes))


class LikeResNet(ImageNetRecipe):
    """Train a small network with ResNet's settings."""

    batch, per_tower, epochs = 256, 32, 105
    trainer = "sync"
    default_rate = "0.1 for every 256 images"
    weight_decay = 1e-4
    head, shape_flags = "3", "--size"
    scaled_down: ClassVar = {"size": 8, "epochs": 1}

    def name(self):
        return "resnet50"

    def net(self, classes):
        return small_net(classes)

    def schedule(self, steps):
        base = self.args.rate or 0.1 * self.args.batch / 256
        return stretched(warm_up(0.1, base, 5) + tenfold_drops(base, 30, 60, 90, 100), self.epochs, steps)


def assert_same_run(recipe, module, flags):
    """Each runs in its default log folder, and the two must have one name, the same callbacks and the same numbers."""
    results = []
    for launch in (recipe(["--devices", "1", *flags.split()]).main, lambda: run(module, flags)):
        launch()
        (name,) = os.listdir("train_log")
        saved, (stats,) = torch.load(f"train_log/{name}/model-2.pt"), stats_in(f"train_log/{name}")
        results.append((name, list(saved["callbacks"]), stats["loss"], stats["val-error-top1"], saved["model"]))
        tf.logger.set_logger_dir(None)
        os.rename("train_log", f"run{len(results)}")
    (*facts, weights), (*expected, expected_weights) = results
    assert facts == expected
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_the_released_alexnet_trains_as_the_script_does(monkeypatch):
    monkeypatch.setitem(subclassed_alexnet.Recipe.scaled_down, "width", 2)
    monkeypatch.setitem(imagenet_alexnet.SCALED_DOWN, "width", 2)
    monkeypatch.setattr(image_utils, "PATTERNS_PER_CLASS", {"train": 1, "val": 1})
    assert_same_run(subclassed_alexnet.Recipe, imagenet_alexnet, "--batch 5 --epochs 1")


def test_the_default_augmentors_are_those_of_the_resnet_script(monkeypatch):
    replace_network(monkeypatch, imagenet_resnet, small_net)
    write_colours("data", train=2, val=1)
    assert_same_run(LikeResNet, imagenet_resnet, "--data data --size 16 --batch 4 --epochs 1")


class Overriding(LikeResNet):
    """Train with every part replaced."""

    def add_flags(self, parser):
        parser.add_argument("--steps", type=positive)
        super().add_flags(parser)

    def settle_flags(self, parser):
        super().settle_flags(parser)
        self.args.steps = self.args.steps or 3

    def default_epochs(self):
        return 2

    def steps_per_epoch(self, flow):
        return self.args.steps

    @staticmethod
    def loss(net, input, label):
        outputs = loss_and_errors(net(input.permute(0, 3, 1, 2) / 255), label)
        return outputs | {"side": torch.tensor(float(input.shape[1]))}

    def training_flow(self):
        return image_data.batches(self.images("train"), [tf.imgaug.CenterCrop(5)], self.args.batch, remainder=False)

    def schedule(self, steps):
        return tf.LRSchedulerCallback(lambda sgd: torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5))

    def get_config(self):
        return super().get_config().replace(clip_grad_norm=1.0)

    def default_logdir(self):
        return "own"


def test_overridden_methods_take_effect_and_the_rate_reaches_the_optimizer(capsys):
    write_colours("data", train=2, val=1)
    flags = ["--data", "data", "--size", "8", "--batch", "4", "--rate", "0.004", "--devices", "1"]
    Overriding(flags).main()
    stats = stats_in("own")
    assert [(row["global_step"], row["side"]) for row in stats] == [(3, 5), (6, 5)]
    assert [row["learning_rate"] for row in stats] == pytest.approx([0.004, 0.002])
    Overriding([*flags, "--eval", "--load", "own"]).main()
    assert "--rate has no effect with --eval" in capsys.readouterr().out
    assert stats_in("own")[-1]["val-error-top1"] == stats[-1]["val-error-top1"]
