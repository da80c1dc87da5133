"""torch's batch norm on a CPU misreads the stride of an axis of length 1. The formula gives the right values."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support.kit import assert_close, sync, train
from tests.support.plain_loop import plain_loop
from towerflow.device import batch_norm


def by_formula(x):
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


def by_kernel(x):
    return F.batch_norm(x, None, None, training=True)


def in_every_order(tensor):
    for order in itertools.permutations(range(tensor.ndim)):
        yield torch.empty_permuted(tensor.shape, order).copy_(tensor)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (2, 3, 1, 5), (2, 3, 4, 1), (1, 3, 1, 5), (1, 3, 5), (1, 3, 2, 1, 4)])
def test_the_gradient_is_right_in_every_memory_order(shape):
    values, upstream = torch.randn(shape, requires_grad=True), torch.randn(shape)
    (wanted,) = torch.autograd.grad(by_formula(values), values, upstream)
    gradients = list(in_every_order(upstream))
    with batch_norm.corrected_backward():
        for x in in_every_order(values.detach()):
            output = by_kernel(x.requires_grad_())
            got = [torch.autograd.grad(output, x, gradient, retain_graph=True)[0] for gradient in gradients]
            assert (torch.stack(got) - wanted).abs().max() < 1e-4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_other_gradients_keep_their_bits_to_the_second_order(dtype, affine, training):
    norm = nn.BatchNorm2d(3, affine=affine, dtype=torch.promote_types(dtype, torch.float32)).train(training)
    leaves = [torch.randn(2, 3, 4, 5, dtype=dtype, requires_grad=True), *norm.parameters()]

    def gradients():
        first = torch.autograd.grad(norm(leaves[0]).sin().sum(), leaves, create_graph=True)
        return [*first, *torch.autograd.grad(first[0].square().sum(), leaves)]

    wanted = gradients()
    with batch_norm.corrected_backward():
        torch.testing.assert_close(gradients(), wanted, rtol=0, atol=0)


def test_gradients_for_each_sample_work_under_vmap():
    samples = torch.randn(4, 2, 3, 4, 5)

    def gradients(norm):
        return torch.func.vmap(torch.func.grad(lambda x: norm(x).sin().sum()))(samples)

    with batch_norm.corrected_backward():
        torch.testing.assert_close(gradients(by_kernel), gradients(by_formula))


class Tokens(tf.ModelDesc):
    """A convolutional stem before a transformer, as XCiT and LeViT have."""

    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm, self.head = nn.Conv2d(3, 8, 3, bias=False), norm, nn.Linear(8, 2)

    def forward(self, x):
        tokens = self.norm(self.stem(x)).flatten(2).transpose(1, 2)
        return (self.head(F.layer_norm(tokens, [8])) - 1).square().mean()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(("devices", "channels_last"), [(1, None), (1, False), (1, True), (2, False)])
def test_tokens_of_one_row_train_as_the_formula_says(devices, channels_last):
    data = [[torch.randn(1, 3, 6, 6)] for _ in range(4)]
    model, expected = Tokens(by_kernel), plain_loop(Tokens(by_formula), data, 2, 2, 7)[0]
    train(model=model, dataflow=data, trainer=sync(2, devices), channels_last=channels_last)
    assert_close(model, expected)


def test_torch_gets_its_own_kernel_back_even_after_an_error(monkeypatch):
    calls = []
    monkeypatch.setattr(batch_norm, "_unambiguous", lambda tensor: calls.append(tensor) or tensor)
    with pytest.raises(KeyError) as kept, batch_norm.corrected_backward():
        by_kernel(torch.randn(2, 3, requires_grad=True)).sum().backward()
        raise KeyError
    by_kernel(torch.randn(2, 3, requires_grad=True)).sum().backward()
    assert kept.traceback and len(calls) == 2


def test_the_correction_outlasts_a_run_within_a_run():
    x, upstream = torch.randn(1, 3, 4, 5, requires_grad=True), torch.randn(1, 3, 4, 5)
    (wanted,) = torch.autograd.grad(by_formula(x), x, upstream)
    with batch_norm.corrected_backward():
        with batch_norm.corrected_backward():
            pass
        for gradient in in_every_order(upstream):
            torch.testing.assert_close(torch.autograd.grad(by_kernel(x), x, gradient)[0], wanted)
