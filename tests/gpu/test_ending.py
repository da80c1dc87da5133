"""However a run on NCCL ends, it does not hang: its ranks leave together, or the chief aborts the group."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import towerflow as tf
from tests.cluster.jobs import FailsInTower
from tests.gpu.kit import needs_two_cards, on_gpus, only_simulated
from tests.support import simulated_gpu
from tests.support.hosts import ThreadCluster
from tests.support.kit import ROOT, Crash, Line, assert_close, checkpoints_in, crash_at, line_flow, on, seeded, train
from tests.support.plain_loop import plain_loop
from tests.support.simulated_gpu import nccl

pytestmark = [pytest.mark.gpu, pytest.mark.slow, needs_two_cards]
DATA = list(line_flow(shuffle=False))


def assert_ended(how):
    assert not dist.is_initialized()
    assert not simulated_gpu.is_installed() or nccl.groups[-1].ending == how


def raising(error):
    def hook(self):
        if self.global_step == 3:
            raise error

    return on(trigger_step=hook)


def kill_worker(self):
    os.kill(self.trainer.train_session.pool.supervisor.workers[0]._process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "stop", [on, lambda: raising(tf.StopTraining()), lambda: on(trigger_step=lambda self: self.trainer.stop())]
)
def test_the_ranks_of_a_run_that_has_not_failed_destroy_the_group_together(stop):
    train(stop(), trainer=on_gpus(2, 2))
    assert_ended("destroyed")


def test_a_signal_saves_and_then_destroys_the_group(logdir):
    with pytest.raises(SystemExit):
        train(tf.ModelSaver(), on(trigger_step=lambda self: signal.raise_signal(signal.SIGTERM)), trainer=on_gpus(2, 2))
    assert checkpoints_in(logdir) == [1]
    assert_ended("destroyed")


@pytest.mark.parametrize("error", [Crash, KeyboardInterrupt, SystemExit])
def test_an_exception_in_a_step_callback_aborts_the_group_and_the_next_run_works(error):
    with pytest.raises(error):
        train(raising(error), trainer=on_gpus(2, 2))
    assert_ended("aborted")
    trained = train(model=seeded(Line), trainer=on_gpus(2, 2), dataflow=DATA).model
    assert_close(trained, plain_loop(seeded(Line), DATA, 2, 5, 7)[0], 1e-4)


@pytest.mark.parametrize("tower", [0, 1])
def test_an_exception_in_a_tower_aborts_the_group(tower):
    (trainer := on_gpus(2, 2)).add_hook(FailsInTower(tower, 2))
    with pytest.raises(tf.TowerError, match=f"tower {tower} at step 3. ZeroDivisionError"):
        train(trainer=trainer)
    assert_ended("aborted")


def test_nccls_watchdog_leaves_the_chief_to_finish_its_save_when_a_worker_is_killed(logdir, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    with pytest.raises(tf.TowerError, match="SIGKILL"):
        train(tf.ModelSaver(), on(trigger_epoch=kill_worker), trainer=on_gpus(2, 2), max_epoch=2)
    assert checkpoints_in(logdir) == [5] and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert_ended("aborted")


class Cuts(tf.TowerHook):
    """The link between the cards fails, while every process lives on."""

    def pre_update(self, tower, inputs):
        nccl.groups[-1].is_cut = tower.global_step == 2


@only_simulated
def test_a_collective_that_stalls_a_callback_times_out_and_its_nonsense_is_not_saved(logdir):
    (trainer := on_gpus(2, 2, timeout=3)).add_hook(Cuts())
    with pytest.raises(tf.TowerError, match="No progress for 3 seconds"):
        train(tf.PeriodicTrigger(tf.WeightEMA(0.0), every_k_steps=1), trainer=trainer)
    assert torch.load(logdir / "ema.pt")["global_step"] == 2
    assert_ended("aborted")


def test_a_run_on_a_cluster_ends_and_so_does_one_that_fails():
    def launch(*callbacks):
        trainer = tf.SyncMultiGPUTrainer(2, cluster=ThreadCluster(gpus=True))
        return train(*callbacks, model=seeded(Line), trainer=trainer, dataflow=DATA)

    trainer = launch()
    assert trainer.placement.has_distinct_gpus
    assert_close(trainer.model, plain_loop(seeded(Line), DATA, 2, 5, 7)[0], 1e-4)
    with pytest.raises(Crash):
        launch(crash_at(3))


@pytest.mark.sealed
def test_a_run_under_torchrun_ends():
    Path("train.py").write_text(
        "from tests.support.kit import *\n"
        "data, trainer = list(line_flow(shuffle=False)), tf.SyncMultiGPUTrainer(2)\n"
        "torch.save(train(model=seeded(Line), trainer=trainer, dataflow=data).model.state_dict(), 'trained.pt')"
    )
    flags = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", "29412"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "train.py"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0 and "(NCCL)" in run.stdout, run.stdout + run.stderr
    assert_close(torch.load("trained.pt"), plain_loop(seeded(Line), DATA, 2, 5, 7)[0], 1e-4)
