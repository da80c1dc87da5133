"""The manual's strategy, held to a plain loop."""

import copy

import pytest
import torch
from torch import nn

import towerflow as tf
from tests.support.kit import ROOT, Crash, assert_close, assert_same_bits, crash_at, on_one_and_two_devices, sync, train
from tests.support.plain_loop import plain_loop
from tests.test_docs import examples

(SOURCE,) = (text for text in examples(ROOT / "docs/trainers.md") if "class Median(" in text)
exec(SOURCE, manual := {"__name__": "the_manual"})
TOWERS, STEPS = 3, 4


class Net(tf.ModelDesc):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Conv2d(16, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3)]
        self.layers = nn.Sequential(*layers)

    def forward(self, image, label):
        return nn.functional.cross_entropy(self.layers(image), label)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def batches():
    random = torch.Generator().manual_seed(1)
    count = TOWERS * STEPS
    images, labels = torch.randn(count, 6, 16, 5, 5, generator=random), torch.randint(3, (count, 6), generator=random)
    return [[image, label] for image, label in zip(images, labels, strict=True)]


def median_loop(model, data):
    optimizer = model.optimizer()
    for start in range(0, len(data), TOWERS):
        ranks = [copy.deepcopy(model) for _ in range(TOWERS)]
        for rank, batch in zip(ranks, data[start : start + TOWERS], strict=True):
            rank.zero_grad()
            rank(*batch).backward()
        for buffer, first in zip(model.buffers(), ranks[0].buffers(), strict=True):
            buffer.copy_(first)
        for parameter, *own in zip(model.parameters(), *(rank.parameters() for rank in ranks), strict=True):
            parameter.grad = torch.stack([each.grad for each in own]).median(dim=0).values
        optimizer.step()
    return model


def run(*callbacks, devices=1, kind=tf.TrainConfig, trainer=manual["MedianTrainer"]):
    fields = {"dataflow": batches(), "model": Net(), "channels_last": True, "kind": kind}
    return train(*callbacks, trainer=sync(TOWERS, devices, trainer), **fields)


@on_one_and_two_devices
def test_it_trains_as_a_plain_loop_and_resumes_on_any_devices(devices, logdir):
    straight = run().model
    assert_close(straight, median_loop(Net(), batches()))
    with pytest.raises(Crash):
        run(tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=2), crash_at(3), kind=tf.AutoResumeTrainConfig)
    assert_same_bits(run(tf.ModelSaver(), devices=devices, kind=tf.AutoResumeTrainConfig).model, straight)


def with_strategy(kind):
    return type("Own", (tf.TowerTrainer,), {"make_strategy": lambda self: kind()})


def test_its_state_is_saved_under_its_name_and_resumed(logdir):
    ends = []

    class Counting(manual["Median"]):
        steps = 0

        def after_step(self, global_step, ends_epoch):
            self.steps += 1

        def finish(self):
            ends.append(self.steps)

        def state_dict(self):
            return {"steps": self.steps}

    def stopped_and_resumed(*more):
        saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=2)
        run(saver, *more, trainer=with_strategy(Counting), kind=tf.AutoResumeTrainConfig)

    with pytest.raises(Crash):
        stopped_and_resumed(crash_at(3))
    assert torch.load(logdir / "model-2.pt")["trainer"] == {"Counting": {"steps": 2}}
    with pytest.raises(TypeError, match="no load_state_dict"):
        stopped_and_resumed()
    Counting.load_state_dict = lambda self, state: vars(self).update(state)
    stopped_and_resumed()
    assert ends == [STEPS]


@pytest.mark.slow
def test_one_that_does_not_combine_its_towers_fails():
    class Alone(tf.Strategy):
        def step(self, request, batches):
            step = tf.DeviceStep(self.worker, request, batches)
            for tower in step.take_turns():
                step.run_tower(tower)
            self.worker.store.update(request.optimizer)
            return step.finish()

    with pytest.raises(tf.TowerError, match="drifted apart"):
        run(devices=2, trainer=with_strategy(Alone))


def test_a_share_of_zero_leaves_a_tower_out():
    class FirstOnly(tf.Strategy):
        def step(self, request, batches):
            step = tf.DeviceStep(self.worker, request, batches)
            for tower in step.take_turns():
                step.run_tower(tower, share=float(tower == 0))
            self.worker.store.update(request.optimizer)
            return step.finish()

    expected = plain_loop(Net(), batches()[::TOWERS], 1, STEPS, 7)[0]
    assert_close(run(trainer=with_strategy(FirstOnly)).model, expected)


def test_a_method_that_workers_would_not_find_by_its_name_is_refused():
    class Overriding(manual["Median"]):
        def finish(self):
            self.chief.pool.run(super().finish)

    with pytest.raises(TypeError, match="by name"):
        run(trainer=with_strategy(Overriding))
