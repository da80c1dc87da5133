"""Hooks, counters, and the changes that callbacks make."""

import copy
import pickle
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Crash,
    Fetch,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    crash_at,
    line_data,
    line_flow,
    on,
    on_one_and_two_devices,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop
from towerflow.utils import linux

HOOKS = "setup_graph before_train before_epoch before_run after_run trigger_step after_epoch trigger after_train"


def recorder(calls):
    def record(name):
        return lambda self, *_: calls.append((name, self.epoch_num, self.global_step, self.local_step))

    return on(**{name: record(name) for name in HOOKS.split()})


def test_hooks_come_in_tensorpacks_order_with_its_counters():
    calls = []

    class Init(tf.SessionInit):
        def _run_init(self, sess):
            calls.append(("init", type(sess)))

    train(recorder(calls), steps_per_epoch=2, starting_epoch=3, max_epoch=4, session_init=Init())

    def epoch(number, step, last):
        return [
            ("before_epoch", number, step, last),
            *[("before_run", number, step, 0), ("after_run", number, step + 1, 0)],
            *[("trigger_step", number, step + 1, 0), ("before_run", number, step + 1, 1)],
            *[(name, number, step + 2, 1) for name in ("after_run", "trigger_step", "after_epoch", "trigger")],
        ]

    start = [("setup_graph", 2, 0, -1), ("init", Line), ("before_train", 2, 0, -1)]
    assert calls == [*start, *epoch(3, 0, -1), *epoch(4, 2, 1), ("after_train", 4, 4, 1)]


def test_callbacks_come_before_extra_callbacks_and_monitors_last():
    order = []

    class Monitor(tf.MonitorBase):
        def _trigger(self):
            order.append("monitor")

    first, extra = (on(trigger=lambda self, name=name: order.append(name)) for name in ("first", "extra"))
    train(first, extra_callbacks=[extra], monitors=[Monitor()])
    assert order == ["first", "extra", "monitor"]


def test_stop_training_returns_normally_and_other_errors_propagate(capsys):
    def stop(self):
        if self.global_step == 3:
            raise tf.StopTraining

    calls = []
    assert train(on(trigger_step=stop, after_train=lambda self: 1 / 0), recorder(calls)).global_step == 3
    assert calls[-1][0] == "after_train" and "ZeroDivisionError" in capsys.readouterr().out
    with pytest.raises(Crash):
        train(crash_at(2), recorder(calls))
    assert calls[-1] == ("after_train", 1, 2, 1)


@pytest.mark.parametrize(("towers", "split", "steps"), [(1, False, 10), (3, False, 3), (16, False, 1), (3, True, 10)])
def test_an_epoch_is_one_pass_by_default(towers, split, steps):
    assert train(trainer=sync(towers), split_batch=split).global_step == steps


def test_an_epoch_may_have_no_steps():
    calls = []
    train(recorder(calls), dataflow=None, steps_per_epoch=0)
    assert [call[0] for call in calls[2:-1]] == ["before_epoch", "after_epoch", "trigger"]


@on_one_and_two_devices
def test_fetches_cover_all_towers(devices):
    x, y = line_data(7)
    model, fetch = seeded(Line), Fetch("y", "prediction", "loss")
    expected = model(torch.tensor(x), torch.tensor(y))
    train(fetch, model=model, dataflow=[[x, y]], split_batch=True, trainer=sync(3, devices))
    targets, prediction, loss = fetch.seen[0]
    np.testing.assert_array_equal(targets, y)
    np.testing.assert_allclose(prediction, expected["prediction"].detach(), rtol=1e-5)
    assert loss == pytest.approx(expected["loss"].item())


@torch.no_grad()
def meddle(step, model, optimizer):
    if step == 0:
        model.linear.bias.fill_(2)
    if step == 5:
        model.linear.weight.data = model.linear.weight.data * 0.5
        model.body[1].eval()
        model.body[1].running_mean += 1
        model.body[2] = nn.Tanh()
        model.linear.bias.register_hook(lambda gradient: -gradient)
        model.gain = 3.0
    if step == 7:
        model.body[0].weight.mul_(0.9)
        model.body[1].train()
        model.gain = 0.5


@EVERY_TRANSPORT
def test_changes_to_the_model_reach_every_tower(kind, devices):
    model, data = seeded(Noisy), list(line_flow(shuffle=False))
    expected = plain_loop(model, data, 2, 10, 7, before_step=meddle)[0]

    def act(self):
        meddle(self.global_step, self.trainer.model, None)

    def in_a_step(self):
        if self.global_step == 7:
            act(self)
            self.trainer.broadcast()

    callback = on(before_train=act, trigger=act, trigger_step=in_a_step)
    callback.lock = threading.Lock()  # callbacks are never pickled
    train(callback, model=model, dataflow=data, trainer=sync(2, devices, kind), max_epoch=2)
    assert_close(model, expected)


@EVERY_TRANSPORT
def test_state_dict_and_load_state_dict_cover_every_owner(kind, devices):
    model, data, saved = seeded(Noisy), list(line_flow(shuffle=False)), {}

    def rewind(step, model, optimizer):
        if step == 3:
            saved["plain"] = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        if step == 6:
            model.load_state_dict(saved["plain"][0])
            optimizer.load_state_dict(copy.deepcopy(saved["plain"][1]))

    def hook(self):
        if self.global_step == 3:
            saved["ours"] = self.trainer.state_dict()
        if self.global_step == 6:
            self.trainer.load_state_dict(saved["ours"])

    expected = plain_loop(model, data, 2, 10, 7, before_step=rewind)[0]
    train(on(trigger_step=hook), model=model, dataflow=data, trainer=sync(2, devices, kind), max_epoch=2)
    assert_close(model, expected)
    assert_close(saved["ours"]["optimizer"]["state"], saved["plain"][1]["state"])


def test_replace_gives_the_same_run_under_another_trainer():
    config = tf.TrainConfig(line_flow(), model=Noisy(), max_epoch=2, callbacks=[tf.ThroughputTracker()])
    other = config.replace(extra_callbacks=[])
    tf.launch_train_with_config(config, sync(3))
    assert not torch.equal(config.model.linear.weight, other.model.linear.weight)
    tf.launch_train_with_config(other, sync(3, kind=tf.SyncMultiGPUTrainerParameterServer))
    assert_same_bits(config.model, other.model)
    assert_same_bits(pickle.loads(pickle.dumps(config.model)), other.model)
    with pytest.raises(TypeError, match="Did you mean 'max_epoch'"):
        config.replace(max_epochs=3)


def test_the_seed_comes_from_torchs_generator():
    def drawn(seed):
        torch.manual_seed(seed)
        return tf.TrainConfig(line_flow(), model=Line()).seed

    assert drawn(1) == drawn(1) != drawn(2)


def test_a_dataloader_is_a_dataflow():
    loader = DataLoader(TensorDataset(*map(torch.tensor, line_data())), 4)
    model = seeded(Line)
    expected = plain_loop(model, list(loader), 2, 10, 7)[0]
    assert_close(train(model=model, dataflow=loader, max_epoch=2).model, expected)


def test_no_datapoint_is_awaited_before_before_train():
    events = []

    def generate():
        while True:
            events.append("read")
            yield line_data(4)

    flow = tf.QueueInput(tf.DataFromGenerator(generate))
    train(on(before_train=lambda self: events.append("before_train")), dataflow=None, data=flow, steps_per_epoch=2)
    assert events[:2] == ["before_train", "read"]


def test_the_log_says_what_runs_where(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train(trainer=tf.SyncMultiGPU([0, 1, 5], devices=1))
    log = capsys.readouterr().out
    assert "No GPU was found" in log and "runs towers 0 to 2" in log and "Seed 7" in log
    assert ["linear.weight", "[1,", "3]", "3", "yes"] in [line.split() for line in log.splitlines()]


def test_elsewhere_than_linux_all_towers_share_one_device(capsys, monkeypatch):
    expected = train(trainer=sync(4)).model
    monkeypatch.setattr(linux, "is_linux", lambda: False)
    trainer = train(trainer=sync(4, devices=2), dataflow=tf.MultiProcessRunner(line_flow(), 4, 2))
    assert "Several devices need Linux" in capsys.readouterr().out
    assert_same_bits(trainer.model, expected)


def test_the_launch_restores_the_callers_settings():
    threads = torch.get_num_threads()
    seen = []
    train(on(trigger=lambda self: seen.append(torch.get_num_threads())), trainer=sync(threads=threads + 1))
    assert seen == [threads + 1] and torch.get_num_threads() == threads


class InDouble(Line):
    def forward(self, x, y):
        settings = torch.are_deterministic_algorithms_enabled() and torch.ones(1).dtype == torch.float64
        return {**super().forward(x.double(), y.double()), "inherited": float(settings)}


@pytest.mark.slow
def test_workers_inherit_torchs_settings():
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        trainer = train(model=InDouble(), trainer=sync(2, 2))
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    assert trainer.monitors.get_latest("inherited") == 1


SETTINGS = types.SimpleNamespace(scale=1.0, nested={"shift": 0.0})


class Configured(tf.ModelDesc):
    """Reads its module's globals, counts in `before_update`, and has an optimizer that rebinds the weights."""

    offset = 0.0

    def __init__(self):
        super().__init__()
        self.conv, self.decay = nn.Conv2d(3, 1, 2), 1.0

    def forward(self, x, y):
        prediction = self.conv(x[:, :, None, None] * torch.eye(2)).flatten() + self.offset + SETTINGS.nested["shift"]
        return SETTINGS.scale * self.decay * (prediction - y).square().mean()

    def before_update(self):
        self.decay *= 0.9

    def optimizer(self):
        return Rebinding(self.parameters(), {"lr": 0.1})


class Rebinding(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


@pytest.mark.slow
def test_what_a_script_or_an_update_sets_reaches_the_workers(monkeypatch):
    monkeypatch.setattr(SETTINGS, "scale", 0.25)
    monkeypatch.setitem(SETTINGS.nested, "shift", 1.0)
    monkeypatch.setattr(Configured, "offset", 2.0)
    model, data, views = seeded(Configured), list(line_flow(shuffle=False)), {}
    expected = plain_loop(model, data, 2, 5, 7)[0]
    keep_views = on(before_train=lambda self: views.update(self.trainer.model.state_dict()))
    train(keep_views, model=model, dataflow=data, trainer=sync(2, 2))
    assert_close(model, expected)
    assert_same_bits(views, model)


@pytest.mark.slow
def test_stop_training_from_the_dataflow_and_a_late_optimizer_hook(capsys):
    def generate():
        yield from [line_data(4)] * 6
        raise tf.StopTraining

    hook = on(before_train=lambda self: self.trainer.optimizer.register_step_pre_hook(lambda *_: None))
    trainer = train(hook, dataflow=tf.DataFromGenerator(generate), steps_per_epoch=9, trainer=sync(2, 2))
    assert trainer.global_step == 3 and len(trainer.optimizer.state) == 2
    assert capsys.readouterr().out.count("runs only in the chief") == 1


def test_after_replace_a_setter_acts_on_the_copy():
    setter = tf.ScheduledHyperParamSetter(tf.ObjAttrParam(model := Line(), "gain"), [(1, 0.1)])
    other = tf.TrainConfig(line_flow(), model=model, callbacks=[setter], max_epoch=1).replace().replace()
    tf.launch_train_with_config(other, sync())
    assert (model.gain, other.model.gain) == (1, 0.1)
