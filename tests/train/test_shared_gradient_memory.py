"""Autograd may leave two parameters' gradients in one memory. Each must still count once."""

import pytest
import torch

import towerflow as tf
from tests.support.kit import EVERY_TRANSPORT, sync, train


class Summed(tf.ModelDesc):
    """Every gradient is 2. `whole` has the memory of `head` and `tail` together."""

    def __init__(self):
        super().__init__()
        self.head, self.tail, self.whole, self.twin = (torch.nn.Parameter(torch.zeros(n)) for n in (1, 3, 4, 4))

    def forward(self, x):
        return (x * (torch.cat([self.head, self.tail]).view(1, 4) + self.whole.view(1, 4) + self.twin.view(1, 4))).sum()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def first_step(trainer, value=2.0, **fields):
    model = train(model=Summed(), trainer=trainer, dataflow=[[torch.full((1, 4), value)]], **fields).model
    return torch.cat(list(model.parameters())).tolist()


@EVERY_TRANSPORT
def test_in_the_sum_over_towers(kind, devices):
    assert first_step(sync(4, devices, kind)) == [-2] * 12


def test_in_clipping_and_unscaling():
    assert first_step(sync(1), clip_grad_norm=12**0.5) == pytest.approx([-1] * 12, 1e-5)
    assert first_step(sync(1), 0.25, precision="fp16") == [-0.25] * 12
