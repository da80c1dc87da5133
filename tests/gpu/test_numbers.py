"""Loss scales, late scalars and summed gradients on a GPU, against plain torch."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.gpu.kit import on_gpus
from tests.support.kit import TWO, Line, assert_close, line_flow, on, on_one_and_two_devices, seeded, train
from tests.support.plain_loop import plain_loop
from tests.train.test_shared_gradient_memory import first_step
from towerflow.comm import accumulation

pytestmark = pytest.mark.gpu
DATA = list(line_flow(shuffle=False))


class HalfLoss(Line):
    def forward(self, x, y):
        error = self.linear(x)[:, 0].half() - y.half()
        return (error * error).mean()


def test_a_half_precision_loss_takes_the_steps_of_grad_scaler():
    model, scaler = seeded(HalfLoss).cuda(), torch.amp.GradScaler()
    optimizer = model.optimizer()
    for x, y in DATA * 2:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.tensor(x).cuda(), torch.tensor(y).cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    trainer = train(model=seeded(HalfLoss), trainer=on_gpus(1, 1), dataflow=DATA, precision="fp16", max_epoch=2)
    assert loss.dtype is torch.float16 and 1 < scaler.get_scale() < 2**16
    assert trainer.train_session.pool.worker.store.loss_scale == scaler.get_scale()
    assert_close(trainer.model, model, 1e-3)


class Climbing(tf.ModelDesc):
    """Its weight and its counter go up by one in each step."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("calls", torch.tensor(2**40))

    def forward(self, x, y):
        self.calls += 1
        return {"loss": -self.weight, "weight": self.weight, "calls": self.calls, "half": self.weight.half(), "n": 3}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.parametrize(("towers", "devices"), [(1, 1), (2, 1), pytest.param(2, 2, marks=TWO.marks)])
def test_a_scalar_that_later_steps_change_is_logged_as_it_was(towers, devices):
    monitors = train(model=Climbing(), trainer=on_gpus(towers, devices), steps_per_epoch=20).monitors
    assert [monitors.get_latest(name) for name in ("weight", "half", "calls", "n")] == [9.5, 9.5, 2**40 + 10.5, 3]


class Branching(tf.ModelDesc):
    """Each batch uses other layers, of two types and of several sizes. Its buffers have three types."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(nn.Linear(3, n), nn.Linear(n, 1)) for n in (2, 5, 40, 90))
        self.branches[1].double()
        self.norm, self.offset = nn.BatchNorm1d(3), nn.Parameter(torch.zeros(4))
        self.register_buffer("seen", torch.zeros(4, dtype=torch.bool))

    def forward(self, x, y, used):
        x, self.seen = self.norm(x), self.seen | used
        chosen = [branch for branch, is_used in zip(self.branches, used.tolist(), strict=True) if is_used]
        outputs = (branch(x.to(branch[0].weight.dtype))[:, 0].float() for branch in chosen)
        return F.mse_loss(sum(outputs, self.offset), y)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9, weight_decay=0.1)


@on_one_and_two_devices
@pytest.mark.parametrize("seed", range(3))
def test_towers_that_share_a_card_sum_gradients_as_the_plain_loop_does(seed, devices, monkeypatch):
    rng, model = random.Random(seed), seeded(Branching)
    monkeypatch.setattr(accumulation, "_MOST_BYTES", rng.choice([100, 1000, 10**6]))
    data = [[x, y, torch.tensor([rng.random() < 0.4 for _ in range(4)])] for x, y in DATA * 3]
    towers, kind = rng.randint(4, 7), rng.choice([tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerParameterServer])
    expected = plain_loop(model, data, towers, 4, 7)[0]
    train(model=model, trainer=on_gpus(towers, devices, kind), dataflow=data, steps_per_epoch=4)
    assert_close(model, expected, 1e-4)


class Threads(Line):
    def forward(self, x, y):
        return {**super().forward(x, y), "threads": torch.get_num_threads()}


@pytest.mark.slow
def test_processes_on_gpus_share_the_cores_and_a_cpu_does_not_inherit_that(logdir, monkeypatch):
    monkeypatch.setattr("towerflow.utils.linux.usable_cores", lambda: 3)
    launch = functools.partial(train, tf.ModelSaver(), kind=tf.AutoResumeTrainConfig)
    assert launch(model=Threads(), trainer=on_gpus(2, 2)).monitors.get_latest("threads") == 1
    on_cpu = tf.SyncMultiGPUTrainer(2, devices=["cpu"])
    assert launch(model=Threads(), trainer=on_cpu, max_epoch=2).monitors.get_latest("threads") == 3


def test_the_simple_trainer_chooses_the_gpu_and_ones_own_loop_runs_on_it():
    model = seeded(Line)
    expected, seen = plain_loop(model, DATA, 1, 10, 7)[0], []
    config = tf.TrainConfig(
        model=model, callbacks=[on(trigger_step=lambda self: seen.append(model.linear.bias.is_cuda))]
    )
    with tf.SimpleTrainer().start(config) as run:
        for datapoint in DATA:
            run.step(datapoint)
    assert seen == [True] * 10
    assert_close(model, expected, 1e-4)


@on_one_and_two_devices
def test_gradients_in_one_memory_count_once(devices):
    assert first_step(on_gpus(6, devices)) == pytest.approx([-2] * 12)
