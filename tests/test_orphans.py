"""The check that follows every test sees real orphans, whatever they are called."""

import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest

import towerflow as tf
from tests.support.kit import ROOT, line_flow, on, sync, train, wait_until

pytestmark = pytest.mark.slow


def pids(processes):
    return {process.pid for process in processes}


def test_it_sees_workers_and_data_processes_until_the_run_ends(census):
    class Pids(tf.TowerHook):
        def pre_update(self, tower, inputs):
            tower.record("pid", os.getpid())

    seen = set()
    (trainer := sync(2, 2)).add_hook(Pids())
    watch = on(trigger_step=lambda self: seen.update(pids(census.running())))
    train(watch, dataflow=tf.MultiProcessRunner(line_flow(), 2, 1), trainer=trainer)
    assert trainer.monitors.get_latest("pid/tower1") in seen and len(seen) > 1
    assert not census.running()


def test_it_sees_a_fork(census):
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
    try:
        assert pids(census.orphans(seconds=0)) == {child.pid}
    finally:
        child.kill()
        child.join()


def test_it_sees_a_process_whose_parent_has_died(census):
    orphan = psutil.Process(int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True)))
    try:
        # In the middle of its `exec`, a process shows no environment.
        wait_until(lambda: orphan.cmdline() == ["sleep", "600"] and orphan.environ())
        assert census.orphans(seconds=0) == [orphan]
    finally:
        orphan.kill()


def test_a_test_that_leaves_a_process_fails(tmp_path):
    (tmp_path / "test_leak.py").write_text("import subprocess\ndef test_leak(): subprocess.Popen(['sleep', '600'])")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "test_leak.py"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 1 and "The test left these running: ['sleep 600']" in result.stdout, result.stdout
