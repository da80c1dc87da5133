import errno
import itertools
import os
import queue
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import towerflow as tf
from tests.support.kit import Line, is_gone, line_data, run_script, train, wait_until
from tests.support.pipelines import Drawing, plainly, stop_and_resume, values_of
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
    live = queue.Queue()
    for number in range(3):
        live.put([number])
    assert next(iter(parallel(tf.BatchData(tf.DataFromQueue(live), 2), 1, lambda dp: [dp[0].sum()]))) == [1]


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


@pytest.mark.fresh_workers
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


def file_flow(with_state=False):
    class Rows(tf.DataFlow):
        def reset_state(self):
            self.file = open("rows.txt")  # noqa: SIM115

        def __iter__(self):
            while line := self.file.readline():
                yield [np.zeros(3, np.float32), np.float32(line), np.int64(os.getpid())]
            self.file.seek(0)

    class WithState(Rows):
        def state_dict(self):
            return self.file.tell()

        def load_state_dict(self, state):
            self.file.seek(state)

    Path("rows.txt").write_text("".join(f"{number}\n" for number in range(12)))
    return WithState() if with_state else Rows()


def validate(flow, name="y"):
    """What each of three validations saw."""

    class Seen(tf.Inferencer):
        def _before_inference(self):
            seen.append([])

        def _get_fetches(self):
            return [name]

        def _on_fetches(self, values):
            seen[-1].extend(values[0].tolist())

    class Model(Line):
        def forward(self, x, y, reader=None):
            return super().forward(x, y)

    seen = []
    train(tf.InferenceRunner(flow, Seen()), model=Model(), max_epoch=3)
    return seen


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("ahead", [tf.FeedInput, tf.QueueInput, tf.MultiProcessRunnerZMQ])
def test_a_flow_that_keeps_a_file_open_is_validated_whole_each_time(ahead, with_state):
    assert validate(ahead(tf.BatchData(file_flow(with_state), 4))) == [list(range(12))] * 3


def test_validation_keeps_its_data_process():
    readers = validate(tf.MultiProcessRunnerZMQ(tf.BatchData(file_flow(), 4)), "reader")
    assert len({*itertools.chain(*readers)} - {os.getpid()}) == 1


@pytest.mark.parametrize("ahead", [tf.QueueInput, lambda flow: tf.MultiThreadMapData(flow, 2, list)])
def test_validation_loses_nothing_of_a_live_queue(ahead):
    live = queue.Queue()
    for number in range(300):
        live.put([np.zeros((1, 3), np.float32), np.float32([number])])
    assert validate(tf.FixedSizeData(ahead(tf.DataFromQueue(live)), 2)) == [[0, 1], [2, 3], [4, 5]]


def test_a_flow_that_builds_its_input_in_the_data_process_resumes():
    class Lazy(tf.DataFlow):
        def reset_state(self):
            self.ds = tf.DataFromArrays(np.arange(7))

        def __iter__(self):
            return iter(self.ds)

    assert stop_and_resume(lambda: tf.MultiProcessRunnerZMQ(Lazy()), {9}) == stop_and_resume(Lazy, ())


def test_losing_what_was_read_ahead_is_never_silent(capsys):
    flow = tf.QueueInput(Drawing(range(9)))
    next(iter(flow)), next(iter(flow)), next(iter(flow))
    assert capsys.readouterr().out.count("was left unfinished") == 1


def test_a_python_without_memfd_create_as_conda_builds_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert [array.sum() for (array,) in tf.MultiProcessRunnerZMQ([[np.ones(100_000)]])] == [100_000]


@pytest.mark.slow
def test_a_core_count_of_data_processes_for_each_of_three_flows_fits_the_limit_on_open_files():
    output = run_script(
        """
        import resource, numpy as np, psutil, towerflow as tf
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))  # an eighth of the usual, for an eighth of 192 cores
        rows = np.arange(40, dtype="f")[:, None].repeat(40_000, 1)
        passes = [iter(tf.MultiProcessRunner(tf.DataFromArrays(rows, shuffle=False), 50, 24)) for _ in range(3)]
        for number in range(40):
            assert [next(each)[0][-1] for each in passes] == [number] * 3
        print(len(psutil.Process().children()), "processes")
        """
    )
    assert "4 data processes instead of 24" in output and "ulimit -n" in output and "\n12 processes" in output
