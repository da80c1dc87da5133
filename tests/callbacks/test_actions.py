import json
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    Fetch,
    Line,
    assert_close,
    is_gone,
    line_flow,
    on,
    seeded,
    start_script,
    sync,
    train,
    wait_until,
)
from tests.support.plain_loop import plain_loop

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@EVERY_TRANSPORT
def test_what_an_op_does_after_each_step_holds_on_all_towers(kind, devices):
    def clip(model):
        model.linear.weight.data.clamp_(-0.3, 0.3)

    model, data = seeded(Line), list(line_flow(shuffle=False))
    expected = plain_loop(model, data, 2, 5, 7, before_step=lambda step, model, _: clip(model))[0]
    clip(expected)
    op = tf.RunOp(lambda: model.linear.weight.clamp_(-0.3, 0.3), run_as_trigger=False, run_step=True)
    assert_close(train(op, model=model, dataflow=data, trainer=sync(2, devices, kind)).model, expected)


def test_when_ops_and_factories_run():
    calls = []

    def note(name):
        return lambda *callback: calls.append((name, *(c.global_step for c in callback)))

    ops = tf.RunOp(note("plain")), tf.RunOp(lambda: note("made"), run_before=False)
    train(*ops, tf.CallbackFactory(*map(note, ("setup", "before", "trigger", "after"))), max_epoch=2)
    epochs = [call for step in (5, 10) for call in (("plain",), ("made",), ("trigger", step))]
    assert calls == [("setup", 0), ("plain",), ("before", 0), *epochs, ("after", 10)]
    with pytest.raises(TypeError, match="op must be a function"):
        tf.RunOp(None)


def send(command, stats):
    def put(self):
        for name, value in stats.items():
            self.trainer.monitors.put_scalar(name, value)

    train(on(trigger=put), tf.SendStat(command, list(stats)))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("echo {val-error} {a/b.c:.1%} > sent", "0.25 -50.0%"),
        ("""echo '{"stats": {"error": {val-error}, "b": {a/b.c}}}' > sent""", '{"stats": {"error": 0.25, "b": -0.5}}'),
        ("""echo '{{"error": {val-error}, "b": {a/b.c}}}' > sent""", '{"error": 0.25, "b": -0.5}'),
        ("""X=y; echo "${X} {val-error:6.2f}" {a/b.c:;>6} > sent""", "y 0.25 ;;-0.5"),
    ],
)
def test_stats_reach_a_command(command, expected):
    send(command, {"val-error": 0.25, "a/b.c": -0.5})
    assert Path("sent").read_text().strip() == expected


def test_names_and_arguments_stay_text():
    name = "$(touch hacked); `touch hacked`"
    send(f"echo {{{name}}} > sent", {name: 2})
    program = "import json, sys; json.dump(sys.argv[1:], open('listed', 'w'))"
    send([sys.executable, "-c", program, f"a b; touch hacked {{{name}}}"], {name: 2})
    assert Path("sent").read_text() == "2.0\n" and json.loads(Path("listed").read_text()) == ["a b; touch hacked 2.0"]
    assert not Path("hacked").exists()


def test_a_command_that_fails_hangs_or_lacks_its_stat_is_logged(capsys, monkeypatch):
    monkeypatch.setattr(tf.SendStat, "TIMEOUT_SECONDS", 1)
    hanging = tf.SendStat("sleep 600 & echo $! > pid; wait # {loss}", "loss")
    assert train(tf.SendStat("exit 3 # {loss}", "loss"), hanging, tf.SendStat("echo {los}", "los")).global_step == 5
    output = capsys.readouterr().out
    assert "status 3" in output and "took over 1 seconds" in output and "Did you mean 'loss'" in output
    pid = int(Path("pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_threads_and_processes_are_started_and_ended():
    class Filler(tf.StoppableThread):
        def run(self):
            while not self.stopped():
                self.queue_put_stoppable(batches, next(iter(line_flow())))

    def sleep():
        ignoring.value = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        time.sleep(600)

    batches, ignoring = queue.Queue(2), FORK.Value("b")
    thread, process = Filler(), FORK.Process(target=sleep)
    starter, wait = tf.StartProcOrThread([process, thread]), on(trigger=lambda _: wait_until(lambda: ignoring.value))
    assert train(starter, wait, dataflow=tf.DataFromQueue(batches), steps_per_epoch=3).global_step == 3
    assert not thread.is_alive() and process.exitcode == -signal.SIGTERM
    with pytest.raises(ValueError, match="has run already"):
        train(starter)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: threading.Thread(target=lambda: 1 / 0), "ZeroDivisionError"),
        (lambda: threading.Thread(target=sys.exit, args=(1,)), "SystemExit"),
        (lambda: FORK.Process(target=os._exit, args=(3,), name="Camera"), "Camera ended with status 3"),
    ],
)
def test_a_producer_that_fails_ends_the_run(make, cause):
    with pytest.raises(tf.TowerError, match=cause):
        train(tf.StartProcOrThread(make()), dataflow=tf.DataFromQueue(queue.Queue()), steps_per_epoch=1)


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"], ids=["exit", "kill"])
def test_processes_end_with_their_program(ending):
    program = f"""
        import multiprocessing, os, time
        from towerflow.utils.concurrency import ensure_proc_terminate, start_proc_mask_signal
        if __name__ == "__main__":
            contexts = map(multiprocessing.get_context, ("fork", "spawn", "fork"))
            processes = [context.Process(target=time.sleep, args=(600,)) for context in contexts]
            ensure_proc_terminate(processes)
            start_proc_mask_signal(processes)
            print(*(process.pid for process in processes), flush=True)
            {ending}
    """
    # The output closes only when every process that holds it has gone.
    assert len(start_script(program).communicate(timeout=60)[0].splitlines()[0].split()) == 3


def test_tensors_are_printed_and_dumped(logdir, capsys):
    class Ragged(Line):
        def forward(self, x, file):
            return {**super().forward(x, file), "boxes": [x[:1], x[1:]]}

    train(
        fetch := Fetch("file", "loss", "x"),
        tf.DumpTensors(["file", "loss", "boxes"]),
        tf.TensorPrinter("loss"),
        model=Ragged(),
    )
    output = capsys.readouterr().out
    for step, (labels, loss, x) in enumerate(fetch.seen, 1):
        with np.load(logdir / f"DumpTensor-{step}.npz") as dumped:
            assert (dumped["file"] == labels).all() and dumped["loss"] == loss and (dumped["boxes/3"] == x[5:]).all()
        assert f"Step {step}, loss: {loss}" in output
    assert step == 5


def test_the_profiler_sees_its_window_and_no_more(logdir, capsys):
    train(tf.ProfilerWindow(skip_steps=3, steps=4), max_epoch=2)
    events = json.loads((logdir / "profile-4-7.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::linear" for event in events) == 4 * 2
    train(tf.ProfilerWindow())
    output = capsys.readouterr().out
    assert "Self CPU" in output and "Nothing was profiled" in output


def test_memory_trackers(capsys):
    monitors = train(tf.HostMemoryTracker(), tf.PeakMemoryTracker(["/gpu:0", 1]), max_epoch=2).monitors
    assert monitors.get_latest("HostFreeMemory (GB)") == pytest.approx(psutil.virtual_memory().available / 2**30, abs=1)
    assert capsys.readouterr().out.count("GPUMemoryTracker found no GPU") == 1


def test_gated_hooks():
    def recorder():
        hooks = ("before_epoch", "after_run", "trigger_step", "after_epoch", "trigger")
        callback = on(**{h: lambda self, *_, h=h: self.seen.setdefault(h, []).append(self.global_step) for h in hooks})
        callback.seen = {}
        return callback

    by_step, by_epoch, by_rule = recorder(), recorder(), recorder()
    gates = tf.PeriodicCallback(by_step, 4), tf.PeriodicCallback(by_epoch, every_k_epochs=2)
    train(*gates, tf.EnableCallbackIf(by_rule, lambda self: self.global_step == 2), steps_per_epoch=2, max_epoch=3)
    assert by_step.seen == {
        "before_epoch": [0, 4],
        "after_run": [1, 5],
        "trigger_step": [4],
        "after_epoch": [4],
        "trigger": [4],
    }
    assert by_epoch.seen["trigger"] == [4, 6] and by_epoch.seen["after_run"] == [3, 4, 6]
    assert by_rule.seen == {
        "trigger_step": [2],
        "after_epoch": [2],
        "trigger": [2],
        "before_epoch": [2],
        "after_run": [3],
    }
