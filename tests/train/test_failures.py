"""Whatever fails, the run ends promptly with the cause, and leaves nothing behind."""

import errno
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Crash,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    checkpoints_in,
    crash_at,
    is_gone,
    line_data,
    line_flow,
    on,
    on_one_and_two_devices,
    read_until,
    seeded,
    start_script,
    sync,
    train,
    wait_until,
)
from towerflow.utils import linux

slow = pytest.mark.slow


class Faulty(Line):
    """Misbehaves on the datapoint whose number is `at`."""

    def __init__(self, fault, at):
        super().__init__()
        self.fault, self.at = fault, at

    def forward(self, x, y, number):
        outputs = super().forward(x, y)
        if number[0] == self.at:
            outputs["loss"] = self.fault(outputs["loss"])
        return outputs


def fail_in(tower, fault, trainer, *callbacks, step=3):
    data = tf.DataFromList([[*line_data(4), [number]] for number in range(40)], shuffle=False)
    with pytest.raises(tf.TowerError) as caught:
        train(*callbacks, model=Faulty(fault, step * trainer.towers + tower), dataflow=data, trainer=trainer)
    return str(caught.value)


def explode(loss):
    raise ZeroDivisionError("the user's own words")


def stall(loss):
    threading.Event().wait()


def shared_memory_held():
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return [line for line in (*links, *Path("/proc/self/maps").read_text().splitlines()) if "memfd:towerflow" in line]


@EVERY_TRANSPORT
@pytest.mark.parametrize("tower", [0, 3])
def test_an_exception_names_its_tower_and_keeps_its_traceback(kind, devices, tower, logdir):
    message = fail_in(tower, explode, sync(4, devices, kind))
    assert f"tower {tower} at step 4" in message and "ZeroDivisionError: the user's own words" in message
    assert 'test_failures.py", line' in message and "in explode" in message
    assert "the user's own words" in (logdir / "log.log").read_text()


@slow
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerReplicated])
def test_a_death_is_reported_and_the_interpreter_can_train_again(kind):
    message = fail_in(2, lambda loss: os.kill(os.getpid(), signal.SIGKILL), sync(3, 3, kind))
    assert "was killed by SIGKILL while running tower 2 at step 4" in message and "more towers" in message
    assert_close(train(trainer=sync(3, 2, kind)).model, train(trainer=sync(3)).model)


@slow
def test_a_segmentation_fault_comes_with_its_stack():
    message = fail_in(1, lambda loss: __import__("ctypes").string_at(0), sync(2, 2))
    assert "SIGSEGV while running tower 1" in message and "in forward" in message


@slow
def test_a_worker_that_fails_frees_a_chief_that_is_stuck():
    chief = os.getpid()

    class Both(Line):
        def forward(self, x, y):
            return stall(x) if os.getpid() == chief else explode(x)

    with pytest.raises(tf.TowerError, match=r"tower 1 at step 1\. ZeroDivisionError"):
        train(model=Both(), trainer=sync(2, 2))


@slow
@pytest.mark.fresh_workers
def test_a_death_is_logged_and_the_others_stop_while_a_callback_is_busy(logdir):
    def busy(self):
        workers = [psutil.Process(child._process.pid) for child in self.trainer.train_session.pool.supervisor.workers]
        workers[-1].kill()
        wait_until(lambda: all(map(is_gone, workers[-2:])) and "SIGKILL" in (logdir / "log.log").read_text())

    with pytest.raises(tf.TowerError, match="was killed by SIGKILL"):
        train(on(trigger=busy), trainer=sync(3, 3))


@slow
@pytest.mark.parametrize(
    ("tower", "devices", "kind"),
    [
        (1, 1, tf.SyncMultiGPU),
        (0, 2, tf.SyncMultiGPU),
        (3, 2, tf.SyncMultiGPU),
        (3, 2, tf.SyncMultiGPUTrainerReplicated),
    ],
)
def test_a_stuck_tower_is_named_with_its_stack(tower, devices, kind):
    message = fail_in(tower, stall, sync(4, devices, kind, timeout=3))
    assert f"is stuck while running tower {tower} at step 4" in message and message.count("is stuck") == 1
    assert "in stall" in message and "raise the trainer's timeout" in message


def test_a_slow_callback_is_not_a_stuck_tower():
    assert train(on(trigger=lambda self: time.sleep(1.5)), trainer=sync(timeout=1), max_epoch=1).global_step == 5


def test_out_of_memory_suggests_more_towers():
    assert "out of memory. Use more towers" in fail_in(1, lambda loss: torch.empty(2**60, dtype=torch.uint8), sync())


@EVERY_TRANSPORT
def test_a_non_finite_loss_stops_the_run_before_the_update(kind, devices, logdir):
    trainer = sync(4, devices, kind)
    message = fail_in(2, lambda loss: loss * np.nan, trainer, tf.PeriodicTrigger(tf.ModelSaver(1), every_k_steps=1))
    assert "'loss' is nan in tower 2 at step 4" in message
    assert checkpoints_in(logdir) == [3]
    assert_same_bits(torch.load(logdir / "model-3.pt", weights_only=True)["model"], trainer.model)


def test_weights_ruined_under_a_finite_loss_never_replace_a_checkpoint(logdir):
    data = [[*line_data(4), [number]] for number in range(4)]
    model = Faulty(lambda loss: (loss * 0).sqrt(), at=2)
    with pytest.raises((tf.CheckpointError, tf.TowerError), match="not finite"):
        train(tf.PeriodicTrigger(tf.ModelSaver(1), every_k_steps=1), model=model, dataflow=data, trainer=sync(1))
    assert checkpoints_in(logdir) == [2] and (logdir / "checkpoint").read_text() == "model-2.pt\n"


@slow
def test_an_exception_in_a_callback_stops_the_workers_and_frees_shared_memory():
    before, during, trainer = shared_memory_held(), [], sync(2, 2)
    with pytest.raises(Crash):
        train(on(trigger_step=lambda self: during.extend(shared_memory_held())), crash_at(2), trainer=trainer)
    assert set(during) - set(before) and not set(shared_memory_held()) - set(before)
    assert trainer.model(*map(torch.tensor, line_data()))["loss"].isfinite()


def bad_sample(datapoint):
    raise KeyError("a bad sample")


@slow
@pytest.mark.parametrize(("devices", "one_to_one"), [(1, True), (2, True), (1, False)])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(bad_sample, "(?s)in bad_sample.*KeyError: 'a bad sample'"), (lambda _: os._exit(9), "ata process.* status 9")],
    ids=["exception", "death"],
)
def test_a_failure_in_a_data_process_ends_the_run(devices, one_to_one, fault, message):
    flow = tf.MultiProcessRunner(tf.MapData(line_flow(), fault, one_to_one), 2, 2 if one_to_one else 1)
    with pytest.raises(tf.TowerError, match=message):
        train(dataflow=flow, trainer=sync(2, devices))


def test_an_exception_in_a_data_thread_is_no_success_in_training_or_validation(logdir):
    with pytest.raises(tf.TowerError, match="a bad sample"):
        train(dataflow=tf.QueueInput(tf.MapData(line_flow(), bad_sample)))
    late = tf.MapData(line_flow(shuffle=False), lambda dp: dp if dp[1][0] != line_data()[1][8] else bad_sample(dp))
    with pytest.raises(tf.TowerError, match="a bad sample"):
        train(tf.InferenceRunner(tf.QueueInput(late), tf.ScalarStats("loss")))
    assert "validation_loss" not in (logdir / "stats.json").read_text()


@on_one_and_two_devices
def test_a_stream_that_ends_between_two_towers_does_not_hang(devices):
    with pytest.raises(tf.TowerError, match="ran out after 5 datapoints"):
        train(dataflow=iter([line_data(4)] * 5), steps_per_epoch=5, trainer=sync(2, devices))


@slow
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainerReplicated, tf.SyncMultiGPUTrainer])
def test_replicas_that_drift_apart_are_detected(kind):
    def without_broadcast(self):
        self.trainer.model.linear.bias.data = self.trainer.model.linear.bias.data + 1

    with pytest.raises(tf.TowerError, match=r"drifted apart in linear\.bias\..*broadcast"):
        train(on(trigger_step=without_broadcast), trainer=sync(2, 2, kind))


@slow
def test_without_shared_memory_the_run_falls_back_and_says_so(monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    flow = line_flow(rows=50_000)  # large enough to be shared, if it could be
    expected = train(dataflow=flow, steps_per_epoch=4).model
    monkeypatch.setattr(linux.os, "posix_fallocate", refuse)
    assert_close(train(dataflow=flow, steps_per_epoch=4, model=seeded(Line), trainer=sync(2, 2)).model, expected)
    log = capsys.readouterr().out
    assert "shared memory could not be allocated" in log and "through torch.distributed (gloo)" in log


@slow
def test_killing_the_chief_takes_workers_and_data_processes_with_it_and_frees_the_folder():
    chief = start_script("""
        from tests.support.kit import *
        tf.logger.set_logger_dir("log")
        ready = on(trigger=lambda self: (print("READY", flush=True), time.sleep(600)))
        train(ready, dataflow=tf.MultiProcessRunner(line_flow(), 2, 2), trainer=sync(2, 2))
    """)
    try:
        read_until(chief, "READY")
        family, in_shm = chief.children(recursive=True), [m.path for m in chief.memory_maps() if "/dev/shm" in m.path]
        assert len(family) == 3 and not in_shm
        with pytest.raises(RuntimeError, match="Another live run is using"):
            tf.logger.set_logger_dir("log", "d")
        with pytest.raises(RuntimeError, match="Another live run is using"):
            train(tf.ModelSaver(checkpoint_dir="log"))
    finally:
        chief.kill()
        chief.communicate(timeout=10)
    wait_until(lambda: all(map(is_gone, family)))
    tf.logger.set_logger_dir("log")
    assert train(tf.ModelSaver()).global_step == 5


@slow
@pytest.mark.parametrize("timeout", [0, 60], ids=["data processes", "torch's own"])
def test_a_dataloaders_workers_end_with_the_run(timeout):
    loader = torch.utils.data.DataLoader(list(zip(*line_data(), strict=True)), 4, num_workers=2, timeout=timeout)
    before, during, trainer = set(psutil.Process().children(recursive=True)), set(), sync()
    with pytest.raises(Crash):
        watch = on(trigger_step=lambda self: during.update(psutil.Process().children(recursive=True)))
        train(watch, crash_at(2), dataflow=loader, trainer=trainer)
    assert len(during - before) == 2 and all(map(is_gone, during - before))


def test_ruined_batch_norm_statistics_never_replace_a_checkpoint(logdir):
    x, y = line_data(4)
    saver = tf.PeriodicTrigger(tf.ModelSaver(1), every_k_steps=1)
    with pytest.raises((tf.CheckpointError, tf.TowerError), match="not finite"):
        train(saver, model=Noisy(), dataflow=[[x, y], [x * 1e25, y]], trainer=sync(1))
    assert checkpoints_in(logdir) == [1]


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_stuck_data_process_is_named_with_its_stack(devices):
    def third_stalls(datapoint):
        return stall(None) if datapoint[2] == 3 else datapoint[:2]

    source = tf.DataFromList([[*line_data(4), number] for number in range(99)], shuffle=False)
    flow = tf.MultiProcessRunner(tf.MapData(source, third_stalls, one_to_one=True), 2, 1)
    with pytest.raises(tf.TowerError, match=r"(?s)stuck while reading data.*Data process 0.*in third_stalls"):
        train(dataflow=flow, trainer=sync(2, devices, timeout=4))


def test_replaying_a_dataflow_is_not_taken_for_a_hang(logdir):
    flow = tf.MapData(line_flow(), lambda datapoint: time.sleep(0.15) or datapoint)
    for last in (1, 2):
        trainer = sync(timeout=1)
        train(tf.ModelSaver(), dataflow=flow, kind=tf.AutoResumeTrainConfig, max_epoch=last, trainer=trainer)
    assert trainer.global_step == 10


def test_the_lock_survives_a_callback_that_copies_the_folder(logdir):
    def back_up(self):
        shutil.copytree(logdir, "backup")
        second = start_script("from towerflow.utils import logger; logger.set_logger_dir('log')")
        outputs.append(second.communicate(timeout=60)[0])

    outputs = []
    train(on(trigger=back_up))
    assert "Another live run" in outputs[0]


@pytest.mark.slow
def test_the_next_launch_connects_after_a_worker_has_failed_in_its_set_up():
    class FailsInWorkers(Line):
        chief = os.getpid()

        def optimizer(self):
            if os.getpid() != self.chief:
                raise ZeroDivisionError
            return super().optimizer()

    threads = set(threading.enumerate())
    with pytest.raises(tf.TowerError, match="ZeroDivisionError"):
        train(model=FailsInWorkers(), trainer=sync(2, 2, tf.SyncMultiGPUTrainerReplicated))
    assert set(threading.enumerate()) <= threads
    assert train(trainer=sync(2, 2, tf.SyncMultiGPUTrainerReplicated)).global_step == 5
