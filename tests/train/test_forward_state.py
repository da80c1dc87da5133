"""What `forward` keeps in attributes, metrics and untrained parameters, under every trainer."""

import collections
import copy
import dataclasses
import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    TWO,
    Crash,
    Fetch,
    Line,
    assert_close,
    assert_same_bits,
    crash_at,
    line_flow,
    on,
    on_one_and_two_devices,
    run_script,
    seeded,
    sync,
    train,
)

DATA = list(line_flow(rows=48, shuffle=False))  # three steps of four towers
IN_ORDER = functools.partial(tf.AsyncMultiGPUTrainer, max_staleness=0)
TRAINERS = {
    "synchronous": tf.SyncMultiGPUTrainer,
    "replicated": tf.SyncMultiGPUTrainerReplicated,
    "averaging": functools.partial(tf.ParameterAveragingTrainer, averaging_frequency=2),
    "sharing": tf.SharedGradientsTrainer,
    "asynchronous": tf.AsyncMultiGPUTrainer,
}
every_trainer = pytest.mark.parametrize("kind", TRAINERS.values(), ids=TRAINERS)
Pair = collections.namedtuple("Pair", "total count")


@dataclasses.dataclass
class Meter:
    total: float = 0.0


class Counts(Line):
    """Adds up a number from each of its tower's batches in every way, and returns all of the sums."""

    def __init__(self):
        super().__init__()
        self.number, self.tensor, self.through_data, self.array = 0.0, torch.zeros(1), torch.zeros(20_000), np.zeros(2)
        self.items, self.table, self.window = [], collections.defaultdict(float), collections.deque(maxlen=99)
        self.pair, self.meter, self.nested = Pair(torch.zeros(()), 0), Meter(), {"a": [torch.zeros(())]}
        self.viewed, self.rng, self.with_graph = torch.zeros(2), random.Random(0), 0
        self.view, self.hooked = self.viewed[:1], (hooked := [])
        self.linear.register_forward_hook(lambda module, inputs, output: hooked.append(float(inputs[0][0, 0])))

    def forward(self, x, y):
        outputs, own = super().forward(x, y), float(x[0, 0])
        self.number += own
        self.tensor += own
        self.through_data.data.add_(own)
        self.array += own
        self.items.append(own)
        self.table[len(self.items) % 2] += own
        self.window.append(torch.tensor(own))
        self.pair = Pair(self.pair.total + own, self.pair.count + 1)
        self.meter.total += own
        self.nested["a"][0].add_(own)
        self.view += own
        self.late = getattr(self, "late", Meter())
        self.late.total += own
        self.with_graph = float(torch.as_tensor(self.with_graph).detach()) + own + 0 * outputs["loss"]
        draws = random.Random(0)
        assert self.rng.random() == [draws.random() for _ in range(self.pair.count)][-1]
        if dist.is_initialized() and self.pair.count % 2:
            dist.barrier()
        sums = [self.number, self.tensor, self.through_data[-1], self.array[1], sum(self.items), sum(self.window)]
        sums += [sum(self.table.values()), self.pair.total, self.meter.total, self.nested["a"][0], self.viewed[0]]
        sums += [self.late.total, self.with_graph.detach(), sum(self.hooked)]
        return {**outputs, "sums": torch.tensor([[own, *map(float, sums)]])}


def assert_each_tower_has_its_own_sums(seen, towers):
    """Each row has the batch's own number, and then every one of the model's sums."""
    rows = np.concatenate([results[0] for results in seen]).reshape(-1, towers, 15)
    np.testing.assert_allclose(rows[..., 1:], rows[..., :1].cumsum(0).repeat(14, 2), atol=1e-5)


def validation():
    return tf.DataParallelInferenceRunner(DATA[:3], tf.ScalarStats("loss"))


@on_one_and_two_devices
@pytest.mark.parametrize("kind", [*list(TRAINERS.values())[:4], IN_ORDER], ids=TRAINERS)
def test_each_tower_keeps_its_own_through_epochs_validation_and_a_resume_on_other_devices(kind, devices, logdir):
    def run(devices, *more):
        callbacks = fetch, tf.PeriodicTrigger(validation(), 2), tf.PeriodicTrigger(tf.ModelSaver(), 4), *more
        fields = {"dataflow": DATA, "max_epoch": 3, "kind": tf.AutoResumeTrainConfig}
        return train(*callbacks, model=Counts(), trainer=sync(towers, devices, kind), **fields).model

    fetch, towers = Fetch("sums"), 2 if kind is IN_ORDER else 4
    with pytest.raises(Crash):
        run(devices, crash_at(5))
    del fetch.seen[4:]
    model = run(devices if kind is IN_ORDER else 1)
    assert_each_tower_has_its_own_sums(fetch.seen, towers)
    assert model.items == [float(x[0, 0]) for x, _ in DATA[::towers]] * 3 and type(model.pair) is Pair


def test_one_tower_keeps_all_of_it_across_a_resume_in_the_same_process(logdir):
    fetch, model, fields = Fetch("sums"), Counts(), {"dataflow": DATA, "kind": tf.AutoResumeTrainConfig, "max_epoch": 2}
    with pytest.raises(Crash):
        train(fetch, tf.ModelSaver(), validation(), crash_at(15), model=model, trainer=sync(1), **fields)
    del fetch.seen[12:]
    train(fetch, tf.ModelSaver(), validation(), model=model, trainer=sync(1), **fields)
    assert_each_tower_has_its_own_sums(fetch.seen, 1)


class Tally(Line):
    def __init__(self):
        super().__init__()
        self.count, self.tensor, self.items = 0, torch.zeros(1), [0]

    def forward(self, x, y):
        """The first tower never changes the count."""
        self.count += int(dist.get_rank() > 0)
        self.tensor += 1 + dist.get_rank()
        self.items.append(dist.get_rank())
        return {**super().forward(x, y), "state": torch.tensor([[self.count, self.tensor, sum(self.items)]])}


ASSIGNMENTS = {
    "the value that the first tower has": (lambda model: setattr(model, "count", 0), 0, 0),
    "another value": (lambda model: setattr(model, "count", 10), 0, 10),
    "a new tensor": (lambda model: setattr(model, "tensor", torch.full([1], 10.0)), 1, 10),
    "a write to a tensor": (lambda model: model.tensor.fill_(10), 1, 10),
    "a write through data": (lambda model: model.tensor.data.fill_(10), 1, 10),
    "a change to a list": (lambda model: model.items.append(10), 2, 10),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
@pytest.mark.parametrize(
    ("hook", "devices"), [("trigger_step", 1), ("trigger_epoch", 1), pytest.param("both", 2, marks=TWO.marks)]
)
def test_callbacks_see_the_first_towers_and_what_they_assign_reaches_all(name, hook, devices):
    def assign(self):
        model = self.trainer.model
        if self.global_step == 3:
            assert (model.count, model.tensor.item(), model.items) == (0, 3, [0] * 4)
            change(model)

    change, column, value = ASSIGNMENTS[name]
    for each in ("trigger_step", "trigger_epoch") if hook == "both" else [hook]:
        fetch = Fetch("state")
        train(fetch, on(**{each: assign}), model=Tally(), trainer=sync(4, devices), dataflow=DATA, max_epoch=2)
        growth = np.array([[rank > 0, rank + 1, rank] for rank in range(4)])
        expected = 6 * growth
        expected[:, column] = value + 3 * growth[:, column]
        np.testing.assert_array_equal(fetch.seen[-1][0], expected)


@EVERY_TRANSPORT
def test_what_a_step_hook_or_before_update_assigns_is_not_taken_for_a_towers_own(kind, devices):
    class Annealed(Line):
        def __init__(self):
            super().__init__()
            self.settings, self.updates = types.SimpleNamespace(steps=0), 0

        def forward(self, x, y):
            return {**super().forward(x, y), "state": torch.tensor([[self.gain, self.settings.steps, self.updates]])}

        def before_update(self):
            self.updates += 1

    def assign(self):
        self.trainer.model.gain, self.trainer.model.settings.steps = 1 / (1 + self.global_step), self.global_step

    train(
        fetch := Fetch("state"),
        on(trigger_step=assign),
        model=Annealed(),
        trainer=sync(4, devices, kind),
        dataflow=DATA,
    )
    np.testing.assert_allclose(
        [own for (own,) in fetch.seen], [[[1 / (1 + step), step, step]] * 4 for step in range(3)]
    )


@on_one_and_two_devices
def test_validation_sees_the_first_towers_values_and_keeps_what_only_it_changes(devices):
    class Validated(Line):
        def __init__(self):
            super().__init__()
            self.last, self.validated = 0.0, []

        def forward(self, x, y):
            if self.training:
                self.last = float(y[0])
            else:
                self.validated.append(1)
            return {**super().forward(x, y), "last": torch.tensor(self.last)}

    runner = tf.DataParallelInferenceRunner(DATA[:4], tf.ScalarStats("last"))
    clear = on(before_epoch=lambda self: self.trainer.model.validated.clear())
    trainer = train(clear, runner, model=Validated(), trainer=sync(4, devices), dataflow=DATA, max_epoch=2)
    assert trainer.monitors.get_latest("validation_last") == pytest.approx(DATA[8][1][0])
    assert len(trainer.model.validated) == 4 // devices


def test_a_resumed_run_names_what_a_checkpoint_could_not_hold(logdir, capsys):
    class Sampler(Line):
        def forward(self, x, y):
            self.prior = torch.distributions.Normal(y.mean(), 1)
            return super().forward(x, y)

    for epochs in (1, 2):
        train(tf.ModelSaver(), model=Sampler(), kind=tf.AutoResumeTrainConfig, max_epoch=epochs)
    assert "cannot hold what forward had put into prior" in capsys.readouterr().out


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


@every_trainer
@on_one_and_two_devices
def test_metrics_count_every_sample_once_across_a_resume_and_a_reset_resets_all(kind, devices, logdir):
    def read_and_reset(self):
        seen.append([read(each) for each in (self.trainer.model.of_training, self.trainer.model.of_validation)])
        for metric in self.trainer.model.modules():
            if isinstance(metric, torchmetrics.Metric):
                metric.reset()

    def run(devices, *more):
        callbacks = tf.PeriodicTrigger(tf.ModelSaver(), 4), validation(), on(trigger_epoch=read_and_reset), *more
        fields = {"dataflow": DATA, "max_epoch": 3, "kind": tf.AutoResumeTrainConfig}
        train(*callbacks, model=Measured(), trainer=sync(4, devices, kind), **fields)

    seen = []
    with pytest.raises(Crash):
        run(devices, crash_at(5))
    run(1)
    assert_close(seen, [[counted(DATA), counted(DATA[:3])]] * 3)


@EVERY_TRANSPORT
def test_a_step_hook_sees_the_metrics_so_far_and_a_second_launch_goes_on_from_them(kind, devices):
    seen, model = [], Measured()
    look = on(trigger_step=lambda self: seen.append(read(self.trainer.model.of_training)))
    train(look, model=model, trainer=sync(4, devices, kind), dataflow=DATA)
    assert_close(seen, [counted(DATA[:stop]) for stop in (4, 8, 12)])
    model.of_training["pearson"].reset()  # which cannot go on from merged states
    train(model=model, trainer=sync(4, devices, kind), dataflow=DATA[:4])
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


def move_through_data(teacher, student):
    teacher.data.mul_(0.5).add_(student.data, alpha=0.5)


def move_by_assignment(teacher, student):
    teacher.data = (teacher.data + student.data) / 2


@torch.no_grad()
def move_together(teacher, student):
    torch._foreach_lerp_([teacher], [student], 0.5)


class Distilled(Line):
    """The teacher begins to move at the third step, and a centre follows the tower's own data."""

    def __init__(self, move=move_through_data):
        super().__init__()
        self.teacher, self.move = copy.deepcopy(self.linear).requires_grad_(False), move
        self.centre = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, y):
        if self.training:
            self.steps += 1
            for pair in zip(self.teacher.parameters(), self.linear.parameters(), strict=True) if self.steps > 2 else ():
                self.move(*pair)
            self.move(self.centre, y.mean()[None])
        return super().forward(x, y)["loss"] + F.mse_loss(self.linear(x), self.teacher(x) + self.centre)


def as_buffers(model):
    """Buffers follow the same rule, by other code, which the tests of each trainer compare with a plain loop."""
    for module, name in ((model.teacher, "weight"), (model.teacher, "bias"), (model, "centre")):
        module.register_buffer(name, module._parameters.pop(name).detach())
    model.teacher.parameters = types.MethodType(nn.Module.buffers, model.teacher)
    return model


@pytest.mark.parametrize("move", [move_through_data, move_by_assignment, move_together])
@pytest.mark.parametrize("kind", [*list(TRAINERS.values())[:4], IN_ORDER], ids=TRAINERS)
def test_an_untrained_parameter_that_forward_moves_is_treated_as_a_buffer(kind, move):
    fields = {"dataflow": DATA, "max_epoch": 3}
    expected = train(model=as_buffers(seeded(Distilled, move)), trainer=sync(4, 1, kind), **fields).model
    assert_close(
        dict(train(model=seeded(Distilled, move), trainer=sync(4, 1, kind), **fields).model.state_dict()),
        dict(expected.state_dict()),
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*list(TRAINERS.values())[:4], IN_ORDER], ids=TRAINERS)
def test_it_survives_validation_and_a_resume_on_other_devices(kind, logdir):
    def run(devices, *more):
        callbacks = validation(), tf.PeriodicTrigger(tf.ModelSaver(), 5), *more
        return train(*callbacks, model=seeded(Distilled), trainer=sync(4, devices, kind), **fields).model

    fields = {"dataflow": DATA, "max_epoch": 3}
    expected = train(model=seeded(Distilled), trainer=sync(4, 1, kind), **fields).model
    fields["kind"] = tf.AutoResumeTrainConfig
    with pytest.raises(Crash):
        run(2, crash_at(6))
    (assert_same_bits if kind is tf.SyncMultiGPUTrainer else assert_close)(run(3), expected)


@EVERY_TRANSPORT
def test_a_teacher_that_a_step_hook_moves_reaches_every_device(kind, devices):
    def follow(self):
        move_through_data(self.trainer.model.teacher.weight, self.trainer.model.linear.weight)

    def run(trainer, *more):
        return train(on(trigger_step=follow), *more, model=seeded(Distilled, lambda *_: None), trainer=trainer).model

    assert_close(run(sync(2, devices, kind)), run(sync(2), tf.RunOp(lambda: None, run_step=True)))


@pytest.mark.parametrize("write", [lambda p: p.data.mul_(0.9), lambda p: p.detach().mul_(0.9), lambda p: p.data.sum()])
def test_a_trained_parameter_that_forward_changes_is_reported_at_that_step(write, capsys):
    class Shrinks(Line):
        def forward(self, x, y):
            self.has_written = write(self.linear.bias).ndim > 0
            return super().forward(x, y)

    train(on(trigger_step=lambda self: self.trainer.stop()), model=(model := Shrinks()))
    assert (
        "forward changes linear.bias, of which the towers have one copy" in capsys.readouterr().out
    ) == model.has_written


SETTINGS = types.SimpleNamespace(scale=1.0, weights=torch.ones(1))
OFFSET = 0.0


class Configured(Line):
    SHIFT = 0.0

    def forward(self, x, y):
        state = torch.tensor([[OFFSET, SETTINGS.scale, SETTINGS.weights, self.SHIFT]])
        return {**super().forward(x, y), "state": state}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.ParameterAveragingTrainer, IN_ORDER])
def test_a_global_that_a_callback_changes_reaches_the_workers_at_the_next_step(kind, monkeypatch):
    def change(self):
        monkeypatch.setattr(sys.modules[__name__], "OFFSET", self.global_step)
        SETTINGS.scale = Configured.SHIFT = self.global_step
        SETTINGS.weights.fill_(self.global_step)

    fetch = Fetch("state")
    train(
        fetch, on(before_train=change, trigger_step=change), model=Configured(), trainer=sync(2, 2, kind), max_epoch=2
    )
    np.testing.assert_array_equal([own for (own,) in fetch.seen], np.arange(10)[:, None, None] * np.ones((2, 4)))


@pytest.mark.slow
def test_so_do_a_scripts_own_globals_and_a_closures_variables():
    run_script("""
        from tests.support.kit import *

        TEMPERATURE, schedule = 0, {"weight": 0}

        def make():
            margin = 0

            class Model(Line):
                def forward(self, x, y):
                    state = torch.tensor([[TEMPERATURE, schedule["weight"], margin]])
                    return {**super().forward(x, y), "state": state}

            def change(self):
                global TEMPERATURE
                nonlocal margin
                TEMPERATURE = schedule["weight"] = margin = self.epoch_num

            return Model(), on(before_epoch=change)

        (model, change), fetch = make(), Fetch("state")
        train(fetch, change, model=model, trainer=sync(2, 2), steps_per_epoch=1, max_epoch=3)
        assert [own.tolist() for (own,) in fetch.seen] == [[[epoch] * 3] * 2 for epoch in (1, 2, 3)], fetch.seen
    """)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (tf.ParameterAveragingTrainer, "averaging_frequency", 2),
        (tf.SyncMultiGPUTrainerReplicated, "average", False),
        (tf.AsyncMultiGPUTrainer, "scale_gradient", False),
    ],
)
def test_a_trainers_setting_that_a_callback_changed_holds_after_a_resume(kind, name, value, logdir, capsys):
    def run(*more, **fields):
        change = on(trigger_step=lambda self: self.global_step == 2 and setattr(self.trainer, name, value))
        return train(change, *more, trainer=sync(2, 1, kind), max_epoch=2, **fields).model

    expected = run()
    with pytest.raises(Crash):
        run(tf.ModelSaver(), crash_at(7), kind=tf.AutoResumeTrainConfig)
    assert_same_bits(run(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig), expected)
    assert "will differ" not in capsys.readouterr().out
