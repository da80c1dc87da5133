"""The row `gpu`: ResNet-50 on one GPU under several engines, which take turns in one process.

All get uint8 batches on the host. The `recipe` engines are recipes/imagenet_resnet.py with --fake; the others share
torchvision's network and one optimizer. The Lightning engines need `pip install lightning`.
"""

import argparse
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision

import towerflow as tf
from benchmarks.timing import interleave, median_and_range, print_table, ratios

sys.path.append(str(Path(__file__).parents[2] / "recipes"))
import imagenet_resnet
from image_utils import data_processes, positive

Engine = Callable[..., None]
BY_HAND, LIGHTNING = "hand-tuned, bf16", "Lightning, defaults"
RECIPE, ONE_TOWER = "recipe, defaults", "recipe, one tower"
TARGETS = [("towerflow, bf16", BY_HAND, 0.98), ("towerflow, bf16", LIGHTNING, 1.5), (RECIPE, ONE_TOWER, 0.85)]


class GpuTimer:
    """Times the steps after a warm-up. It waits for the GPU only before the first of them and after the last."""

    def __init__(self, warm_up: int, steps: int) -> None:
        self._warm_up, self.all_steps = warm_up, warm_up + steps
        self.stamps: list[float] = []

    def tick(self, steps_done: int) -> None:
        if steps_done in (self._warm_up, self.all_steps):
            torch.cuda.synchronize()
            self.stamps.append(time.perf_counter())


def loss_of(net: Any, image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(net((image.permute(0, 3, 1, 2) - 118.0) / 58), label)


def sgd(parameters: Iterator[torch.nn.Parameter], **keywords: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9, **keywords)


@functools.cache
def noise(batch: int, size: int) -> list[list[torch.Tensor]]:
    shape = (batch, size, size, 3)
    return [[torch.randint(256, shape, dtype=torch.uint8), torch.randint(1000, (batch,))] for _ in range(4)]


def by_hand(net: Any, timer: GpuTimer, batch: int, size: int, compile: bool = False) -> None:
    """Train in a hand-tuned loop. Its batches are pinned beforehand, which a real loop could only hide in a thread."""
    net.to("cuda", memory_format=torch.channels_last)
    optimizer, side = sgd(net.parameters(), fused=True), torch.cuda.Stream()
    batches = [[tensor.pin_memory() for tensor in datapoint] for datapoint in noise(batch, size)]
    function = torch.compile(loss_of) if compile else loss_of
    for step in range(timer.all_steps):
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
        timer.tick(step + 1)


def under_lightning(net: Any, timer: GpuTimer, batch: int, size: int, **settings: Any) -> None:
    lightning = tf.import_extra("lightning", "lightning")
    # Told that it runs alone, it does not probe for MPI, which can raise.
    alone = tf.import_extra("lightning.pytorch.plugins.environments", "lightning").LightningEnvironment()

    class Module(lightning.LightningModule):  # type: ignore[name-defined]
        """Trains the network, and tells the timer of each step."""

        def training_step(self, datapoint: Any, index: int) -> torch.Tensor:
            return loss_of(self.net, *datapoint)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return sgd(self.parameters())

        def on_train_batch_end(self, *_: Any) -> None:
            timer.tick(self.global_step)

    module, batches = Module(), noise(batch, size) * timer.all_steps
    module.net = net
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(devices=1, max_steps=timer.all_steps, plugins=[alone], **quiet, **settings)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=True))  # type: ignore[arg-type]


def jpegs(folder: Path, batch: int, size: int) -> tf.DataFlow:
    steps = [tf.imgaug.GoogleNetRandomCropAndResize(target_shape=size), tf.imgaug.Flip(horiz=True)]
    images = tf.RepeatedData(tf.dataset.ImageFolder(folder), 1000)
    return tf.MultiProcessRunner(tf.BatchData(tf.AugmentImageComponent(images, steps), batch), 4, data_processes())


class Tick(tf.Callback):
    """Tells the timer of each step."""

    def __init__(self, timer: GpuTimer) -> None:
        self._timer = timer

    def _trigger_step(self) -> None:
        self._timer.tick(self.global_step)


def under_towerflow(
    net: Any, timer: GpuTimer, batch: int, size: int, folder: Path | None = None, **settings: Any
) -> None:
    config = tf.TrainConfig(
        jpegs(folder, batch, size) if folder else tf.DataFromList(noise(batch, size), shuffle=False),
        model=tf.ModelDesc.wrap(net, loss_of, sgd),
        callbacks=[Tick(timer)],
        steps_per_epoch=timer.all_steps,
        max_epoch=1,
        **settings,
    )
    tf.launch_train_with_config(config, tf.SimpleTrainer(devices=["cuda"]))


def under_recipe(net: Any, timer: GpuTimer, batch: int, size: int, flags: Sequence[str] = ()) -> None:
    """Train as `python recipes/imagenet_resnet.py --fake` does, with its own network, callbacks and towers."""
    args = imagenet_resnet.parse_arguments(["--fake", "--batch", str(batch), "--size", str(size), *flags])
    config = imagenet_resnet.get_config(args)
    callbacks = [each for each in config.callbacks or () if not isinstance(each, tf.ModelSaver)]  # it needs a folder
    config = config.replace(callbacks=[*callbacks, Tick(timer)], steps_per_epoch=timer.all_steps)
    tf.launch_train_with_config(config, tf.SyncMultiGPUTrainer(args.towers, devices=["cuda"]))


def choose_engines(args: argparse.Namespace) -> dict[str, Engine]:
    """Return the engines by name. Peers come last, so that one which crashes loses no other result of its round."""
    bf16 = functools.partial(under_towerflow, precision="bf16")
    engines: dict[str, Engine] = {
        BY_HAND: by_hand,
        "towerflow, bf16": bf16,
        "towerflow, defaults": under_towerflow,
        RECIPE: under_recipe,
        ONE_TOWER: functools.partial(under_recipe, flags=["--towers", "1"]),
        "recipe, bf16": functools.partial(under_recipe, flags=["--precision", "bf16"]),
    }
    if args.jpegs:
        engines["towerflow, bf16, JPEGs"] = functools.partial(bf16, folder=args.jpegs)
    if args.compile:
        engines["hand-tuned, bf16, compiled"] = functools.partial(by_hand, compile=True)
        engines["towerflow, bf16, compiled"] = functools.partial(bf16, compile=True)
        engines["towerflow, bf16, CUDA graphs"] = functools.partial(bf16, compile="reduce-overhead")
    engines["Lightning, bf16"] = functools.partial(under_lightning, precision="bf16-mixed")
    engines[LIGHTNING] = under_lightning
    return engines


def run_rounds(engines: dict[str, Engine], args: argparse.Namespace) -> dict[str, list[float]]:
    """Return each engine's images a second, printing them as they come. An engine that fails is left out."""
    rates: dict[str, list[float]] = {name: [] for name in engines}

    def measure(name: str) -> None:
        if name not in rates:
            return
        label, timer = f"Round {len(rates[name]) + 1}, {name}", GpuTimer(args.warm_up, args.steps)
        try:
            torch.manual_seed(0)
            engines[name](torchvision.models.resnet50(), timer, args.batch, args.size)
            rates[name].append(args.steps * args.batch / (timer.stamps[1] - timer.stamps[0]))
            print(f"{label}: {rates[name][-1]:.1f} images a second", flush=True)
        except Exception as error:
            print(f"{label} failed: {type(error).__name__}: {error}", flush=True)
            del rates[name]
        gc.collect()
        torch.cuda.empty_cache()

    interleave(list(engines), measure, args.rounds)
    return rates


def compare(rates: dict[str, list[float]], name: str, other: str) -> str:
    return median_and_range(ratios(rates[name], rates[other]), 3) if {name, other} <= rates.keys() else "not measured"


def gpu(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Time ResNet-50 on one GPU under towerflow, its recipe, a hand-tuned loop and Lightning."""
    parser.add_argument("--batch", type=positive, default=256)
    parser.add_argument("--size", type=positive, default=224, help="the images' side")
    parser.add_argument("--steps", type=positive, default=40, help="timed steps in each measurement")
    parser.add_argument("--warm-up", type=positive, default=10, help="steps before those")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--jpegs", type=Path, metavar="FOLDER", help="also train on the pictures in FOLDER/<class>/")
    parser.add_argument("--compile", action="store_true", help="also use torch.compile, which takes minutes")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    tf.logger.setLevel("WARNING")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, {tf.usable_cores()} cores, torch {torch.__version__}", flush=True)
    engines = choose_engines(args)
    rates = run_rounds(engines, args)
    rows = [[name, f"{statistics.median(rates[name]):.1f}", compare(rates, name, BY_HAND)] for name in rates]
    print_table(["Engine", "Images a second", "Over hand-tuned"], rows)
    for name, other, target in TARGETS:
        print(f"{name} over {other}: {compare(rates, name, other)}; the target is {target}")
    if failed := [name for name in engines if name not in rates and not name.startswith("Lightning")]:
        raise SystemExit(f"error: these failed: {'; '.join(failed)}")
