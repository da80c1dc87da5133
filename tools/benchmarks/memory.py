"""The row `memory`: the bytes a parameter that each trainer needs with AdamW, in training and at resuming."""

import argparse
import contextlib
import json
import math
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import towerflow as tf
from benchmarks.processes import run_program
from benchmarks.specs import RESULT_FILE
from benchmarks.timing import print_table

CASES = [
    ("SimpleTrainer", 1),
    *(("SyncMultiGPUTrainer", towers) for towers in (2, 8, 32)),
    *(("SyncMultiGPUTrainerReplicated", towers) for towers in (2, 8)),
    *((name, 2) for name in ("AsyncMultiGPUTrainer", "ParameterAveragingTrainer", "SharedGradientsTrainer")),
    *(("SyncMultiGPUTrainerSharded", towers) for towers in (2, 8)),
]
DEVICES, LAYERS, WIDTH, IDLE_WIDTH, STEPS = 2, 48, 1024, 8, 3
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def _read(file: str, field: str) -> int:
    match = re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return 1024 * int(match[1]) if match else 0


class Peak:
    """Follows the memory of this process and its children. Shared memory counts once, and mapped files not at all."""

    def __init__(self) -> None:
        self.bytes, self._over = 0, threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        while not self._over.wait(0.01):
            with contextlib.suppress(OSError, psutil.Error):  # a process has just gone
                self.bytes = max(self.bytes, self._now())

    def _now(self) -> int:
        own = psutil.Process()
        processes = [own.pid, *(child.pid for child in own.children(recursive=True))]
        # A block counts in full from when it is reserved, though no process may have touched it yet.
        blocks = {}
        for file in (file for pid in processes for file in Path(f"/proc/{pid}/fd").iterdir()):
            with contextlib.suppress(OSError):  # it has just been closed
                if "memfd:" in str(file.readlink()):
                    status = file.stat()
                    blocks[status.st_ino] = 512 * status.st_blocks
        return sum(_read(f"/proc/{pid}/status", "RssAnon") for pid in processes) + sum(blocks.values())

    def stop(self) -> int:
        self._over.set()
        self._thread.join()
        return self.bytes


class StopMeasuring(tf.Callback):
    """Writes the peak after the launch's first `steps` steps, and so before the save at its end."""

    def __init__(self, peak: Peak, steps: int) -> None:
        self._peak, self._last_step = peak, steps

    def _trigger_step(self) -> None:
        if self.global_step == self._last_step:
            parameters = sum(parameter.numel() for parameter in self.trainer.model.parameters())
            Path(RESULT_FILE).write_text(json.dumps({"bytes": self._peak.stop(), "parameters": parameters}))


def launch(name: str, towers: int, width: int, folder: str, resumes: bool) -> None:
    """Train for an epoch and save it, or resume for another."""
    peak = Peak()
    tf.logger.set_logger_dir(folder, "k")
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(LAYERS)))
    model = tf.ModelDesc.wrap(net, lambda net, x: (net(x) - x).square().mean(), lambda p: torch.optim.AdamW(p, 1e-4))
    config = tf.AutoResumeTrainConfig(
        model=model,
        dataflow=tf.DataFromList([[torch.randn(2, width)] for _ in range(towers * STEPS)]),
        callbacks=[StopMeasuring(peak, STEPS + 1 if resumes else STEPS), tf.ModelSaver(max_to_keep=1)],
        max_epoch=1 + resumes,
        seed=0,
    )
    settings: dict[str, Any] = {"averaging_frequency": 2} if name == "ParameterAveragingTrainer" else {}
    if towers > 1:
        settings |= {"gpus": towers, "devices": ["cpu"] * DEVICES}
    tf.launch_train_with_config(config, getattr(tf, name)(threads=1, **settings))


def measure(engine: str, name: str, towers: int, width: int, resumes: bool) -> tuple[list[Any], float]:
    """Return what training measured and then what resuming did, and the bytes that the launch announced."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        calls = [(name, towers, width, folder, again) for again in (False, True)[: 1 + resumes]]
        runs = [run_program(engine, "-c", f"import benchmarks.memory as row; row.launch{call}") for call in calls]
        plans = re.findall(r"needs? about ([\d.]+) (\w+)", Path(folder, "log.log").read_text())
    return runs, float(plans[-1][0]) * UNITS[plans[-1][1]] if plans else math.nan


def memory(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Measure the peak memory of two CPU devices together, above that of a tiny model, for 50M parameters."""
    parser.add_argument("--trainers", nargs="+", choices=dict(CASES), metavar="NAME", help="only these")
    parser.add_argument("--checkout", type=Path, metavar="DIR", help="measure the towerflow of this other checkout")
    parser.add_argument("--no-resuming", action="store_true", help="measure only training")
    args = parser.parse_args(argv)
    engine = f"towerflow@{args.checkout.resolve()}" if args.checkout else "towerflow"
    rows, idle = [], {}
    for name, towers in CASES:
        if name in (args.trainers or dict(CASES)) and hasattr(tf, name):
            if name not in idle:
                idle[name] = measure(engine, name, towers, IDLE_WIDTH, resumes=False)[0][0]["bytes"]
            runs, planned = measure(engine, name, towers, WIDTH, not args.no_resuming)
            sizes = [planned, *(run["bytes"] - idle[name] for run in runs)]
            rows.append([name, str(towers), *(f"{size / runs[0]['parameters']:.1f}" for size in sizes)])
    print("Bytes a parameter. The job needs 16: 4 for a weight, 4 for its gradient and 8 for AdamW.\n")
    print_table(["Trainer", "Towers", "Logged plan", "Training", "Resuming"][: 5 - args.no_resuming], rows)
