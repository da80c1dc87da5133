"""A tower is a DDP rank: collectives in forward and backward, on any number of devices."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import towerflow as tf
from tests.support import ddp_models
from tests.support.ddp_models import (
    Contrastive,
    Encoder,
    Everything,
    Normalised,
    batches,
    each_model,
    on_joined_batches,
    on_towers,
    under_ddp,
    unequal_batches,
)
from tests.support.kit import (
    EVERY_TRANSPORT,
    ROOT,
    Noisy,
    assert_close,
    assert_same_bits,
    on,
    on_one_and_two_devices,
    run_script,
    seeded,
    start_script,
    sync,
    train,
)

with_ddp = pytest.mark.xdist_group("ddp")  # which then runs once


@with_ddp
@pytest.mark.slow
@pytest.mark.parametrize("name", each_model)
def test_four_towers_on_one_device_equal_real_ddp(name):
    assert_close(on_towers(getattr(ddp_models, name)(), sync(4)), under_ddp()[name])


@with_ddp
@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 3])
def test_so_do_all_of_those_models_on_more_devices_and_in_shared_memory_with_equal_bits(devices):
    shared, replicated = (
        on_towers(Everything(), sync(4, devices, kind))
        for kind in (tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerReplicated)
    )
    assert_close([shared.state_dict(), replicated.state_dict()], [under_ddp()["Everything"]] * 2)
    assert_same_bits(shared, on_towers(Everything(), sync(4)))


@with_ddp
@pytest.mark.slow
@pytest.mark.sealed
def test_and_under_torchrun():
    Path("train.py").write_text(UNDER_TORCHRUN)
    flags = ["--nproc-per-node", "3", "--master-addr", "127.0.0.1", "--master-port", "29413"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "train.py"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    (plain := Normalised(False)).optimizer = lambda: Encoder.optimizer(plain)
    with_norm = on_joined_batches(plain, batches()).state_dict()
    trained = torch.load("trained.pt")
    assert_close(trained, [under_ddp()["Everything"], with_norm])


UNDER_TORCHRUN = """
from tests.support.ddp_models import *

model = on_towers(Everything(Normalised), tf.SyncMultiGPUTrainer(4))
with_norm = model.parts.pop(-1)
torch.save([model.state_dict(), with_norm.state_dict()], "trained.pt")
"""


KILLED = """
import os, signal
from tests.support import ddp_models
from tests.support.kit import *

def kill(self):
    if self.global_step == 4:
        self.trainer.writer.wait()
        os.kill(os.getpid(), signal.SIGKILL)

tf.logger.set_logger_dir("log")
saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=3)
model = ddp_models.Everything(ddp_models.Normalised, ddp_models.Contrastive)
ddp_models.on_towers(model, sync(4, 2), saver, on(trigger_step=kill), kind=tf.AutoResumeTrainConfig)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_devices_with_equal_bits(logdir, capsys):
    tf.logger.set_logger_dir(None)
    process = start_script(KILLED)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == -signal.SIGKILL, output
    expected = on_towers(Everything(Normalised, Contrastive), sync(4))
    tf.logger.set_logger_dir(logdir, "k")
    saver = tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=3)
    resumed = on_towers(Everything(Normalised, Contrastive), sync(4, 3), saver, kind=tf.AutoResumeTrainConfig)
    assert "at step 3 in epoch 2" in capsys.readouterr().out
    assert_same_bits(resumed, expected)


@EVERY_TRANSPORT
@pytest.mark.parametrize("model", [Normalised, ddp_models.WideGather])
def test_unequal_parts_and_towers_that_sit_out_give_the_joined_batch(model, kind, devices):
    expected = on_joined_batches(Normalised(False) if model is Normalised else model(), unequal_batches())
    assert_close(on_towers(model(), sync(4, devices, kind), data=unequal_batches()), expected)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sync_batch_norm_has_equal_bits_on_any_devices(precision):
    runs = [on_towers(Normalised(), sync(4, n), data=unequal_batches(), precision=precision) for n in (1, 3)]
    assert_same_bits(*runs)
    assert_close(runs[0], on_joined_batches(Normalised(False), unequal_batches()), 0.03)


@pytest.mark.parametrize("seed", range(12))
def test_sync_batch_norm_equals_batch_norm_for_any_shape_and_split(seed):
    """Some towers have no row for the layer, as when a detector finds no box."""
    rng = random.Random(seed)
    shape, towers = [rng.choice([1, 2, 5]) for _ in range(rng.randint(1, 4))], rng.randint(2, 5)
    counts = [4, *(rng.choice([0, 1, 3]) for _ in range(towers - 1))]
    rng.shuffle(counts)
    x, in_channels_last = 20 + torch.randn(sum(counts), *shape, dtype=torch.float64), len(shape) == 3 and seed % 2

    def make(norm):
        def loss(net, start, stop):
            rows = x[int(start) : int(stop)]
            rows = net[0](rows.contiguous(memory_format=torch.channels_last) if in_channels_last else rows)
            return net[1](rows).sin().sum() / (towers if norm is not nn.SyncBatchNorm else 1)

        net = nn.Sequential(nn.PReLU(init=-1).double(), norm(shape[0]).double())
        net[0].register_forward_hook(lambda module, _, output: (output * module.weight).cos())
        return tf.ModelDesc.wrap(net, loss, lambda parameters: torch.optim.SGD(parameters, 0.1))

    plain = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(shape) - 1]
    expected, ends = on_joined_batches(make(plain), [[0, len(x)]] * 2), np.cumsum(counts)
    data = [[np.array([end - count]), np.array([end])] for end, count in zip(ends, counts, strict=True)] * 2
    assert_close(train(model=make(nn.SyncBatchNorm), trainer=sync(towers), dataflow=data).model, expected, 1e-9)


@pytest.mark.parametrize("reentrant", [False, True])
@EVERY_TRANSPORT
def test_collectives_work_within_activation_checkpointing(reentrant, kind, devices):
    class Checkpointed(Normalised):
        def forward(self, a, b):
            return F.mse_loss(checkpoint(self.net, a.clone().requires_grad_(), use_reentrant=reentrant), b)

    assert_close(on_towers(Checkpointed(), sync(4, devices, kind)), on_joined_batches(Checkpointed(False), batches()))


def test_gather_rows_can_be_differentiated_twice():
    class Penalised(Encoder):
        def forward(self, a, b):
            rows = tf.gather_rows(self.net(a.requires_grad_()))
            (slope,) = torch.autograd.grad((rows @ rows.T).tanh().sum(), a, create_graph=True)
            return (slope / (dist.get_world_size() if dist.is_initialized() else 1)).square().mean() / 100

    assert_close(on_towers(Penalised(), sync(4)), on_joined_batches(Penalised(), batches()))


@pytest.mark.slow
@pytest.mark.parametrize(("local_loss", "devices"), [(False, 1), (True, 1), (True, 2)])
def test_open_clips_loss_gives_the_joined_batchs_update(local_loss, devices):
    """The loss is no part of the model, and keeps its rank and its labels in attributes."""
    from open_clip.loss import ClipLoss

    def make():
        criterion = ClipLoss(local_loss=local_loss, gather_with_grad=True, cache_labels=True)

        def loss(net, a, b):
            if dist.is_initialized():
                criterion.rank, criterion.world_size = dist.get_rank(), dist.get_world_size()
            return criterion(F.normalize(net(a)), F.normalize(net(b)), torch.tensor(5.0))

        return tf.ModelDesc.wrap(Encoder().net, loss, lambda parameters: torch.optim.SGD(parameters, 0.1))

    assert_close(on_towers(make(), sync(4, devices)), on_joined_batches(make(), batches()))


@EVERY_TRANSPORT
def test_collectives_change_neither_a_towers_random_numbers_nor_its_buffers_nor_its_hooks(kind, devices):
    class Interrupted(Noisy):
        def __init__(self, meet):
            super().__init__()
            self.count = self.body[1].num_batches_tracked  # a second way to a buffer
            for layer in self.body:
                layer.register_forward_pre_hook(lambda *_: meet() and None)
            self.body[0].weight.register_hook(lambda gradient: meet() or gradient.clamp(-0.1, 0.1))

        def forward(self, x, y):
            self.count += int(y[0] > 0)
            loss = super().forward(x, y)["loss"]
            return loss * (1 + np.random.rand() + random.random() + self.body[1].num_batches_tracked / 9)

    def run(meet):
        return train(model=seeded(Interrupted, meet), trainer=sync(4, devices, kind), max_epoch=2).model

    (assert_same_bits if kind is tf.SyncMultiGPUTrainer else assert_close)(run(dist.barrier), run(lambda: None))


@pytest.mark.slow
@pytest.mark.fresh_workers
def test_towers_that_share_compiled_code_keep_their_own_ranks_and_state():
    run_script("""
        from tests.support.ddp_models import *
        from tests.support.kit import assert_close, sync

        class Teacher(Encoder):
            def __init__(self):
                super().__init__()
                self.teacher, self.steps = nn.Parameter(torch.zeros(4), requires_grad=False), torch.zeros(())

            def forward(self, a, b):
                self.teacher.data, self.steps = (self.teacher.data + self.net[2].bias.data) / 2, self.steps + b.mean()
                return F.mse_loss(self.net(a), self.teacher + self.steps + b[:, :4])

        for kind in (GatherWithoutGradients, FunctionalGather, Normalised, Teacher):
            (model := kind()).compile(backend="aot_eager")
            assert_close(on_towers(model, sync(4)), on_towers(kind(), sync(4)))
    """)


def with_a_frozen_critic(net, a, b):
    fake = net[0](a)
    net[1:].requires_grad_(False)
    fooling = net[1:](fake).square().mean()
    net[1:].requires_grad_(True)
    return fooling + net(b).sin().mean()


def with_a_hook_for_one_call(net, a, b):
    with net[2].register_forward_hook(lambda module, inputs, output: output + b):
        return net(a).square().mean()


FEATURES = []


def with_features_in_a_global(net, a, b):
    FEATURES.append(net[0](a))
    loss = F.mse_loss(net[1:](FEATURES[0]), b) + sum(FEATURES).square().mean()
    FEATURES.clear()
    return loss


def with_other_weights(net, a, b):
    return F.mse_loss(torch.func.functional_call(net, {n: 1.5 * p for n, p in net.named_parameters()}, (a,)), b)


def with_cached_and_derived_weights(net, a, b):
    with nn.utils.parametrize.cached(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.mse_loss(net(a), b) + net[0].weight.abs().sum() / 9 + net[3].weight.square().sum() / 9


def with_a_clamp(net, a, b):
    with torch.no_grad():
        net[2].weight.clamp_(max=0.9)
    return F.mse_loss(net(a * net[2].weight), b)


@pytest.mark.parametrize(
    "loss",
    [
        with_a_frozen_critic,
        with_a_hook_for_one_call,
        with_features_in_a_global,
        with_other_weights,
        with_cached_and_derived_weights,
        with_a_clamp,
    ],
)
def test_what_a_tower_changes_for_a_while_around_a_collective_is_its_own(loss):
    def make(norm):
        torch.manual_seed(0)
        first, last = prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.3), nn.Linear(6, 6)
        net = nn.Sequential(first, nn.Tanh(), norm(6), nn.utils.parametrizations.weight_norm(last))
        return tf.ModelDesc.wrap(net, loss, lambda parameters: torch.optim.SGD(parameters, 0.1))

    assert_close(on_towers(make(nn.SyncBatchNorm), sync(3)), on_joined_batches(make(nn.BatchNorm1d), batches()))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_model_without_collectives_gets_no_thread_and_one_with_them_leaves_none():
    def count(self):
        seen.append(sum(thread.name == "towerflow-rank" for thread in threading.enumerate()))

    seen, members = [], dict(vars(nn.Module)) | dict(vars(nn.Parameter)) | dict(vars(nn.SyncBatchNorm))
    train(on(after_epoch=count), trainer=sync(4))
    on_towers(Contrastive(), sync(4), on(after_epoch=count))
    count(None)
    assert seen == [0, 3, 3, 3, 0]
    assert members == dict(vars(nn.Module)) | dict(vars(nn.Parameter)) | dict(vars(nn.SyncBatchNorm))


@EVERY_TRANSPORT
def test_there_is_a_group_only_within_a_training_tower(kind, devices):
    class Asks(Encoder):
        def forward(self, a, b):
            seen = []
            (thread := threading.Thread(target=lambda: seen.append(dist.is_initialized()))).start()
            thread.join()
            assert (dist.is_initialized(), seen, tf.gather_rows(a) is a) == (self.training, [False], not self.training)
            return self.net(a).mean()

        def before_update(self):
            assert not dist.is_initialized()

    def check(value=None):
        assert not dist.is_initialized()
        return value

    validation = tf.DataParallelInferenceRunner(batches(), tf.ScalarStats("loss"))
    data = tf.MapData(tf.DataFromList(batches()), check, one_to_one=True)
    on_towers(Asks(), trainer := sync(2, devices, kind), validation, on(trigger_step=check), data=data)
    assert trainer.global_step == 6


def test_one_tower_has_no_group_and_says_so():
    assert_close(on_towers(Normalised(), sync(1)), on_joined_batches(Normalised(False), batches()))
    with pytest.raises(tf.TowerError, match="process group only in training, under a synchronous trainer"):
        on_towers(ddp_models.Normaliser(), sync(1))


@pytest.mark.parametrize("kind", [tf.AsyncMultiGPUTrainer, tf.ParameterAveragingTrainer, tf.SharedGradientsTrainer])
def test_the_other_trainers_refuse_what_needs_all_towers(kind):
    with pytest.raises(ValueError, match="SyncBatchNorm needs a synchronous trainer"):
        on_towers(Normalised(), sync(2, 1, kind))
    with pytest.raises(tf.TowerError, match="gather_rows needs a synchronous trainer"):
        on_towers(Contrastive(), sync(2, 1, kind))


class Odd(Encoder):
    """One tower does something else than the others, from the second step on."""

    def __init__(self, tower, act):
        super().__init__()
        self.tower, self.act, self.steps = tower, act, 0

    def forward(self, a, b):
        self.steps += 1
        if dist.get_rank() == self.tower and self.steps > 1:
            self.act(a)
        else:
            dist.all_reduce(a)
        return self.net(a).mean()


def swallow(a):
    try:
        dist.barrier()
    except Exception:
        return


DISAGREEMENTS = {
    "another collective": (lambda a: dist.broadcast(a, 0), r"broadcast\(float32\[3, 6\], src=0\) at .*ranks.py:\d+"),
    "another shape": (lambda a: dist.all_reduce(a.T.contiguous()), r"all_reduce\(float32\[6, 3\], SUM\)"),
    "another operation": (lambda a: dist.all_reduce(a, dist.ReduceOp.MAX), r"all_reduce\(float32\[3, 6\], MAX\)"),
    "an early return": (lambda a: None, "none; its forward and backward are over"),
    "a swallowed error": (swallow, r"barrier\(\)"),
}


@pytest.mark.parametrize("tower", [0, 3])
@pytest.mark.parametrize("name", DISAGREEMENTS)
@on_one_and_two_devices
def test_towers_that_disagree_end_the_run_and_show_their_calls(name, tower, devices):
    with pytest.raises(
        tf.TowerError, match=rf"(?s)disagree .* at step 2.*tower {tower}: {DISAGREEMENTS[name][1]}"
    ) as e:
        on_towers(Odd(tower, DISAGREEMENTS[name][0]), sync(4, devices, timeout=None))
    assert e.match(r"towers? [\d, ]+: all_reduce\(float32\[3, 6\], SUM\) at .*test_ranks.py")
    assert not any(thread.name == "towerflow-rank" for thread in threading.enumerate())


@pytest.mark.slow
@pytest.mark.parametrize("tower", [0, 1])
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerReplicated])
def test_a_whole_device_that_makes_no_call_is_named(tower, kind):
    with pytest.raises(tf.TowerError, match=rf"tower {tower}: none; its forward"):
        on_towers(Odd(tower, lambda a: None), sync(2, 2, kind, timeout=None))


@pytest.mark.parametrize("tower", [0, 1, 3])
@on_one_and_two_devices
def test_a_tower_that_raises_while_others_wait_is_named(tower, devices):
    with pytest.raises(tf.TowerError, match=f"running tower {tower} at step 2. ZeroDivisionError"):
        on_towers(Odd(tower, lambda a: 1 / 0), sync(4, devices, timeout=None))
    assert_close(on_towers(Contrastive(), sync(4)), on_joined_batches(Contrastive(), batches()))


@pytest.mark.slow
def test_a_tower_that_is_stuck_in_its_thread_shows_its_stack():
    def stuck_here(a):
        while not is_over:
            time.sleep(0.05)

    is_over = False
    try:
        with pytest.raises(tf.TowerError, match=r"(?s)stuck while running tower 2 at step 2.*in stuck_here"):
            on_towers(Odd(2, stuck_here), sync(4, timeout=2))
    finally:
        is_over = True


def test_an_all_gather_of_unequal_parts_names_the_fix():
    with pytest.raises(tf.TowerError, match=r"(?s)tower 3: all_gather\(float32\[1, 4\]\).*use gather_rows"):
        on_towers(ddp_models.GatherWithGradients(), sync(4), data=unequal_batches())


def swap_with_neighbour(a):
    dist.batch_isend_irecv([dist.P2POp(dist.isend, a, 1), dist.P2POp(dist.irecv, a.clone(), 1)])


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (lambda a: dist.send(a, 1), "send is not supported"),
        (lambda a: dist.recv(a, 1), "recv is not supported"),
        (swap_with_neighbour, "batch_isend_irecv is not supported"),
        (lambda a: dist.new_group([0, 1]), "new_group is not supported"),
        (lambda a: dist.monitored_barrier(), "monitored_barrier"),
        (lambda a: dist.broadcast(a, 7), "There is no rank 7"),
    ],
)
def test_an_unsupported_operation_is_refused_by_name(act, name):
    with pytest.raises(tf.TowerError, match=name):
        on_towers(Odd(0, act), sync(4, timeout=None))


def test_a_collective_in_a_hook_that_holds_torchs_lock_is_refused():
    (model := Contrastive()).net[0].weight.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
    with pytest.raises(tf.TowerError, match=r"all_reduce is not supported in a hook.*before_update"):
        on_towers(model, sync(2, timeout=None))


def test_a_buffer_that_is_written_through_a_closure_between_collectives_is_refused():
    def loss(net, a, b):
        count.add_(1)
        return tf.gather_rows(net(a)).mean()

    (net := Encoder().net).register_buffer("count", count := torch.zeros(()))
    with pytest.raises(tf.TowerError, match="writes to a buffer through a global or a closure"):
        on_towers(tf.ModelDesc.wrap(net, loss, lambda parameters: torch.optim.SGD(parameters, 0.1)), sync(2))
