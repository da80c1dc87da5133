"""What every callback must do under every trainer. Both are found by looking, so a new one cannot be forgotten."""

import importlib
import inspect
import pkgutil
import sys
import threading
from pathlib import Path

import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    ROOT,
    TWO,
    Crash,
    Noisy,
    assert_same_bits,
    crash_at,
    line_flow,
    on,
    seeded,
    stats_in,
    train,
)
from towerflow import logger
from towerflow.callbacks.base import SavesAttributes
from towerflow.callbacks.saver import Saver
from towerflow.callbacks.tracking import TrackingMonitor

TIMINGS = ("Throughput", "HostFreeMemory", "GPUUtil", "PeakMemory")
ABSTRACT = {tf.HyperParamSetter, Saver, SavesAttributes}
NEED_A_CLIENT = {TrackingMonitor, tf.MLflowMonitor, tf.WandbMonitor}  # test_tracking.py resumes these


def shrink(trainer):
    trainer.model.linear.bias.data.mul_(0.9)


def with_own_op():
    callback = tf.RunOp(lambda: shrink(callback.trainer), run_step=True)
    return callback


def validation(kind=tf.InferenceRunner, prefix="val"):
    return kind(line_flow(rows=10), tf.ScalarStats("loss", prefix))


class Idle(tf.StoppableThread):
    def run(self):
        self._stop_requested.wait()


class Restartable:
    def start(self):
        self.thread = Idle()
        self.thread.start()

    def stop(self):
        self.thread.stop()
        self.thread.join()


# For those that need arguments, or that would do nothing without.
EXAMPLES = {
    "CallbackFactory": lambda: tf.CallbackFactory(trigger=lambda self: shrink(self.trainer)),
    "DataParallelInferenceRunner": lambda: validation(tf.DataParallelInferenceRunner, "parallel"),
    "DumpTensors": lambda: tf.DumpTensors(["x", "loss"]),
    "EarlyStopping": lambda: tf.EarlyStopping("epoch", patience=2),
    "EnableCallbackIf": lambda: tf.EnableCallbackIf(validation(prefix="if"), lambda self: self.epoch_num != 2),
    "HumanHyperParamSetter": lambda: tf.HumanHyperParamSetter("weight_decay"),
    "HyperParamSetterWithFunc": lambda: tf.HyperParamSetterWithFunc("gain", lambda epoch, old: old * 0.9),
    "InferenceRunner": validation,
    "LRSchedulerCallback": lambda: tf.LRSchedulerCallback(lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.9), True),
    "MaxSaver": lambda: tf.MaxSaver("loss"),
    "MergeAllSummaries": lambda: tf.MergeAllSummaries(period=3),
    "MinSaver": lambda: tf.MinSaver("loss"),
    "PeriodicCallback": lambda: tf.PeriodicCallback(validation(prefix="even"), every_k_epochs=2),
    "PeriodicTrigger": lambda: tf.PeriodicTrigger(validation(prefix="often"), every_k_steps=4, before_train=True),
    "ProfilerWindow": lambda: tf.ProfilerWindow(6, 2),
    "ProgressBar": lambda: tf.ProgressBar(["loss"]),
    "ProxyCallback": lambda: tf.ProxyCallback(validation(prefix="proxy")),
    "RunOp": with_own_op,
    "ScheduledHyperParamSetter": lambda: tf.ScheduledHyperParamSetter("eps", [(0, 1e-3), (4, 1e-2)], "linear"),
    "SendStat": lambda: tf.SendStat([sys.executable, "-SIc", "{loss}"], "loss"),
    "StartProcOrThread": lambda: tf.StartProcOrThread(Restartable()),
    "StatMonitorParamSetter": lambda: tf.StatMonitorParamSetter("learning_rate", "loss", lambda v: v / 2, 100, 2),
    "TensorPrinter": lambda: tf.TensorPrinter(["loss"]),
    "WeightEMA": lambda: tf.WeightEMA(0.8, warmup=True),
}


def subclasses(base):
    for module in pkgutil.walk_packages(tf.callbacks.__path__, "towerflow.callbacks."):
        importlib.import_module(module.name)
    found = {base, *(kind for child in base.__subclasses__() for kind in subclasses(child))}
    return {kind for kind in found if kind.__module__.startswith(("towerflow.callbacks.", "towerflow.train."))}


PUBLIC = {kind for kind in subclasses(tf.Callback) - ABSTRACT if kind.__name__[0] != "_"}
CALLBACKS = sorted(PUBLIC - NEED_A_CLIENT, key=lambda kind: kind.__name__)
TRAINERS = sorted((k for k in subclasses(tf.TowerTrainer) - {tf.TowerTrainer} if hasattr(tf, k.__name__)), key=str)


def make(kind):
    return EXAMPLES.get(kind.__name__, kind)()


def launch(folder, callbacks, kind=tf.SyncMultiGPUTrainer, devices=("cpu",), crash=(), **keywords):
    logger.set_logger_dir(folder)
    with open(f"{folder}/hyper.txt", "w") as file:
        file.write("weight_decay: 0.3")
    towers = [2] if "gpus" in inspect.signature(kind).parameters else []
    monitors = [c for c in callbacks if isinstance(c, tf.MonitorBase) and not isinstance(c, tf.JSONWriter)]
    monitors += [c for c in callbacks if isinstance(c, tf.JSONWriter)] or [tf.JSONWriter()]
    savers = [tf.PeriodicTrigger(tf.ModelSaver(), 7, 1)] if not any(type(c) is tf.ModelSaver for c in callbacks) else []
    threads = set(threading.enumerate())
    trainer = train(
        *savers,
        on(trigger=lambda self: self.trainer.monitors.put_scalar("epoch", self.epoch_num)),
        *(callback for callback in callbacks if callback not in monitors),
        *(crash or [on()]),
        monitors=monitors,
        extra_callbacks=[],
        model=seeded(Noisy),
        trainer=kind(*towers, devices=devices, threads=1, **keywords),
        kind=tf.AutoResumeTrainConfig,
        steps_per_epoch=5,
        max_epoch=4,
    )
    assert set(threading.enumerate()) <= threads
    return trainer


def outcome(trainer, folder):
    stats = [{name: name.startswith(TIMINGS) or value for name, value in row.items()} for row in stats_in(folder)]
    files = (f"{folder}/{name}.pt" for name in ("ema", "min-loss", "max-loss"))
    saved = [tf.read_weights(path) for path in files if Path(path).exists()]
    return stats, [trainer.model.state_dict(), *saved]


def assert_same_run(one, other):
    assert one[0] == other[0] and len(one[0]) >= 3
    assert_same_bits(one[1], other[1])


def check_resuming(kinds, **keywords):
    expected = outcome(launch("unbroken", [make(kind) for kind in kinds], **keywords), "unbroken")
    for crash in (crash_at(8), crash_at(10, "trigger")):
        with pytest.raises(Crash):
            launch("broken", [make(kind) for kind in kinds], crash=[crash], **keywords)
    assert_same_run(outcome(launch("broken", [make(kind) for kind in kinds], **keywords), "broken"), expected)


@pytest.mark.parametrize("kind", CALLBACKS, ids=lambda kind: kind.__name__)
def test_it_is_public_and_documented_and_resumes_exactly(kind):
    assert getattr(tf, kind.__name__) is kind
    assert f"`{kind.__name__}" in (ROOT / "docs/callbacks.md").read_text()
    check_resuming([kind])


@pytest.mark.parametrize("devices", [1, TWO])
@pytest.mark.parametrize("trainer", TRAINERS, ids=lambda kind: kind.__name__)
def test_all_resume_exactly_under_each_trainer(trainer, devices):
    if devices > 1 and trainer is tf.SimpleTrainer:
        pytest.skip("one tower has one device")
    keywords = {"kind": trainer, "devices": ["cpu"] * devices}
    if devices > 1 and trainer is tf.AsyncMultiGPUTrainer:  # whose bits depend on timing, unless devices take turns
        keywords["max_staleness"] = 0
    check_resuming(CALLBACKS, **keywords)


def test_all_start_afresh_at_each_launch():
    callbacks = [make(kind) for kind in CALLBACKS]
    assert_same_run(*(outcome(launch(folder, callbacks), folder) for folder in ("first", "second")))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda callback: tf.PeriodicTrigger(callback, every_k_steps=6, before_train=True),
        lambda callback: tf.PeriodicCallback(callback, every_k_steps=3),
        lambda callback: tf.EnableCallbackIf(callback, lambda self: self.global_step > 7),
    ],
)
def test_all_work_with_some_hooks_left_out(wrap, capsys):
    kinds = [kind for kind in CALLBACKS if not issubclass(kind, (tf.MonitorBase, tf.EarlyStopping))]
    assert launch("log", [wrap(make(kind)) for kind in kinds]).global_step == 20
    assert "Traceback" not in capsys.readouterr().out
