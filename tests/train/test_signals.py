"""Real signals to real programs."""

import os
import signal
import time

import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    Noisy,
    assert_same_bits,
    checkpoints_in,
    is_gone,
    line_flow,
    on,
    read_until,
    seeded,
    start_script,
    stats_in,
    sync,
    train,
    wait_until,
)

slow = pytest.mark.slow


def job(folder, devices, *more, inferencer=None, **fields):
    tf.logger.set_logger_dir(folder)
    validation = tf.DataParallelInferenceRunner(line_flow(), inferencer or tf.ScalarStats("loss"))
    fields = {"model": seeded(Noisy), "trainer": sync(2, devices), "max_epoch": 3, **fields}
    return train(tf.ModelSaver(), validation, *more, kind=tf.AutoResumeTrainConfig, **fields)


PAUSING = """
    from tests.train.test_signals import *

    def pause(trainer):
        print("PAUSED", flush=True)
        wait_until(lambda: trainer.stop_signals.received, 60)

    class Stats(tf.ScalarStats):
        def _on_fetches(self, results):
            super()._on_fetches(results)
            if sys.argv[1] == "validation" and self.trainer.epoch_num == 2:
                pause(self.trainer)

    def before_run(self, ctx):
        if sys.argv[1] == "training" and self.global_step == 6:
            pause(self.trainer)

    flow = tf.MultiProcessRunner(line_flow(), 2, 2)
    job("log", 2, on(before_run=before_run), inferencer=Stats("loss"), dataflow=flow)
"""


@slow
@pytest.mark.parametrize(
    ("name", "target", "moment"),
    [
        ("SIGTERM", "chief", "training"),
        ("SIGTERM", "worker", "training"),
        ("SIGTERM", "worker", "validation"),
        ("SIGTERM", "group", "validation"),
        ("SIGUSR1", "group", "training"),
        ("SIGINT", "group", "training"),
        ("SIGINT", "worker", "training"),
    ],
)
def test_a_signal_finishes_the_step_saves_and_exits_non_zero(name, target, moment):
    number, chief = getattr(signal, name), start_script(PAUSING, moment)
    read_until(chief, "PAUSED")
    family = chief.children(recursive=True)
    worker = next(child for child in family if "Device 1" in child.cmdline()[-1])
    os.kill({"chief": chief.pid, "worker": worker.pid, "group": -chief.pid}[target], number)
    output = chief.communicate(timeout=30)[0]
    assert chief.returncode in (128 + number, -number) and f"on {name}" in output, output
    assert all(map(is_gone, family))
    assert checkpoints_in("log") == [5, 7 if moment == "training" else 10]
    assert_same_bits(job("log", 1).model, job("unbroken", 1).model)
    assert stats_in("log") == stats_in("unbroken")


@slow
def test_a_second_ctrl_c_leaves_at_once_and_a_third_does_no_harm():
    chief = start_script("""
        from tests.train.test_signals import *
        job("log", 2, on(trigger_step=lambda s: s.global_step == 8 and (print("PAUSED", flush=True), time.sleep(600))))
    """)
    read_until(chief, "PAUSED")
    wait_until(lambda: os.path.exists("log/checkpoint"))
    family = chief.children(recursive=True)
    os.killpg(chief.pid, signal.SIGINT)
    read_until(chief, "Press Ctrl-C again")
    for _ in range(2):
        os.killpg(chief.pid, signal.SIGINT)
        time.sleep(0.003)
    chief.communicate(timeout=20)
    wait_until(lambda: all(map(is_gone, family)))
    assert chief.returncode != 0 and torch.load("log/model-5.pt", weights_only=True)["global_step"] == 5


@slow
def test_a_signal_to_the_group_saves_although_it_ends_a_dataloaders_workers():
    program = """
        from tests.train.test_signals import *
        from tests.train.test_resume import loader

        def pause(self):
            if self.global_step == 3 and sys.argv[2] == "pause":
                print("PAUSED", flush=True)
                wait_until(lambda: self.trainer.stop_signals.received, 60)
                time.sleep(0.5)

        flow = loader(num_workers=1, prefetch_factor=1, drop_last=True)
        job(sys.argv[1], 1, on(before_run=lambda self, _: pause(self)), dataflow=flow)
    """
    chief = start_script(program, "log", "pause")
    read_until(chief, "PAUSED")
    os.killpg(chief.pid, signal.SIGTERM)
    output = chief.communicate(timeout=60)[0]
    assert chief.returncode == 143 and checkpoints_in("log") in ([3], [4]), output
    for folder in ("log", "unbroken"):
        output = start_script(program, folder, "").communicate(timeout=120)[0]
        assert "Training has finished" in output, output
    assert stats_in("log") == stats_in("unbroken")


@slow
def test_a_signal_ends_the_wait_for_a_live_queue():
    chief = start_script("""
        import queue
        from tests.train.test_signals import *
        from tests.support.kit import line_data
        items = queue.Queue()
        for _ in range(4):
            items.put(line_data(4))
        say = on(before_run=lambda self, _: print("step", self.global_step, flush=True))
        job("log", 1, say, dataflow=tf.DataFromQueue(items), steps_per_epoch=5)
    """)
    read_until(chief, "step 2")
    time.sleep(0.3)
    chief.terminate()
    chief.communicate(timeout=30)
    assert chief.returncode == 143 and checkpoints_in("log") == [2]


def test_without_a_saver_it_says_so_and_the_callers_handler_runs_and_returns(capsys):
    heard = []

    def handler(number, frame):
        heard.append(number)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit) as caught:
            train(on(before_run=lambda self, _: signal.raise_signal(signal.SIGUSR1)), trainer=(trainer := sync()))
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (caught.value.code, heard, trainer.global_step) == (128 + signal.SIGUSR1, [signal.SIGUSR1], 1)
    assert "Nothing was saved" in capsys.readouterr().out
