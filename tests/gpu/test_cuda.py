"""Run these on a machine with a GPU: pytest -m gpu. With one card, two devices share it over gloo."""

import numpy as np
import pytest
import torch

import towerflow as tf
from tests.support.kit import Crash, Noisy, assert_close, crash_at, line_flow, seeded, train
from tests.support.plain_loop import plain_loop
from tests.train.test_failures import fail_in
from tests.train.test_synchronous import Convolutional, awkward_data

pytestmark = pytest.mark.gpu


def on_gpus(towers, devices, kind=tf.SyncMultiGPUTrainer):
    return kind(towers, devices=[f"cuda:{index % torch.cuda.device_count()}" for index in range(devices)])


@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainerReplicated, tf.SyncMultiGPUTrainerParameterServer])
@pytest.mark.parametrize("devices", [1, 2])
def test_gpus_equal_the_plain_loop(kind, devices, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, data = seeded(Convolutional, "reshape"), awkward_data()[:2]
    expected = plain_loop(model, data, 4, 6, 7, split=True, clip=1)[0]
    runner = tf.DataParallelInferenceRunner(data, tf.ScalarStats("loss"))
    fields = {"dataflow": data, "split_batch": True, "clip_grad_norm": 1, "max_epoch": 3}
    train(runner, model=model, trainer=on_gpus(4, devices, kind), **fields)
    assert_close(model, expected, 1e-3)
    assert model.conv.weight.is_cpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_has_the_same_data_and_random_numbers(precision, logdir):
    fields = {"dataflow": line_flow(8), "max_epoch": 6, "precision": precision}
    expected = train(model=seeded(Noisy), trainer=on_gpus(2, 1), **fields).model
    fields["kind"] = tf.AutoResumeTrainConfig
    with pytest.raises(Crash):
        train(tf.ModelSaver(), crash_at(7), model=seeded(Noisy), trainer=on_gpus(2, 1), **fields)
    assert_close(train(tf.ModelSaver(), model=Noisy(), trainer=on_gpus(2, 1), **fields).model, expected, 1e-3)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_non_finite_loss_is_named_although_it_is_read_late(devices):
    assert "nan in tower 1 at step 3" in fail_in(1, lambda loss: loss * np.nan, on_gpus(2, devices))
