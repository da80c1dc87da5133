#!/usr/bin/env python
"""Measure what must not grow with a run's length: the cost of seeking in an indexed flow, and memory."""

import argparse
import statistics
import tempfile
import time

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from tabulate import tabulate

import towerflow as tf
from towerflow.chief.feed import Feed
from towerflow.placement import place

IMAGENET_ROWS = 1_281_167


def seek_seconds(flow: tf.DataFlow, step: int) -> float:
    """From a saved position to the first datapoints."""
    feed = Feed(flow, True, place(8, None, [torch.device("cpu")], 1), seed=0)
    started = time.perf_counter()
    feed.load_state_dict({"steps": step, "stream": None})
    feed.deal()
    return time.perf_counter() - started


def measure_seeking(rounds: int) -> None:
    flow = tf.BatchData(tf.DataFromArrays(np.arange(IMAGENET_ROWS)), 256)
    pairs = [(seek_seconds(flow, 10), seek_seconds(flow, 1_000_000)) for _ in range(rounds)]
    early, late = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(late / early for early, late in pairs)
    print(f"Seeking: {early:.1f} ms to step 10, {late:.1f} ms to step 1,000,000; ratio {ratio:.2f}.")


def measure_memory(steps: int) -> None:
    rows = []

    class Gauge(tf.Callback):
        def _trigger(self) -> None:
            processes = [psutil.Process(), *psutil.Process().children()]
            rows.append([self.global_step, *(process.memory_info().rss / 2**20 for process in processes)])

    net = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 10))
    model = tf.ModelDesc.wrap(net, lambda net, x, y: F.cross_entropy(net(x), y), torch.optim.AdamW)
    flow = tf.BatchData(tf.DataFromArrays(torch.randn(4096, 32), torch.randint(10, (4096,))), 32)
    validation = tf.DataParallelInferenceRunner(flow, tf.ScalarStats("loss"))
    with tempfile.TemporaryDirectory() as folder:
        tf.logger.setLevel("WARNING")
        tf.logger.set_logger_dir(folder)
        callbacks = [tf.ModelSaver(), validation, Gauge()]
        config = tf.TrainConfig(flow, model=model, callbacks=callbacks, steps_per_epoch=steps // 10, max_epoch=10)
        tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(2, devices=["cpu", "cpu"]))
    print(tabulate(rows, ["step", "chief MiB", "worker MiB"], "github", floatfmt=".1f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    measure_seeking(args.rounds)
    measure_memory(args.steps)


if __name__ == "__main__":
    main()
