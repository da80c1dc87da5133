"""Towers as ranks on GPUs, against real DDP on the CPU."""

import pytest
import torch

import towerflow as tf
from tests.gpu.kit import on_gpus
from tests.support import ddp_models
from tests.support.ddp_models import Contrastive, Everything, Normalised, on_joined_batches, on_towers, unequal_batches
from tests.support.kit import Crash, assert_close, crash_at, on, sync, train
from tests.train import test_metrics_in_model as metrics
from tests.train.test_ranks import Odd

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.xdist_group("ddp")
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_four_towers_equal_real_ddp(devices):
    assert_close(on_towers(Everything(), on_gpus(4, devices)), ddp_models.under_ddp()["Everything"], 1e-4)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("model", [Normalised, Contrastive])
def test_unequal_parts_and_towers_that_sit_out_give_the_joined_batch(model, devices):
    expected = on_joined_batches(Normalised(False) if model is Normalised else model(), unequal_batches())
    assert_close(on_towers(model(), on_gpus(4, devices), data=unequal_batches()), expected, 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sync_batch_norm_in_half_precision(precision):
    expected = on_towers(Normalised(False), on_gpus(1, 1), precision=precision)
    assert_close(on_towers(Normalised(), on_gpus(4, 1), precision=precision), expected, 0.02)


def test_large_tensors_take_the_process_group():
    expected = on_joined_batches(ddp_models.WideGather(), unequal_batches())
    assert_close(on_towers(ddp_models.WideGather(), on_gpus(4, 2), data=unequal_batches()), expected, 1e-4)


@pytest.mark.parametrize("first_devices", [0, 2])
def test_a_run_resumes_on_one_card_with_every_towers_state(first_devices, logdir):
    def run(trainer, *more):
        saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=3)
        return on_towers(ddp_models.Recurrent(), trainer, saver, *more, kind=tf.AutoResumeTrainConfig)

    with pytest.raises(Crash):
        run(on_gpus(4, first_devices) if first_devices else sync(4), crash_at(4))
    assert_close(run(on_gpus(4, 1)), on_towers(ddp_models.Recurrent(), sync(4)), 1e-4)


def test_metrics_are_merged_over_the_cards():
    seen = []
    look = on(trigger_epoch=lambda self: seen.append(self.trainer.model.total.compute().item()))
    train(look, model=metrics.Running(), trainer=on_gpus(4, 2), dataflow=metrics.DATA)
    assert seen == pytest.approx([sum(y.sum() for _, y in metrics.DATA)], 1e-5)


def test_cards_that_disagree_end_the_run():
    with pytest.raises(tf.TowerError, match="tower 1: none; its forward"):
        on_towers(Odd(1, lambda a: None), on_gpus(2, 2, timeout=None))
