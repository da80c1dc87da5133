"""Models, data and shortcuts that many tests use."""

import functools
import json
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from towerflow import checkpoint

ROOT = Path(__file__).parents[2]
TWO = pytest.param(2, marks=pytest.mark.slow)
on_one_and_two_devices = pytest.mark.parametrize("devices", [1, TWO])
OWNERS_ON_GLOO = functools.partial(tf.SyncMultiGPUTrainerParameterServer, transport="distributed")
EVERY_TRANSPORT = pytest.mark.parametrize(
    ("kind", "devices"),
    [
        pytest.param(tf.SyncMultiGPUTrainer, 1, id="one-device"),
        pytest.param(tf.SyncMultiGPUTrainer, 2, id="shared-memory", marks=pytest.mark.slow),
        pytest.param(tf.SyncMultiGPUTrainerReplicated, 2, id="all-reduce", marks=pytest.mark.slow),
        pytest.param(OWNERS_ON_GLOO, 2, id="owners-on-gloo", marks=pytest.mark.slow),
    ],
)


class Line(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)
        self.gain = 1.0

    def forward(self, x, y):
        prediction = self.linear(x)[:, 0]
        return {"loss": self.gain * F.mse_loss(prediction, y), "prediction": prediction}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Noisy(Line):
    """Has buffers, and draws from all three global generators."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))

    def forward(self, x, y):
        noise = 0.1 * (np.random.randn() + random.random()) if self.training else 0
        return super().forward(self.body(x + noise), y)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def seeded(model_class, *arguments):
    torch.manual_seed(0)
    return model_class(*arguments)


def line_data(rows=40):
    x = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    return x, x @ np.float32([1, -2, 0.5])


def line_flow(batch=4, rows=40, **keywords):
    return tf.BatchData(tf.DataFromArrays(*line_data(rows), **keywords), batch, remainder=True)


def sync(towers=2, devices=1, kind=tf.SyncMultiGPUTrainer, **keywords):
    return kind(towers, devices=["cpu"] * devices, **{"threads": 1, **keywords})


def train(*callbacks, trainer=None, model=None, kind=tf.TrainConfig, **fields):
    """Launch with small defaults. Returns the trainer."""
    torch.manual_seed(0)
    fields = {"dataflow": line_flow(), "max_epoch": 1, "seed": 7, **fields}
    config = kind(model=model or Line(), callbacks=list(callbacks), **fields)
    tf.launch_train_with_config(config, trainer := trainer or sync())
    return trainer


def on(**hooks):
    """A callback made of functions: `on(trigger_step=lambda self: ...)`."""
    return type("On", (tf.Callback,), {f"_{name}": function for name, function in hooks.items()})()


class Fetch(tf.Callback):
    def __init__(self, *names):
        self.names, self.seen = list(names), []

    def _before_run(self, ctx):
        return self.names

    def _after_run(self, ctx, values):
        self.seen.append(values.results)


class Crash(Exception):
    pass


def crash_at(step, hook="trigger_step"):
    def crash(self):
        if self.global_step == step:
            raise Crash

    return on(**{hook: crash})


def assert_same_bits(one, other):
    one, other = (x.state_dict() if hasattr(x, "state_dict") else x for x in (one, other))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def assert_close(one, other, tolerance=2e-5):
    one, other = (x.state_dict() if hasattr(x, "state_dict") else x for x in (one, other))
    torch.testing.assert_close(one, other, rtol=10 * tolerance, atol=tolerance, check_device=False)


def stats_in(folder):
    return json.loads(Path(folder, "stats.json").read_text())


def checkpoints_in(folder):
    return sorted(int(path.stem.split("-")[1]) for path in Path(folder).glob("model-*.pt"))


def slow_down_the_disk(monkeypatch, seconds=0.2):
    """Checkpoints queue up behind each other, as a test's steps are far quicker."""
    write = checkpoint.write
    monkeypatch.setattr(checkpoint, "write", lambda *given, **named: time.sleep(seconds) or write(*given, **named))


def start_script(source, *arguments, env=None, **keywords):
    """Run a program in a process group of its own. It can import this module."""
    path = Path("script.py").absolute()
    path.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{textwrap.dedent(source)}")
    keywords = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **keywords}
    command = [sys.executable, str(path), *map(str, arguments)]
    return psutil.Popen(command, text=True, start_new_session=True, env=env, **keywords)


def run_script(source, *arguments, **keywords):
    process = start_script(source, *arguments, **keywords)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def read_until(process, text):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return line
    raise AssertionError(f"The program ended without printing {text!r}:\n{''.join(seen)}")


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
