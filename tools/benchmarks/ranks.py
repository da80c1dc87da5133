"""The row `ranks`: what it costs in time and memory when towers that share a device meet at collectives."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import towerflow as tf
from benchmarks.processes import run_program
from benchmarks.specs import RESULT_FILE
from benchmarks.timing import duration, interleave, median_and_range, print_table, ratios
from towerflow.utils import linux

TURNS, GATHER, SYNC_NORM = "towers take turns", "a gather", "a gather and SyncBatchNorm"
TARGETS = {TURNS: "", GATHER: "1.15", SYNC_NORM: "1.5"}
TOWERS, ROWS, WARM_UP, STEPS = 4, 32, 8, 2
# The towers, whether they gather, and whether the encoder is checkpointed.
MEMORY_CASES = {
    "1 tower": (1, False, False),
    "16 towers, a gather, checkpointed": (16, True, True),
    "16 towers, a gather": (16, True, False),
}


def contrastive_model(gathers: bool, synchronised: bool = False, checkpointed: bool = False) -> tf.ModelDesc:
    """Return a small convnet with SimCLR's loss, for 32-pixel images in which neighbouring rows are pairs."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    def loss(net: nn.Module, images: torch.Tensor) -> torch.Tensor:
        rows = F.normalize(checkpoint(net, images, use_reentrant=False) if checkpointed else net(images))
        others, first = (tf.gather_rows(rows), dist.get_rank() * len(rows)) if gathers else (rows, 0)
        own = first + torch.arange(len(rows))
        return F.cross_entropy((rows @ others.T * 5).scatter(1, own[:, None], -1e9), own ^ 1)

    torch.manual_seed(0)
    norm = nn.SyncBatchNorm if synchronised else nn.BatchNorm2d
    net = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 64))
    return tf.ModelDesc.wrap(net, loss, lambda parameters: torch.optim.SGD(parameters, 0.01))


def start(model: tf.ModelDesc, towers: int, **settings: Any) -> contextlib.AbstractContextManager[Any]:
    tf.logger.setLevel("WARNING")
    trainer = tf.SyncMultiGPUTrainer(towers, devices=["cpu"], threads=1)
    return trainer.start(tf.TrainConfig(model=model, extra_callbacks=[], monitors=[], **settings))


@functools.cache
def launched(name: str) -> tuple[Any, Callable[[], Any]]:
    """Launch for the life of this process, and return the launch and a function that takes a step."""
    images, launch = (
        torch.randn(TOWERS * ROWS, 3, 32, 32),
        start(contrastive_model(name != TURNS, name == SYNC_NORM), TOWERS),
    )
    step = functools.partial(launch.__enter__().step, [images])
    for _ in range(WARM_UP):
        step()
    return launch, step


def step_seconds(name: str) -> float:
    """Return the time of a step, after one that fills the caches again."""
    (step := launched(name)[1])()
    started = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - started) / STEPS


def end(name: str) -> None:
    launched(name)[0].__exit__(None, None, None)


def measure_memory(name: str) -> None:
    """Write how far three steps raise the peak of this process's resident memory, over steps with two rows a tower."""
    towers, gathers, checkpointed = MEMORY_CASES[name]
    images = torch.randn(towers * 8 * ROWS, 3, 32, 32)
    with start(contrastive_model(gathers, checkpointed=checkpointed), towers) as run:
        run.step([images[: 2 * towers]])
        before = linux.peak_memory()
        for _ in range(3):
            run.step([images])
        Path(RESULT_FILE).write_text(json.dumps({"bytes": linux.peak_memory() - before}))


def ranks(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Time four towers on one core with and without collectives, and measure the peak memory of sixteen."""
    parser.add_argument("--rounds", type=int, default=45)
    args = parser.parse_args(argv)
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for name in TARGETS}
        times = interleave(
            list(pools), lambda name: pools[name].apply(step_seconds, [name]), args.rounds, progress=True
        )
        for name, pool in pools.items():
            pool.apply(end, [name])
    rows = [
        [name, duration(statistics.median(own)), median_and_range(ratios(own, times[TURNS])), TARGETS[name]]
        for name, own in times.items()
    ]
    print_table(["Work", "A step", "Over taking turns", "Target"], rows, end="\n\n")
    program = "import sys, benchmarks.ranks as row; row.measure_memory(sys.argv[1])"
    peaks = {name: run_program("towerflow", "-c", program, name)["bytes"] for name in MEMORY_CASES}
    rows = [[name, f"{peak / 2**20:.0f}", f"{peak / peaks['1 tower']:.2f}"] for name, peak in peaks.items()]
    print_table(["Work", "Peak, MiB", "Over one tower"], rows)
