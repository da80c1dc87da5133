"""What each stage yields, against plain lists, over an indexed input and over a streamed one."""

import collections
import itertools

import numpy as np
import pytest

import towerflow as tf
from tests.support.kit import line_flow, train
from tests.support.pipelines import values_of
from towerflow.dataflow.stage import is_indexed


@pytest.fixture(params=["indexed", "streamed"])
def numbers(request):
    def make(*span):
        flow = tf.DataFromList([[number] for number in range(*span)], shuffle=False)
        return flow if request.param == "indexed" else tf.MapData(flow, list)

    return make


def passes(flow, count=2, most=None):
    flow.seed(0)
    return [values_of(itertools.islice(flow, most)) for _ in range(count)]


def test_changing_the_length_of_a_pass(numbers):
    assert passes(tf.FixedSizeData(numbers(3), 4), 3) == [[0, 1, 2, 0], [1, 2, 0, 1], [2, 0, 1, 2]]
    assert passes(tf.FixedSizeData(numbers(3), 4, keep_state=False)) == [[0, 1, 2, 0]] * 2
    assert passes(twice := tf.RepeatedData(numbers(2), 2)) == [[0, 1, 0, 1]] * 2 and len(twice) == 4
    assert passes(tf.BatchData(tf.RepeatedData(numbers(3), -1), 2), 1, 3) == [[[0, 1], [2, 0], [1, 2]]]
    for endless in (tf.RepeatedData(numbers(0), -1), tf.FixedSizeData(numbers(0), 3)):
        with pytest.raises(ValueError, match="a whole pass gave no datapoint"):
            list(endless)


def test_each_repeat_is_shuffled_anew():
    first, second = passes(tf.RepeatedData(tf.DataFromArrays(np.arange(20)), 2))
    assert len({tuple(part) for part in (first[:20], first[20:], second[:20], second[20:])}) == 4


def test_an_endless_flow_trains_as_indexed_but_is_no_validation():
    endless = tf.RepeatedData(line_flow(), -1)
    assert is_indexed(endless)
    assert train(dataflow=endless, steps_per_epoch=12).global_step == 12
    with pytest.raises(ValueError, match="validation dataflow is endless"):
        train(tf.InferenceRunner(tf.MapData(endless, list), tf.ScalarStats("loss")))


def test_combining(numbers):
    assert passes(tf.ConcatData([numbers(2), numbers(0), numbers(5, 8)])) == [[0, 1, 5, 6, 7]] * 2
    joined = tf.JoinData([numbers(2), tf.RepeatedData(numbers(7, 8), 3), tf.RepeatedData(tf.DataFromList([[9]]), -1)])
    assert list(joined) == [[0, 7, 9], [1, 7, 9]] and len(joined) == 2
    assert list(tf.SelectComponent(joined, [2, 0])) == [[9, 0], [9, 1]]
    first, second = passes(tf.RandomMixData([numbers(10), numbers(100, 130)]))
    assert [n for n in first if n < 100] == list(range(10)) and [n for n in first if n > 99] == list(range(100, 130))
    assert sorted(first) == sorted(second) != first != second


def test_thousands_of_shards_each_get_a_seed_of_their_own():
    flow = tf.ConcatData([tf.DataFromArrays(np.arange(6)) for _ in range(1100)])
    (values,) = passes(flow, 1)
    assert [values] == passes(flow, 1) and len({*map(tuple, np.reshape(values, (-1, 6)))}) > 400


def test_combining_dicts_and_mistakes():
    x, y = tf.DataFromList([{"x": 1}]), tf.DataFromList([{"y": 2}])
    assert list(tf.JoinData([x, y])) == [{"x": 1, "y": 2}] and list(tf.SelectComponent(y, ["y"])) == [[2]]
    for make, message in [
        (lambda: tf.JoinData([x, x]), "the component 'x'"),
        (lambda: tf.JoinData([x, [[1]]]), "a list to a dict"),
        (lambda: tf.ConcatData(x), "a list of one or more"),
        (lambda: tf.RandomMixData([x, iter([])]), "FixedSizeData"),
        (lambda: tf.SelectComponent(x, [0]), r"no component 0. Use one of \['x'\]"),
    ]:
        with pytest.raises((TypeError, ValueError, LookupError), match=message):
            list(make())


@pytest.mark.parametrize(("reuse", "interval"), [(1, None), (3, None), (1, 1), (1, 50)])
def test_local_shuffling_loses_nothing_and_looks_no_further_than_its_buffer(numbers, reuse, interval):
    flow = tf.LocallyShuffleData(numbers(1000), 12, reuse, interval)
    first, second = passes(flow, most=300)
    values, counts = first + second, collections.Counter(first + second)
    assert values != sorted(values) and all(value * reuse < place + 12 for place, value in enumerate(values))
    assert max(counts.values()) == reuse and all(counts[value] == reuse for value in range(400 // reuse))
    assert len(flow) == 1000 * reuse and len(passes(tf.LocallyShuffleData(numbers(5), 12), 1, 99)[0]) == 99


def test_a_cache_reads_its_input_once_and_guards_what_it_keeps(numbers):
    calls = []
    source = tf.MapData(numbers(20), lambda dp: calls.append(dp) or [np.array(dp[0])])
    flow = tf.MapData(tf.CacheData(source, shuffle=True), lambda dp: [dp[0].__iadd__(1)])
    first, second, third = passes(flow, 3)
    assert first == sorted(second) == sorted(third) == list(range(1, 21)) != second != third
    assert passes(flow, 3) == [first, second, third] and len(calls) == 20
    next(iter(abandoned := tf.CacheData(numbers(4))))
    assert values_of(abandoned) == [0, 1, 2, 3]


def test_printing_describes_the_first_datapoints_and_changes_none(numbers, capsys):
    def nested():
        return tf.MapData(numbers(4), lambda dp: [dp[0], np.full((2, 3), dp[0] + 0.5), {"ids": [7] * 9}], True)

    assert passes(tf.BatchData(tf.PrintData(nested(), 2, "mine", max_list=2), 2)) == [[[0, 1], [2, 3]]] * 2
    output = capsys.readouterr().out
    assert output.count("of mine") == 2 and "ndarray of float64, shape (2, 3), from 1.5 to 1.5" in output
    assert output.count("int 7") == 4 and "ids: list of 9" in output


def test_the_speed_test_reads_what_it_is_told_to(numbers, capsys):
    calls = []
    rate = tf.TestDataSpeed(tf.MapData(numbers(50), lambda dp: calls.append(dp) or dp), 20, warmup=5).start()
    assert len(calls) == 25 and rate > 0 and "Read 20 datapoints" in capsys.readouterr().out


@pytest.mark.parametrize(
    "stage", [tf.MapData, lambda ds, f: tf.MultiProcessMapData(ds, 0, f), lambda ds, f: tf.MultiThreadMapData(ds, 2, f)]
)
def test_a_functions_stop_iteration_is_an_error_and_not_the_end(numbers, stage):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(tf.MapData(stage(numbers(3), lambda dp: next(iter(()))), list, one_to_one=True))


def test_a_batch_keeps_what_a_reused_buffer_held():
    def generate():
        for buffer[0] in range(4):
            yield [buffer]

    buffer = np.zeros(1)
    assert values_of(tf.BatchData(tf.DataFromGenerator(generate), 2)) == [[[0], [1]], [[2], [3]]]


def test_a_dataset_with_its_own_generator_is_warned_of(capsys):
    tf.DataFromDataset(own := collections.UserList([1]))
    assert not capsys.readouterr().out
    own.rng = np.random.default_rng()
    tf.DataFromDataset(own)
    assert "holds a random generator" in capsys.readouterr().out
