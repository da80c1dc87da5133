"""The time split, its advice, and the record of launches. Time passes only where a test says so."""

import json
import os
import re
import signal
import types

import pytest

import towerflow as tf
from tests.support.kit import TWO, Crash, Line, Noisy, assert_same_bits, crash_at, line_flow, on, seeded, sync, train
from towerflow import launches, logger, meter
from towerflow.callbacks import recorder, time_split
from towerflow.placement import place
from towerflow.train import clock


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    for module in (recorder, meter, clock):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: now[0], monotonic=lambda: 0))
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def lines(capsys, pattern):
    return [line.split("] ", 1)[1] for line in capsys.readouterr().out.splitlines() if re.search(pattern, line)]


def costly(spend, data, compute, indexed=True):
    """Seconds for each tower."""

    class Model(Line):
        def forward(self, x, y):
            spend(compute)
            return super().forward(x, y)

    return {"model": Model(), "dataflow": tf.MapData(line_flow(), lambda p: spend(data) or p, one_to_one=indexed)}


def test_each_epoch_has_its_own_line_and_record(spend, capsys, logdir):
    second = on(trigger=lambda self: spend(10 if self.epoch_num == 2 else 0), before_train=lambda _: spend(99))
    train(second, **costly(spend, 0.2, 0.8), max_epoch=2)
    assert lines(capsys, r"\d took|Data takes") == [
        "Epoch 1 took 10.0 s: data 20%, compute 80%, exchange 0%, callbacks 0%.",
        "Epoch 2 took 20.0 s: data 10%, compute 40%, exchange 0%, callbacks 50%.",
    ]
    assert [event["devices"] for event in launches.read(logdir)[0].epochs] == [[[2, 8, 0, 0, 0]], [[2, 8, 0, 0, 10]]]


@pytest.mark.parametrize(("indexed", "fix"), [(True, "MultiProcessRunner(dataflow"), (False, "MultiProcessMapData")])
def test_slow_data_gets_its_advice_once_even_from_short_epochs(indexed, fix, spend, capsys):
    train(**costly(spend, 0.03, 0.01, indexed), max_epoch=7, steps_per_epoch=5)
    (advice,) = lines(capsys, "Data takes")
    assert "75%" in advice and "more data workers" in advice and fix in advice


def test_data_that_no_process_could_deliver_sooner_gets_no_advice(spend, capsys):
    train(on(trigger=lambda _: spend(0.6)), **costly(spend, 0.0004, 0), steps_per_epoch=600, monitors=[])
    (line,) = lines(capsys, r"\d took|Data takes")
    assert "data 44%" in line


def test_a_resumed_run_accounts_for_its_own_steps(spend, capsys, logdir):
    def resume(crash):
        savers = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=3, every_k_epochs=1)
        train(savers, crash, **costly(spend, 0, 1), kind=tf.AutoResumeTrainConfig, max_epoch=2)

    for crash in (crash_at(4), crash_at(5, "trigger")):
        with pytest.raises(Crash):
            resume(crash)
    resume(on())  # which has only triggers left of epoch 1
    assert lines(capsys, r"[\d)] took") == ["Epoch 2 took 10.0 s: data 0%, compute 100%, exchange 0%, callbacks 0%."]
    logger.set_logger_dir(logdir / "other")
    with pytest.raises(Crash):
        resume(crash_at(4))
    resume(on())
    assert lines(capsys, r"[\d)] took")[0].startswith("The last 2 step(s) took 4.0 s: data 0%, compute 100%")
    assert [(each.start["step"], each.latest["step"], each.latest["how"]) for each in launches.read(logdir)] == [
        (0, 4, "failed with Crash"),
        (3, 5, "failed with Crash"),
        (5, 10, "finished"),
    ]


def test_without_steps_or_towers(spend, capsys, logdir):
    class Bare(tf.Trainer):
        def run_step(self):
            spend(3)

    train(on(trigger=lambda _: spend(2)), steps_per_epoch=0)
    Bare().train_with_defaults(callbacks=[on(trigger_step=lambda _: spend(1))], steps_per_epoch=2, max_epoch=2)
    assert lines(capsys, r"\d took") == [
        "Epoch 1 took 2.0 s: callbacks 100%.",
        "Epoch 1 took 8.0 s: compute 75%, callbacks 25%.",
        "Epoch 2 took 8.0 s: compute 75%, callbacks 25%.",
    ]
    (launch,) = launches.read(logdir)  # a new run leaves the earlier one behind
    assert launch.start["config"]["trainer"] == "Bare" and launch.latest["how"] == "finished"


@pytest.mark.parametrize("devices", [1, TWO])
@pytest.mark.parametrize(
    "kind", [tf.SyncMultiGPUTrainer, tf.AsyncMultiGPUTrainer, tf.ParameterAveragingTrainer, tf.SharedGradientsTrainer]
)
def test_every_trainer_is_recorded_and_runs_as_it_would_without(kind, devices, tmp_path):
    keywords = {"max_staleness": 0} if kind is tf.AsyncMultiGPUTrainer else {}
    runs = []
    for name, extras in (("without", []), ("with", None)):
        logger.set_logger_dir(name)
        trainer = sync(2, devices, kind, **keywords)
        runs.append(train(trainer=trainer, model=seeded(Noisy), extra_callbacks=extras, max_epoch=2).model)
    assert_same_bits(*runs)
    assert (tmp_path / "with/stats.json").read_bytes() == (tmp_path / "without/stats.json").read_bytes()
    (launch,) = launches.read(tmp_path / "with")
    assert (
        [len(event["devices"]) for event in launch.epochs] == [devices, devices] == [len(launch.start["devices"])] * 2
    )
    assert all(event["seconds"]["compute"] > 0 for event in launch.epochs)


def reading(samples=100, **seconds):
    return {**dict.fromkeys(launches.PHASES, 0), "samples": samples, **seconds}


@pytest.mark.parametrize(
    "devices",
    [
        [reading(data=3, compute=4, exchange=1, callbacks=2), reading(compute=4, exchange=1, waiting=5)],
        [reading(compute=2, exchange=6, callbacks=2), reading(data=3, compute=4, exchange=1, waiting=2)],
    ],
    ids=["a worker waits for the chief", "the chief waits in a collective"],
)
def test_waiting_counts_as_what_was_waited_for(devices):
    assert time_split.split(devices, 10) == {"data": 3, "compute": 4, "exchange": 1, "callbacks": 2}


@pytest.mark.parametrize(
    ("kind", "devices", "expected"),
    [
        (
            tf.SyncMultiGPUTrainer,
            [reading(compute=3), reading(compute=9)],
            ["Device 1 (cpu, tower 2) is slow: it takes 3.0"],
        ),
        (tf.SyncMultiGPUTrainer, [reading(200, compute=9), reading(compute=4.5)], []),
        (tf.SyncMultiGPUTrainer, [reading(compute=3), reading(compute=3)], ["Exchange takes 70%"]),
        (tf.AsyncMultiGPUTrainer, [reading(300, compute=9), reading(compute=9)], ["Device 1 (cpu, tower 2) is slow"]),
        (tf.AsyncMultiGPUTrainer, [reading(compute=9), reading(300, compute=9)], []),
    ],
)
def test_a_slow_device_and_a_costly_exchange_are_named_once(kind, devices, expected, capsys):
    trainer = kind(3)
    trainer.placement = place(3, None, tf.placement.check_devices(["cpu", "cpu"]), 1)
    adviser = time_split.Adviser(trainer)
    for _ in range(2):
        adviser.consider(devices, seconds=10, steps=10)
    said = lines(capsys, ".")
    assert len(said) == len(expected) and all(map(str.startswith, said, expected))


def test_how_a_launch_ended(logdir):
    def ending(*callbacks):
        train(*callbacks, max_epoch=2)
        return launches.read(logdir)[-1].latest["how"]

    assert ending(on(trigger=lambda self: self.trainer.stop())) == "stopped early"
    with pytest.raises(SystemExit):
        ending(on(trigger=lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    assert launches.read(logdir)[-1].latest["how"] == "interrupted by SIGTERM"
    try:
        raise Crash
    except Crash:
        assert ending() == "finished"


def test_the_record_has_the_config_and_no_secret(logdir, monkeypatch):
    def fail(self):
        raise Crash("hunter2")

    monkeypatch.setenv("API_KEY", "hunter2")
    telling = type("Telling", (tf.Callback,), {"__str__": lambda _: "hunter2", "_trigger": fail})()
    with pytest.raises(Crash):
        train(tf.PeriodicTrigger(telling, every_k_epochs=1), clip_grad_norm=2)
    assert "hunter2" not in (logdir / launches.FILENAME).read_text()
    config = launches.read(logdir)[0].start["config"]
    assert config["callbacks"].startswith("PeriodicTrigger(Telling), ")
    assert {"batch size": "4", "towers": "2", "seed": "7", "clip_grad_norm": "2.0"}.items() < config.items()
    assert {key: value for key, value in config.items() if key.startswith("optimizer")} == {
        "optimizer": "SGD",
        "optimizer's lr": "0.1",
        "optimizer's momentum": "0.9",
    }


def test_a_line_that_a_kill_cut_short_costs_only_itself(logdir):
    train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig)
    path = logdir / launches.FILENAME
    path.write_bytes(path.read_bytes()[:-9])
    train(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig, max_epoch=2)
    assert [(len(each.epochs), each.latest.get("how")) for each in launches.read(logdir)] == [
        (1, None),
        (1, "finished"),
    ]


def test_a_newer_format_is_refused(logdir):
    (logdir / launches.FILENAME).write_text(json.dumps({"event": "start", "format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        launches.read(logdir)


def test_training_goes_on_if_the_record_cannot_be_written(logdir, capsys):
    (logdir / launches.FILENAME).mkdir()
    assert train(max_epoch=2).global_step == 10
    assert len(lines(capsys, "Could not write launches.jsonl")) == 1
