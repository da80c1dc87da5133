"""An endless training loop for each engine. `python -m benchmarks.engines PIPE PARENT_PID` runs one rank of one."""

import contextlib
import ctypes
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import towerflow as tf
from benchmarks.specs import EPOCH_STEPS, Measurement
from benchmarks.workloads import Workload, criterion, loss_of

PR_SET_PDEATHSIG = 1


class StepTimer:
    """Times the steps of a turn, sends the result to the command, and blocks until the next turn."""

    def __init__(self, work: Workload, pipe: Connection) -> None:
        self._work, self._pipe = work, pipe
        self._steps = -work.spec.warm_up_steps  # timed ones, in this turn
        self._started = time.perf_counter()

    def tick(self, steps: int = 1) -> None:
        """Count steps that have just ended."""
        self._steps += steps
        if self._steps == 0:
            self._started = time.perf_counter()
        elif self._steps == self._work.spec.timed_steps:
            self.end_turn({"seconds": (time.perf_counter() - self._started) / self._steps})

    def end_turn(self, measurement: Measurement) -> None:
        self._pipe.send(measurement)
        while self._pipe.recv() == "loss":
            self._pipe.send({"loss": self._work.loss_now()})
        self._steps, self._started = -self._work.spec.warm_up_steps, time.perf_counter()


class SaveTimer:
    """Times the pause for a save, and how much longer the step after the save takes than the one before it."""

    STEPS = 3  # in a turn: one that warms up, one to compare with, and one after the save

    def __init__(self, timer: StepTimer, wait_for_file: Callable[[], Path]) -> None:
        self._timer, self._wait_for_file = timer, wait_for_file
        self._marks: list[float] = []

    def is_due(self, steps_done: int) -> bool:
        return steps_done % self.STEPS == self.STEPS - 1

    def mark(self) -> None:
        """Note the start or the end of a step."""
        self._marks.append(time.perf_counter())
        if len(self._marks) == 2 * self.STEPS:
            before, pause, after = (end - start for start, end in itertools.pairwise(self._marks[-4:]))
            size = self._wait_for_file().stat().st_size
            self._timer.end_turn({"seconds": pause, "lost_seconds": pause + after - before, "file_bytes": size})
            self._marks = []


def init_process_group(work: Workload) -> None:
    """Connect the ranks through a file. Lightning, Accelerate and Ignite all adopt a group that already exists."""
    if (size := work.spec.devices) > 1:
        dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=work.rank, world_size=size)


def plain_loop(work: Workload, timer: StepTimer, *, ddp: bool, tuned: bool) -> None:
    """Train in plain torch. `tuned` adds channels_last, a fused optimizer and DDP's bucket views."""
    model: Any = work.net
    if tuned and work.x.ndim == 4:
        model.to(memory_format=torch.channels_last)
        work.x = work.x.to(memory_format=torch.channels_last)  # and so are the batches that indexing takes from it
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


def with_towerflow(work: Workload, timer: StepTimer) -> None:
    """Train with a plain config, the default callbacks and monitors, and a log folder."""

    class Tick(tf.Callback):
        """Tells the timer of each period. It has no step-level hook, as a plain config has none."""

        def _trigger(self) -> None:
            timer.tick(spec.period)

    spec = work.spec
    tf.logger.set_logger_dir("log")
    config = tf.TrainConfig(
        model=tf.ModelDesc.wrap(work.net, loss_of, work.optimizer),
        dataflow=tf.BatchData(tf.DataFromArrays(work.x, work.y, shuffle=spec.shuffle), spec.batch),
        callbacks=saving_callbacks(timer) if spec.saves else [tf.PeriodicTrigger(Tick(), every_k_steps=spec.period)],
        steps_per_epoch=EPOCH_STEPS,
    )
    if spec.towers == 1:
        tf.launch_train_with_config(config, tf.SimpleTrainer(threads=1))
    else:
        tf.launch_train_with_config(config, getattr(tf, spec.trainer)(spec.towers, devices=spec.devices, threads=1))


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


def main() -> None:
    fd, parent = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a stopped process would outlive a killed command
    if os.getppid() != parent:
        return
    pipe = Connection(fd)
    name, spec, rank = pipe.recv()
    work = Workload(spec, rank)
    timer = StepTimer(work, pipe)
    if name in ("bare", "ddp", "tuned", "no-exchange"):
        plain_loop(work, timer, ddp=name in ("ddp", "tuned"), tuned=name in ("tuned", "no-exchange"))
    else:
        peers = {"ignite": with_ignite, "accelerate": with_accelerate, "lightning": with_lightning}
        {"towerflow": with_towerflow, "torch-save": with_torch_save, **peers}[name](work, timer)


if __name__ == "__main__":
    main()
