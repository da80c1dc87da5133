import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import towerflow as tf
from tests.support.kit import (
    Crash,
    Fetch,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    crash_at,
    line_data,
    line_flow,
    on,
    on_one_and_two_devices,
    seeded,
    stats_in,
    sync,
    train,
)
from tests.support.other_loops import averaging_loop
from tests.support.plain_loop import plain_loop

DILOCO = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def averaging(towers=2, devices=1, **keywords):
    return sync(towers, devices, tf.ParameterAveragingTrainer, **keywords)


def uneven(sizes):
    x, y = line_data(sum(sizes))
    return [list(pair) for pair in zip(*(np.split(a, np.cumsum(sizes)[:-1]) for a in (x, y)), strict=True)]


class Plain(Line):
    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@on_one_and_two_devices
@pytest.mark.parametrize(("updaters", "outer"), [(True, None), (False, None), (False, DILOCO)])
def test_it_equals_the_plain_loop(updaters, outer, devices):
    """Tower 2 has no data for a whole round, the rate drops within one, and each epoch ends within another."""
    data = uneven([4, 6, 0] * 3 + [3, 2, 5] * 4)
    plan = {"clip": 2, "rate": lambda step: 0.01 if step < 5 else 0.002}
    expected = averaging_loop(seeded(Noisy), data, 3, 14, (3, 6, 7, 9, 12, 14), updaters, outer, **plan)
    trainer = averaging(3, devices, averaging_frequency=3, average_updaters=updaters, outer_optimizer=outer)
    setter = tf.ScheduledHyperParamSetter("learning_rate", [(5, 0.002)], step_based=True)
    validation = tf.PeriodicTrigger(tf.DataParallelInferenceRunner(line_flow(), tf.ScalarStats("loss")), 2)
    train(setter, validation, model=seeded(Noisy), dataflow=data, trainer=trainer, max_epoch=2, clip_grad_norm=2)
    assert_close(trainer.model, expected, 1e-4)
    assert trainer.state_dict()["optimizer"]["param_groups"][0]["lr"] == 0.002


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(0, 5), min_size=3, max_size=6), st.booleans())
def test_any_towers_period_and_batch_sizes(towers, period, sizes, split):
    data, steps = uneven([3, *sizes]), 7
    expected = averaging_loop(seeded(Line), data, towers, steps, {*range(0, steps, period), steps}, split=split)
    trainer = averaging(towers, averaging_frequency=period)
    train(model=seeded(Line), dataflow=data, trainer=trainer, steps_per_epoch=steps, split_batch=split)
    assert_close(trainer.model, expected)


@on_one_and_two_devices
def test_averaging_every_step_with_plain_sgd_is_the_synchronous_step(devices):
    fields = {"dataflow": uneven([7, 1, 0, 4, 2]), "steps_per_epoch": 9}
    model = train(model=seeded(Plain), trainer=averaging(4, devices, averaging_frequency=1), **fields).model
    assert_close(model, plain_loop(seeded(Plain), fields["dataflow"], 4, 9, 7)[0])
    assert_close(model, train(model=seeded(Plain), trainer=sync(4), **fields).model)


@pytest.mark.parametrize("politely", [True, False])
def test_stopping_within_a_round_loses_no_work(politely):
    def stop(self):
        if self.global_step == 4:
            if not politely:
                raise tf.StopTraining
            self.trainer.stop()

    data, seen = uneven([4] * 10), []
    last = on(after_train=lambda self: seen.append(self.trainer.model.linear.bias.item()))
    model = train(
        on(trigger_step=stop), last, model=seeded(Line), dataflow=data, trainer=averaging(averaging_frequency=3)
    ).model
    assert_close(model, averaging_loop(seeded(Line), data, 2, 4, (3, 4)))
    assert seen == [model.linear.bias.item()]


@on_one_and_two_devices
@pytest.mark.parametrize(("updaters", "outer"), [(True, None), (False, DILOCO)])
def test_resuming_between_averagings_gives_the_same_bits(updaters, outer, devices):
    def run(folder, *more):
        tf.logger.set_logger_dir(folder)
        keywords = {"averaging_frequency": 4, "average_updaters": updaters, "outer_optimizer": outer}
        trainer = averaging(3, devices, report_score=True, **keywords)
        fields = {"kind": tf.AutoResumeTrainConfig, "steps_per_epoch": 7, "max_epoch": 2}
        return train(tf.PeriodicTrigger(tf.ModelSaver(), 2), *more, model=seeded(Noisy), trainer=trainer, **fields)

    expected = run("unbroken")
    for step in (3, 9):
        with pytest.raises(Crash):
            run("broken", crash_at(step))
    run("broken", on(trigger_step=lambda self: self.global_step == 11 and self.trainer.stop()))
    assert_same_bits(run("broken").state_dict(), expected.state_dict())
    assert stats_in("broken")[-1] == stats_in("unbroken")[-1]


@pytest.mark.slow
def test_a_round_that_began_on_two_devices_ends_on_one(logdir):
    fields = {"kind": tf.AutoResumeTrainConfig, "dataflow": uneven([4] * 10)}
    with pytest.raises(Crash):
        train(
            tf.PeriodicTrigger(tf.ModelSaver(), 1), crash_at(3), model=seeded(Line), trainer=averaging(2, 2), **fields
        )
    model = train(tf.ModelSaver(), model=Line(), trainer=averaging(2, 1), **fields).model
    assert_close(model, averaging_loop(seeded(Line), fields["dataflow"], 2, 5, [5]))


def test_the_averaged_loss_is_reported():
    trainer = train(fetch := Fetch("loss"), trainer=averaging(averaging_frequency=3, report_score=True))
    losses = np.array(fetch.seen)[:, 0]
    np.testing.assert_allclose(
        trainer.monitors.get_history("averaged_loss"), [(3, losses[:3].mean()), (5, losses[3:].mean())]
    )


def test_a_tensor_that_a_callback_changes_in_mid_round_replaces_the_towers_and_the_others_go_on():
    class Spy(tf.TowerHook):
        def pre_update(self, tower, inputs):
            seen[tower.global_step, tower] = [p.clone() for p in tower.model.parameters()]

    def edit(self):
        if self.global_step == 2:
            self.trainer.model.linear.bias.data.fill_(9)
            self.trainer.broadcast()

    seen, trainer = {}, averaging()
    trainer.add_hook(Spy())
    train(on(trigger_step=edit), trainer=trainer)
    (first_weight, first_bias), (second_weight, second_bias) = seen[2, 0], seen[2, 1]
    assert first_bias == second_bias == 9 and not torch.equal(first_weight, second_weight)
    assert seen[3, 0][1] != 9


def test_frozen_weights_and_constant_buffers_keep_their_bits():
    model = Line()
    model.linear.bias.requires_grad_(False)
    model.register_buffer("constant", torch.tensor([0.1, -torch.inf]))
    before = model.linear.bias.item(), model.constant.tolist()
    train(model=model, dataflow=uneven([3, 7, 1]), trainer=averaging(3, averaging_frequency=1), steps_per_epoch=9)
    assert (model.linear.bias.item(), model.constant.tolist()) == before


def test_a_buffer_that_one_tower_changes_is_averaged_with_the_others_and_an_infinite_weight_stays():
    class Branching(Line):
        def __init__(self):
            super().__init__()
            self.masked = torch.nn.Parameter(torch.tensor([-torch.inf, 1]))
            self.register_buffer("large", torch.tensor(0.0))

        def forward(self, x, y):
            self.large += len(x) > 1
            return super().forward(x, y)

    model = train(model=Branching(), dataflow=uneven([1, 3]), trainer=averaging()).model
    assert model.large == 0.75 and model.masked.tolist() == [-torch.inf, 1]


def test_a_parameter_that_is_thawed_and_then_changed_in_mid_round_resumes_with_the_same_bits():
    def edit(self):
        bias = self.trainer.model.linear.bias.requires_grad_(self.global_step >= 1)
        if self.global_step == 3:
            bias.data.mul_(0.5)
            self.trainer.broadcast()

    def run(folder, *more):
        tf.logger.set_logger_dir(folder)
        callbacks = on(before_train=edit, trigger_step=edit), tf.PeriodicTrigger(tf.ModelSaver(), 2), *more
        return train(*callbacks, model=seeded(Line), trainer=averaging(), kind=tf.AutoResumeTrainConfig).model

    with pytest.raises(Crash):
        run("broken", crash_at(3))
    assert_same_bits(run("broken"), run("unbroken"))
