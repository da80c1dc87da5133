"""The row `long-run`: the costs that must not grow with the length of a run."""

import argparse
import statistics
import tempfile
import time

import numpy as np
import psutil
import torch
import torch.nn.functional as F

import towerflow as tf
from benchmarks.timing import duration, interleave, median_and_range, print_table, ratios
from towerflow.chief.flow_feed import FlowFeed
from towerflow.placement import place

IMAGENET_ROWS = 1_281_167


def seek_seconds(flow: tf.DataFlow, step: int) -> float:
    """Return the time from loading a saved position to having the first datapoints."""
    feed = FlowFeed(flow, True, place(8, None, [torch.device("cpu")], 1), seed=0)
    started = time.perf_counter()
    feed.load_state_dict({"steps": step, "stream": None})
    feed.deal()
    return time.perf_counter() - started


def measure_seeking(rounds: int) -> None:
    flow = tf.BatchData(tf.DataFromArrays(np.arange(IMAGENET_ROWS)), 256)
    steps = {"early": 10, "late": 1_000_000}
    times = interleave(list(steps), lambda name: seek_seconds(flow, steps[name]), rounds, alternate=False)
    early, late = times.values()
    row = [duration(statistics.median(early)), duration(statistics.median(late)), median_and_range(ratios(late, early))]
    print_table(["Seeking to step 10", "To step 1,000,000", "Ratio"], [row], end="\n\n")


def measure_memory(steps: int) -> None:
    rows = []

    class Gauge(tf.Callback):
        """Notes the resident memory of every process after each epoch."""

        def _trigger(self) -> None:
            processes = [psutil.Process(), *psutil.Process().children()]
            rows.append([str(self.global_step), *(f"{each.memory_info().rss / 2**20:.1f}" for each in processes)])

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
    print_table(["Step", "Chief, MiB", "Worker, MiB"], rows)


def long_run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure the time to seek to a late step of an indexed dataflow, and memory during a long run."""
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args(argv)
    measure_seeking(args.rounds)
    measure_memory(args.steps)
