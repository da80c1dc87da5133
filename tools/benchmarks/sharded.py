"""The row `sharded`: each process's memory for a model of 200M parameters, and a step beside plain `fully_shard`."""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import towerflow as tf
from benchmarks.processes import run_program
from benchmarks.specs import RESULT_FILE
from benchmarks.timing import duration, interleave, median_and_range, print_table, ratios

DEVICES, LAYERS, WIDTH, IDLE_WIDTH, MOST_BYTES = 4, 16, 1024, 16, 6
TIMED = {  # layers, width and rows
    "101M parameters, 128 tokens a device": (8, 1024, 2),
    "25M parameters, 512 tokens a device": (8, 512, 8),
    "0.8M parameters, 128 tokens a device": (4, 128, 2),
}
TIMED_DEVICES, TOKENS, TURN_SECONDS = 2, 64, 0.5


class Transformer(tf.ModelDesc):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.blocks(x) - x.roll(1, 1)).square().mean()

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class Peaks(tf.Callback):
    """Notes each process's peak resident memory in each phase, mapped files and shared memory included."""

    def __init__(self, resumes: bool) -> None:
        self._resumes, self._peaks = resumes, dict[str, list[int]]()

    def _note(self, phase: str) -> None:
        folders = [Path(f"/proc/{each.pid}") for each in (psutil.Process(), *psutil.Process().children())]
        for name, field in ((phase, "VmHWM"), ("data", "VmData")):
            texts = ((folder / "status").read_text() for folder in folders)
            self._peaks[name] = [1024 * int(re.findall(rf"{field}:\s*(\d+)", text)[0]) for text in texts]
        for folder in folders:
            (folder / "clear_refs").write_text("5")  # which starts the peak anew
        Path(RESULT_FILE).write_text(json.dumps(self._peaks))

    def _before_train(self) -> None:
        if not self._resumes:
            self._note("launch")

    def _trigger_step(self) -> None:
        if self.global_step == 4:
            self.trainer.writer.wait()
        if phase := {3: "steps", 4: "saving", 7: "resuming"}.get(self.global_step):
            self._note(phase)


def launch(trainer: str, width: int, folder: str, resumes: bool, cap: int | None) -> None:
    """Train two epochs of three steps and save after each, or resume for a third. `cap` limits every process's data."""
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    tf.logger.set_logger_dir(folder, "k")
    with torch.device("meta"):
        model = Transformer(LAYERS, width)
    config = tf.AutoResumeTrainConfig(
        model=model,
        dataflow=tf.DataFromList([[torch.randn(1, 16, width)] for _ in range(3 * DEVICES)]),
        callbacks=[Peaks(resumes), tf.ModelSaver(max_to_keep=1)],
        max_epoch=2 + resumes,
        seed=0,
    )
    tf.launch_train_with_config(config, getattr(tf, trainer)(DEVICES, devices=["cpu"] * DEVICES, threads=1))


def peaks(trainer: str, width: int, cap: int | None = None) -> dict[str, Any]:
    """Return what `Peaks` notes in a run and in its continuation."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        calls = [(trainer, width, folder, resumes, cap) for resumes in (False, True)]
        first, second = (run_program("towerflow", "-c", f"import benchmarks.sharded as s; s.launch{c}") for c in calls)
    return second | first


def measure_memory() -> None:
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Transformer(LAYERS, WIDTH).parameters())
    idle, full = (peaks("SyncMultiGPUTrainerSharded", width) for width in (IDLE_WIDTH, WIDTH))
    rows = [
        [phase, *(f"{(peak - least) / count:.2f}" for peak, least in zip(full[phase], idle["launch"], strict=True))]
        for phase in ("launch", "steps", "saving", "resuming")
    ]
    print(f"Bytes a parameter above a tiny model's launch, for {count / 1e6:.0f}M. The target is {MOST_BYTES}.\n")
    print_table(["Phase", *(f"Device {rank}" for rank in range(DEVICES))], rows, end="\n\n")
    cap = max(idle["data"]) + MOST_BYTES * count
    for trainer in ("SyncMultiGPUTrainerSharded", "SyncMultiGPUTrainerReplicated"):
        try:
            peaks(trainer, WIDTH, cap)
            outcome = "trains, saves and resumes"
        except SystemExit as failure:
            if not re.search("allocate|MemoryError|out of memory", str(failure)):
                raise
            outcome = "runs out of memory"
        print(f"With each process's data capped at {cap / 1e9:.2f} GB, {trainer} {outcome}.", flush=True)


_open = contextlib.ExitStack()
_step: Callable[[], Any]


def start_towerflow(layers: int, width: int, rows: int) -> None:
    global _step
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    flow = tf.DataFromList([[torch.randn(rows, TOKENS, width)] for _ in range(TIMED_DEVICES)])
    config = tf.TrainConfig(model=Transformer(layers, width), dataflow=flow, steps_per_epoch=10**9)
    trainer = tf.SyncMultiGPUTrainerSharded(TIMED_DEVICES, devices=["cpu"] * TIMED_DEVICES, threads=1)
    _open.enter_context(trainer.launched(config))
    _step = trainer.advance


def start_by_hand(rank: int, store: str, layers: int, width: int, rows: int) -> None:
    global _step
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=TIMED_DEVICES)
    mesh, model = dist.device_mesh.init_device_mesh("cpu", (TIMED_DEVICES,)), Transformer(layers, width)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer, x = model.optimizer(), torch.randn(rows, TOKENS, width)

    def step() -> None:
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    _step = step


def step_seconds(steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        _step()
    return (time.perf_counter() - started) / steps


def end() -> None:
    _open.close()


def measure_speed(size: tuple[int, int, int], rounds: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")), "store")
        context = multiprocessing.get_context("spawn")
        ours, *ranks = (stack.enter_context(context.Pool(1)) for _ in range(1 + TIMED_DEVICES))
        starts = [pool.apply_async(start_by_hand, (rank, store, *size)) for rank, pool in enumerate(ranks)]
        for start in (*starts, ours.apply_async(start_towerflow, size)):
            start.get()
        stack.callback(ours.apply, end)
        engines = {"towerflow": [ours], "by hand": ranks}

        def turn(name: str, steps: int) -> float:
            return max(result.get() for result in [pool.apply_async(step_seconds, [steps]) for pool in engines[name]])

        steps = max(round(TURN_SECONDS / min(turn(name, 3) for name in engines)), 1)
        times = interleave(list(engines), lambda name: turn(name, steps), rounds, progress=True)
    medians = (duration(statistics.median(own)) for own in times.values())
    return [*medians, median_and_range(ratios(times["towerflow"], times["by hand"]))]


def sharded(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure the sharded trainer's memory on four CPU devices, and its step on two."""
    parser.add_argument("--only", choices=("memory", "speed"))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args(argv)
    if args.only != "speed":
        measure_memory()
    if args.only != "memory":
        rows = [[name, *measure_speed(size, args.rounds)] for name, size in TIMED.items()]
        print_table(["Transformer", "towerflow", "fully_shard by hand", "Ratio (target: 1.05)"], rows)
