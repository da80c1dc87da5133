"""Weighted mixtures, packing and collate_fn, against plain Python."""

import collections
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import towerflow as tf
from tests.dataflow.test_properties import examples
from tests.support.kit import train
from towerflow.dataflow.base import restart
from towerflow.dataflow.lifecycle import release
from towerflow.dataflow.passes import forever
from towerflow.dataflow.stage import is_indexed
from towerflow.dataflow.stream import Stream
from towerflow.processes.serialization import Serialized

corpora = st.lists(st.lists(st.integers(0, 23), min_size=1, max_size=6).filter(any), min_size=1, max_size=3)


def documents(lengths, first=0):
    """Every token is another number."""
    counter = itertools.count(first)
    return [{"input_ids": list(itertools.islice(counter, length))} for length in lengths]


def mixture(corpus, streamed=False):
    flows = [tf.DataFromList(documents(lengths, 1000 * number)) for number, lengths in enumerate(corpus)]
    flows = [tf.FeedInput(flow) for flow in flows] if streamed else flows
    return tf.RandomMixData(flows, weights=range(1, len(flows) + 1))


def passes(flow, count, seed=5):
    flow.seed(seed)
    return [datapoint for _ in range(count) for datapoint in flow]


@examples(60)
@given(corpus=corpora, length=st.integers(1, 9), batch=st.integers(1, 4), streamed=st.booleans())
def test_no_token_is_lost_or_repeated_in_any_pass(corpus, length, batch, streamed):
    read = [document["input_ids"] for document in passes(mixture(corpus), 5)]
    tokens, starts = [*itertools.chain(*read)], set(itertools.accumulate(map(len, read)))
    batches = passes(tf.BatchData(tf.PackedData(mixture(corpus, streamed), length), batch), 5)
    assert len(batches) == len(tokens) // (length * batch)
    assert all(
        each[name].shape == (batch, length) and each[name].dtype == np.int64 for each in batches for name in each
    )
    assert [token for each in batches for token in each["input_ids"].flat] == tokens[: len(batches) * length * batch]
    expected = [0]
    for place in range(1, len(tokens)):
        expected.append(0 if place in starts or place % length == 0 else expected[-1] + 1)
    assert [place for each in batches for place in each["position_ids"].flat] == expected[
        : len(batches) * length * batch
    ]


@examples(60)
@given(corpus=corpora, length=st.integers(1, 4), remainder=st.booleans(), streamed=st.booleans())
def test_it_resumes_at_every_step_without_a_replay(corpus, length, remainder, streamed):
    corpus = [[*lengths, 9] for lengths in corpus]

    def make():
        return tf.BatchData(tf.PackedData(mixture(corpus, streamed), length), 2, remainder)

    expected, saved = passes(make(), 25)[:12], None
    assert len(expected) == 12
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Stream, "_replay")
        for batch in expected:
            restart(flow := make(), 5)
            stream = Stream(flow, saved)
            np.testing.assert_equal(stream.take(1), [batch])
            saved = pickle.loads(pickle.dumps(stream.state_dict()))


def test_resuming_late_reads_only_the_open_document():
    read = []

    def make():
        counted = tf.MapData(mixture([[50] * 40, [7] * 90]), lambda row: read.append(row) or row, one_to_one=True)
        restart(flow := tf.BatchData(tf.PackedData(counted, 16), 2), 5)
        return flow

    (stream := Stream(make())).take(700)
    saved, expected = stream.state_dict(), stream.take(1)
    read.clear()
    np.testing.assert_equal(Stream(make(), saved).take(1), expected)
    assert len(read) <= 7 and len(pickle.dumps(saved)) < 3000


def test_a_generator_of_documents_that_reuses_its_buffer_is_replayed():
    def produce():
        buffer = np.empty(5, np.int32)
        for start in range(0, 35, 5):
            buffer[:] = range(start, start + 5)
            yield {"ids": buffer}

    def make():
        restart(flow := tf.BatchData(tf.PackedData(tf.DataFromGenerator(produce), 4, key="ids"), 3), 5)
        return flow

    early = (stream := Stream(make())).take(4)
    batches = early + Stream(make(), stream.state_dict()).take(4)
    assert [token for batch in batches for token in batch["ids"].flat] == [place % 35 for place in range(96)]


@pytest.mark.parametrize("value", ["some text", [[1, 2], [3]], [[1, 2]], [0.5], None])
def test_what_is_not_a_list_of_token_ids(value):
    with pytest.raises(TypeError, match=r"token ids under 'input_ids'.*Tokenise"):
        list(tf.PackedData(tf.DataFromList([{"input_ids": value}]), 2))


@examples(40)
@given(
    weights=st.lists(st.integers(0, 50), min_size=1, max_size=5).filter(any),
    sizes=st.lists(st.integers(1, 900), min_size=5, max_size=5),
)
def test_each_flow_gets_its_share_and_goes_through_all_its_datapoints_in_turn(weights, sizes):
    sizes = sizes[: len(weights)]
    flows = [tf.DataFromList([(number, row) for row in range(size)]) for number, size in enumerate(sizes)]
    mixed = tf.RandomMixData(flows, [weight / 10 for weight in weights])
    assert is_indexed(mixed) and len(mixed) == sum(sizes)
    stream = passes(mixed, 3)
    for number, (weight, size) in enumerate(zip(weights, sizes, strict=True)):
        own = [row for source, row in stream if source == number]
        assert abs(len(own) - len(stream) * weight / sum(weights)) <= (len(weights) / 2 if weight else 0)
        assert all(len(set(lap := own[start : start + size])) == len(lap) for start in range(0, len(own), size))


def test_a_mixture_is_random_within_a_batch_and_seeks_anywhere():
    flows = [tf.RepeatedData(tf.DataFromList([[name]]), -1) for name in "ab"]
    (mixed := tf.RandomMixData(flows, np.float32([3, 1]))).seed(1)
    names = [mixed.read_at(0, 10**15 + index)[0] for index in range(4096)]
    pairs = collections.Counter(itertools.pairwise(names))
    assert names.count("b") == pytest.approx(1024, abs=30) and pairs["b", "b"] == pytest.approx(256, abs=50)


def test_one_streamed_flow_may_be_given_twice():
    flow = tf.MapData(tf.DataFromList([[row] for row in range(6)], shuffle=False), lambda row: row)
    rows = passes(tf.RandomMixData([flow, flow], [1, 1]), 2)
    assert collections.Counter(row for (row,) in rows) == dict.fromkeys(range(6), 4)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, "2"], 3, {0: 1, 1: 2}])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="a list of 2 numbers"):
        tf.RandomMixData([[[1]], [[2]]], weights)


@pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_collate_fn_gives_what_a_dataloader_does(processes):
    rows = [torch.arange(1 + row % 5) for row in range(11)]

    def pad(samples):
        return {"ids": torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)}

    flow = tf.BatchData(tf.DataFromDataset(rows, shuffle=False), 4, remainder=True, collate_fn=pad)
    flow = tf.MultiProcessRunner(flow, 2, processes)
    expected = list(torch.utils.data.DataLoader(rows, 4, collate_fn=pad))
    torch.testing.assert_close(list(flow), expected)
    assert is_indexed(flow)
    torch.testing.assert_close(flow.read_parts_at(0, 0, range(1, 2), 2), [{"ids": expected[0]["ids"][2:]}])
    release(flow)


def test_collate_fn_draws_alike_whether_or_not_the_flow_is_indexed():
    def noisy(texts):
        return [torch.rand(len(texts)), texts]

    source = tf.DataFromList(list("abcdef"))
    one, other = (passes(tf.BatchData(ds, 2, collate_fn=noisy), 2) for ds in (source, tf.FeedInput(source)))
    np.testing.assert_equal(*([(noise.tolist(), texts) for noise, texts in each] for each in (one, other)))
    assert len({noise[0].item() for noise, _ in one}) == 6
    with pytest.raises(ValueError, match="use_list would have no effect"):
        tf.BatchData(source, 2, use_list=True, collate_fn=noisy)


def test_a_collate_fn_with_its_own_generator_is_refused_and_a_global_one_stays_global():
    class Masking:
        def __call__(self, samples):
            return [vars(self).setdefault("generator", torch.Generator()).initial_seed()]

    with pytest.raises(ValueError, match="generator of its own"):
        list(tf.BatchData(tf.DataFromList([1, 2]), 2, collate_fn=Masking()))
    draws = [random.random, np.random.rand]
    flow = tf.BatchData(tf.DataFromList([1, 2]), 1, collate_fn=lambda samples: [draw() for draw in draws])
    assert passes(Serialized.pack(flow).open(), 2) == passes(flow, 2)


def test_resuming_with_more_documents_is_refused(logdir):
    def launch(count):
        model = tf.ModelDesc.wrap(
            torch.nn.Embedding(99, 1), lambda net, input_ids, **_: net(input_ids).sum(), torch.optim.SGD
        )
        flow = tf.BatchData(tf.PackedData(tf.DataFromList(documents([5] * count)), 4), 2)
        train(tf.ModelSaver(), model=model, dataflow=flow, steps_per_epoch=2, kind=tf.AutoResumeTrainConfig)

    launch(9)
    with pytest.raises(tf.CheckpointError, match=r"number of documents was \[9\] and is now \[10\]"):
        launch(10)


def test_a_row_may_take_many_passes_but_a_flow_without_tokens_ends():
    def packed(tokens):
        return tf.PackedData(tf.DataFromList([{"input_ids": tokens}], shuffle=False), 64)

    for batch in (
        Stream(tf.BatchData(packed([1, 2, 3]), 8)).take(1)[0],
        next(forever(tf.BatchData(packed([1, 2, 3]), 8))),
    ):
        assert batch["input_ids"].ravel().tolist() == ([1, 2, 3] * 200)[:512]
    for flow in (packed([]), tf.MapData(packed([1, 2, 3]), lambda row: None)):
        with pytest.raises(ValueError, match="a whole pass gave no datapoint"):
            next(forever(flow))
