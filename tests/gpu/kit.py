"""What the GPU tests share."""

import pytest
import torch

import towerflow as tf
from tests.support import simulated_gpu

needs_cuda_graphs = pytest.mark.skipif(simulated_gpu.is_installed(), reason="the simulated GPU has no CUDA graphs")
needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a card for each rank")
only_simulated = pytest.mark.skipif(not simulated_gpu.is_installed(), reason="it looks inside the simulated GPU")


def on_gpus(towers, devices, kind=tf.SyncMultiGPUTrainer, **keywords):
    return kind(towers, devices=[f"cuda:{index % torch.cuda.device_count()}" for index in range(devices)], **keywords)
