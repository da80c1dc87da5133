"""What people write themselves."""

import functools
import queue
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import towerflow as tf
from tests.support.kit import (
    Crash,
    Line,
    Noisy,
    assert_same_bits,
    checkpoints_in,
    crash_at,
    line_flow,
    on,
    on_one_and_two_devices,
    seeded,
    sync,
    train,
    wait_until,
)


def made_of(base=tf.Callback, **methods):
    return type("Mine", (base,), methods)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("trigger_epoch", "_trigger_epoch"),
        ("setup_graph", "_setup_graph"),
        ("trigger", "_trigger"),
        ("_trigger_epochs", "_trigger_epoch"),
        ("_befor_train", "_before_train"),
        ("_after_training", "_after_train"),
        ("_afterEpoch", "_after_epoch"),
        ("_triger", "_trigger"),
    ],
)
def test_a_misnamed_hook_is_refused_before_any_step(name, meant):
    steps = []
    wrong = tf.PeriodicTrigger(made_of(**{name: lambda self: None})(), 1)
    with pytest.raises(TypeError, match=rf"Mine\.{name} .* {meant}\b"):
        train(on(trigger_step=lambda _: steps.append(1)), wrong)
    assert not steps


@pytest.mark.parametrize(
    ("name", "meant"),
    [("on_train_epoch_end", "_trigger_epoch"), ("_after_step", "_trigger_step"), ("befor_train", "_before_train")],
)
def test_another_engines_hook_is_reported(name, meant, capsys):
    train(made_of(**{name: lambda self: None})())
    assert f"Mine.{name} is no hook, so the trainer never calls it. Did you mean {meant}?" in capsys.readouterr().out


def test_wrong_parameters_and_the_hooks_of_other_bases_are_checked():
    with pytest.raises(TypeError, match=r"_after_run has the wrong parameters.*\(self, ctx, values\)"):
        train(made_of(_after_run=lambda self, values: None)())
    inferencer = made_of(tf.ScalarStats, _after_inferance=lambda self: {})("loss")
    with pytest.raises(TypeError, match="Did you mean _after_inference"):
        train(tf.InferenceRunner(line_flow(), inferencer))
    with pytest.raises(TypeError, match="Rename it to _get_value_to_set"):
        train(made_of(tf.HyperParamSetter, get_value_to_set=lambda self: 1)("gain"))


def test_helpers_that_look_like_hooks_are_left_alone(capsys):
    class Mine(tf.Callback):
        calls = 0

        def _trigger_stop(self):
            self.calls += 1

        def _trigger(self):
            [self._trigger_stop() for _ in range(2)]

        def before_train(self):
            super().before_train()

    train(mine := Mine())
    assert mine.calls == 2 and "no hook" not in capsys.readouterr().out


def test_slow_callbacks_are_named_once_and_quick_ones_are_not(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tf.train.clock, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def taking(name, hook, seconds):
        return type(name, (tf.Callback,), {hook: lambda *_: now.__setitem__(0, now[0] + seconds)})()

    plotter = tf.PeriodicTrigger(taking("Plotter", "_trigger", 8), every_k_epochs=2)
    train(plotter, taking("Dripper", "_after_run", 0.4), taking("Quick", "_trigger", 0.1), max_epoch=2)
    train(taking("Validator", "_trigger", 8), steps_per_epoch=0)
    fix = "PeriodicTrigger or PeriodicCallback runs a callback less often."
    assert [line.split("] ")[1] for line in capsys.readouterr().out.splitlines() if "Slow" in line] == [
        f"Slow callbacks, in an epoch of 2.1 s: Dripper took 2.0 s. {fix}",
        "Slow callbacks, in an epoch of 10.1 s: PeriodicTrigger(Plotter) took 8.0 s.",
    ]


@pytest.mark.parametrize("bases", [(threading.Thread, tf.Callback), (tf.Callback, threading.Thread)])
def test_a_callback_that_is_a_thread_and_fails_ends_the_run_that_waits_for_it(bases):
    def run(self):
        time.sleep(0.05)
        raise KeyError("no such simulator")

    master = type("Master", bases, {"run": run, "_before_train": lambda self: self.start()})()
    with pytest.raises(tf.TowerError, match=r"(?s)thread Master failed.*no such simulator"):
        train(master, dataflow=tf.DataFromQueue(queue.Queue()), steps_per_epoch=1)


class ScopeModelSaver(tf.ModelSaver):
    def __init__(self, checkpoint_dir, scope):
        self.checkpoint_dir, self.scope = checkpoint_dir, scope

    def _get_weights(self):
        return self.trainer.model.get_submodule(self.scope).state_dict()


class HandWrittenSaver(ScopeModelSaver):
    _get_weights = tf.ModelSaver._get_weights

    def _trigger(self):
        weights = self.trainer.model.get_submodule(self.scope).state_dict()
        torch.save(weights, f"{self.checkpoint_dir}/model-{self.global_step}.pt")


class MultipleRestore(tf.SessionInit):
    def __init__(self, **paths):
        self.paths = paths

    def _run_init(self, sess):
        for prefix, path in self.paths.items():
            tf.SaverRestore(path, prefix).init(sess)


@pytest.mark.parametrize("kind", [ScopeModelSaver, HandWrittenSaver])
def test_sub_modules_are_saved_apart_and_merged_again_and_do_not_disturb_resuming(kind, logdir):
    def callbacks():
        return kind("body", "body"), kind("head", "linear"), tf.PeriodicTrigger(tf.ModelSaver(), every_k_epochs=2)

    expected = train(model=seeded(Noisy), max_epoch=4).model
    with pytest.raises(Crash):
        train(*callbacks(), crash_at(17), model=seeded(Noisy), max_epoch=4, kind=tf.AutoResumeTrainConfig)
    assert checkpoints_in("body") == [5, 10, 15] and checkpoints_in(logdir) == [10]
    assert_same_bits(train(*callbacks(), model=Noisy(), max_epoch=4, kind=tf.AutoResumeTrainConfig).model, expected)
    merged = MultipleRestore(body="body/model-20.pt", linear="head/model-20")
    assert_same_bits(train(model=Noisy(), session_init=merged, steps_per_epoch=0).model, expected)


def test_a_part_may_not_overwrite_the_checkpoints(logdir):
    with pytest.raises(ValueError, match="would overwrite the checkpoints"):
        train(tf.ModelSaver(), ScopeModelSaver(None, "linear"))


@on_one_and_two_devices
def test_a_trainer_may_take_two_updates_a_step(devices):
    class Twice(tf.SyncMultiGPUTrainer):
        def run_step(self):
            super().run_step()
            self.minimize()

    twice = train(model=seeded(Line), trainer=sync(2, devices, Twice), steps_per_epoch=3)
    assert twice.global_step == 3
    assert_same_bits(twice.model, train(model=seeded(Line), steps_per_epoch=6).model)


def test_the_bare_loop_runs_a_step_of_ones_own(logdir):
    class Counter(tf.Trainer):
        model = nn.Linear(1, 1)

        def run_step(self):
            self.monitors.put_scalar("weight", self.model.weight.data.add_(1))

    init = tf.SmartInit({"weight": [[10.0]]})
    (trainer := Counter()).train_with_defaults(session_init=init, steps_per_epoch=2, max_epoch=2)
    assert trainer.monitors.get_history("weight") == [(0, 11), (1, 12), (2, 13), (3, 14)]
    with pytest.raises(TypeError, match="ModelSaver needs a trainer with towers"):
        trainer.train_with_defaults(callbacks=[tf.ModelSaver()], steps_per_epoch=1)
    with pytest.raises(TypeError, match="launch_train_with_config"):
        tf.SimpleTrainer().train_with_defaults(steps_per_epoch=1)


def test_misnamed_hooks_in_children_initialisers_and_trainers():
    def nothing(self, *_):
        pass

    with pytest.raises(TypeError, match="Did you mean _trigger_epoch"):
        train(made_of(made_of(_trigger_epoch=nothing), _trigger_epcoh=nothing)())
    with pytest.raises(TypeError, match="Rename it to _run_init"):
        train(session_init=made_of(tf.SessionInit, run_init=nothing)())
    with pytest.raises(TypeError, match="Did you mean run_step"):
        train(trainer=made_of(tf.SimpleTrainer, _run_step=nothing)())
    train(made_of(_setup_grad=nothing, value=functools.cached_property(lambda self: self._setup_grad()))())


def test_hooks_that_could_never_run_are_reported(capsys):
    mixin = type("Mixin", (), {"_trigger": lambda self: None})
    inferencer = made_of(tf.ScalarStats, _before_epoch=lambda self: None)("loss")
    train(type("Late", (tf.Callback, mixin), {})(), tf.InferenceRunner(line_flow(), inferencer), tf.ScalarPrinter())
    output = capsys.readouterr().out
    for complaint in ("Mixin._trigger is never called", "Mine._before_epoch is never called", "List it in monitors"):
        assert output.count(complaint) == 1


def test_a_subclass_decides_when_a_built_in_callback_acts(logdir):
    class Patient(tf.MaxSaver):
        def _trigger(self):
            if self.epoch_num == 2:
                super()._trigger()

    class Noting(tf.ModelSaver):
        def _trigger_epoch(self):
            noted.append(self.epoch_num)

    noted = []
    train(Patient("loss", Path("best/one")), tf.PeriodicTrigger(Noting(), every_k_epochs=2), max_epoch=3)
    assert torch.load(logdir / "best/one.pt")["global_step"] == 10 and noted == [2]


def test_savers_may_not_share_a_file(logdir):
    with pytest.raises(ValueError, match="its own checkpoint_dir"):
        train(ScopeModelSaver("parts", "body"), ScopeModelSaver("parts", "linear"), model=Noisy())
    with pytest.raises(ValueError, match="another filename"):
        train(tf.WeightEMA(0.5), tf.WeightEMA(0.9))


def test_a_thread_that_stops_the_run_frees_it_from_waiting_for_that_thread(logdir):
    class Feeder(threading.Thread, tf.Callback):
        def _before_train(self):
            self.start()

        def run(self):
            for batch in list(line_flow())[:6]:
                batches.put(batch)
            wait_until(lambda: self.global_step == 3)
            time.sleep(0.1)
            self.trainer.stop("Solved.")

    batches = queue.Queue()
    train(Feeder(), tf.ModelSaver(), dataflow=tf.DataFromQueue(batches), steps_per_epoch=9, trainer=sync(timeout=20))
    assert checkpoints_in(logdir) == [3] and "finished at step 3. Solved." in (logdir / "log.log").read_text()
