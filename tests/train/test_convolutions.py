"""Convolutions as matrix products give the plain result, and leave everything else to torch."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as checkpointed
from torch.utils.flop_counter import FlopCounterMode

import towerflow as tf
from tests.support.kit import Crash, assert_close, assert_same_bits, crash_at, on, sync, train
from tests.support.plain_loop import plain_loop
from towerflow.chief.shortcuts import Shortcuts
from towerflow.device import convolutions
from towerflow.device.convolutions import MatrixProducts

LAST = torch.channels_last


def is_torchs_own():
    return not torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")


@pytest.fixture(autouse=True)
def one_thread(request):
    """On a busy machine, these many small calls would spend their time waiting for a second thread."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)


@pytest.fixture
def any_width(monkeypatch):
    monkeypatch.setattr(convolutions, "_SMALLEST_MATRIX", 1)
    monkeypatch.setattr(convolutions, "plan_for", convolutions.plan_for.__wrapped__)


def test_outputs_and_gradients_are_those_of_conv2d_for_any_shape(any_width, monkeypatch):
    rng, kinds = random.Random(0), set()
    torch.manual_seed(0)
    for _ in range(200):
        monkeypatch.setattr(convolutions, "_CHANNELS_PER_PIXEL", rng.choice([0, 0, 100]))
        kernel, stride, padding, dilation = ([rng.randint(low, low + 2) for _ in "hw"] for low in (1, 1, 0, 1))
        size = [
            max(1, d * (k - 1) + 1 - 2 * p) + rng.randrange(4)
            for k, p, d in zip(kernel, padding, dilation, strict=True)
        ]
        ins, outs = (rng.choice([1, 3, 17, 24]) for _ in "io")
        layer = nn.Conv2d(ins, outs, kernel, stride, padding, dilation, bias=rng.random() < 0.5, dtype=torch.float64)
        plain = copy.deepcopy(layer)
        layer.to(memory_format=LAST).weight.requires_grad_(rng.random() < 0.8)
        x = torch.randn(rng.randint(1, 3), ins, *size, dtype=torch.float64)
        x = rng.choice([x, x.to(memory_format=LAST), x.mT.contiguous().mT, x[:, :1].expand_as(x)]).requires_grad_()
        wanted = plain(x)
        given = torch.randn_like(wanted)
        given = rng.choice([given, given.to(memory_format=LAST), given[:1, :1].expand_as(given)])
        pairs = [
            (p, q) for p, q in zip((x, *layer.parameters()), (x, *plain.parameters()), strict=True) if p.requires_grad
        ]
        with (products := MatrixProducts([layer.weight])).tried():
            got = layer(x)
            gradients = torch.autograd.grad(got, [p for p, _ in pairs], given)
        assert_close((got, *gradients), (wanted, *torch.autograd.grad(wanted, [q for _, q in pairs], given)), 1e-12)
        if products.were_used:
            assert got.is_contiguous(memory_format=LAST) and got._base is None
            kinds.add(convolutions.plan_for(size, layer.weight.shape, stride, padding, dilation).is_whole)
    assert kinds == {True, False} and is_torchs_own()


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


def with_penalty(layer, x):
    (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
    return slope


def with_backward_under_autocast(layer, x):
    output = layer(x).tanh().sum()
    with torch.autocast("cpu"):
        return torch.autograd.grad(output, x, create_graph=True)[0]


def under(context):
    def call(layer, x):
        with context():
            return layer(x) + x.mean()

    return call


def call(layer, x):
    return layer(x)


def with_tangent(layer, x):
    return torch.func.jvp(layer, (x,), (x.cos(),))[1]


def per_sample(layer, x):
    return torch.func.vmap(torch.func.grad(lambda row: layer(row).tanh().sum()))(x)


conv = functools.partial(nn.Conv2d, 16, 16, 3, padding=1)
# The layer, how it is called, and whether products must take part. None leaves that to torch's dispatcher.
USES = {
    "reflection": (lambda: conv(padding_mode="reflect"), call, True),
    "string padding": (lambda: nn.Conv2d(16, 16, (2, 3), padding="same"), call, True),
    "one number for both axes": (conv, lambda layer, x: F.conv2d(x, layer.weight, layer.bias, [1], [1]), None),
    "unbatched": (conv, lambda layer, x: layer(x[0]), True),
    "in place": (conv, lambda layer, x: layer(x).add_(1).permute(0, 2, 3, 1).view(-1).mul_(2), True),
    "gradient penalty": (conv, with_penalty, True),
    "backward under autocast": (conv, with_backward_under_autocast, True),
    "checkpointing": (conv, functools.partial(checkpointed, use_reentrant=False), True),
    "re-entrant checkpointing": (conv, functools.partial(checkpointed, use_reentrant=True), True),
    "inference mode": (conv, lambda layer, x: x.mean() + torch.inference_mode()(layer)(x), True),
    "vmap": (conv, per_sample, None),
    "forward mode": (conv, with_tangent, None),
    "a dispatch mode": (conv, under(lambda: FlopCounterMode(display=False)), None),
    "compiled": (conv, lambda layer, x: torch.compile(layer, backend="aot_eager")(x), None),
    "traced": (conv, lambda layer, x: torch.jit.trace(layer, x[:1], check_trace=False)(x), None),
    "no rows": (conv, lambda layer, x: layer(x[:0]), False),
    "autocast": (conv, under(lambda: torch.autocast("cpu")), False),
    "groups": (lambda: conv(groups=2), call, False),
    "transposed": (lambda: nn.ConvTranspose2d(16, 16, 3), call, False),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(conv()), call, False),
    "a subclass": (lambda: Standardised(16, 16, 3), call, False),
    "a copy of the model": (conv, lambda layer, x: copy.deepcopy(layer)(x), False),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit")
@pytest.mark.parametrize(("build", "use", "takes_products"), USES.values(), ids=USES)
def test_every_use_of_a_layer_gives_the_plain_result(build, use, takes_products, any_width):
    def results():
        layer.zero_grad()
        output = use(layer, x := images.clone().requires_grad_())
        output.square().sum().backward()
        return output, x.grad, *(p.grad for p in layer.parameters())

    torch.manual_seed(0)
    layer, images = build().to(memory_format=LAST), torch.randn(3, 16, 2, 2)
    with (products := MatrixProducts(list(layer.parameters()))).tried():
        got = results()
    assert_close(got, results())
    assert takes_products in (None, products.were_used)


def test_torch_still_reports_bad_arguments(any_width):
    layer, x = conv().to(memory_format=LAST), torch.randn(3, 16, 2, 2)
    with MatrixProducts([layer.weight]).tried():
        for inputs, bias, padding in ((x[:, 1:], None, 1), (x.double(), None, 1), (x, x[0, :1, 0, 0], 1), (x, None, 0)):
            with pytest.raises(RuntimeError, match=r"channels|type|bias|Kernel size"):
                F.conv2d(inputs, layer.weight, bias, padding=padding)


def test_a_lower_precision_for_matrix_products_does_not_reach_convolutions(any_width, request):
    layer, matmul = conv().to(memory_format=LAST), torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    with (products := MatrixProducts([layer.weight])).tried():
        layer(torch.randn(3, 16, 2, 2))
    assert not products.were_used


def wrapped(net):
    optimizer = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    return tf.ModelDesc.wrap(net, lambda net, x: (net(x) - 1).square().mean(), optimizer)


def wide(norm=nn.BatchNorm2d):
    """On maps of 4x4, its last two convolutions suit the products."""
    torch.manual_seed(0)
    late = nn.Conv2d(128, 256, 3, 2, 1, bias=False), norm(256), nn.Tanh(), nn.Conv2d(256, 128, 1)
    return wrapped(nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), nn.Tanh(), *late))


def images(*rows, size=4):
    generator = torch.Generator().manual_seed(0)
    return [[torch.randn(count, 3, size, size, generator=generator)] for count in rows]


def products_of(trainer):
    return trainer.train_session.chief.shortcuts.choices()["matrix_products"]


@pytest.mark.parametrize(
    ("fields", "size", "state"),
    [
        ({}, 4, "on."),
        ({"channels_last": True}, 4, "on."),
        ({"channels_last": False}, 4, "off: it needs channels_last."),
        ({}, 24, "off: no convolution of the first tower suits it."),
    ],
)
def test_a_run_agrees_with_the_plain_loop_and_logs_its_choice(fields, size, state, capsys):
    model, data, seen = wide(), images(3, 2, 1, 2, size=size), set()
    expected = plain_loop(model, data, 2, 2, 7)[0]
    train(on(trigger_step=lambda _: seen.add(is_torchs_own())), model=model, dataflow=data, **fields)
    assert_close(model, expected)
    assert f"Convolution by matrix products is {state}" in capsys.readouterr().out
    assert seen == {state != "on."} and is_torchs_own()


@pytest.mark.parametrize("asked", [None, True])
@pytest.mark.parametrize("part", ["output_of", "input_gradient", "weight_gradient"])
def test_the_audit_turns_off_products_that_are_wrong_and_keeps_the_format(part, asked, monkeypatch, capsys):
    right = getattr(convolutions, part)
    monkeypatch.setattr(convolutions, part, lambda *given: right(*given) * 1.01)
    model, data = wide(), images(2, 2)
    expected = plain_loop(model, data, 2, 1, 7)[0]
    assert train(model=model, dataflow=data, channels_last=asked).channels_last
    assert_close(model, expected)
    assert "Convolution by matrix products is off: the " in capsys.readouterr().out


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_other_peoples_models_agree_with_the_plain_loop(library):
    models = pytest.importorskip(library)
    torch.manual_seed(0)
    if library == "timm":
        net = models.create_model("resnet10t", num_classes=4, channels=(16, 32, 128, 256), act_layer="gelu")
    else:
        net = models.models.ResNet(models.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=4)
    model, data = wrapped(net), images(4, 4, size=48)
    expected = plain_loop(model, data, 2, 1, 7)[0]
    assert products_of(train(model=model, dataflow=data))
    assert_close(model, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_the_bits_are_equal_on_two_devices_and_after_a_resume(norm, logdir):
    def run(devices, *callbacks, **fields):
        validation = tf.InferenceRunner(images(2, 3), [tf.ScalarStats("loss")])
        (model := wide(norm)).module[-1].requires_grad_(False)
        fields |= {"model": model, "dataflow": images(3, 2, 1, 2), "trainer": sync(2, devices), "max_epoch": 2}
        return train(*callbacks, validation, **fields)

    straight = run(1)
    with pytest.raises(Crash):  # so that the resumed run validates before its first step
        run(2, tf.ModelSaver(), crash_at(2, "trigger_epoch"), kind=tf.AutoResumeTrainConfig)
    resumed = run(2, tf.ModelSaver(), crash_at(-1, "trigger_epoch"), kind=tf.AutoResumeTrainConfig)
    assert products_of(straight) and products_of(resumed)
    assert_same_bits(straight.model, resumed.model)
    assert straight.monitors.get_history("validation_loss") == resumed.monitors.get_history("validation_loss")


def test_the_bits_do_not_depend_on_the_order_in_which_a_callback_has_left_the_weights(logdir):
    def rebind(self):
        for weight in self.trainer.model.parameters():
            weight.data = (weight.data.reshape(-1) * 0.9).reshape(weight.shape)

    def run(*callbacks, **fields):
        return train(on(trigger_epoch=rebind), *callbacks, model=wide(), dataflow=images(3, 2), max_epoch=3, **fields)

    straight = run()
    with pytest.raises(Crash):
        run(tf.ModelSaver(), crash_at(2), kind=tf.AutoResumeTrainConfig)
    assert_same_bits(straight.model, run(tf.ModelSaver(), kind=tf.AutoResumeTrainConfig).model)


def test_a_checkpoint_that_records_no_choice_resumes_with_torchs_kernels(logdir, monkeypatch):
    fields = {"dataflow": images(2, 2), "max_epoch": 3}
    with monkeypatch.context() as patch:
        patch.setattr(MatrixProducts, "why_not", lambda self: "they did not exist")
        patch.setattr(Shortcuts, "choices", lambda self: {"channels_last": self.channels_last})
        straight = train(model=wide(), **fields)
        with pytest.raises(Crash):
            train(tf.ModelSaver(), crash_at(2), model=wide(), kind=tf.AutoResumeTrainConfig, **fields)
    resumed = train(tf.ModelSaver(), model=wide(), kind=tf.AutoResumeTrainConfig, **fields)
    assert resumed.channels_last and products_of(resumed) is False
    assert_same_bits(straight.model, resumed.model)
