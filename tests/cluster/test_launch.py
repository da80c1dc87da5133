"""A launch on a cluster, whatever the engine. The ranks are real processes, and talk over TCP."""

import functools
import os
import signal
import threading
from pathlib import Path

import pytest
import torch

import towerflow as tf
from tests.cluster.jobs import DiesOnce, FailsInTower, on_cluster
from tests.support.hosts import ThreadCluster
from tests.support.kit import (
    Crash,
    Line,
    Noisy,
    assert_close,
    checkpoints_in,
    crash_at,
    line_data,
    line_flow,
    on,
    seeded,
    stats_in,
    sync,
    train,
    wait_until,
)
from towerflow.cluster.base import TooFewResources

slow = pytest.mark.slow
KINDS = {
    "all-reduce": tf.SyncMultiGPUTrainer,
    "owners": tf.SyncMultiGPUTrainerParameterServer,
    "averaging": functools.partial(tf.ParameterAveragingTrainer, averaging_frequency=3),
    "sharing": functools.partial(tf.SharedGradientsTrainer, threshold_algorithm=tf.FixedThresholdAlgorithm(0.003)),
}


def usual_callbacks():
    validation = tf.DataParallelInferenceRunner(line_flow(7), [tf.ScalarStats("loss")])
    return [tf.ModelSaver(), tf.ScheduledHyperParamSetter("gain", [(1, 0.5)]), validation]


@slow
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_trainer_gives_the_local_run_and_takes_callbacks_that_have_run_before(kind):
    callbacks, runs = usual_callbacks(), {"here": sync(4, 1, kind), "there": on_cluster(ThreadCluster(2), kind)}
    for folder, trainer in runs.items():
        tf.logger.set_logger_dir(folder)
        train(*callbacks, model=seeded(Noisy), trainer=trainer, dataflow=line_flow(rows=80), max_epoch=2)
    here, there = runs.values()
    assert_close(there.model, here.model, 1e-4)
    assert_close(there.state_dict()["optimizer"]["state"], here.state_dict()["optimizer"]["state"], 1e-4)
    assert there.model.gain == 0.5 and there.global_step == 10 and checkpoints_in("there") == [5, 10]
    assert stats_in("there") == [pytest.approx(row, rel=1e-3) for row in stats_in("here")]
    assert there.monitors.get_latest("validation_loss") == stats_in("there")[-1]["validation_loss"]
    assert [device["towers"] for device in there.get_stats()["devices"]] == [[0, 1], [2, 3]]
    assert Path("there/log.log").read_text().count("Epoch 2 of 2 starts") == 1


@slow
def test_logs_and_stats_arrive_while_the_run_goes_on_and_a_streamed_flow_has_its_cost_told(logdir):
    def hold(self):
        wait_until(Path("seen").exists, 60)

    def watch():
        wait_until(lambda: "Epoch 1 of 2" in (logdir / "log.log").read_text() and trainer.global_step == 2, 60)
        Path("seen").write_text(str(trainer.monitors.get_latest("loss")))

    data, trainer = list(line_flow()), on_cluster(ThreadCluster(2))
    (watcher := threading.Thread(target=watch)).start()
    train(
        on(trigger_epoch=hold),
        trainer=trainer,
        dataflow=tf.DataFromGenerator(lambda: data),
        steps_per_epoch=2,
        max_epoch=2,
    )
    watcher.join()
    assert float(Path("seen").read_text()) == stats_in(logdir)[0]["loss"]
    assert (logdir / "log.log").read_text().count("so the chief reads all of it and sends") == 1


@slow
@pytest.mark.parametrize("tower", [0, 3], ids=["chief", "worker"])
def test_a_lost_rank_means_a_restart_from_the_last_checkpoint(logdir, tower):
    expected = train(tf.ModelSaver(), model=seeded(Noisy), trainer=sync(4), max_epoch=4)  # whose files must not count
    (trainer := on_cluster(ThreadCluster(2, max_restarts=1))).add_hook(DiesOnce(tower, step=5))
    written = on(trigger=lambda self: self.trainer.writer.wait())  # or the chief may die before its first checkpoint
    train(tf.ModelSaver(), written, model=seeded(Noisy), trainer=trainer, max_epoch=4)
    assert_close(trainer.model, expected.model, 1e-4)
    log = (logdir / "log.log").read_text()
    assert "killed by SIGKILL" in log and "Restart 1 of at most 1" in log and log.count("Epoch 1 of 4") == 2


@slow
def test_without_restarts_a_lost_rank_is_an_error_and_the_model_is_as_it_was():
    (trainer := on_cluster(ThreadCluster(2))).add_hook(DiesOnce(3, step=1))
    with pytest.raises(tf.TowerError, match=r"Rank 1, on .* was killed by SIGKILL"):
        train(model=(model := seeded(Line)), trainer=trainer)
    assert_close(model, seeded(Line), 0)


@slow
def test_the_users_own_errors_come_back_and_cause_no_restart(logdir):
    (trainer := on_cluster(ThreadCluster(2, max_restarts=3))).add_hook(FailsInTower(3, step=1))
    with pytest.raises(tf.TowerError, match=r"(?s)tower 3.*jobs\.py.*ZeroDivisionError"):
        train(trainer=trainer)
    with pytest.raises(Crash) as caught:
        train(crash_at(1), trainer=on_cluster(ThreadCluster(2, max_restarts=3)))
    assert "kit.py" in str(caught.value.__cause__) and "Restart" not in (logdir / "log.log").read_text()


@slow
def test_ctrl_c_in_the_caller_saves_and_the_run_can_go_on_locally(logdir):
    def interrupt(self, caller=os.getpid()):  # noqa: B008
        if self.global_step == 3 and os.getpid() != caller:
            os.kill(caller, signal.SIGINT)
            wait_until(lambda: self.trainer.stop_signals.received)

    def run(trainer):
        fields = {"model": seeded(Noisy), "kind": tf.AutoResumeTrainConfig, "max_epoch": 3}
        return train(tf.ModelSaver(), on(trigger_step=interrupt), trainer=trainer, **fields)

    with pytest.raises(KeyboardInterrupt):
        run(on_cluster(ThreadCluster(2)))
    assert checkpoints_in(logdir) == [2, 3]
    assert_close(run(sync(4)).model, train(model=seeded(Noisy), trainer=sync(4), max_epoch=3).model, 1e-4)


def test_what_cannot_run_on_a_cluster_is_refused_before_anything_starts():
    with pytest.raises(ValueError, match="neither on a cluster"):
        tf.AsyncMultiGPUTrainer(2, cluster=ThreadCluster())
    with pytest.raises(TypeError, match="RayCluster"):
        tf.SimpleTrainer(cluster="ray")
    with pytest.raises(TooFewResources, match=r"needs 3 worker.*room for 2"):
        train(trainer=on_cluster(ThreadCluster(3)))
    with pytest.raises(ValueError, match="one thing"):
        train(trainer=tf.SyncMultiGPUTrainer(4, devices=1, cluster=ThreadCluster(2)))
    with pytest.raises(ValueError, match="counts, not lists"):
        train(trainer=tf.SyncMultiGPUTrainer(4, devices=[torch.device("cpu")], cluster=ThreadCluster()))
    (locked := on()).lock = threading.Lock()
    with pytest.raises(TypeError, match=r"(?s)On cannot be sent.*_before_train"):
        train(locked, trainer=on_cluster(ThreadCluster()))


@slow
def test_predictions_and_the_inputs_of_a_skipped_step_come_back(logdir):
    x, y = line_data(21)
    trainer, model = on_cluster(ThreadCluster(2)), seeded(Line)
    made = trainer.predict(model, line_flow(4, 21, shuffle=False), ["prediction"])["prediction"]
    assert_close(torch.tensor(made), model.linear(torch.tensor(x))[:, 0].detach())
    x[15] = torch.nan
    flow = tf.BatchData(tf.DataFromArrays(x, y, shuffle=False), 2)
    train(model=model, trainer=trainer, dataflow=flow, max_epoch=9, max_steps=3, on_nonfinite="skip")
    assert (trainer.global_step, trainer.monitors.get_latest("skipped_steps")) == (3, 1)
    assert torch.load(logdir / "nonfinite-2.pt", weights_only=True)["towers"][3]["x"][1].isnan().all()
