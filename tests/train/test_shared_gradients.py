import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import towerflow as tf
from tests.support.kit import (
    Crash,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    crash_at,
    on,
    on_one_and_two_devices,
    seeded,
    stats_in,
    sync,
    train,
)
from tests.support.other_loops import sharing_loop
from tests.support.plain_loop import plain_loop
from tests.train.test_averaging import Plain, uneven
from towerflow import sharing as messages
from towerflow.checkpoint import encoding

DECAY = 0.5 ** (1 / 20)
DATA = uneven([4, 6, 0, 3, 2, 5, 4])


def sharing(towers=2, devices=1, **keywords):
    return sync(towers, devices, tf.SharedGradientsTrainer, **keywords)


def steering(least, most, decay=DECAY):
    return lambda threshold, sent: (
        threshold * decay if sent < least else threshold / decay if sent > most else threshold
    )


# The thresholds are no multiples of Adam's first step, where rounding would decide what is sent.
CASES = {
    "default": ({}, {"threshold": 1e-4, "adapt": steering(1e-4, 1e-2)}),
    "fixed, summed": (
        {"threshold_algorithm": tf.FixedThresholdAlgorithm(0.023), "average": False},
        {"threshold": 0.023, "average": False},
    ),
    "adaptive": (
        {"threshold_algorithm": tf.AdaptiveThresholdAlgorithm(0.0031, 0.1, 0.3, 0.7)},
        {"threshold": 0.0031, "adapt": steering(0.1, 0.3, 0.7)},
    ),
    "target": (
        {"threshold_algorithm": tf.TargetSparsityThresholdAlgorithm(0.043, 0.05, 0.8)},
        {"threshold": 0.043, "adapt": steering(0.05, 0.05, 0.8)},
    ),
    "clipped": (
        {
            "threshold_algorithm": tf.FixedThresholdAlgorithm(0.0031),
            "residual_post_processor": tf.ResidualClippingPostProcessor(1.5, 2),
        },
        {"threshold": 0.0031, "clip_residual": (1.5, 2)},
    ),
}


@on_one_and_two_devices
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_plain_loop(case, devices):
    ours, theirs = CASES[case]
    trainer = train(
        model=seeded(Noisy), dataflow=DATA, trainer=sharing(3, devices, **ours), steps_per_epoch=6, max_epoch=2
    )
    assert_close(trainer.model, sharing_loop(seeded(Noisy), DATA, 3, 12, **theirs))
    assert not torch.equal(trainer.model.linear.weight, seeded(Noisy).linear.weight)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.floats(0.05, 6), st.none() | st.integers(20, 60), st.integers(0, 9))
def test_what_was_sent_plus_the_residual_is_the_sum_of_the_updates(length, threshold, limit, seed):
    accumulator = tf.EncodedGradientsAccumulator(tf.AdaptiveThresholdAlgorithm(threshold, 0.02, 0.1, 0.5), None, limit)
    updates = torch.tensor(np.random.default_rng(seed).normal(size=(12, length)), dtype=torch.float32)
    sent = torch.zeros(length)
    for step, update in enumerate(updates):
        before, message = sent.clone(), accumulator.encode(update, step, 1)
        accumulator.decode(message, sent)
        count = int((sent != before).sum())
        assert message.dtype == torch.int32 and message[:2].tolist() == [count, length]
        assert len(message) == 4 + min(count, -(-length // 16)) and message.nbytes <= (limit or np.inf)
    torch.testing.assert_close(sent + accumulator.residual, updates.sum(0), atol=1e-4, rtol=1e-5)


def test_both_formats_word_by_word():
    one = np.float32(0.5).view(np.int32)
    indices, negative = torch.tensor([0, 2, 17]), torch.tensor([False, True, True])
    assert messages.encode(indices, negative, 48, 0.5).tolist() == [3, 48, one, 0, 1, -3, -18]
    assert messages.encode(indices, negative, 18, 0.5).tolist() == [3, 18, one, 1, 0b10_00_01, 0b10_00]


def test_a_bounded_message_takes_the_largest_entries():
    accumulator = tf.EncodedGradientsAccumulator(tf.FixedThresholdAlgorithm(1), max_message_bytes=24)
    update = torch.ones(100).index_put_((torch.tensor([7, 30]),), torch.tensor([-5.0, 4.0]))
    assert accumulator.encode(update, 0, 1)[4:].tolist() == [-8, 31]


@on_one_and_two_devices
def test_in_a_run_the_weights_and_the_residuals_account_for_every_update(devices, logdir):
    class Updates(tf.TowerHook):
        def pre_update(self, tower, inputs):
            self.before = tower.model.linear.bias.item()

        def post_update(self, tower, outputs):
            tower.record("update", tower.model.linear.bias - self.before)

    trainer = sharing(2, devices, threshold_algorithm=tf.FixedThresholdAlgorithm(0.03), average=False)
    trainer.add_hook(Updates())
    train(tf.ModelSaver(), model=seeded(Line), trainer=trainer, steps_per_epoch=12)
    saved = encoding.decode(torch.load(logdir / "model-12.pt")["trainer"])["sharing"]["towers"]
    unsent = sum(encoding.decode(tower["accumulators"])[0][2]["residual"][-1].item() for tower in saved)
    made = sum(value for tower in (0, 1) for _, value in trainer.monitors.get_history(f"update/tower{tower}"))
    moved = (trainer.model.linear.bias - seeded(Line).linear.bias).item()
    assert moved + unsent == pytest.approx(made, abs=1e-5) and abs(moved) > 0.02 and abs(unsent) > 1e-3


class Late(tf.GradientsAccumulator):
    """Sends each update whole, one step late if asked."""

    def __init__(self, late):
        self.late, self.held = late, None

    def encode(self, update, iteration, epoch):
        if self.late:
            update, self.held = self.held, update
        return torch.zeros(0) if update is None else update.double()[None]

    def decode(self, message, total):
        if message.numel():
            total += message[0]


@on_one_and_two_devices
def test_an_exchange_of_ones_own_that_loses_nothing_is_the_synchronous_step(devices):
    trainer = sharing(3, devices, accumulator=Late(False))
    model = train(model=seeded(Plain), dataflow=DATA, trainer=trainer, steps_per_epoch=8).model
    assert_close(model, plain_loop(seeded(Plain), DATA, 3, 8, 7)[0])


@on_one_and_two_devices
@pytest.mark.parametrize("keywords", [CASES["adaptive"][0], {"accumulator": Late(True)}], ids=["thresholds", "own"])
def test_resuming_gives_the_same_bits(keywords, devices):
    def run(folder, *more):
        tf.logger.set_logger_dir(folder)
        fields = {"kind": tf.AutoResumeTrainConfig, "steps_per_epoch": 5, "max_epoch": 2, "model": seeded(Noisy)}
        return train(tf.PeriodicTrigger(tf.ModelSaver(), 3), *more, trainer=sharing(3, devices, **keywords), **fields)

    expected = run("unbroken")
    with pytest.raises(Crash):
        run("broken", crash_at(8))
    assert_same_bits(run("broken").state_dict(), expected.state_dict())
    assert stats_in("broken") == stats_in("unbroken")


def test_an_update_that_is_not_finite_is_not_left_in_the_residual():
    poison = on(before_train=lambda self: self.trainer.model.linear.bias.register_hook(lambda g: g * torch.nan))
    with pytest.raises(tf.TowerError, match=r"tower 0.*not finite"):
        train(poison, trainer=sharing())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sharing(accumulator=Late(False), max_message_bytes=100), "does its own encoding"),
        (lambda: sharing(threshold_algorithm=1e-3), "must be made by a ThresholdAlgorithm"),
        (lambda: train(model=Line().bfloat16(), trainer=sharing()), "16-bit parameters"),
        (lambda: sharing(max_message_bytes=8), "at least 20"),
        (lambda: tf.TargetSparsityThresholdAlgorithm(sparsity_target=0.1), "1/16"),
        (lambda: tf.AdaptiveThresholdAlgorithm(decay_rate=1), "decay_rate"),
        (lambda: tf.ResidualClippingPostProcessor(0.5), "at least 1"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
