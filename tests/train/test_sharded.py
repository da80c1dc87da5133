"""The sharded trainer makes the synchronous step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support import sharded_models as models
from tests.support.kit import TWO, assert_close, assert_same_bits, on, seeded, sync, train
from tests.support.plain_loop import plain_loop
from tests.support.sharded_models import Block, Deep, token_batches, token_flow
from towerflow.sharded import units

THREE = pytest.param(3, marks=pytest.mark.slow)


def sharded(towers=4, devices=1, **keywords):
    return sync(towers, devices, tf.SyncMultiGPUTrainerSharded, **keywords)


def compare(model, trainer, steps=4, clip=None, tolerance=2e-5, autocast=None, **fields):
    wanted, optimizer, _ = plain_loop(model, token_batches(), trainer.towers, steps, 7, clip=clip, autocast=autocast)
    train(model=model, trainer=trainer, dataflow=token_flow(), steps_per_epoch=steps, clip_grad_norm=clip, **fields)
    assert_close(model, wanted, tolerance)
    assert_close(trainer.state_dict()["optimizer"]["state"], optimizer.state_dict()["state"], tolerance)


@pytest.mark.parametrize("devices", [1, TWO, THREE])
def test_it_equals_the_plain_loop(devices):
    model = seeded(Deep)
    kinds, parameters = [type(m) for m in model.modules()], list(model.parameters())
    compare(model, trainer := sharded(4, devices), clip=0.5)
    assert kinds == [type(m) for m in model.modules()]
    assert all(old is new and type(new) is nn.Parameter for old, new in zip(parameters, model.parameters(), strict=True))
    assert (trainer.get_stats()["bytes_sent"] > 0) == (devices > 1)


UNUSUAL = (models.Branching, models.Checkpointed, models.Leaky, models.Reaching, models.Writing, models.Recurrent)


@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.parametrize("devices", [1, THREE])
def test_what_fully_shard_alone_gets_wrong_is_right(kind, devices):
    wanted = seeded(kind)
    model = seeded(kind)
    wanted.__deepcopy__ = lambda memo: seeded(kind)  # with its hooks
    wanted, _, _ = plain_loop(wanted, token_batches(), 4, 4, 7)
    train(model=model, trainer=sharded(4, devices), dataflow=token_flow(), steps_per_epoch=4)
    assert_close(model, wanted)
