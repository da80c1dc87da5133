"""Every synchronous trainer against the plain loop."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    OWNERS_ON_GLOO,
    Fetch,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    line_data,
    line_flow,
    on,
    on_one_and_two_devices,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import mean_loss, plain_loop
from towerflow.comm import distributed

slow = pytest.mark.slow


class Awkward(tf.ModelDesc):
    """BatchNorm, dropout, noise, a replaced buffer, and tied, unused, rarely used and frozen parameters."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.first, self.second = nn.Linear(36, 36), nn.Linear(36, 36)
        self.second.weight = self.first.weight
        self.rare, self.unused, self.head = nn.Linear(36, 36), nn.Linear(2, 2), nn.Linear(36, 3)
        self.late = nn.Linear(36, 36).requires_grad_(False)
        self.added = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, image, label):
        x = F.dropout(self.features(image + 0.1 * np.random.randn() + 0.1 * random.random()), 0.2)
        x = self.late(self.second(self.first(x).tanh()))
        if label[0] == 2:
            x = self.rare(x)
        loss = F.cross_entropy(self.head(x) + self.added, label) + 0.01 * self.seen.sum() * x.mean()
        self.seen = torch.cat([self.seen, image.mean()[None]])
        return loss

    def batch_weight(self, image, label):
        return (label >= 0).sum()

    def optimizer(self):
        rest = [p for name, p in self.named_parameters() if not name.startswith(("head", "added"))]
        groups = [{"params": rest, "weight_decay": 0.01}, {"params": self.head.parameters(), "lr": 0.02}]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9, nesterov=True)


def awkward_data():
    """Unequal parts, empty parts, towers of weight 0 (the first ones too), and a step in which all sit out."""
    rng = np.random.default_rng(1)
    labels = [rng.integers(3, size=rows) for rows in (9, 2, 8, 4, 13, 8, 1, 7)]
    labels[2][:4] = labels[3][:] = labels[5][4:] = -100
    return [[rng.normal(size=(len(y), 2, 5, 5)).astype(np.float32), y] for y in labels]


def change_course(step, model, optimizer):
    if step == 2:
        model.late.requires_grad_(True)
    if step == 4:
        optimizer.param_groups[1]["lr"] = 0.1
        optimizer.add_param_group({"params": [model.added.requires_grad_(True)], "lr": 0.3})
    if step == 6:
        model.first.bias.requires_grad_(False)


def train_awkward(trainer, split, **fields):
    torch.manual_seed(0)
    model = Awkward()
    expected = plain_loop(model, awkward_data(), trainer.towers, 10, 7, split, 1.5, change_course)
    course = on(before_run=lambda self, _: change_course(self.global_step, self.trainer.model, self.trainer.optimizer))
    flow = tf.DataFromList(awkward_data(), shuffle=False)
    fields = {"dataflow": flow, "split_batch": split, "clip_grad_norm": 1.5, "steps_per_epoch": 10, **fields}
    return train(course, trainer=trainer, model=model, **fields), expected


@pytest.mark.parametrize("split", [False, True], ids=["datapoint-each", "split"])
@pytest.mark.parametrize(
    ("kind", "devices"),
    [
        (tf.SyncMultiGPUTrainer, 1),
        (tf.SyncMultiGPUTrainerReplicated, 1),
        (tf.SyncMultiGPUTrainerParameterServer, 1),
        pytest.param(tf.SyncMultiGPUTrainer, 2, marks=slow),
        pytest.param(tf.SyncMultiGPUTrainerReplicated, 2, marks=slow),
        pytest.param(tf.SyncMultiGPUTrainerParameterServer, 2, marks=slow),
        pytest.param(OWNERS_ON_GLOO, 2, marks=slow, id="owners-on-gloo-2"),
    ],
)
def test_trainer_equals_the_plain_loop(kind, devices, split):
    trainer, (model, optimizer, losses) = train_awkward(sync(4, devices, kind), split)
    assert_close(trainer.model, model)
    assert_close(trainer.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert trainer.optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert trainer.model.unused.weight not in trainer.optimizer.state
    assert trainer.monitors.get_latest("loss") == pytest.approx(mean_loss(losses), rel=1e-5)


def test_simple_trainer_equals_the_plain_loop():
    trainer, (model, _, _) = train_awkward(tf.SimpleTrainer(devices="cpu"), split=False)
    assert_close(trainer.model, model)


@slow
@pytest.mark.parametrize(("towers", "devices", "split"), [(4, 2, True), (4, 2, False), (7, 3, True), (5, 2, False)])
def test_the_bits_do_not_depend_on_the_devices(towers, devices, split):
    one, many = (train_awkward(sync(towers, count), split)[0] for count in (1, devices))
    assert_same_bits(one.model, many.model)
    assert_same_bits(one.optimizer.state_dict()["state"], many.optimizer.state_dict()["state"])
    assert one.monitors.get_history("loss") == many.monitors.get_history("loss")


@slow
def test_a_streamed_flow_adamw_and_callbacks_draws_have_the_same_bits_too():
    def run(devices):
        draws = []
        flow = tf.MapData(line_flow(9), lambda dp: [dp[0] + np.float32(np.random.rand()), dp[1]])
        draw = on(
            trigger_step=lambda self: draws.append(torch.rand(()).item()),
            trigger=lambda self: draws.append(np.random.rand()),
        )
        runner = tf.DataParallelInferenceRunner(line_flow(7), tf.ScalarStats("loss"))
        trainer = train(runner, draw, model=seeded(Noisy), trainer=sync(4, devices), dataflow=flow, max_epoch=3)
        return trainer.model, (draws, trainer.monitors.get_history("validation_loss"))

    (one, one_saw), (two, two_saw) = run(1), run(2)
    assert_same_bits(one, two)
    assert one_saw == two_saw


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(towers=st.integers(1, 9), batch=st.integers(1, 13), split=st.booleans(), seed=st.integers(0, 2**40))
def test_training_reads_what_plain_iteration_gives(towers, batch, split, seed):
    flow, model = line_flow(batch), seeded(Line)
    flow.seed(seed)
    datapoints = [datapoint for _ in range(6 * towers) for datapoint in flow]
    expected = plain_loop(model, datapoints, towers, 6, seed, split)[0]
    train(model=model, trainer=sync(towers), dataflow=flow, split_batch=split, seed=seed, steps_per_epoch=6)
    assert_close(model, expected, 1e-4)


@on_one_and_two_devices
@pytest.mark.parametrize("sizes", [(3, 30), (7, 1)])
def test_unequal_towers_update_as_one_joined_batch(devices, sizes):
    x, y = line_data(sum(sizes))
    parts = [[x[: sizes[0]], y[: sizes[0]]], [x[sizes[0] :], y[sizes[0] :]]]
    joined = train(dataflow=[[x, y]], trainer=sync(1))
    assert_close(train(dataflow=parts, trainer=sync(2, devices)).model, joined.model)


class Branches(Line):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, y, branch):
        return super().forward(self.branches[branch[0]](x), y)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.5)


@EVERY_TRANSPORT
def test_a_branch_used_by_an_earlier_tower_is_updated_and_an_unused_one_is_not(kind, devices):
    x, y = line_data(4)
    data = [[x, y, np.full(4, branch)] for branch in (0, 1, 1, 1)]
    model = seeded(Branches)
    untouched, expected = copy.deepcopy(model.branches[2]), plain_loop(model, data, 4, 3, 7)[0]
    train(model=model, dataflow=data, trainer=sync(4, devices, kind), max_epoch=3)
    assert_close(model, expected)
    assert_same_bits(model.branches[2], untouched)


class GlobalNorm(torch.optim.SGD):
    """Each tensor's update depends on the others."""

    def step(self):
        gradients = [p.grad for group in self.param_groups for p in group["params"]]
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        for gradient in gradients:
            gradient /= norm
        super().step()


class Teacher(Noisy):
    """`before_update` needs every gradient, and changes a frozen parameter and a buffer."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("updates", torch.zeros(()))

    def forward(self, x, y):
        return super().forward(x, y + self.shift + 0.1 * self.updates)

    @torch.no_grad()
    def before_update(self):
        self.shift += 0.01 * sum(p.grad.sum() for p in self.parameters() if p.requires_grad)
        self.linear.weight.grad = self.linear.weight.grad * 3
        self.updates += 1

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, dampening=0.3)


class Unlisted(Noisy):
    def optimizer(self):
        return GlobalNorm(self.parameters(), lr=0.05)


class Sparse(Line):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 3, sparse=True)

    def forward(self, x, y):
        return super().forward(self.table((x[:, 0].abs() * 10).long()), y)


class Recomputed(Line):
    """Re-entrant checkpointing gives one parameter its gradient in two instalments. torch cannot pickle it."""

    def __init__(self):
        super().__init__()
        self.twice = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))

    def forward(self, x, y):
        x = x.requires_grad_()
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True)
        return super().forward(x, y)


class Mixed(tf.ModelDesc):
    """Sparse gradients and re-entrant checkpointing in one launch."""

    def __init__(self):
        super().__init__()
        self.sparse, self.recomputed = Sparse(), Recomputed()

    def forward(self, x, y):
        return self.sparse(x, y)["loss"] + self.recomputed(x, y)["loss"]

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


@EVERY_TRANSPORT
@pytest.mark.parametrize(("model_class", "clip"), [(Teacher, 0.5), (Unlisted, None), (Mixed, None)])
def test_updates_that_cannot_be_shared_out_or_fused(kind, devices, model_class, clip):
    model, data = seeded(model_class), list(line_flow(5, shuffle=False))
    expected = plain_loop(model, data, 2, 8, 7, clip=clip)[0]
    train(model=model, dataflow=data, trainer=sync(2, devices, kind), max_epoch=2, clip_grad_norm=clip)
    assert_close(model, expected)


class Deep(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 2600), nn.Linear(2600, 2600), nn.Linear(2600, 1))

    def forward(self, x, y):
        return F.mse_loss(self.net(x)[:, 0], y)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


@slow
def test_all_reduce_starts_before_backward_ends(monkeypatch):
    model, data, events = seeded(Deep), list(line_flow(shuffle=False)), []
    expected = plain_loop(model, data, 2, 2, 7)[0]
    launch = distributed.Distributed._launch

    def watched(self, bucket):
        events.append(model.net[0].weight.grad is None)
        return launch(self, bucket)

    monkeypatch.setattr(distributed.Distributed, "_launch", watched)
    train(model=model, dataflow=data, trainer=sync(2, 2, tf.SyncMultiGPUTrainerReplicated), steps_per_epoch=2)
    assert events[0] and not events[-1]
    assert_close(model, expected)


def test_summed_gradients():
    class Triple(Line):
        def optimizer(self):
            return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)

    summed = train(trainer=sync(3, kind=tf.SyncMultiGPUTrainerReplicated, average=False))
    assert_close(summed.model, train(trainer=sync(3), model=seeded(Triple)).model)


@on_one_and_two_devices
def test_bf16_equals_a_plain_autocast_loop(devices):
    model, data = seeded(Line), list(line_flow(shuffle=False))
    expected, in_fp32 = (plain_loop(model, data, 2, 5, 7, autocast=dtype)[0] for dtype in (torch.bfloat16, None))
    train(model=model, dataflow=data, trainer=sync(2, devices), precision="bf16")
    assert_close(model, expected, 1e-6)
    assert (model.linear.weight - in_fp32.linear.weight).abs().max() > 1e-4


@EVERY_TRANSPORT
def test_fp16_skips_overflows_and_clips_once_after_unscaling(kind, devices):
    model, data = seeded(Line), list(line_flow(shuffle=False))
    expected = copy.deepcopy(model)
    optimizer, scaler = expected.optimizer(), torch.amp.GradScaler("cpu")
    for step in range(12):
        optimizer.zero_grad()
        for tower in range(4):
            with torch.autocast("cpu", torch.float16):
                loss = expected(*map(torch.tensor, data[(4 * step + tower) % 10]))["loss"]
            scaler.scale(loss / 4).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(expected.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    fields = {"precision": "fp16", "clip_grad_norm": 1, "steps_per_epoch": 12}
    trainer = train(model=model, dataflow=data, trainer=sync(4, devices, kind), **fields)
    assert trainer.train_session.pool.worker.store.loss_scale == scaler.get_scale() < 2**16
    assert_close(model, expected, 1e-4)


class Convolutional(tf.ModelDesc):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.head, self.flatten = nn.Conv2d(2, 4, 3), nn.Linear(36, 3), flatten

    def forward(self, image, label):
        x = self.conv(image)
        last = x.is_contiguous(memory_format=torch.channels_last)
        return {"loss": F.cross_entropy(self.head(getattr(x, self.flatten)(len(x), -1)), label), "last": float(last)}

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


@pytest.mark.parametrize(
    ("flatten", "asked", "used", "devices"),
    [
        ("reshape", None, True, 1),
        ("reshape", False, False, 1),
        ("reshape", True, True, 1),
        ("view", None, False, 1),
        pytest.param("reshape", None, True, 2, marks=slow),
    ],
)
def test_channels_last_is_used_where_the_model_takes_it(flatten, asked, used, devices):
    model, data = seeded(Convolutional, flatten), awkward_data()[:2]
    expected = plain_loop(model, data, 2, 4, 7)[0]
    trainer = train(model=model, dataflow=data, trainer=sync(2, devices), channels_last=asked, max_epoch=4)
    assert trainer.monitors.get_latest("last") == used
    assert_close(model, expected)
    for parameter in model.parameters():  # an ordinary module again
        assert parameter.is_contiguous() and parameter.grad is None and parameter.untyped_storage().resizable()


def test_forced_channels_last_names_the_fix():
    with pytest.raises(tf.TowerError, match="channels_last=False"):
        train(model=Convolutional("view"), dataflow=awkward_data(), channels_last=True)


class Compiled(Line):
    def forward(self, x, y):
        return {**super().forward(x, y), "compiled": float(torch.compiler.is_compiling())}


@slow
def test_compile(monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    model, data = seeded(Compiled), list(line_flow(shuffle=False))
    expected = plain_loop(model, data, 2, 10, 7)[0]
    trainer = train(model=model, dataflow=data, trainer=sync(2, 2), compile="reduce-overhead", max_epoch=2)
    assert "compile='reduce-overhead' runs as 'default'" in capsys.readouterr().out
    assert trainer.monitors.get_latest("compiled") == 1
    assert_close(model, expected)


Size = collections.namedtuple("Size", "height width")


class Detector(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, images, targets, meta):
        assert all(image.dtype == torch.uint8 for image in images) and isinstance(meta["size"][0], Size)
        assert all((t["boxes"].dtype, t["labels"].dtype) == (torch.float32, torch.int64) for t in targets)
        assert meta["id"].dtype == torch.int16 and all(isinstance(name, str) for name in meta["name"])
        boxes = [target["boxes"] * self.scale for target in targets]
        return {"loss": torch.stack([b.square().sum() for b in boxes]).mean(), "boxes": boxes}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@on_one_and_two_devices
def test_nested_and_ragged_inputs_and_outputs(devices):
    counts = [2, 0, 3, 1, 4]
    datapoint = {
        "targets": [{"boxes": np.ones((n, 4)), "labels": np.zeros(n, np.int32)} for n in counts],
        "images": [np.zeros((n + 1, 7), np.uint8)[::-1] for n in counts],
        "meta": {"id": np.arange(5, dtype=np.int16), "name": list("abcde"), "size": [Size(1, 2)] * 5},
    }
    fetch = Fetch("boxes", "meta", "loss")
    trainer = train(fetch, model=Detector(), dataflow=[datapoint], split_batch=True, trainer=sync(3, devices))
    boxes, meta, loss = fetch.seen[0]
    assert [len(b) for b in boxes] == counts and meta["name"] == list("abcde") and list(meta["id"]) == [0, 1, 2, 3, 4]
    assert loss == pytest.approx(4 * sum(counts) / 5)
    assert trainer.model.scale.item() == pytest.approx(1 - 0.01 * 2 * loss)


@on_one_and_two_devices
def test_wrap_trains_an_unchanged_module_under_its_own_names(devices, logdir):
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    net.gain = 1.0
    model = tf.ModelDesc.wrap(
        net,
        lambda module, x, y: module.gain * F.mse_loss(module(x)[:, 0], y),
        lambda parameters: torch.optim.SGD(parameters, lr=0.05),
        batch_weight=lambda x, y: 1 + (y > 0).sum(),
    )
    data = list(line_flow(shuffle=False))
    expected = plain_loop(model, data, 2, 10, 7, before_step=lambda s, m, _: setattr(m, "gain", 1 + (s >= 5)))[0]
    callbacks = tf.ScheduledHyperParamSetter("gain", [(1, 2.0)]), tf.ModelSaver()
    train(*callbacks, model=model, dataflow=[{"y": y, "x": x} for x, y in data], trainer=sync(2, devices), max_epoch=2)
    assert_close(net, expected.module)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in net.named_parameters()]
    assert_same_bits(torch.load(logdir / "model-10.pt", weights_only=True)["model"], net)


class TwoPlayers(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        self.g, self.d = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x, y):
        score = self.d(self.g(x))[:, 0]
        return {"d_loss": F.mse_loss(score, y), "g_loss": F.mse_loss(score, -y)}

    def optimizer(self):
        return {"d": torch.optim.SGD(self.d.parameters(), 0.1, 0.9), "g": torch.optim.Adam(self.g.parameters(), 0.01)}


class Alternating(tf.SyncMultiGPUTrainer):
    def run_step(self):
        self.minimize(loss="d_loss", optimizer="d")
        self.minimize(loss="g_loss", optimizer="g")


@on_one_and_two_devices
def test_a_custom_trainer_takes_a_step_for_each_phase(devices, logdir):
    model, data = seeded(TwoPlayers), list(line_flow(shuffle=False))
    expected = copy.deepcopy(model)
    optimizers = expected.optimizer()
    for datapoint, name in zip(data, "dg" * 5, strict=True):
        expected.zero_grad()
        expected(*map(torch.tensor, datapoint))[f"{name}_loss"].backward()
        optimizers[name].step()
    trainer = sync(2, devices, Alternating)
    train(tf.ModelSaver(), model=model, dataflow=data, split_batch=True, steps_per_epoch=5, trainer=trainer)
    assert_close(model, expected)
    saved = torch.load(logdir / "model-5.pt", weights_only=True)["optimizer"]
    assert_close({n: o["state"] for n, o in saved.items()}, {n: o.state_dict()["state"] for n, o in optimizers.items()})
