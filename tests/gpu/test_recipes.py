"""The recipes on GPUs. They read no JPEG, so a machine without simplejpeg runs them too."""

import numpy as np
import pytest
import torch

import image_utils
import imagenet_resnet
import towerflow as tf
from tests.recipes import test_finetune_lm
from tests.recipes.image_kit import COLOURS, tinted
from tests.support.kit import checkpoints_in, stats_in
from tests.support.pictures import encode, write

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture
def colours(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(tf.api, "usable_cores", lambda: 2)
    rng = np.random.default_rng(0)
    for part, count in (("train", 24), ("val", 5)):
        for name, colour in COLOURS.items():
            for number in range(count):
                write(tmp_path / "colours" / part / name / f"{number}.png", encode(tinted(rng, colour), "PNG"))


def test_the_resnet_recipe_learns_on_one_card_and_resumes_on_all(colours, capsys):
    flags = "--data colours --depth 18 --size 32 --batch 32 --towers 2 --rate 0.02 --logdir log"
    imagenet_resnet.main([*flags.split(), "--devices", "1", "--epochs", "2"])
    imagenet_resnet.main([*flags.split(), "--epochs", "5"])
    log, stats = capsys.readouterr().out, stats_in("log")
    assert "Resuming from" in log and torch.backends.cudnn.benchmark
    assert ("(NCCL)" in log) == (torch.cuda.device_count() > 1)
    assert checkpoints_in("log")[-1] == 15 and [record["epoch_num"] for record in stats] == [1, 2, 3, 4, 5]
    assert max(stats[-1]["train-error-top1"], stats[-1]["val-error-top1"]) < 0.4  # chance is 0.75


@pytest.mark.parametrize(("cores", "gpus", "processes"), [(16, 1, 15), (192, 1, 24), (192, 8, 184), (2, 8, 1)])
def test_the_data_processes_leave_a_core_for_each_gpu_and_are_bounded(cores, gpus, processes, monkeypatch):
    monkeypatch.setattr(tf.api, "usable_cores", lambda: cores)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    assert image_utils.data_processes() == processes


def test_the_language_model_recipe_learns_without_the_hubs_kernels(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    test_finetune_lm.test_the_loss_falls_and_is_the_mean_over_the_held_out_tokens()
