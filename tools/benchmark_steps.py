#!/usr/bin/env python
"""Time three training steps on two CPU devices, under towerflow and under default DistributedDataParallel.

Both get the same model, data, batch and cores. Each measurement is a new process, and the two take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

DEVICES = 2
BATCHES = 16


def mlp() -> nn.Module:
    layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)]
    return nn.Sequential(*layers)


def convnet() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def resnet18() -> nn.Module:
    import torchvision

    return torchvision.models.resnet18(num_classes=10)


def adamw(parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4)


def sgd(parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.002, momentum=0.9)


@dataclass
class Work:
    net: Callable[[], nn.Module]
    optimizer: Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer]
    shape: tuple[int, ...]
    batch: int  # for each device
    steps: int

    def build(self) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
        torch.manual_seed(0)
        rows = BATCHES * DEVICES * self.batch
        return self.net(), torch.randn(rows, *self.shape), torch.randint(10, (rows,))


WORK = {
    "mlp": Work(mlp, adamw, (784,), 64, 300),
    "convnet": Work(convnet, sgd, (1, 28, 28), 64, 100),
    "resnet18": Work(resnet18, sgd, (3, 64, 64), 32, 20),
}


def report(stamps: list[float], loss: float) -> None:
    timed = stamps[len(stamps) // 5 :]  # the first fifth warms up
    print(json.dumps({"seconds": (timed[-1] - timed[0]) / (len(timed) - 1), "loss": loss}), flush=True)


def run_towerflow(work: Work) -> None:
    import towerflow as tf

    stamps = []

    class Clock(tf.Callback):
        def _trigger_step(self) -> None:
            stamps.append(time.perf_counter())

    net, x, y = work.build()
    config = tf.TrainConfig(
        model=tf.ModelDesc.wrap(net, lambda net, x, y: F.cross_entropy(net(x), y), work.optimizer),
        dataflow=tf.BatchData(tf.DataFromArrays(x, y, shuffle=False), work.batch),
        callbacks=[Clock()],
        steps_per_epoch=work.steps,
        max_epoch=1,
    )
    tf.launch_train_with_config(
        config, trainer := tf.SyncMultiGPUTrainer(DEVICES, devices=["cpu"] * DEVICES, threads=1)
    )
    report(stamps, trainer.monitors.get_latest("loss"))


def run_ddp_rank(rank: int, work: Work, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=DEVICES)
    net, x, y = work.build()
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = work.optimizer(model.parameters())
    stamps, total = [], torch.zeros(())
    for step in range(work.steps):
        start = (step % BATCHES * DEVICES + rank) * work.batch
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x[start : start + work.batch]), y[start : start + work.batch])
        loss.backward()
        optimizer.step()
        total += loss.detach()
        stamps.append(time.perf_counter())
    dist.all_reduce(total)
    if rank == 0:
        report(stamps, total.item() / work.steps / DEVICES)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


def run_ddp(work: Work) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_ddp_rank, (work, os.path.join(folder, "store")), DEVICES)


ENGINES = {"ddp": run_ddp, "towerflow": run_towerflow}


def measure(engine: str, name: str, steps: int | None) -> dict[str, float]:
    command = [sys.executable, __file__, "--only", engine, "--work", name, *(["--steps", str(steps)] if steps else [])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--steps", type=int, help="steps in each measurement; by default a few seconds' worth")
    parser.add_argument("--only", choices=ENGINES, help="take one measurement in this process, and print it")
    args = parser.parse_args()
    rows = []
    for name in args.work:
        if args.only:
            WORK[name].steps = args.steps or WORK[name].steps
            ENGINES[args.only](WORK[name])
            continue
        orders = (list(ENGINES)[:: -1 if number % 2 else 1] for number in range(args.rounds))
        rounds = [{engine: measure(engine, name, args.steps) for engine in order} for order in orders]
        ratios = [each["ddp"]["seconds"] / each["towerflow"]["seconds"] for each in rounds]
        times = [1000 * statistics.median(each[engine]["seconds"] for each in rounds) for engine in ENGINES]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([name, *times, statistics.median(ratios), spread, *(rounds[0][e]["loss"] for e in ENGINES)])
    if rows:
        headers = ["step", "DDP ms", "towerflow ms", "speed-up", "range", "DDP loss", "towerflow loss"]
        print(tabulate(rows, headers, "github", floatfmt=["", ".1f", ".1f", ".2f", "", ".4f", ".4f"]))


if __name__ == "__main__":
    main()
