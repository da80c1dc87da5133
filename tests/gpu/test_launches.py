"""How many operations a step issues, and how often it makes the host wait. The simulated GPU counts them."""

import collections

import pytest
import torch

import imagenet_resnet
import towerflow as tf
from tests.gpu.kit import on_gpus, only_simulated
from tests.support.kit import Line, on, train
from tests.support.simulated_gpu.stream import queue

pytestmark = [pytest.mark.gpu, only_simulated]


def in_third_step(launch):
    """The chief's launches and waits."""
    counts = []
    launch(on(trigger_step=lambda self: counts.append((queue.launches.copy(), queue.waits.copy()))))
    return [collections.Counter(later - earlier) for earlier, later in zip(*counts[1:3], strict=True)]


@pytest.mark.slow
def test_the_recipes_eight_towers_issue_at_most_eight_and_a_half_times_the_operations_of_one():
    def count(towers):
        config = imagenet_resnet.get_config(imagenet_resnet.parse_arguments(["--fake", "--batch=16", "--size=32"]))

        def launch(counter):
            short = config.replace(callbacks=[counter], steps_per_epoch=3)
            tf.launch_train_with_config(short, on_gpus(towers, 1, threads=1))

        launches, waits = in_third_step(launch)
        assert not waits
        return launches.total()

    one, eight = count(1), count(8)
    print(f"One tower issues {one} operations a step, and eight issue {eight}.")
    assert 7 * one < eight <= 8.5 * one


class Deep(Line):
    """Its convolutions train in channels_last."""

    def __init__(self, depth):
        super().__init__()
        layers = ([torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.BatchNorm2d(3)] for _ in range(depth))
        self.body = torch.nn.Sequential(*(layer for pair in layers for layer in pair))

    def forward(self, x, y):
        return super().forward(self.body(x[..., None, None].repeat(1, 1, 2, 2)).mean((2, 3)), y)


def count_for(depth, trainer):
    fields = {"model": Deep(depth), "trainer": trainer, "steps_per_epoch": 4, "channels_last": True}
    return in_third_step(lambda counter: train(counter, **fields))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (tf.SyncMultiGPUTrainerReplicated, {}),
        (tf.SyncMultiGPUTrainerReplicated, {"compression": "bf16"}),
        (tf.SyncMultiGPUTrainerParameterServer, {}),
        (tf.AsyncMultiGPUTrainer, {"max_staleness": 0}),
    ],
)
def test_the_copies_and_waits_of_two_cards_do_not_grow_with_the_number_of_tensors(kind, keywords):
    def overhead(depth):
        launches, waits = count_for(depth, on_gpus(6, 2, kind, **keywords))
        copies = (count for name, count in launches.items() if "copy" in name or "clone" in name or "foreach" in name)
        additions = launches["add_"] - launches["native_batch_norm"]  # but for BatchNorm's counters
        return sum(copies) + additions, waits

    (few, few_waits), (many, many_waits) = overhead(2), overhead(6)
    assert (many, many_waits) == (few, few_waits)
    assert kind is tf.AsyncMultiGPUTrainer or not many_waits
