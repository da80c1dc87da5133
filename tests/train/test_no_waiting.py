"""The meta device has no values, so a step that runs on it never waits to read one."""

import pytest
import torch

import towerflow as tf
from tests.support.kit import Crash, Noisy, crash_at, train


def test_a_step_reads_nothing_from_its_device():
    trainer = tf.SyncMultiGPUTrainer(3, devices=["meta"])
    with torch.device("meta"):
        model = Noisy()
    with pytest.raises(Crash):
        train(crash_at(3), model=model, trainer=trainer, clip_grad_norm=1.0)
    assert len(trainer.optimizer.state) == 7
