import os
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import towerflow as tf
from tests.support.kit import Fetch, line_data, on, sync, train, wait_until
from towerflow.dataflow import datapoints
from towerflow.dataflow.stage import is_indexed


def numbers(size, **keywords):
    return tf.DataFromArrays(np.arange(size), **keywords)


def passes(flow, seed=3, count=3):
    flow.seed(seed)
    return [[np.asarray(datapoint[0]).tolist() for datapoint in flow] for _ in range(count)]


def test_each_pass_is_a_new_order_of_everything_fixed_by_the_seed():
    first, second, _ = seen = passes(numbers(30))
    assert sorted(first) == sorted(second) == list(range(30)) and first != second
    assert seen == passes(numbers(30)) != passes(numbers(30), seed=4)
    assert passes(numbers(4, shuffle=False)) == [[0, 1, 2, 3]] * 3


def test_reset_state_draws_a_seed():
    flow = tf.BatchData(numbers(30), 30)
    orders = [(flow.reset_state(), next(iter(flow))[0].tolist()) for _ in range(2)]
    assert orders[0] != orders[1]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(size=st.integers(1, 40), batch=st.integers(1, 12), parts=st.integers(2, 7), remainder=st.booleans())
def test_indexed_streamed_and_split_reading_agree(size, batch, parts, remainder):
    def build(one_to_one):
        noisy = tf.MapData(numbers(size), lambda dp: [dp[0] + random.random() + np.random.rand()], one_to_one)
        return tf.BatchData(noisy, batch, remainder)

    indexed, streamed = build(True), build(False)
    expected = passes(streamed)
    assert is_indexed(indexed) and not is_indexed(streamed) and passes(indexed) == expected
    for index, whole in enumerate(expected[2]):
        cut = [part[0].tolist() if part else [] for part in indexed.answer_request((2, index, range(parts), parts))]
        assert cut == [part.tolist() for part in np.array_split(whole, parts)]


@pytest.mark.slow
@pytest.mark.parametrize("one_to_one", [True, False])
@pytest.mark.parametrize("below_batch", [True, False])
def test_data_processes_change_only_the_speed(one_to_one, below_batch):
    def build(processes):
        def ahead(flow, here):
            return tf.MultiProcessRunner(flow, 6, processes) if here and processes is not None else flow

        noisy = tf.MapData(numbers(23), lambda dp: [dp[0] + np.random.rand(), os.getpid()], one_to_one)
        batched = ahead(tf.BatchData(ahead(noisy, below_batch), 4, remainder=True), not below_batch)
        return tf.MapData(batched, lambda dp: [dp[0] + random.random(), dp[1]], one_to_one)

    expected = passes(build(None))
    for processes in (0, 1, 8):
        flow = build(processes)
        assert passes(flow) == expected
        next(iter(flow))  # an abandoned pass
        pids = {int(pid) for _, column in flow for pid in column}
        assert (os.getpid() in pids) == (processes == 0) and len(pids) == (min(processes or 1, 6) if one_to_one else 1)


@pytest.mark.parametrize(
    "ahead",
    [tf.QueueInput, lambda flow: tf.MultiProcessRunner(flow, 4, 1)],
    ids=["QueueInput", "MultiProcessRunner"],
)
@pytest.mark.parametrize("indexed", [True, False])
def test_prefetch_overlaps_training(ahead, indexed, tmp_path):
    def leave_a_mark(datapoint):
        open(f"{tmp_path}/read-{datapoint[2]}", "w").close()
        return datapoint[:2]

    source = tf.DataFromList([[*line_data(4), number] for number in range(9)], shuffle=False)
    waits = on(trigger_step=lambda self: wait_until((tmp_path / f"read-{self.global_step + 2}").exists))
    flow = ahead(tf.MapData(source, leave_a_mark, one_to_one=indexed))
    assert train(waits, dataflow=flow, trainer=sync(1), steps_per_epoch=3).global_step == 3


@pytest.mark.slow
def test_each_device_computes_only_its_own_rows():
    rows = tf.MapData(tf.DataFromArrays(*line_data()), lambda dp: [dp[0], np.float32(os.getpid() == chief)], True)
    chief = os.getpid()
    train(fetch := Fetch("y"), dataflow=tf.BatchData(rows, 5), split_batch=True, trainer=sync(2, 2))
    assert {tuple(y) for (y,) in fetch.seen} == {(1, 1, 1, 0, 0)}


@pytest.mark.slow
def test_a_flow_that_cannot_be_pickled_is_read_by_the_chief(capsys):
    lock = threading.Lock()
    flow = tf.MapData(tf.BatchData(tf.DataFromArrays(*line_data()), 4), lambda dp: lock and dp, one_to_one=True)
    one, two = (train(dataflow=flow, trainer=sync(2, devices)).model for devices in (1, 2))
    assert torch.equal(one.linear.weight, two.linear.weight) and "the chief reads all of it" in capsys.readouterr().out


def test_plain_iteration_leaves_the_callers_generators_alone():
    (flow := tf.MapData(numbers(5), lambda dp: [np.random.rand() + torch.rand(())])).seed(1)
    np.random.seed(5), torch.manual_seed(5)
    expected = np.random.rand(), torch.rand(())
    np.random.seed(5), torch.manual_seed(5)
    assert len({float(value) for (value,) in flow}) == 5
    assert (np.random.rand(), torch.rand(())) == expected


def test_users_flows_with_old_names_own_attributes_and_no_init():
    class Old(tf.RNGDataFlow):
        def __init__(self):
            self.seed = "the user's own"

        def size(self):
            return 4

        def get_data(self):
            yield from ([self.rng.rand()] for _ in range(4))

    class Both(tf.DataFlow):
        def __init__(self):
            self.flows = [Old(), Old()]

        def __iter__(self):
            for (one,), (other,) in zip(*self.flows, strict=True):
                yield [one - other]

    assert len(Old()) == 4 and passes(Both()) == passes(Both()) and 0 not in passes(Both())[0]
    with pytest.raises(NotImplementedError):
        len(Both())


def test_a_subclass_that_overrides_iter_is_read_through_it():
    class Evens(tf.DataFromList):
        def __iter__(self):
            return (datapoint for datapoint in super().__iter__() if datapoint[0] % 2 == 0)

    assert passes(tf.BatchData(Evens([[n] for n in range(8)], shuffle=False), 2), count=1) == [[[0, 2], [4, 6]]]


def test_a_source_may_reuse_its_buffer():
    def generate():
        x, y = line_data(2)
        for number in range(4):
            y[:] = number
            yield [x, y]

    train(fetch := Fetch("y"), dataflow=tf.DataFromGenerator(generate), steps_per_epoch=2)
    assert [y.tolist() for (y,) in fetch.seen] == [[0, 0, 1, 1], [2, 2, 3, 3]]


def test_stacking():
    sample = {
        "i": 1,
        "f": 0.5,
        "big": 2**40,
        "a": np.zeros(2, np.uint8),
        "t": torch.ones(2),
        "s": "x",
        "d": {"b": True},
    }
    batch = datapoints.stack([sample, sample])
    assert [batch[key].dtype for key in ("i", "f", "big", "a")] == [np.int32, np.float32, np.int64, np.uint8]
    assert batch["t"].shape == (2, 2) and batch["s"] == ["x", "x"] and batch["d"]["b"].dtype == bool
    ragged = [[0, np.zeros(2)], [0, np.zeros(3)]]
    with pytest.raises(ValueError, match=r"Component 1 .* \(2,\), \(3,\).*use_list"):
        list(tf.BatchData(ragged, 2))
    assert [len(item) for item in next(iter(tf.BatchData(ragged, 2, use_list=True)))[1]] == [2, 3]


def test_a_one_to_one_map_may_not_drop():
    with pytest.raises(ValueError, match="one_to_one"):
        list(tf.MapData(numbers(3), lambda _: None, one_to_one=True))


def test_fake_data():
    flow = tf.FakeData([[50, 2], [50]], 3, random=False, dtype=["float32", "int32"], domain=[(-1, 0), (5, 8)])
    (x, y), _, (again, _) = flow
    assert x.shape == (50, 2) and -1 <= x.min() < x.max() <= 0 and set(y) == {5, 6, 7} and (x == again).all()
