"""The benchmark's row `gpu`, at a size that measures nothing but whether it runs."""

import sys
import types

import pytest
import torch
import torchvision

import benchmark
import imagenet_resnet
import towerflow as tf

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_it_times_the_recipes_own_towers_and_outlives_a_peer_that_cannot_start(monkeypatch, capsys):
    def small(*shape):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 1000, 8), torch.nn.Flatten())

    towers, launch = [], tf.launch_train_with_config
    monkeypatch.setattr(tf, "launch_train_with_config", lambda *both: towers.append(both[1].towers) or launch(*both))
    monkeypatch.setattr(torchvision.models, "resnet50", small)
    monkeypatch.setattr(imagenet_resnet, "ResNet", small)
    monkeypatch.setattr(tf.logger, "setLevel", lambda level: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setitem(sys.modules, "lightning", types.ModuleType("lightning"))
    benchmark.main(["gpu", "--size", "8", "--steps", "1", "--warm-up", "1", "--rounds", "1"])
    output = capsys.readouterr().out
    assert towers == [1, 1, 8, 1, 8] and "Round 1, Lightning, defaults failed" in output
    assert output.index("Round 1, hand-tuned, bf16: ") < output.index("Epoch 1 of 1")
    assert "over Lightning, defaults: not measured" in output and "one tower: not measured" not in output
