"""torchmetrics objects that `forward` updates, against ones that have seen all the data."""

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import towerflow as tf
from tests.support.kit import (
    TWO,
    Crash,
    Fetch,
    Line,
    assert_close,
    crash_at,
    on,
    on_one_and_two_devices,
    sync,
    train,
)
from tests.train.test_forward_state import DATA, TRAINERS, validation


def make_metrics():
    binary = torchmetrics.classification
    grouped = torchmetrics.MetricCollection([binary.BinaryAccuracy(), binary.BinaryF1Score(), binary.BinaryAUROC()])
    return nn.ModuleDict(
        {"grouped": grouped, "pearson": torchmetrics.PearsonCorrCoef(), "most": torchmetrics.MaxMetric()}
    )


def update(metrics, x, y):
    metrics["grouped"].update(x[:, 0].sigmoid(), y > 0)
    metrics["pearson"].update(x[:, 0], y)
    metrics["most"](y)


def read(metrics):
    return {**metrics["grouped"].compute(), **{name: metrics[name].compute() for name in ("pearson", "most")}}


def counted(data):
    metrics = make_metrics()
    for batch in data:
        update(metrics, *map(torch.tensor, batch))
    return read(metrics)


class Measured(Line):
    def __init__(self):
        super().__init__()
        self.of_training, self.of_validation = make_metrics(), make_metrics()

    def forward(self, x, y):
        update(self.of_training if self.training else self.of_validation, x, y)
        return super().forward(x, y)


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        *((name, 1) for name in TRAINERS),
        *(pytest.param(n, 2, marks=TWO.marks) for n in ("synchronous", "asynchronous")),
    ],
)
def test_metrics_count_every_sample_once_across_a_resume_and_a_reset_resets_all(name, devices, logdir):
    def read_and_reset(self):
        seen.append([read(each) for each in (self.trainer.model.of_training, self.trainer.model.of_validation)])
        for metric in self.trainer.model.modules():
            if isinstance(metric, torchmetrics.Metric):
                metric.reset()

    def run(devices, *more):
        callbacks = tf.PeriodicTrigger(tf.ModelSaver(), 4), validation(), on(trigger_epoch=read_and_reset), *more
        fields = {"dataflow": DATA, "max_epoch": 3, "kind": tf.AutoResumeTrainConfig}
        train(*callbacks, model=Measured(), trainer=sync(4, devices, TRAINERS[name]), **fields)

    seen = []
    with pytest.raises(Crash):
        run(devices, crash_at(5))
    run(1)
    assert_close(seen, [[counted(DATA), counted(DATA[:3])]] * 3)


@on_one_and_two_devices
def test_a_step_hook_sees_the_metrics_so_far_and_a_second_launch_goes_on_from_them(devices):
    seen, model = [], Measured()
    look = on(trigger_step=lambda self: seen.append(read(self.trainer.model.of_training)))
    train(look, model=model, trainer=sync(4, devices), dataflow=DATA)
    assert_close(seen, [counted(DATA[:stop]) for stop in (4, 8, 12)])
    model.of_training["pearson"].reset()  # which cannot go on from merged states
    train(model=model, trainer=sync(4), dataflow=DATA[:4])
    assert_close(
        model.of_training["grouped"].compute(), {k: v for k, v in counted(DATA + DATA[:4]).items() if "Bin" in k}
    )


class Running(Line):
    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()

    def forward(self, x, y):
        self.total.update(y)
        return {**super().forward(x, y), "total": self.total.compute()[None]}


@on_one_and_two_devices
def test_compute_in_forward_gathers_over_the_towers(devices):
    train(fetch := Fetch("total"), model=Running(), trainer=sync(4, devices), dataflow=DATA)
    totals = np.cumsum([y.sum() for _, y in DATA])[3::4]
    np.testing.assert_allclose([own for (own,) in fetch.seen], totals[:, None].repeat(4, 1), 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchmetrics.wrappers.ClasswiseWrapper(torchmetrics.MeanSquaredError(num_outputs=3)),
        lambda: torchmetrics.wrappers.Running(torchmetrics.MeanSquaredError(num_outputs=3), window=20),
    ],
)
def test_a_wrapper_counts_all_towers_too(make):
    def loss(net, x, y):
        net.metric.update(x, x.flip(0).square())
        return net.linear(x).mean()

    (net := Line()).metric, expected = make(), make()
    train(model=tf.ModelDesc.wrap(net, loss, torch.optim.Adam), trainer=sync(4), dataflow=DATA)
    for x, _ in DATA:
        expected.update(torch.tensor(x), torch.tensor(x).flip(0).square())
    assert_close(net.metric.compute(), expected.compute())


@pytest.mark.parametrize("name", TRAINERS)
def test_counts_from_before_the_launch_and_from_before_a_stop_in_mid_step_stay(name):
    def loss(net, x, y):
        if torch.equal(y, torch.tensor(DATA[8][1])):
            raise tf.StopTraining
        net.rows.update(len(x))
        return net(x, y)

    (net := Line()).rows = torchmetrics.SumMetric()
    net.rows.update(1000)
    train(model=tf.ModelDesc.wrap(net, loss, torch.optim.Adam), trainer=sync(4, 1, TRAINERS[name]), dataflow=DATA)
    assert net.rows.compute() == 1000 + 8 * 4
