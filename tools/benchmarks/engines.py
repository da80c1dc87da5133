"""An endless training loop for each engine."""

import contextlib
import itertools
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import towerflow as tf
from benchmarks.specs import EPOCH_STEPS
from benchmarks.timers import SaveTimer, StepTimer
from benchmarks.workloads import Workload, criterion, loss_of


def init_process_group(work: Workload) -> None:
    """Connect the ranks through a file. Lightning, Accelerate and Ignite all adopt a group that already exists."""
    if (size := work.spec.devices) > 1:
        dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=work.rank, world_size=size)


def to_channels_last(work: Workload) -> None:
    if work.x.ndim == 4:
        work.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        work.x = work.x.to(memory_format=torch.channels_last)  # and so are the batches that indexing takes from it


def plain_loop(work: Workload, timer: StepTimer, *, ddp: bool, tuned: bool) -> None:
    """Train in plain torch. `tuned` adds channels_last, a fused optimizer and DDP's bucket views."""
    model: Any = work.net
    if tuned:
        to_channels_last(work)
    optimizer = work.optimizer(model.parameters(), fused=True) if tuned else work.optimizer(model.parameters())
    if ddp:
        init_process_group(work)
        model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    if (batches := work.spec.towers // work.spec.devices) > 1:
        accumulating_loop(work, timer, model, optimizer, batches)
    while True:
        for x, y in work:
            optimizer.zero_grad()
            loss_of(model, x, y).backward()
            optimizer.step()
            timer.tick()


def accumulating_loop(work: Workload, timer: StepTimer, model: Any, optimizer: Any, batches: int) -> NoReturn:
    """Train under DDP, accumulating the gradients of several batches for each step."""
    while True:
        for number, (x, y) in enumerate(work, start=1):
            is_last = number % batches == 0
            with contextlib.nullcontext() if is_last else model.no_sync():
                (loss_of(model, x, y) / batches).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
                timer.tick()


def with_torch_save(work: Workload, timer: StepTimer) -> None:
    optimizer = work.optimizer(work.net.parameters())
    paths: list[Path] = []
    save_timer = SaveTimer(timer, lambda: paths[-1])
    for step, (x, y) in enumerate(itertools.cycle(work), start=1):
        save_timer.mark()
        optimizer.zero_grad()
        loss_of(work.net, x, y).backward()
        optimizer.step()
        save_timer.mark()
        if save_timer.is_due(step):
            paths.append(Path(f"model-{step}.pt"))
            torch.save({"model": work.net.state_dict(), "optimizer": optimizer.state_dict()}, paths[-1])
            with open(paths[-1], "rb") as file:
                os.fsync(file)


def saving_callbacks(timer: StepTimer) -> "list[tf.Callback]":  # quoted, so that the peers load no towerflow
    class MarkSteps(tf.Callback):
        """Tells the timer when each step starts and ends."""

        def _before_run(self, context: Any) -> None:
            save_timer.mark()

        def _after_run(self, context: Any, values: Any) -> None:
            save_timer.mark()

    class Saver(tf.ModelSaver):
        """Saves a checkpoint once in every turn."""

        def _trigger_step(self) -> None:
            if save_timer.is_due(self.global_step):
                self.save()

    def wait_for_file() -> Path:
        saver.trainer.writer.wait()
        return saver.folder() / (saver.folder() / "checkpoint").read_text().strip()

    saver, save_timer = Saver(), SaveTimer(timer, wait_for_file)
    return [MarkSteps(), saver]


def ticker(work: Workload, timer: StepTimer) -> "tf.Callback":
    """Return a callback that tells the timer of the steps. It has no step-level hook, as a plain config has none."""

    class Tick(tf.Callback):
        """Tells the timer of each period."""

        def _trigger(self) -> None:
            timer.tick(work.spec.period)

    return tf.PeriodicTrigger(Tick(), every_k_steps=work.spec.period)


def launch(work: Workload, callbacks: "list[tf.Callback]", **keywords: Any) -> None:
    """Train with a plain config, the default callbacks and monitors, and a log folder. `keywords` join the config."""
    spec, keywords = work.spec, {"steps_per_epoch": EPOCH_STEPS, **keywords}
    tf.logger.set_logger_dir("log")
    config = tf.TrainConfig(
        model=tf.ModelDesc.wrap(work.net, loss_of, work.optimizer),
        dataflow=tf.BatchData(tf.DataFromArrays(work.x, work.y, shuffle=spec.shuffle), spec.batch),
        callbacks=callbacks,
        **keywords,
    )
    if spec.towers == 1:
        tf.launch_train_with_config(config, tf.SimpleTrainer(threads=1))
    else:
        tf.launch_train_with_config(config, getattr(tf, spec.trainer)(spec.towers, devices=spec.devices, threads=1))


def with_towerflow(work: Workload, timer: StepTimer) -> None:
    launch(work, saving_callbacks(timer) if work.spec.saves else [ticker(work, timer)])


def with_ignite(work: Workload, timer: StepTimer) -> None:
    """Train with Ignite's supervised trainer. It has no progress bar by default, and would draw one at every step."""
    ignite = import_module("ignite")
    init_process_group(work)
    model = ignite.distributed.auto_model(work.net)
    trainer = ignite.engine.create_supervised_trainer(model, work.optimizer(model.parameters()), criterion)
    trainer.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, lambda: timer.tick())
    trainer.run(work, max_epochs=sys.maxsize)


def with_accelerate(work: Workload, timer: StepTimer) -> None:
    """Train with Accelerate and its progress bar."""
    accelerate = import_module("accelerate")
    init_process_group(work)
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(work.net, work.optimizer(work.net.parameters()))
    while True:
        for x, y in accelerate.utils.tqdm(work):
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, x, y))
            optimizer.step()
            timer.tick()


def with_lightning(work: Workload, timer: StepTimer) -> None:
    """Train with Lightning's default progress bar and logger. Like the other engines, it saves no checkpoints."""
    lightning = import_module("lightning")

    class Module(lightning.LightningModule):  # type: ignore[name-defined]
        """Trains the workload's network, and tells the timer of each step."""

        def __init__(self) -> None:
            super().__init__()
            self.net = work.net

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            loss = loss_of(self.net, *batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(self.parameters())

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            timer.tick()

    init_process_group(work)
    trainer = lightning.Trainer(accelerator="cpu", devices=work.spec.devices, max_epochs=-1, enable_checkpointing=False)
    trainer.fit(Module(), work)


def run(name: str, work: Workload, timer: StepTimer) -> None:
    """Run one rank of the named engine."""
    if name in ("bare", "ddp", "tuned", "no-exchange"):
        plain_loop(work, timer, ddp=name in ("ddp", "tuned"), tuned=name in ("tuned", "no-exchange"))
    else:
        peers = {"ignite": with_ignite, "accelerate": with_accelerate, "lightning": with_lightning}
        {"towerflow": with_towerflow, "torch-save": with_torch_save, **peers}[name](work, timer)
