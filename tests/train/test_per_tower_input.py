"""Data that each tower reads for itself, in shares of any size."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Crash,
    Fetch,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    crash_at,
    line_data,
    on_one_and_two_devices,
    seeded,
    stats_in,
    sync,
    train,
)
from tests.support.other_loops import averaging_loop
from tests.support.plain_loop import plain_loop

X, Y = line_data(200)
NO_ROWS = [X[:0], Y[:0]]


def shares_of(counts):
    starts = iter(range(0, len(X), 4))
    return [[[X[at : at + 4], Y[at : at + 4]] for at in itertools.islice(starts, count)] for count in counts]


def step_by_step(shares):
    """For the plain loops, in which a tower with no rows sits out."""
    return [batch for step in itertools.zip_longest(*shares, fillvalue=NO_ROWS) for batch in step]


def listed(shares):
    return tf.PerTowerInput(lambda tower, towers: shares[tower])


def generated(shares):
    return tf.PerTowerInput(lambda tower, towers: (batch for batch in shares[tower]))


@EVERY_TRANSPORT
def test_streams_of_unequal_and_unknown_length_train_as_the_plain_loop_does(kind, devices):
    shares = shares_of([3, 0, 5])
    expected = plain_loop(seeded(Noisy), step_by_step(shares), 3, 10, 7)[0]
    trainer = train(model=seeded(Noisy), trainer=sync(3, devices, kind), dataflow=generated(shares), max_epoch=2)
    assert trainer.global_step == 10
    assert_close(trainer.model, expected, 1e-4)


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any), st.sampled_from([listed, generated]))
def test_each_epoch_has_every_row_once(counts, form):
    shares = shares_of(counts)
    train(fetch := Fetch("y"), trainer=sync(len(counts)), dataflow=form(shares), max_epoch=2)
    seen = [np.concatenate([y for (y,) in fetch.seen[at : at + max(counts)]]) for at in (0, max(counts))]
    assert len(fetch.seen) == 2 * max(counts)
    assert sorted(seen[0]) == sorted(seen[1]) == sorted(Y[: 4 * sum(counts)])


def test_averaging_ends_each_epoch_when_the_longest_share_does():
    shares = shares_of([2, 5])
    expected = averaging_loop(seeded(Line), step_by_step(shares), 2, 10, averages_after={3, 5, 6, 9, 10})
    trainer = tf.ParameterAveragingTrainer(2, averaging_frequency=3, devices=1)
    assert_close(train(model=seeded(Line), trainer=trainer, dataflow=generated(shares), max_epoch=2).model, expected)


def test_the_asynchronous_trainer_takes_every_row_once():
    trainer = sync(2, kind=tf.AsyncMultiGPUTrainer)
    assert train(trainer=trainer, dataflow=listed(shares_of([2, 5])), max_epoch=2).get_stats()["samples"] == 2 * 28


def shuffled(tower, towers):
    rows = [slice(0, 20), slice(0, 0), slice(20, 32)][tower]
    return tf.BatchData(tf.DataFromArrays(X[rows], Y[rows]), 4) if tower != 1 else []


def drawn(tower, towers):
    for _ in range([5, 0, 3][tower]):
        at = random.randrange(190)
        yield X[at : at + 4], Y[at : at + 4]


@pytest.mark.parametrize("function", [shuffled, drawn])
@pytest.mark.parametrize(
    ("step", "devices"), [*((s, 1) for s in (2, 3, 4, 5, 6)), pytest.param(7, 2, marks=pytest.mark.slow)]
)
def test_a_resumed_run_has_the_bits_of_the_unbroken_one(function, step, devices):
    def run(folder, *callbacks, devices=1):
        tf.logger.set_logger_dir(folder)
        saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=1)
        fields = {"kind": tf.AutoResumeTrainConfig, "dataflow": tf.PerTowerInput(function), "max_epoch": 3}
        return train(saver, *callbacks, model=seeded(Noisy), trainer=sync(3, devices), **fields).model

    with pytest.raises(Crash):
        run("broken", crash_at(step))
    assert_same_bits(run("broken", devices=devices), run("whole"))
    assert stats_in("broken") == stats_in("whole")


@on_one_and_two_devices
@pytest.mark.parametrize("runner", [tf.InferenceRunner, tf.DataParallelInferenceRunner])
def test_validation_counts_every_row_of_every_share(runner, devices):
    shares = [[[X[:7], Y[:7]], [X[7:8], Y[7:8]]], [], [[X[8:11], Y[8:11]]]]
    trainer = train(runner(generated(shares), [tf.ScalarStats("loss")]), trainer=sync(3, devices))
    expected = trainer.model(torch.tensor(X[:11]), torch.tensor(Y[:11]))["loss"].item()
    assert trainer.monitors.get_latest("validation_loss") == pytest.approx(expected, rel=1e-5)


def test_with_steps_per_epoch_one_pass_follows_another():
    shares = shares_of([3, 1])
    trainer = train(model=seeded(Line), dataflow=listed(shares), steps_per_epoch=4, max_epoch=2)
    assert_close(trainer.model, plain_loop(seeded(Line), step_by_step(shares), 2, 8, 7)[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dataflow": listed([[], []])}, "No tower"),
        ({"dataflow": generated([[], []])}, "No tower"),
        ({"dataflow": tf.PerTowerInput(lambda tower, towers: None)}, "returned None"),
        ({"dataflow": listed(shares_of([1, 1])), "split_batch": True}, "split_batch"),
    ],
)
def test_wrong_input_is_explained(fields, message):
    with pytest.raises((ValueError, tf.TowerError), match=message):
        train(**fields)
