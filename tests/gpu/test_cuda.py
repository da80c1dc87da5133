"""Every trainer and callback on GPUs, real or simulated. With one card, two devices share it over gloo."""

import functools
import json
import os
import signal
import time

import numpy as np
import pytest
import torch

import towerflow as tf
from tests.callbacks import test_contract as contract
from tests.gpu.kit import needs_cuda_graphs, on_gpus
from tests.support import simulated_gpu
from tests.support.kit import Crash, Line, Noisy, assert_close, crash_at, line_data, line_flow, on, seeded, sync, train
from tests.support.other_loops import averaging_loop, sequential_loop, sharing_loop
from tests.support.plain_loop import plain_loop
from tests.train.test_averaging import DILOCO
from tests.train.test_failures import fail_in
from tests.train.test_synchronous import Convolutional, awkward_data
from towerflow.comm.distributed import Distributed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainerReplicated, tf.SyncMultiGPUTrainerParameterServer])
@pytest.mark.parametrize("devices", [1, 2])
def test_gpus_equal_the_plain_loop(kind, devices, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, data = seeded(Convolutional, "reshape"), awkward_data()[:2]
    expected = plain_loop(model, data, 4, 6, 7, split=True, clip=1)[0]
    runner = tf.DataParallelInferenceRunner(data, tf.ScalarStats("loss"))
    fields = {"dataflow": data, "split_batch": True, "clip_grad_norm": 1, "max_epoch": 3}
    train(runner, model=model, trainer=on_gpus(4, devices, kind), **fields)
    assert_close(model, expected, 1e-3)
    assert model.conv.weight.is_cpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_has_the_same_data_and_random_numbers(precision, logdir):
    fields = {"dataflow": line_flow(8), "max_epoch": 6, "precision": precision}
    expected = train(model=seeded(Noisy), trainer=on_gpus(2, 1), **fields).model
    fields["kind"] = tf.AutoResumeTrainConfig
    with pytest.raises(Crash):
        train(tf.ModelSaver(), crash_at(7), model=seeded(Noisy), trainer=on_gpus(2, 1), **fields)
    assert_close(train(tf.ModelSaver(), model=Noisy(), trainer=on_gpus(2, 1), **fields).model, expected, 1e-3)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_non_finite_loss_is_named_although_it_is_read_late(devices):
    assert "nan in tower 1 at step 4" in fail_in(1, lambda loss: loss * np.nan, on_gpus(2, devices))


@pytest.mark.parametrize("owners", [False, True])
def test_nccls_collectives_on_one_card_equal_the_plain_loop(owners, monkeypatch):
    """NCCL refuses two ranks on a card, so this is as much of it as one card can run."""

    def use_nccl(self):
        worker = self.trainer.train_session.pool.worker
        own = [0] * len(worker.runner.parameters) if owners else None
        worker.comm = Distributed(worker.control, worker.placement, worker.runner.parameters, own)
        assert "NCCL" in worker.comm.description
        sent = [torch.arange(5, device="cuda", dtype=torch.int32), torch.ones(2, 3, device="cuda")]
        worker.comm.all_reduce(sent)
        assert [message.sum().item() for message in worker.comm.all_gather(sent)] == [10, 6]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, data = seeded(Convolutional, "reshape"), awkward_data()[:2]
    expected = plain_loop(model, data, 4, 6, 7, split=True, clip=1)[0]
    fields = {"dataflow": data, "split_batch": True, "clip_grad_norm": 1, "max_epoch": 3}
    train(on(setup_graph=use_nccl), model=model, trainer=on_gpus(4, 1), **fields)
    assert_close(model, expected, 1e-3)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_step_waits_for_the_gpu(precision, staged):
    def watch(self):
        torch.cuda.set_sync_debug_mode("error" if 2 <= self.global_step < 9 else "default")

    flow = tf.StagingInput(tf.QueueInput(line_flow())) if staged else line_flow()
    fields = {"dataflow": flow, "steps_per_epoch": 10, "clip_grad_norm": 1, "precision": precision}
    try:
        assert train(on(trigger_step=watch), model=Noisy(), trainer=on_gpus(2, 1), **fields).global_step == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("staged", [False, True])
def test_batches_arrive_whole_while_the_host_runs_far_ahead(staged):
    class Slow(Line):
        def forward(self, x):
            torch.cuda._sleep(10_000_000)
            return {"loss": self.linear.weight.sum() * 0, "square": x.mean() ** 2, "spread": x.max() - x.min()}

    flow = tf.MapData(
        tf.DataFromList([[n] for n in range(60)], False), lambda dp: [np.full(2**20, dp[0], "f")], one_to_one=True
    )
    monitors = train(model=Slow(), trainer=on_gpus(1, 1), dataflow=tf.StagingInput(flow) if staged else flow).monitors
    assert monitors.get_latest("square") == pytest.approx(np.mean(np.arange(60) ** 2), 1e-4)
    assert monitors.get_latest("spread") == 0


def test_the_memory_cap_holds_for_the_launch_and_running_out_names_the_fix():
    class Greedy(Line):
        def forward(self, x, y):
            torch.empty(size, dtype=torch.uint8, device=x.device)
            return super().forward(x, y)

    size = torch.cuda.get_device_properties(0).total_memory // 20
    torch.cuda.empty_cache()
    creator = tf.sesscreate.NewSessionCreator(config=tf.get_default_sess_config(0.04))
    with pytest.raises(tf.TowerError, match=r"out of memory\. Use more towers"):
        train(model=Greedy(), trainer=on_gpus(1, 1), session_creator=creator)
    assert train(model=Greedy(), trainer=on_gpus(1, 1)).global_step == 10


@pytest.mark.parametrize("first_on_gpu", [True, False])
def test_a_run_moves_between_gpu_and_cpu(first_on_gpu, logdir):
    class Adam(Line):
        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

    expected = train(model=seeded(Adam), max_epoch=4).model
    for trainer, epochs in zip([on_gpus(2, 1), sync()][:: 1 if first_on_gpu else -1], (2, 4), strict=True):
        train(tf.ModelSaver(), model=seeded(Adam), trainer=trainer, max_epoch=epochs, kind=tf.AutoResumeTrainConfig)
    assert_close(trainer.model, expected, 1e-4)


def test_a_killed_gpu_worker_is_named():
    def kill(self):
        os.kill(self.trainer.train_session.pool.supervisor.workers[0]._process.pid, signal.SIGKILL)

    with pytest.raises(tf.TowerError, match=r"tower 1.*SIGKILL"):
        train(on(trigger_step=kill), trainer=on_gpus(2, 2))


def test_the_real_card_reports_its_utilisation():
    class Busy(Line):
        def forward(self, x, y):
            torch.cuda._sleep(400_000_000)
            return super().forward(x, y)

    monitors = train(tf.GPUUtilizationTracker(), model=Busy(), trainer=on_gpus(1, 1)).monitors
    (name,) = (name for name in monitors.state_dict() if name.startswith("GPUUtil/"))
    assert 30 < monitors.get_latest(name) <= 100


@pytest.mark.parametrize(
    ("towers", "mode"), [(2, True), pytest.param(1, "reduce-overhead", marks=needs_cuda_graphs), (2, "reduce-overhead")]
)
def test_a_compiled_model_equals_the_plain_loop(towers, mode):
    model, data = seeded(Line), list(line_flow(shuffle=False))
    fields = {"dataflow": data, "steps_per_epoch": 5}
    expected = plain_loop(model, data, towers, 5, 7)[0]
    loss = train(model=seeded(Line), trainer=on_gpus(towers, 1), **fields).monitors.get_latest("loss")
    torch.compiler.reset()
    (counts := torch._dynamo.utils.counters["stats"]).clear()
    trainer = train(model=model, trainer=on_gpus(towers, 1), compile=mode, **fields)
    assert counts["unique_graphs"] >= 1
    assert_close(model, expected, 1e-4)
    assert trainer.monitors.get_latest("loss") == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize("devices", [1, 2])
def test_predictors_averages_and_memory_trackers(devices, logdir):
    ema, asker = tf.WeightEMA(0.5), on(trigger=lambda self: answers.extend(predict(self, d) for d in (0, -1)))
    runner = tf.DataParallelInferenceRunner(line_flow(), tf.ScalarStats("loss"), weights=ema)
    answers, (x, y) = [], line_data()

    def predict(callback, device):
        return callback.trainer.get_predictor(["x", "y"], ["loss"], device)(x, y)[0]

    class Hungry(Noisy):
        def forward(self, x, y):
            torch.empty(10**9, dtype=torch.uint8, device=x.device)
            return super().forward(x, y)

    trainer = train(ema, runner, asker, tf.GPUMemoryTracker(), model=Hungry(), trainer=on_gpus(2, devices))
    live = trainer.model.eval()(torch.tensor(x), torch.tensor(y))["loss"].item()
    assert answers == pytest.approx([live, live], 1e-4)
    config = tf.PredictConfig(Noisy(), output_names="loss", session_init=tf.SmartInit(logdir / "ema.pt"))
    assert (offline := tf.OfflinePredictor(config)).device.type == "cuda"
    assert offline(x, y)[0] == pytest.approx(trainer.monitors.get_latest("validation_loss"), 1e-4)
    sharing = devices if torch.cuda.device_count() == 1 else 1
    assert 1000 * sharing < trainer.monitors.get_latest("PeakMemory(MB)/gpu:0") < 1500 * sharing


def test_the_profiler_sees_kernels(logdir):
    train(tf.ProfilerWindow(2, 2), trainer=on_gpus(2, 1))
    events = json.loads((logdir / "profile-3-4.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::_fused_sgd_" for event in events)
    assert simulated_gpu.is_installed() or any(event.get("cat") == "kernel" for event in events)  # the driver's part


@pytest.mark.parametrize("devices", [1, 2])
def test_every_callback_resumes(devices):
    def run(folder, **keywords):
        callbacks = [contract.make(kind) for kind in contract.CALLBACKS]
        return contract.outcome(contract.launch(folder, callbacks, devices=["cuda"] * devices, **keywords), folder)

    with pytest.raises(Crash):
        run("broken", crash=[crash_at(8)])
    assert_close(run("broken")[1], run("unbroken")[1], 1e-4)


THRESHOLD = 0.0031
OTHER_TRAINERS = {
    "asynchronous": (
        functools.partial(tf.AsyncMultiGPUTrainer, max_staleness=0),
        lambda model, data: sequential_loop(model, data, 3, 6, 1 / 3),
    ),
    "averaging": (
        functools.partial(tf.ParameterAveragingTrainer, averaging_frequency=4, outer_optimizer=DILOCO),
        lambda model, data: averaging_loop(model, data, 3, 6, (4, 6), outer=DILOCO),
    ),
    "sharing": (
        functools.partial(tf.SharedGradientsTrainer, threshold_algorithm=tf.FixedThresholdAlgorithm(THRESHOLD)),
        lambda model, data: sharing_loop(model, data, 3, 6, THRESHOLD),
    ),
    "bf16": (
        functools.partial(tf.SyncMultiGPUTrainerReplicated, compression="bf16"),
        lambda model, data: plain_loop(model, data, 3, 6, 7)[0],
    ),
}


class Steady(Line):
    """Has convolutions and buffers, and draws nothing, as a GPU's generator is not the CPU's."""

    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 2, 1, 1, bias=False), torch.nn.BatchNorm2d(3))

    def forward(self, x, y):
        return super().forward(self.body(x[..., None, None]).mean((2, 3)), y)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", OTHER_TRAINERS)
def test_the_other_trainers_equal_their_plain_loops_across_a_crash(name, devices, logdir, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (kind, loop), data = OTHER_TRAINERS[name], list(line_flow(shuffle=False))

    def run(*more):
        runner = tf.DataParallelInferenceRunner(data, tf.ScalarStats("loss"))
        callbacks = [tf.PeriodicTrigger(callback, 3) for callback in (runner, tf.ModelSaver())]
        fields = {"dataflow": data, "steps_per_epoch": 6, "kind": tf.AutoResumeTrainConfig}
        return train(*callbacks, *more, model=seeded(Steady), trainer=on_gpus(3, devices, kind), **fields)

    with pytest.raises(Crash):
        run(crash_at(4))
    assert_close(run().model, loop(seeded(Steady), data), 2e-3 if name == "bf16" else 2e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_free_running_gpus_learn(precision):
    trainer = train(model=seeded(Steady), trainer=on_gpus(2, 2, tf.AsyncMultiGPU), max_epoch=30, precision=precision)
    losses = trainer.monitors.get_history("loss")
    assert losses[-1][1] < losses[0][1] / 2 and max(v for _, v in trainer.monitors.get_history("staleness")) > 0


def test_the_stats_count_the_gpus_time_and_not_the_hosts():
    class Busy(Line):
        def forward(self, x, y):
            torch.cuda._sleep(100_000_000)
            return super().forward(x, y)

    with on_gpus(1, 1).start(tf.TrainConfig(model=Busy())) as run:
        run.step(line_data())
        before, started = run.get_stats()["computation_time_ms"], time.perf_counter()
        for _ in range(10):
            run.step(line_data())
        stats, elapsed = run.get_stats(), 1000 * (time.perf_counter() - started)
        assert run.gradients()["linear.weight"].is_cuda
    assert 0.7 * elapsed < stats["computation_time_ms"] - before <= elapsed and stats["memory_usage_mb"] > 0
