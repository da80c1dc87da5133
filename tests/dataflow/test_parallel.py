import errno
import itertools
import os
import queue
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import towerflow as tf
from tests.support.kit import Fetch, is_gone, line_data, line_flow, on, sync, train, wait_until
from tests.support.pipelines import Drawing, plainly, values_of
from towerflow.towers import inputs
from towerflow.utils import linux

BOTH_MAPS = pytest.mark.parametrize("parallel", [tf.MultiThreadMapData, tf.MultiProcessMapDataZMQ])


def numbers(size, streamed=False):
    points = [[number] for number in range(size)]
    return tf.DataFromGenerator(lambda: iter(points)) if streamed else tf.DataFromList(points, shuffle=False)


@BOTH_MAPS
@pytest.mark.parametrize("streamed", [False, True])
def test_a_parallel_map_keeps_the_order_however_long_each_takes(parallel, streamed):
    def odd_ones_slowly(datapoint):
        time.sleep(0.02 * (datapoint[0] % 3 == 1))
        return [datapoint[0], (os.getpid(), threading.get_ident())] if datapoint[0] % 2 else None

    flow = parallel(numbers(20, streamed), 3, odd_ones_slowly, buffer_size=5)
    for points in (list(flow), list(flow)):
        workers = {worker for _, worker in points}
        assert values_of(points) == list(range(1, 20, 2)) and len(workers) > 1
        assert (os.getpid(), threading.get_ident()) not in workers


@BOTH_MAPS
def test_errors_come_at_their_turn(parallel):
    def source():
        yield from numbers(4)
        raise KeyError("in the source")

    for ds, function, message in [
        (tf.DataFromGenerator(source), list, "in the source"),
        (numbers(9), lambda dp: [dp[0], 1 / (dp[0] - 4)], "division by zero"),
        (numbers(9), lambda dp: dp if dp[0] < 4 else None, "strict=True"),
    ]:
        flow = iter(parallel(ds, 2, function, strict=True))
        assert values_of(itertools.islice(flow, 4)) == [0, 1, 2, 3]
        with pytest.raises(Exception, match=message):
            next(flow)


def test_processes_draw_from_the_global_generators_as_a_plain_map_does():
    def draw(datapoint):
        return [random.random() + np.random.rand()]

    expected = plainly(tf.MapData(Drawing(range(6)), draw), 15)
    assert plainly(tf.MultiProcessMapData(Drawing(range(6)), 3, draw), 15) == expected and len({*expected}) == 15


def test_messages_larger_than_a_socket_holds_pass_both_ways():
    source = tf.DataFromGenerator(lambda: ([bytes([n]) * 500_000] for n in range(30)))
    assert [content[-1] for (content,) in tf.MultiProcessMapData(source, 2, list)] == list(range(30))


@BOTH_MAPS
def test_a_parallel_map_does_not_wait_for_a_live_queue_to_fill_its_buffer(parallel):
    (live := queue.Queue()).put([1])
    assert next(iter(parallel(tf.DataFromQueue(live), 1, lambda dp: [dp[0] + 1]))) == [2]


@pytest.mark.parametrize(
    "runner",
    [
        lambda flow, **keywords: tf.PrefetchDataZMQ(flow, 3, **keywords),
        lambda flow, **keywords: tf.MultiThreadPrefetchData(lambda: flow, 6, 3, **keywords),
    ],
    ids=["processes", "threads"],
)
def test_an_opaque_flow_has_one_reader_unless_its_copies_are_independent(runner, capsys):
    assert plainly(runner(Drawing(range(9))), 20) == plainly(Drawing(range(9)), 20)
    assert "is streamed, so one" in capsys.readouterr().out
    values = plainly(copies := runner(Drawing(range(9)), independent=True), 27)
    orders = [values[turn::3] for turn in range(3)]
    assert all(sorted(order) == list(range(9)) for order in orders) and len({*map(tuple, orders)}) == 3
    assert values == plainly(copies, 27) and len(copies) == len(list(copies)) == 9
    assert values_of(runner(numbers(2, streamed=True), independent=True)) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("runner", [tf.QueueInput, tf.MultiProcessRunnerZMQ])
def test_an_endless_pass_can_be_abandoned(runner):
    flow = runner(tf.DataFromGenerator(lambda: ([n] for n in itertools.count())))
    assert [values_of(itertools.islice(flow, 3)) for _ in range(2)] == [[0, 1, 2]] * 2


def test_large_arrays_cross_in_shared_memory_or_without_it(monkeypatch):
    def read():
        source = tf.DataFromGenerator(lambda: ([np.full(100_000, n)] for n in range(3)))
        return [int(array.mean()) for (array,) in tf.MultiProcessMapData(source, 1, lambda dp: [dp[0] * 2])]

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def refuse_here_too(datapoint):
        os.posix_fallocate = refuse
        return [np.full(100_000, datapoint[0])]

    sizes, allocate = [], linux.SharedBlock.allocate
    monkeypatch.setattr(linux.SharedBlock, "allocate", lambda size: sizes.append(size) or allocate(size))
    assert read() == [0, 2, 4] and sizes == [800_000] * 3
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert read() == [0, 2, 4]
    assert [int(array[-1]) for (array,) in tf.MultiProcessMapData(numbers(3), 1, refuse_here_too)] == [0, 1, 2]


def test_a_killed_process_is_a_prompt_error_with_the_cause():
    flow = tf.MultiProcessMapData(numbers(9, True), 2, lambda dp: os.kill(os.getpid(), 9) if dp[0] == 5 else dp)
    with pytest.raises(RuntimeError, match="Data process 1 was killed by SIGKILL"):
        list(flow)


def test_processes_below_a_data_process_end_with_it():
    images = tf.AugmentImageComponent(tf.FakeData([[4, 4, 3]], 9), tf.imgaug.Flip(horiz=True))
    next(iter(flow := tf.MultiProcessRunner(tf.MapData(images, list), 2, 2)))
    (reader,) = (child for child in psutil.Process().children() if "The data process" in " ".join(child.cmdline()))
    helpers = reader.children()
    assert len(helpers) == 2
    reader.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, helpers)))
    del flow


@BOTH_MAPS
def test_validation_through_a_parallel_map_is_the_same_each_time_and_offline(parallel):
    class Seen(tf.Inferencer):
        def _get_fetches(self):
            return ["y"]

        def _on_fetches(self, values):
            seen.extend(values[0].tolist())

    seen, (x, y) = [], line_data(23)
    flow = tf.BatchData(
        parallel(tf.DataFromArrays(x, y, shuffle=False), 2, lambda dp: dp if dp[1] > 0 else None), 4, True
    )
    errors = tf.ScalarStats("loss")
    trainer = train(tf.InferenceRunner(flow, [Seen(), errors]), max_epoch=3)
    offline = train(tf.InferenceRunner(flow, [Seen(), errors]), model=trainer.model, steps_per_epoch=0)
    assert seen == y[y > 0].tolist() * 4
    assert offline.monitors.get_latest("validation_loss") == trainer.monitors.get_latest("validation_loss")


def fed(data, devices=1, **fields):
    trainer = train(fetch := Fetch("x", "y"), dataflow=None, data=data, trainer=sync(2, devices), **fields)
    return [[x.tolist(), y.tolist()] for x, y in fetch.seen], trainer.model.linear.weight.tolist()


@pytest.mark.parametrize("split_batch", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_input_sources_give_the_run_of_the_bare_flow(split_batch, streamed):
    def flow():
        return tf.MapData(line_flow(), list, one_to_one=not streamed)

    expected = fed(flow(), split_batch=split_batch, max_epoch=2)
    for source in (tf.FeedInput, tf.TFDatasetInput, lambda ds: tf.StagingInput(tf.QueueInput(ds), nr_stage=2)):
        assert fed(source(flow()), split_batch=split_batch, max_epoch=2) == expected
    assert "towerflow-data" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_each_device_stages_its_own_share():
    assert fed(tf.StagingInput(line_flow()), devices=2) == fed(line_flow())


@pytest.mark.parametrize("streamed", [False, True])
def test_staging_makes_the_tensors_ahead_of_the_step_and_off_its_thread(streamed, monkeypatch):
    makers, make = [], inputs._fresh_tensor
    monkeypatch.setattr(
        "towerflow.towers.inputs._fresh_tensor", lambda *args: makers.append(threading.get_ident()) or make(*args)
    )
    components_a_step = 4
    waits = on(trigger_step=lambda self: wait_until(lambda: len(makers) == (self.global_step + 2) * components_a_step))
    flow = tf.MapData(line_flow(rows=400), list, one_to_one=not streamed)
    train(waits, dataflow=tf.StagingInput(flow, nr_stage=2), steps_per_epoch=3)
    assert threading.get_ident() not in makers


@pytest.mark.slow
def test_a_change_to_a_fed_flow_holds_from_the_next_step():
    x, y = line_data(4)
    zero = on(trigger_step=lambda self: y.fill(0))
    flow = tf.FeedInput(tf.BatchData(tf.DataFromArrays(x, y), 4))
    train(fetch := Fetch("y"), zero, dataflow=flow, trainer=sync(2, 2), steps_per_epoch=2)
    assert [bool(values.any()) for (values,) in fetch.seen] == [True, False]


def test_an_input_of_one_pass_ends_the_run(capsys):
    for data in (tf.FeedInput(line_flow(), infinite=False), tf.TFDatasetInput(iter(list(line_flow())))):
        assert len(fed(data, steps_per_epoch=3, max_epoch=9)[0]) == 5
        assert "ended after 10 datapoints" in capsys.readouterr().out
    assert len(fed(tf.TFDatasetInput(list(line_flow())), max_epoch=3)[0]) == 15
