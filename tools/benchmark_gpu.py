#!/usr/bin/env python
"""Time ResNet-50 on one GPU under towerflow, a hand-tuned loop and Lightning. They take turns in one process.

All get the same network, optimizer and uint8 batches on the host. Lightning's rows need `pip install lightning`.
"""

import argparse
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from tabulate import tabulate

import towerflow as tf
from towerflow.utils.checks import import_extra
from towerflow.utils.linux import usable_cores

WARM_UP = 10


class Clock:
    """Waits for the GPU only after the warm-up and after the last step."""

    def __init__(self, steps: int) -> None:
        self.all_steps = WARM_UP + steps
        self.stamps: list[float] = []

    def tick(self, steps_done: int) -> None:
        if steps_done in (WARM_UP, self.all_steps):
            torch.cuda.synchronize()
            self.stamps.append(time.perf_counter())


def loss_of(net: Any, image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(net((image.permute(0, 3, 1, 2) - 118.0) / 58), label)


def sgd(parameters: Iterator[torch.nn.Parameter], **keywords: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9, **keywords)


@functools.cache
def noise(batch: int) -> list[list[torch.Tensor]]:
    shape = (batch, 224, 224, 3)
    return [[torch.randint(256, shape, dtype=torch.uint8), torch.randint(1000, (batch,))] for _ in range(4)]


def by_hand(net: Any, clock: Clock, batch: int, compile: bool = False) -> None:
    """Its batches are pinned beforehand, which a real loop could only hide in a thread."""
    net.to("cuda", memory_format=torch.channels_last)
    optimizer, side = sgd(net.parameters(), fused=True), torch.cuda.Stream()
    batches = [[tensor.pin_memory() for tensor in datapoint] for datapoint in noise(batch)]
    function = torch.compile(loss_of) if compile else loss_of
    for step in range(clock.all_steps):
        with torch.cuda.stream(side):
            inputs = [tensor.to("cuda", non_blocking=True) for tensor in batches[step % len(batches)]]
        torch.cuda.current_stream().wait_stream(side)
        for tensor in inputs:
            tensor.record_stream(torch.cuda.current_stream())
        with torch.autocast("cuda", torch.bfloat16):
            loss = function(net, *inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(step + 1)


def under_lightning(net: Any, clock: Clock, batch: int, **settings: Any) -> None:
    lightning = import_extra("lightning", "lightning")

    class Module(lightning.LightningModule):  # type: ignore[name-defined]
        def training_step(self, datapoint: Any, index: int) -> torch.Tensor:
            return loss_of(self.net, *datapoint)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return sgd(self.parameters())

        def on_train_batch_end(self, *_: Any) -> None:
            clock.tick(self.global_step)

    module, batches = Module(), noise(batch) * clock.all_steps
    module.net = net
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(devices=1, max_steps=clock.all_steps, **quiet, **settings)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=True))  # type: ignore[arg-type]


def jpegs(folder: Path, batch: int) -> tf.DataFlow:
    steps = [tf.imgaug.GoogleNetRandomCropAndResize(), tf.imgaug.Flip(horiz=True)]
    images = tf.RepeatedData(tf.dataset.ImageFolder(folder), 1000)
    return tf.MultiProcessRunner(tf.BatchData(tf.AugmentImageComponent(images, steps), batch), 4, usable_cores() - 2)


def under_towerflow(net: Any, clock: Clock, batch: int, folder: Path | None = None, **settings: Any) -> None:
    class Tick(tf.Callback):
        def _trigger_step(self) -> None:
            clock.tick(self.global_step)

    config = tf.TrainConfig(
        jpegs(folder, batch) if folder else tf.DataFromList(noise(batch), shuffle=False),
        model=tf.ModelDesc.wrap(net, loss_of, sgd),
        callbacks=[Tick()],
        steps_per_epoch=clock.all_steps,
        max_epoch=1,
        **settings,
    )
    tf.launch_train_with_config(config, tf.SimpleTrainer(devices=["cuda"]))


def choose_engines(args: argparse.Namespace) -> dict[str, Callable[..., None]]:
    bf16 = functools.partial(under_towerflow, precision="bf16")
    engines: dict[str, Callable[..., None]] = {"hand-tuned, bf16": by_hand, "towerflow, bf16": bf16}
    if args.jpegs:
        engines["towerflow, bf16, JPEGs"] = functools.partial(bf16, folder=args.jpegs)
    if args.compile:
        engines["hand-tuned, bf16, compiled"] = functools.partial(by_hand, compile=True)
        engines["towerflow, bf16, compiled"] = functools.partial(bf16, compile=True)
        engines["towerflow, bf16, CUDA graphs"] = functools.partial(bf16, compile="reduce-overhead")
    engines["towerflow, defaults"] = under_towerflow
    if importlib.util.find_spec("lightning"):
        engines["Lightning, bf16"] = functools.partial(under_lightning, precision="bf16-mixed")
        engines["Lightning, defaults"] = under_lightning
    return engines


def measure(engine: Callable[..., None], args: argparse.Namespace) -> float:
    torch.manual_seed(0)
    clock = Clock(args.steps)
    engine(torchvision.models.resnet50(), clock, args.batch)
    return args.steps * args.batch / (clock.stamps[1] - clock.stamps[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=40, help="timed steps in each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jpegs", type=Path, metavar="FOLDER", help="also train on the pictures in FOLDER/<class>/")
    parser.add_argument("--compile", action="store_true", help="also use torch.compile, which takes minutes")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    tf.logger.setLevel("WARNING")
    torch.backends.cudnn.benchmark = True
    engines = choose_engines(args)
    orders = (list(engines)[:: -1 if number % 2 else 1] for number in range(args.rounds))
    rounds = [{name: measure(engines[name], args) for name in order} for order in orders]
    rows = []
    for name in engines:
        ratios = [each[name] / each["hand-tuned, bf16"] for each in rounds]
        rate = statistics.median(each[name] for each in rounds)
        rows.append([name, rate, statistics.median(ratios), f"{min(ratios):.3f} to {max(ratios):.3f}"])
    print(f"{torch.cuda.get_device_name()}, {usable_cores()} cores, torch {torch.__version__}")
    print(tabulate(rows, ["engine", "images a second", "ratio", "range"], "github", floatfmt=["", ".0f", ".3f"]))


if __name__ == "__main__":
    main()
