"""Small runs that a release stops within an epoch, and that later code must resume to the release's own result.

They stand for users' scripts, so a run that has been pinned is never edited: add another. For results that hold on any
CPU, the models are smooth, and only the one with Dropout draws from a generator that differs between builds of torch.
"""

import functools
import json
import random
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf

EPOCHS = 3
STEPS_INTO_EPOCH_2 = 2  # where each run is saved and stopped
SYNC = functools.partial(tf.SyncMultiGPUTrainer, 2)


def rows(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.RandomState(seed).normal(size=(count, 4))
    return x.astype(np.float32), np.tanh(x @ [1, -2, 0.5, 1]).astype(np.float32)


def flow(batch: int = 4) -> tf.DataFlow:
    return tf.BatchData(tf.DataFromArrays(*rows(44)), batch)  # eleven batches, so passes and epochs end apart


def loader() -> Any:
    samples: Any = list(zip(*rows(44), strict=True))
    return torch.utils.data.DataLoader(samples, 4, shuffle=True)


def shard(tower: int, towers: int) -> tf.DataFlow:
    return tf.BatchData(tf.DataFromArrays(*rows((20, 12)[tower], seed=tower)), 4)  # one tower runs out early


class Stream(tf.RNGDataFlow):
    """Has no index, so it is resumed by replaying it."""

    def __len__(self) -> int:
        return 5

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return (list(rows(9, self.rng.randint(1000))) for _ in range(5))


class Perceptron(tf.ModelDesc):
    """Has buffers and an attribute for a setter, and draws from all three global generators."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())
        self.head = nn.Linear(3, 1, bias=False)
        self.noise = 0.3

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.body(x)
        if self.training:
            features = features + self.noise * (torch.rand(features.shape) + np.random.rand() - 2 * random.random())
        prediction = self.head(features)[:, 0]
        return {"loss": F.mse_loss(prediction, y), "other_loss": (prediction - y).cosh().log().mean()}

    def optimizer(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


class WithAdam(Perceptron):
    def optimizer(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=0.05)


class WithTwoOptimizers(Perceptron):
    def optimizer(self) -> Any:
        return {
            "body": torch.optim.SGD(self.body.parameters(), lr=0.05, momentum=0.9),
            "head": torch.optim.Adam(self.head.parameters(), lr=0.05),
        }


class Convnet(Perceptron):
    def __init__(self, dropout: bool = False) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Unflatten(1, (1, 2, 2)), nn.Upsample(scale_factor=2), nn.Conv2d(1, 2, 3, padding=1), nn.Tanh()),
            *(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout() if dropout else nn.Identity()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )


class Alternating(tf.SyncMultiGPUTrainer):
    def run_step(self) -> None:
        self.minimize(optimizer="body")
        self.minimize(loss="other_loss", optimizer="head")


@dataclass(frozen=True)
class Run:
    trainer: Callable[..., Any] = SYNC
    data: Callable[[], Any] = flow
    model: Callable[[], tf.ModelDesc] = Perceptron
    settings: dict[str, Any] = field(default_factory=dict)
    crashes: bool = False  # two steps after its save, where the others get SIGTERM


def _outer(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.5, nesterov=True)


TRAINERS: dict[str, Callable[..., Any]] = {
    "simple": tf.SimpleTrainer,
    "sync": SYNC,
    "parameter-server": functools.partial(tf.SyncMultiGPUTrainerParameterServer, 2),
    "replicated": functools.partial(tf.SyncMultiGPUTrainerReplicated, 2),
    "async": functools.partial(tf.AsyncMultiGPUTrainer, 2),
    "averaging": functools.partial(tf.ParameterAveragingTrainer, 2, averaging_frequency=3),
    "shared-gradients": functools.partial(tf.SharedGradientsTrainer, 2, tf.AdaptiveThresholdAlgorithm(0.03)),
}
INPUTS: dict[str, dict[str, Any]] = {
    "flow": {"data": flow, "model": WithAdam},
    "loader": {"data": loader},
    "per-tower": {"data": lambda: tf.PerTowerInput(shard)},
}
RUNS = {f"{t}-{i}": Run(trainer, **fields) for t, trainer in TRAINERS.items() for i, fields in INPUTS.items()} | {
    "diloco": Run(functools.partial(TRAINERS["averaging"], average_updaters=False, outer_optimizer=_outer)),
    "two-optimizers": Run(functools.partial(Alternating, 2), model=WithTwoOptimizers),
    "crashed-split-stream": Run(data=Stream, settings={"split_batch": True, "clip_grad_norm": 0.5}, crashes=True),
    "convnet": Run(model=Convnet),
    "convnet-dropout": Run(model=functools.partial(Convnet, dropout=True)),  # its masks depend on channels_last
}


class Crash(Exception):
    pass


class Steps(tf.Callback):
    """Notes the steps of this launch, and logs a stat at each, which a crash leaves beyond the checkpoint."""

    def __init__(self) -> None:
        self.taken: list[int] = []

    def _trigger_step(self) -> None:
        self.taken.append(self.global_step)
        self.trainer.monitors.put_scalar("head-sum", self.trainer.model.get_parameter("head.weight").detach().sum())


class Stop(tf.Callback):
    def __init__(self, saver: tf.ModelSaver, how: str | None) -> None:
        self.saver, self.how = saver, how

    def _trigger_step(self) -> None:
        beyond = self.local_step + 1 - STEPS_INTO_EPOCH_2 if self.epoch_num == 2 else None
        if (self.how, beyond) == ("signal", 0):
            signal.raise_signal(signal.SIGTERM)
        elif (self.how, beyond) == ("crash", 0):
            self.saver.save()
        elif (self.how, beyond) == ("crash", 2):
            raise Crash


def _launch(run: Run, folder: Path, devices: int, stop: str | None, *more: tf.Callback) -> tuple[Any, list[int]]:
    torch.manual_seed(0 if stop else 1)  # so that only the checkpoint can give a resumed run its weights
    saver = tf.ModelSaver(1, keep_checkpoint_every_n_hours=None)  # or the files would depend on today's date
    ema, steps = tf.WeightEMA(0.8), Steps()
    validation = tf.BatchData(tf.DataFromArrays(*rows(10, seed=9), shuffle=False), 4, remainder=True)
    callbacks = [
        saver,
        ema,
        tf.ScheduledHyperParamSetter("learning_rate", [(1, 0.04), (2, 0.02)]),
        tf.HyperParamSetterWithFunc("noise", lambda epoch, old: 0.8 * old if epoch else old),
        tf.InferenceRunner(validation, tf.ScalarStats("loss")),
        tf.DataParallelInferenceRunner(validation, tf.ScalarStats("loss", prefix="ema"), weights=ema),
        tf.MinSaver("validation_loss"),
        tf.MaxSaver("loss"),  # its best comes before the stop, and must not be forgotten
        tf.MovingAverageSummary(),
        steps,
        Stop(saver, stop),
        *more,
    ]
    fields = {"dataflow": run.data(), "model": run.model(), "callbacks": callbacks, "max_epoch": EPOCHS, "seed": 7}
    trainer = run.trainer(devices=["cpu"] * devices, threads=1)
    tf.logger.set_logger_dir(folder)
    try:
        tf.launch_train_with_config(tf.AutoResumeTrainConfig(**fields, **run.settings), trainer)
    finally:
        tf.logger.set_logger_dir(None)
    return trainer, steps.taken


def start(run: Run, folder: Path) -> None:
    """On two devices, so that the asynchronous trainer is stopped with datapoints in flight."""
    try:
        _launch(run, folder, 1 if run.trainer is tf.SimpleTrainer else 2, "crash" if run.crashes else "signal")
    except (Crash, SystemExit):
        return
    raise RuntimeError(f"The run in {folder} ended before it was stopped.")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if key not in ("fused", "foreach")}
    if isinstance(value, (list, tuple, torch.Tensor)):
        return _plain(value.flatten().tolist()) if isinstance(value, torch.Tensor) else list(map(_plain, value))
    return float(f"{value:.7g}") if isinstance(value, float) else value


def resume(run: Run, folder: Path, devices: int = 1, *more: tf.Callback) -> dict[str, Any]:
    """Finish the run, and return its result as JSON would hold it."""
    trainer, steps = _launch(run, folder, devices, None, *more)
    stats = json.loads((folder / "stats.json").read_text())
    names = sorted({name for record in stats for name in record} - {"epoch_num", "global_step"})
    files = {path.name: torch.load(path, weights_only=True) for path in sorted(folder.glob("*.pt"))}
    newest = (folder / "checkpoint").read_text().strip()
    return _plain(
        {
            "steps": steps,
            "files": list(files),
            "weights": trainer.model.state_dict(),
            "optimizer": files[newest]["optimizer"],
            "saved": {name: {key: state[key] for key in ("global_step", "model")} for name, state in files.items()},
            "stats.json": stats,
            "history": {name: trainer.monitors.get_history(name) for name in names},
        }
    )


def differences(pinned: Any, now: Any, tolerance: float, where: str = "") -> Iterator[str]:
    """Today's result may have more keys, such as a new stat, but nothing may be missing or changed."""
    if isinstance(pinned, dict) and isinstance(now, dict):
        for key, value in pinned.items():
            yield from differences(value, now.get(key, "missing"), tolerance, f"{where}/{key}")
    elif isinstance(pinned, list) and isinstance(now, list) and len(pinned) == len(now):
        for index, (one, other) in enumerate(zip(pinned, now, strict=True)):
            yield from differences(one, other, tolerance, f"{where}/{index}")
    elif isinstance(pinned, float) and isinstance(now, (int, float)):
        if not abs(pinned - now) <= tolerance * max(abs(pinned), 1):
            yield f"{where} was {pinned} and is now {now}"
    elif pinned != now:
        yield f"{where} was {pinned!r:.80} and is now {now!r:.80}"
