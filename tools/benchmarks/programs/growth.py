"""A run on two devices, with validation and a checkpoint in every epoch. Its argument is its RunSize, as JSON."""

import json
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F

import towerflow as tf
from benchmarks.specs import RunSize, write_result

FEATURES = 128


class Model(tf.ModelDesc):
    """Averages as many linear layers as it takes to have `tensors` parameter tensors."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.heads = torch.nn.ModuleList(torch.nn.Linear(FEATURES, 10) for _ in range(tensors // 2))

    def forward(self, x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(torch.stack([head(x) for head in self.heads]).mean(0), label)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


class Gauge(tf.Callback):
    """Reads the clocks after the first step, and the clock and the peak memory after the last."""

    def _trigger_step(self) -> None:
        if self.global_step == 1:
            self.processor_seconds, self.first_step_at = time.process_time(), time.perf_counter()

    def _after_train(self) -> None:
        self.seconds = time.perf_counter() - self.first_step_at
        self.peak_bytes = sum(map(peak_bytes, [psutil.Process(), *psutil.Process().children(recursive=True)]))


size = RunSize(**json.loads(sys.argv[1]))
torch.manual_seed(0)
arrays = torch.randn(size.rows, FEATURES), torch.randint(10, (size.rows,))
validation = tf.BatchData(tf.DataFromArrays(*arrays, shuffle=False), 256, remainder=True)
tf.logger.set_logger_dir("log")
config = tf.TrainConfig(
    model=Model(size.tensors),
    dataflow=tf.BatchData(tf.DataFromArrays(*arrays), size.BATCH),
    callbacks=[tf.ModelSaver(), tf.DataParallelInferenceRunner(validation, tf.ScalarStats("loss")), gauge := Gauge()],
    steps_per_epoch=size.steps_per_epoch,
    max_epoch=size.epochs,
)
config.model.optimizer()  # the first one imports much of torch, whose varying cost would drown that of setting up
launched = time.process_time()
tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(size.towers, devices=2))
write_result(set_up=gauge.processor_seconds - launched, training=gauge.seconds, memory=gauge.peak_bytes)
