"""channels_last, fused kernels and torch's private calls are used only where they give the plain step's result."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support.kit import (
    Crash,
    assert_close,
    assert_same_bits,
    crash_at,
    on,
    on_one_and_two_devices,
    run_script,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop

slow = pytest.mark.slow


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def net_with(*middle, optimizer=sgd, width=6):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, width, 3), *middle, nn.Conv2d(width, 2, 3))
    return tf.ModelDesc.wrap(net, lambda net, x: (net(x) - 1).square().mean(), optimizer)


def images(*rows):
    return [[torch.randn(count, 3, 12, 12, generator=torch.Generator().manual_seed(n))] for n, count in enumerate(rows)]


def train_beside_plain_loop(model, data, towers=2, devices=1, *callbacks, **fields):
    expected = plain_loop(model, data, towers, len(data) // towers, 7)[0]
    trainer = train(*callbacks, model=model, dataflow=data, trainer=sync(towers, devices), **fields)
    assert_close(model, expected)
    return trainer


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def double_through_reshape(x):
    x = x.clone()
    x.reshape(len(x), -1).mul_(2)  # a view in row order, and a copy in channels_last
    return x


def double_the_gradient(x):
    x.register_hook(double_through_reshape)
    return x


def adaptive_instance_norm(x):
    """Style transfer's form of it, which no rule knows."""
    folded = x.contiguous().view(1, -1, *x.shape[2:])
    return F.batch_norm(folded, None, None, training=True).view(x.shape)


NARROW = torch.linspace(-1, 1, 36).view(6, 6, 1, 1)
UNSAFE = {
    "instance norm": (lambda: [nn.InstanceNorm2d(6, affine=True)], "1 is an instance norm"),
    "functional instance norm": (lambda: [Apply(F.instance_norm)], "forward calls an instance norm"),
    "only the gradient": (lambda: [Apply(double_the_gradient)], "the gradient of 0.weight differs in it"),
    "narrow strided": (lambda: [nn.Conv2d(6, 6, 1, stride=2)], "1 is a strided 1x1"),
    "functional narrow strided": (lambda: [Apply(lambda x: F.conv2d(x, NARROW, stride=2))], "calls a strided 1x1"),
    "dropout": (lambda: [nn.Dropout(0.3)], "differs in it"),
    "dropout before a zero": (lambda: [nn.Dropout(0.3), zeroed(nn.Conv2d(6, 6, 1))], "differs in it"),
    "noise": (lambda: [Apply(lambda x: x + torch.randn_like(x))], "differs in it"),
    "write through reshape": (lambda: [Apply(double_through_reshape)], "differs in it"),
    "view": (lambda: [Apply(lambda x: x.view(len(x), -1).view(x.shape))], "a trial step fails in it"),
}


@pytest.mark.parametrize(("middle", "reason"), UNSAFE.values(), ids=UNSAFE)
def test_channels_last_is_off_where_it_would_change_the_result(middle, reason, capsys):
    trainer = train_beside_plain_loop(net_with(*middle()), images(3, 3, 1, 1, 2, 1))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "channels_last is" in line)
    assert trainer.channels_last is False and "channels_last is off" in line and reason in line


def test_a_view_that_only_validation_takes_turns_it_off():
    class Flatten(nn.Module):
        def forward(self, x):
            return x if self.training else x.view(len(x), -1).view(x.shape)

    validation = tf.InferenceRunner(images(2), [tf.ScalarStats("loss")])
    assert not train_beside_plain_loop(net_with(Flatten()), images(2, 2), 2, 1, validation).channels_last


SAFE = {
    "batch norm": lambda: [nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)],
    "instance norm by hand": lambda: [Apply(adaptive_instance_norm)],
    "channel dropout": lambda: [nn.Dropout2d(0.3)],
    "wide strided": lambda: [nn.Conv2d(16, 16, 1, stride=2)],
    "weight norm": lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 3))],
}


@pytest.mark.parametrize("middle", SAFE.values(), ids=SAFE)
def test_channels_last_stays_on_where_it_agrees(middle, capsys):
    assert train_beside_plain_loop(net_with(*middle(), width=16), images(3, 3, 1, 1)).channels_last
    assert "channels_last is on. Fused kernels are on for SGD." in capsys.readouterr().out


def test_rounding_that_a_deep_network_amplifies_is_no_doubt():
    import torchvision

    net = torchvision.models.resnet18(num_classes=10)
    model = tf.ModelDesc.wrap(net, lambda net, x, y: F.cross_entropy(net(x), y), sgd)
    data = [[torch.randn(8, 3, 64, 64), torch.arange(8)]]
    assert train(model=model, dataflow=data, trainer=sync(1)).channels_last


@pytest.mark.parametrize("kind", ["instance norm", "narrow strided"])
@on_one_and_two_devices
def test_asking_for_it_still_spares_the_layers_that_it_corrupts(kind, devices, capsys):
    model = net_with(*UNSAFE[kind][0](), nn.ReLU(inplace=True))
    assert train_beside_plain_loop(model, images(1, 1, 4, 1), 2, devices, channels_last=True).channels_last
    assert "channels_last is on, but for 1 layer" in capsys.readouterr().out
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("kind", ["functional instance norm", "functional narrow strided"])
def test_asking_for_it_gives_way_to_a_call_that_cannot_be_spared(kind):
    trainer = train_beside_plain_loop(net_with(*UNSAFE[kind][0]()), images(1, 1, 4, 1), channels_last=True)
    assert trainer.channels_last is False


@slow
@pytest.mark.fresh_workers
def test_a_narrow_strided_convolution_neither_races_nor_overruns_the_heap():
    """In a program of its own, as the fault kills the process. The last model permutes its images itself."""
    run_script("""
        import copy, torch, towerflow as tf
        from torch import nn
        for threads, channels, size in ((2, 6, 16), (1, 3, 64)):
            for asked, permutes in ((None, False), (True, False), (False, True)):
                net, x = nn.Sequential(nn.Conv2d(channels, 16, 1, stride=2)), torch.randn(16, channels, size, size)
                (plain := copy.deepcopy(net))(x).square().mean().backward()
                layout = torch.channels_last if permutes else torch.contiguous_format
                loss = lambda net, x: net(x.contiguous(memory_format=layout)).square().mean()
                model = tf.ModelDesc.wrap(net, loss, lambda parameters: torch.optim.SGD(parameters, 0.0))
                with tf.SimpleTrainer(threads=threads).start(tf.TrainConfig(model=model, channels_last=asked)) as run:
                    for _ in range(20):
                        run.step([x])
                        torch.testing.assert_close(run.gradients()["0.weight"], plain[0].weight.grad)
    """)


class ByRows(torch.optim.Optimizer):
    """Normalises each filter's gradient, as Muon's kind do, from its second step on."""

    def __init__(self, parameters, flatten):
        super().__init__(parameters, {"lr": 0.01})
        self.flatten, self.steps = flatten, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"] if self.steps > 1 else ():
            rows = self.flatten(parameter.grad)
            if self.flatten is by_writing:
                self.flatten(parameter).sub_(F.normalize(rows), alpha=0.01)
            else:
                parameter.sub_(F.normalize(rows).view(parameter.shape), alpha=0.01)


def by_writing(tensor):
    return tensor.reshape(len(tensor), -1)


@pytest.mark.parametrize(
    ("flatten", "is_on"),
    [(lambda t: t.view(len(t), -1), False), (by_writing, False), (lambda t: t.reshape(len(t), -1), True)],
    ids=["view", "write through reshape", "reshape"],
)
def test_the_update_is_audited_too(flatten, is_on):
    model = net_with(optimizer=lambda parameters: ByRows(parameters, flatten))
    trainer = train_beside_plain_loop(model, images(2, 2, 2, 2, 2, 2))
    assert trainer.channels_last is is_on and trainer.optimizer.steps == 3


SEEN = []


class Restless(tf.ModelDesc):
    """Changes every kind of state in forward."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.other = (nn.Conv2d(3, 4, 3, bias=False) for _ in range(3))
        for frozen in (self.teacher, self.other):
            frozen.requires_grad_(False)
        self.norm, self.queue, self.calls = nn.BatchNorm2d(4), torch.zeros(4), 0
        self.generator, self.features = torch.Generator().manual_seed(3), []
        features = self.features
        self.student.register_forward_hook(lambda module, inputs, output: features.append(output.mean().item()))

    def forward(self, x):
        breakpoint()
        with torch.no_grad():
            self.teacher.weight.lerp_(self.student.weight, 0.1)
            self.other.weight.data = 0.9 * self.other.weight.data
        self.calls += 1
        SEEN.append(self.calls)
        own = self.norm(self.student(x.mul_(2))) + torch.randn((), generator=self.generator)
        self.queue += own.detach().mean((0, 2, 3))
        return F.mse_loss(own, self.teacher(x) + self.other(x)) * (self.calls + len(self.features) + self.queue.mean())

    def optimizer(self):
        return torch.optim.RMSprop(self.student.parameters(), lr=0.01)


def test_the_audit_leaves_no_trace(monkeypatch):
    stops, models = [], []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    for asked in (False, None):
        torch.manual_seed(0)
        SEEN.clear()
        models.append(model := Restless())
        trainer = train(model=model, dataflow=images(2, 2, 2), trainer=sync(1), channels_last=asked)
        assert SEEN == [1, 2, 3] and len(model.features) == 3
    assert trainer.channels_last and len(stops) == 6
    assert_close(*models, 1e-3)
    assert_close(models[0].queue, models[1].queue)


def test_the_audit_copies_no_frozen_weight():
    model, addresses = net_with(frozen := nn.Linear(10, 10).requires_grad_(False)), []
    clone = torch.Tensor.clone
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "clone", lambda t, **more: addresses.append(t.data_ptr()) or clone(t, **more))
        assert train(model=model, dataflow=images(2, 2)).channels_last
    assert addresses and frozen.weight.data_ptr() not in addresses


@on_one_and_two_devices
def test_a_view_that_a_callback_has_taken_keeps_following_the_weights(devices):
    def take(self):
        self.flat = self.trainer.model.module[0].weight.detach().view(-1)

    def compare(self):
        assert_same_bits(self.flat, self.trainer.model.module[0].weight.detach().flatten())

    watcher = on(before_train=take, trigger=compare)
    assert not train_beside_plain_loop(net_with(), images(2, 2, 2, 2), 2, devices, watcher).channels_last


def prune_through_flatten(model):
    flat = next(model.parameters()).data.flatten()
    next(model.parameters()).data.mul_(0.9)
    flat[flat.abs() < 0.1] = 0


def shrink_as_a_vector(model):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.9, model.parameters())


def mask_through_view(model):
    mask = torch.ones_like(next(model.parameters()))
    mask.view(-1)[1::3] = 0
    next(model.parameters()).data.mul_(mask)


@pytest.mark.parametrize("change", [prune_through_flatten, shrink_as_a_vector, mask_through_view])
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=slow)])
def test_a_callback_may_treat_the_weights_as_if_they_were_in_row_order(change, devices):
    model, data = net_with(), images(2, 2)
    expected = plain_loop(model, data, 2, 3, 7, before_step=lambda step, own, _: step and change(own))[0]
    callback = on(before_epoch=lambda self: self.global_step and change(self.trainer.model))
    assert train(callback, model=model, dataflow=data, trainer=sync(2, devices), max_epoch=3).channels_last
    assert_close(model, expected)


class AfterWarmUp(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        return self.function(x) if self.steps.add_(1) > 1 else x


@pytest.mark.parametrize("norm", [F.instance_norm, lambda x: sum(F.instance_norm(part) for part in (x, x))])
def test_an_instance_norm_that_the_first_step_does_not_reach_turns_it_off(norm):
    assert train_beside_plain_loop(net_with(AfterWarmUp(norm)), images(1, 1, 1), 1).channels_last is False


def flat_and_back(x):
    return x.view(len(x), -1).view(x.shape)


class LateHelper(AfterWarmUp):
    def forward(self, x):
        return self.helper(x) if self.steps.add_(1) > 1 else x

    def helper(self, x):
        return torch.stack([flat_and_back(part) for part in (x, x)]).mean(0)


class LateOnTheSameLine(AfterWarmUp):
    def forward(self, x):
        return (x.view(-1) if self.steps.add_(1) > 1 else x.view(x.shape)).reshape(x.shape)


RESHAPERS = {"flat": flat_and_back}
LATE_VIEWS = {
    "a layer": lambda: AfterWarmUp(Apply(lambda x: x.view(-1).view_as(x))),
    "a function": lambda: AfterWarmUp(flat_and_back),
    "a table of functions": lambda: AfterWarmUp(lambda x: RESHAPERS["flat"](x)),
    "a partial": lambda: AfterWarmUp(functools.partial(flat_and_back)),
    "a method": lambda: LateHelper(None),
    "beside another": lambda: LateOnTheSameLine(None),
}


@pytest.mark.parametrize("layer", LATE_VIEWS.values(), ids=LATE_VIEWS)
def test_a_view_that_the_first_step_does_not_reach_turns_it_off(layer, capsys):
    assert train_beside_plain_loop(net_with(layer()), images(2, 2), 1).channels_last is False
    assert "a view() that the first step does not reach" in capsys.readouterr().out


def test_such_a_view_gets_the_fix_where_the_user_asked_for_channels_last():
    with pytest.raises(tf.TowerError, match="set channels_last=False"):
        train(model=net_with(AfterWarmUp(flat_and_back)), dataflow=images(2, 2), trainer=sync(1), channels_last=True)


def test_views_that_cannot_fail_leave_it_on():
    class Gate(AfterWarmUp):
        def forward(self, x):
            if self.steps.add_(1) > 1:
                x = x.contiguous().view(-1).reshape(x.shape)
            return x * x.mean((2, 3)).view(len(x), -1, 1, 1)

        def unused(self, x):
            return RESHAPERS["flat"](x.view(-1))

    assert train_beside_plain_loop(net_with(Gate(None)), images(2, 2), 1).channels_last


def test_a_callback_may_take_a_view_of_an_activation():
    def embed(self):
        layer, (x,) = self.trainer.model.module[0], images(2)[0]
        wanted = F.conv2d(x, torch.tensor(layer.weight.tolist()), layer.bias).flatten(1)
        gaps.append(float((layer(x).view(2, -1) - wanted).detach().abs().max()))

    gaps = []
    assert train(on(trigger=embed), model=net_with(), dataflow=images(2, 2)).channels_last
    assert gaps and max(gaps) < 1e-5


def test_another_result_in_eval_mode_turns_it_off():
    class Doubling(nn.Module):
        def forward(self, x):
            return x if self.training else double_through_reshape(x + 1)

    assert train(model=net_with(Doubling()), dataflow=images(2, 2)).channels_last is False


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_gets_no_fused_kernel(capsys):
    train_beside_plain_loop(net_with(optimizer=lambda each: torch.optim.Adam([*each] * 2, 0.01)), images(2, 2, 2), 1)
    assert "off for Adam: it lists a parameter twice" in capsys.readouterr().out


@slow
def test_the_choice_is_the_same_when_the_chiefs_tower_sits_out():
    data = tf.DataFromList(images(0, 2, 2, 2), shuffle=False)
    one, two = (train(model=net_with(), dataflow=data, trainer=sync(2, devices)) for devices in (1, 2))
    assert one.channels_last and two.channels_last
    assert_same_bits(one.model, two.model)


@slow
def test_a_frozen_weight_has_the_format_on_every_device():
    def run(devices):
        model = net_with(nn.BatchNorm2d(6), nn.Dropout(0.3))  # its mask is drawn in memory order
        model.module[0].requires_grad_(False)
        return train(model=model, dataflow=images(2, 2), trainer=sync(2, devices), channels_last=True).model

    assert_same_bits(run(1), run(2))


@pytest.mark.parametrize(("kind", "is_kept"), [("dropout", True), ("instance norm", False)])
def test_a_checkpoint_keeps_the_choice_unless_it_is_known_to_be_wrong(kind, is_kept, logdir):
    fields = {"dataflow": images(2, 2), "kind": tf.AutoResumeTrainConfig, "max_epoch": 3}
    with pytest.raises(Crash):
        train(tf.ModelSaver(), crash_at(2), model=net_with(*UNSAFE[kind][0]()), channels_last=True, **fields)
    assert train(tf.ModelSaver(), model=net_with(*UNSAFE[kind][0]()), **fields).channels_last is is_kept


class Projected(tf.ModelDesc):
    """Its weight is given new data in column order, as `torch.linalg.qr` returns it."""

    def __init__(self, kind):
        super().__init__()
        self.linear, self.kind = nn.Linear(3, 5), kind

    def forward(self, x):
        return (self.linear(x.mean((2, 3)) * 9) - 1).square().mean()

    def optimizer(self):
        return self.kind(self.parameters())


@pytest.mark.parametrize("kind", [sgd, lambda parameters: torch.optim.Adam(parameters, 0.05)], ids=["SGD", "Adam"])
def test_fused_kernels_follow_a_weight_that_changes_its_order(kind):
    def project(step, model, optimizer):
        if step == 2:
            model.linear.weight.data = torch.linalg.qr(model.linear.weight.data).Q
            assert not model.linear.weight.is_contiguous()

    model, data = Projected(kind), images(4, 4, 4, 4, 4)
    expected = plain_loop(model, data, 1, 5, 7, before_step=project)[0]
    projector = on(before_run=lambda self, _: project(self.global_step, self.trainer.model, None))
    train(projector, model=model, dataflow=data, trainer=sync(1))
    assert_close(model, expected)


def test_a_fused_kernel_that_is_wrong_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *args, **kwargs: None)
    train_beside_plain_loop(net_with(), images(2, 2, 2, 2))
    assert "Fused kernels are off for SGD: this torch's do not give" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [sgd, torch.optim.AdamW])
def test_public_calls_stand_in_for_private_ones(kind, monkeypatch):
    model, data = net_with(optimizer=kind), images(2, 2, 2, 2, 2, 2)
    expected = plain_loop(model, data, 2, 3, 7, clip=0.1)[0]
    for name in ("_fused_sgd_", "_fused_adamw_", "_foreach_norm", "_foreach_mul_", "_foreach_copy_", "_foreach_lerp_"):
        monkeypatch.delattr(torch, name)
    monkeypatch.delattr(torch._C, "_AutoDispatchBelowAutograd")
    monkeypatch.delattr(torch.autograd.graph, "_engine_run_backward")
    ema = tf.WeightEMA(0.0)
    train(ema, model=model, dataflow=data, clip_grad_norm=0.1)
    assert_close(model, expected)
    assert_close(ema.average, expected)
