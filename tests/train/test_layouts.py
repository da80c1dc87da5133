"""Weights whose memory is not in row order must mean the same on every device, under every trainer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support.kit import OWNERS_ON_GLOO, assert_close, seeded, sync, train
from tests.support.other_loops import averaging_loop, sequential_loop, sharing_loop
from tests.support.plain_loop import plain_loop
from tests.train.test_every_trainer import KINDS

pytestmark = pytest.mark.slow


class Strided(tf.ModelDesc):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.flatten = nn.Conv2d(3, 4, (2, 3)), flatten
        self.transposed = nn.Parameter(0.1 * torch.randn(3, 48).t())

    def forward(self, image, label):
        features = getattr(self.conv(image), self.flatten)(len(image), -1)
        return {"loss": F.cross_entropy(features @ self.transposed, label)}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def synchronous_loop(model, data):
    return plain_loop(model, data, 2, 6, 7)[0]


CASES = {
    "owners": (KINDS["owners"], synchronous_loop),
    "owners-on-gloo": (OWNERS_ON_GLOO, synchronous_loop),
    "all-reduce": (KINDS["all-reduce"], synchronous_loop),
    "asynchronous": (KINDS["asynchronous"], lambda model, data: sequential_loop(model, data, 2, 6, 1 / 2)),
    "averaging": (KINDS["averaging"], lambda model, data: averaging_loop(model, data, 2, 6, (3, 6))),
    "sharing": (
        lambda *towers, **keywords: tf.SharedGradientsTrainer(*towers, tf.FixedThresholdAlgorithm(0.01), **keywords),
        lambda model, data: sharing_loop(model, data, 2, 6, 0.01),
    ),
}


@pytest.mark.parametrize("flatten", ["reshape", "view"], ids=["channels_last", "turned off by the first step"])
@pytest.mark.parametrize(("kind", "loop"), CASES.values(), ids=CASES)
def test_two_devices_equal_the_plain_loop(kind, loop, flatten):
    model = seeded(Strided, flatten)
    data = [[torch.randn(4, 3, 5, 5), torch.randint(3, (4,))] for _ in range(6)]
    expected = loop(model, data)
    validation = tf.DataParallelInferenceRunner(tf.DataFromList(data, shuffle=False), [tf.ScalarStats("loss")])
    trainer = train(validation, model=model, dataflow=data, trainer=sync(2, 2, kind), max_epoch=2)
    assert trainer.channels_last == (flatten == "reshape")
    assert_close(model, expected)
    loss = torch.stack([expected(*point)["loss"] for point in data]).mean().item()
    assert trainer.monitors.get_latest("validation_loss") == pytest.approx(loss, rel=1e-4)
