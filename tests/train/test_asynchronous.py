import copy
import itertools
import os
import queue
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import towerflow as tf
from tests.support.kit import (
    Crash,
    Fetch,
    Line,
    Noisy,
    assert_close,
    crash_at,
    line_flow,
    on,
    seeded,
    sync,
    train,
    wait_until,
)
from tests.support.other_loops import sequential_loop
from tests.train.test_averaging import uneven
from towerflow.processes import process
from towerflow.processes.error_context import error_context

pytestmark = pytest.mark.slow


def asynchronous(towers=2, devices=2, **keywords):
    return sync(towers, devices, tf.AsyncMultiGPUTrainer, **keywords)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(("model", "devices"), [(Noisy, 1), (Line, 2)])
def test_without_staleness_it_equals_updating_in_turn(model, devices, scale):
    data, trainer = uneven([4, 6, 3, 2, 5]), asynchronous(3, devices, scale_gradient=scale, max_staleness=0)
    train(model=seeded(model), dataflow=data, trainer=trainer, steps_per_epoch=4, max_epoch=2, clip_grad_norm=1)
    assert_close(trainer.model, sequential_loop(seeded(model), data, 3, 8, 1 / 3 if scale else 1, clip=1))
    assert trainer.monitors.get_latest("max_staleness") == 0 and trainer.global_step == 8


class Tally(tf.ModelDesc):
    """Applying datapoint n adds one to weight n, so the weights count what was used."""

    def __init__(self, size=60, slow=None):
        super().__init__()
        self.uses, self.slow, self.chief = nn.Parameter(torch.zeros(size)), slow, os.getpid()
        self.mark = 0

    def forward(self, number):
        device, updates = int(os.getpid() != self.chief), self.uses.sum().item()
        if self.training and device == self.slow:
            time.sleep(0.02)
        seen = torch.tensor([[number, device, updates, self.mark]])
        return {"loss": -self.uses[number].sum(), "seen": seen, "updates": updates}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def numbers(size=60):
    return tf.BatchData(tf.DataFromArrays(np.arange(size)), 1)


def tally(*callbacks, slow=None, towers=2, max_staleness=None, **fields):
    trainer = asynchronous(towers, scale_gradient=False, max_staleness=max_staleness)
    return train(*callbacks, **{"model": Tally(slow=slow), "dataflow": numbers(), "trainer": trainer, **fields})


@pytest.mark.parametrize("held_up", [0, 1])
def test_one_device_goes_on_alone_while_the_other_is_held_up(held_up):
    class Stuck(Tally):
        def forward(self, number):
            if (os.getpid() != self.chief) == held_up:
                wait_until(Path("go").exists, 60)
            return super().forward(number)

    release = on(trigger_step=lambda self: self.global_step == 25 and Path("go").touch())
    trainer = tally(release, fetch := Fetch("seen"), model=Stuck())
    devices = np.concatenate(fetch.seen)[..., 1].ravel()
    assert (devices[:50] != held_up).all() and trainer.model.uses.tolist() == [1] * 60
    assert trainer.monitors.get_latest("max_staleness") >= 50
    assert trainer.get_stats()["devices"][held_up]["samples"] == (devices == held_up).sum()


@pytest.mark.parametrize(("slow", "towers", "bound"), [(0, 2, 1), (1, 3, 3), (1, 2, None)])
def test_staleness_is_logged_and_bounded_and_each_epoch_uses_each_datapoint_once(slow, towers, bound):
    counts = []
    count = on(trigger=lambda self: counts.append(set(self.trainer.model.uses.tolist())))
    trainer = tally(fetch := Fetch("seen"), count, slow=slow, towers=towers, max_staleness=bound, max_epoch=2)
    assert counts == [{1}, {2}] and trainer.global_step == 120 // towers
    staleness = (np.arange(120) - np.concatenate(fetch.seen)[..., 2].ravel())[60:]
    assert trainer.monitors.get_latest("staleness") == pytest.approx(staleness.mean())
    assert 0 < trainer.monitors.get_latest("max_staleness") == staleness.max() <= (bound or 60)


def test_stale_gradients_and_shared_momentum_equal_a_replay():
    class Marked(Line):
        def __init__(self):
            super().__init__()
            self.clock = nn.Parameter(torch.zeros(()))

        def forward(self, x, y):
            loss = super().forward(x, y)["loss"] - self.clock
            return {"loss": loss, "version": self.clock.detach()[None], "batch": [[x, y]]}

        def optimizer(self):
            groups = [{"params": self.linear.parameters()}, {"params": self.clock, "lr": 1, "momentum": 0}]
            return torch.optim.SGD(groups, lr=0.02, momentum=0.9)

    trainer = train(
        fetch := Fetch("version", "batch"),
        model=seeded(Marked),
        trainer=asynchronous(scale_gradient=False),
        max_epoch=4,
    )
    model = seeded(Marked)
    optimizer, versions = model.optimizer(), [copy.deepcopy(model)]
    for version, batch in itertools.chain(*(zip(*step, strict=True) for step in fetch.seen)):
        old = versions[int(version)]
        gradients = torch.autograd.grad(old(*map(torch.tensor, batch))["loss"], list(old.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        versions.append(copy.deepcopy(model))
    assert_close(trainer.model, model)
    assert len(versions) == 41 and trainer.monitors.get_latest("staleness") > 0


def test_validation_and_checkpoints_see_still_weights_and_resuming_skips_and_repeats_nothing(logdir):
    def run(*more):
        runner = tf.DataParallelInferenceRunner(numbers(6), tf.ScalarStats("updates"))
        callbacks = [tf.PeriodicTrigger(callback, every_k_steps=7) for callback in (runner, tf.ModelSaver())]
        return tally(*callbacks, *more, slow=1, kind=tf.AutoResumeTrainConfig, max_epoch=2)

    for step in (10, 37):
        with pytest.raises(Crash):
            run(crash_at(step))
    trainer = run()
    assert trainer.model.uses.tolist() == [2] * 60
    assert trainer.monitors.get_history("validation_updates") == [(step, 2 * step) for step in range(7, 60, 7)]
    assert [torch.load(logdir / f"model-{step}.pt")["model"]["uses"].sum() for step in (7, 35)] == [14, 70]


def test_settings_reach_both_devices_and_a_late_fetch_is_answered():
    class Late(Fetch):
        def _before_run(self, ctx):
            return self.names if self.global_step >= 12 else None

    setter = tf.ScheduledHyperParamSetter("mark", [(10, 5)], step_based=True)
    trainer = tally(setter, late := Late("seen"), slow=0, max_staleness=2)
    seen = np.concatenate(late.seen[12:]).reshape(-1, 4)
    assert len(seen) == 36 and set(seen[:, 1]) == {0, 1} and set(seen[:, 3]) == {5}
    assert trainer.model.uses.tolist() == [1] * 60


def test_a_finite_stream_is_used_up_and_a_queue_that_a_hook_fills_is_not_waited_for():
    trainer = tally(slow=1, dataflow=tf.FeedInput(numbers(), infinite=False), steps_per_epoch=1000)
    assert trainer.model.uses.tolist() == [1] * 60 and trainer.global_step == 30
    points = queue.Queue()
    points.put([np.array([0])])  # one too few for another step
    fill = on(before_run=lambda self, _: [points.put([np.array([2 * self.global_step + n])]) for n in (1, 2)] and None)
    assert tally(fill, slow=0, dataflow=tf.DataFromQueue(points), steps_per_epoch=30).model.uses.tolist() == [1] * 60


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [(lambda: 1 / 0, 60, "ZeroDivisionError"), (lambda: time.sleep(10), 4, "No progress")],
)
def test_a_tower_that_fails_or_hangs_is_named(device, fault, timeout, message):
    class Faulty(Tally):
        def forward(self, number):
            if (os.getpid() != self.chief) == device:
                fault()
            return super().forward(number)

    with pytest.raises(tf.TowerError, match=rf"(?s){message}") as caught:
        train(model=Faulty(), dataflow=numbers(), trainer=asynchronous(timeout=timeout))
    assert f"running tower {device}" in str(caught.value) and "in forward" in str(caught.value)


def test_a_tower_that_hangs_is_named_though_it_began_while_the_chief_was_applying_a_gradient():
    entered, may_leave = threading.Event(), threading.Event()

    def hang():
        with process.working_aside(), error_context("running tower 0"):
            entered.set()
            may_leave.wait()

    chief, tower = threading.current_thread(), threading.Thread(target=hang)
    with error_context("applying a gradient"):
        tower.start()
        entered.wait()
    activity, stack = process.own_whereabouts(chief, tower)
    may_leave.set()
    tower.join()
    assert activity == "running tower 0" and "in hang" in stack
    assert process.own_whereabouts(chief, tower)[0] == ""


def test_a_loss_that_bypasses_its_module_is_refused():
    helper = types.SimpleNamespace(net=nn.Linear(3, 1))
    model = tf.ModelDesc.wrap(helper.net, lambda _, x, y: helper.net(x).sum(), torch.optim.SGD)
    with pytest.raises(tf.TowerError, match="through a global or a helper"):
        train(model=model, dataflow=line_flow(), trainer=asynchronous())


class Shuffling(tf.DataFlow):
    """Draws from a global generator, and yields one array again and again."""

    def __len__(self):
        return 60

    def __iter__(self):
        left, array = list(range(60)), np.zeros(1, int)
        while left:
            array[0] = left.pop(np.random.randint(len(left)))
            yield [array]


def test_the_chiefs_tower_and_the_dataflow_do_not_disturb_each_others_draws(logdir):
    class Drawing(Tally):
        def forward(self, number):
            start, first = torch.get_rng_state(), torch.rand(())
            np.random.rand()
            outputs = super().forward(number)
            second = torch.rand(())
            with torch.random.fork_rng([]):
                torch.set_rng_state(start)
                assert [first, second] == [torch.rand(()), torch.rand(())]
            return outputs

    def run(*more):
        fields = {"model": Drawing(slow=0), "dataflow": Shuffling(), "kind": tf.AutoResumeTrainConfig, "max_epoch": 2}
        return tally(tf.PeriodicTrigger(tf.ModelSaver(), 9), *more, **fields)

    with pytest.raises(Crash):
        run(crash_at(40))
    trainer = run()
    assert trainer.model.uses.tolist() == [2] * 60
    assert trainer.get_stats()["devices"][1]["samples"] > 0


def test_given_data_comes_before_the_configs():
    config = tf.TrainConfig(numbers(40), model=Tally(slow=1))
    with asynchronous(scale_gradient=False).start(config) as run:
        for first in range(40, 60, 2):
            run.step()
            run.step([np.array([first])], [np.array([first + 1])])
    assert (
        config.model.uses[40:].tolist() == [1] * 20 and sorted(config.model.uses[:40].tolist()) == [0] * 20 + [1] * 20
    )


def test_an_output_that_exists_only_when_fetched_a_callbacks_backward_and_stats_in_mid_epoch():
    class Moody(Tally):
        def forward(self, number):
            return super().forward(number) | ({"rare": number} if self.mark else {})

    class Curious(tf.Callback):
        def _before_run(self, ctx):
            return ["rare"] if self.trainer.model.mark else None

        def _trigger_step(self):
            self.trainer.model.uses.sum().backward()
            sent.append(self.trainer.get_stats()["devices"][0]["bytes_sent"])

    sent, setter = [], tf.ScheduledHyperParamSetter("mark", [(5, 1), (7, 0)], step_based=True)
    trainer = tally(setter, Curious(), model=Moody(slow=0))
    assert trainer.model.uses.tolist() == [1] * 60 and 0 < sent[-1] <= 62 * 240
