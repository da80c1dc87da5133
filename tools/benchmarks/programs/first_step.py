"""A small program on two devices, which notes when its first step has finished."""

import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import towerflow as tf


class Stamp(tf.Callback):
    """Writes down the time at which a step ends."""

    def _trigger_step(self) -> None:
        Path("result.json").write_text(json.dumps({"done_at": time.monotonic()}))


tf.logger.set_logger_dir("log")
config = tf.TrainConfig(
    model=tf.ModelDesc.wrap(
        torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)),
        lambda net, x, y: F.cross_entropy(net(x), y),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    ),
    dataflow=tf.BatchData(tf.DataFromArrays(torch.randn(1024, 32), torch.randint(10, (1024,))), 32),
    callbacks=[Stamp()],
    steps_per_epoch=1,
    max_epoch=1,
)
tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(2, devices=2))
