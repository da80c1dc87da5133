"""Steps whose loss or gradient is not finite."""

import copy
import re

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    TWO,
    Crash,
    Line,
    Noisy,
    assert_close,
    assert_same_bits,
    crash_at,
    line_data,
    seeded,
    stats_in,
    sync,
    train,
)
from tests.support.plain_loop import mean_loss, plain_loop
from towerflow.chief import bad_steps


class Rooted(Noisy):
    """A target of zero gives a finite loss, and a gradient that is not."""

    def forward(self, x, y):
        outputs = super().forward(x, y)
        return {"loss": outputs["loss"] + (outputs["prediction"] * y).abs().sqrt().mean()}


def poisoned(count, **faults):
    """`count` batches of four rows. `loss=[3]` makes batch 3's loss NaN, and `gradient=[5]` batch 5's gradient."""
    x, y = (array.reshape(count, 4, *array.shape[1:]).copy() for array in line_data(4 * count))
    x[faults.get("loss", []), 2, 1] = np.nan
    y[faults.get("gradient", []), 0] = 0
    return [[rows, targets] for rows, targets in zip(x, y, strict=True)]


def run(data, *callbacks, **fields):
    fields = {"model": seeded(Rooted), "on_nonfinite": "skip", **fields}
    return train(*callbacks, dataflow=tf.DataFromList(data, shuffle=False), **fields)


def plain_loop_without(steps, data, towers, model, **keywords):
    """The plain loop, in which those steps, counted from 1, find no samples."""
    empty = [part[:0] for part in data[0]]
    clean = [empty if index // towers + 1 in steps else batch for index, batch in enumerate(data)]
    return plain_loop(model, clean, towers, len(data) // towers, seed=7, **keywords)


@EVERY_TRANSPORT
def test_skipping_equals_the_plain_loop_without_those_steps(kind, devices, logdir):
    data = poisoned(32, loss=[0, 11], gradient=[22])
    trainer = run(data, trainer=sync(4, devices, kind), clip_grad_norm=1.0)
    model, optimizer, losses = plain_loop_without([1, 3, 6], data, 4, seeded(Rooted), clip=1.0)
    assert_close(trainer.model, model)
    assert_close(trainer.state_dict()["optimizer"]["state"], optimizer.state_dict()["state"])
    (stats,) = stats_in(logdir)
    assert stats["skipped_steps"] == 3 and stats["loss"] == pytest.approx(mean_loss(losses), rel=1e-5)
    for step in (1, 3, 6):
        dump = torch.load(logdir / f"nonfinite-{step}.pt", weights_only=True)
        for tower, (x, y) in enumerate(data[4 * step - 4 : 4 * step]):
            assert (
                dump["towers"][tower]["x"].numpy().tobytes() == x.tobytes()
                and (dump["towers"][tower]["y"].numpy() == y).all()
            )
    log = (logdir / "log.log").read_text()
    assert "'loss' is nan in tower 3 at step 3" in log and "At step 6, the gradient of 'loss' is not" in log
    assert "towerflow replay 6 " in log and str(logdir / "nonfinite-6.pt") in log


@pytest.mark.parametrize(("towers", "devices"), [(1, 1), (2, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_the_sharded_trainer_skips_too(towers, devices):
    data = poisoned(8, loss=[3], gradient=[4])
    trainer = run(data, trainer=sync(towers, devices, tf.SyncMultiGPUTrainerSharded))
    assert_close(trainer.model, plain_loop_without([3 // towers + 1, 4 // towers + 1], data, towers, seeded(Rooted))[0])


@pytest.mark.parametrize("towers", [1, 3])
def test_without_a_bad_step_it_changes_no_bit(towers):
    models = [run(poisoned(12), trainer=sync(towers), on_nonfinite=mode).model for mode in ("raise", "skip")]
    assert_same_bits(*models)


class Remembers(Line):
    """Its forward changes an attribute, a frozen parameter, a buffer's size and a metric."""

    def __init__(self):
        super().__init__()
        self.hidden, self.mean = 0, torchmetrics.MeanMetric(nan_strategy="disable")
        self.centre = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("seen", torch.zeros(0))
        self.updates = nn.Buffer(torch.zeros(()))

    def forward(self, x, y):
        self.hidden = 0.5 * self.hidden + x
        self.centre.data.lerp_(x.mean(0), 0.1)
        self.seen = torch.cat([self.seen, x[2, 1:2]])
        self.mean.update(x)
        return super().forward(self.hidden - self.centre + self.seen.mean(), y)

    def before_update(self):
        self.updates += 1


@pytest.mark.parametrize(("towers", "devices"), [(1, 1), (2, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerSharded])
def test_whatever_forward_has_changed_is_undone(towers, devices, kind):
    data = poisoned(6 * towers, loss=[0, 3 * towers - 1])
    skipped = run(data, model=seeded(Remembers), trainer=sync(towers, devices, kind)).model
    clean = data[towers : 2 * towers] + data[3 * towers :]
    other = run(clean, model=seeded(Remembers), trainer=sync(towers), on_nonfinite="raise").model
    assert_close(skipped, other)
    assert_close(
        [skipped.hidden, skipped.mean.compute(), skipped.updates],
        [other.hidden, other.mean.compute(), torch.tensor(4.0)],
    )


@pytest.mark.parametrize("make", [torch.optim.RMSprop, torch.optim.NAdam, torch.optim.Adagrad])
def test_an_infinite_loss_with_a_finite_gradient_is_skipped_under_any_optimizer(make):
    def loss(module, x, y):
        return (module(x)[:, 0] - y).square().mean() + torch.where(y[0] == 0, torch.inf, 0)

    data, net = poisoned(4, gradient=[1]), seeded(nn.Linear, 3, 1)
    plain, optimizer = (twin := copy.deepcopy(net)), make(twin.parameters())
    for x, y in data[:1] + data[2:]:
        optimizer.zero_grad()
        loss(plain, torch.tensor(x), torch.tensor(y)).backward()
        optimizer.step()
    run(data, model=tf.ModelDesc.wrap(net, loss, make), trainer=sync(1))
    assert_same_bits(net, plain)


@pytest.mark.parametrize("devices", [1, TWO])
def test_a_run_that_skips_resumes_exactly(devices, logdir):
    data, saver = poisoned(20, loss=[5, 6], gradient=[15]), lambda: tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=3)
    with pytest.raises(Crash):
        run(data, saver(), crash_at(5), kind=tf.AutoResumeTrainConfig, trainer=sync(2, devices))
    resumed = run(data, saver(), kind=tf.AutoResumeTrainConfig)
    tf.logger.set_logger_dir("straight")
    assert_same_bits(resumed.model, run(data).model)
    assert stats_in(logdir) == stats_in("straight") and stats_in(logdir)[0]["skipped_steps"] == 3


def test_twenty_in_a_row_end_the_run_and_the_files_are_bounded(logdir):
    nineteen = [*range(1, 20), *range(21, 40)]
    assert run(poisoned(41, loss=nineteen), trainer=sync(1)).monitors.get_latest("skipped_steps") == 38
    with pytest.raises(tf.TowerError, match=r"(?s)20 steps in a row, from step 2 on.*nonfinite-2.pt.*replay 2 "):
        run(poisoned(30, loss=list(range(1, 21))), trainer=sync(1))
    assert len(list(logdir.glob("nonfinite-*.pt"))) == 10


def test_a_large_step_keeps_the_faulty_tower(monkeypatch, logdir):
    monkeypatch.setattr(bad_steps, "_MOST_BYTES", 100)
    with pytest.raises(tf.TowerError, match="but for those of tower 0, 1, 3"):
        run(poisoned(8, loss=[6]), trainer=sync(4), on_nonfinite="raise")
    assert list(torch.load(logdir / "nonfinite-2.pt", weights_only=True)["towers"]) == [2]


TRAINERS = [tf.SyncMultiGPUTrainer, tf.SyncMultiGPUTrainerSharded]
OTHERS = [tf.AsyncMultiGPUTrainer, tf.ParameterAveragingTrainer, tf.SharedGradientsTrainer]


@pytest.mark.parametrize("kind", TRAINERS + OTHERS)
def test_the_error_names_the_step_as_dumps_and_checkpoints_do(kind, logdir):
    class InPlace(Rooted):
        def forward(self, x, y):
            return super().forward(x.mul_(2), y)

    data, each_step = poisoned(8, loss=[5]), tf.PeriodicTrigger(tf.ModelSaver(), every_k_steps=1)
    with pytest.raises(tf.TowerError, match="'loss' is nan in tower 1 at step 3") as caught:
        run(data, tf.DumpTensors("y"), each_step, model=InPlace(), trainer=sync(kind=kind), on_nonfinite="raise")
    (file,) = re.findall(r"are in (\S+)", str(caught.value))
    assert torch.load(file, weights_only=True)["towers"][1]["x"].numpy().tobytes() == data[5][0].tobytes()
    assert "towerflow replay 3 " in str(caught.value) and "inputs are not finite: 'x' in tower 1." in str(caught.value)
    assert sorted(path.name for path in logdir.glob("*-[23].*")) == ["DumpTensor-2.npz", "model-2.pt", "nonfinite-3.pt"]


@pytest.mark.parametrize("kind", OTHERS)
def test_trainers_without_a_common_update_refuse_to_skip(kind):
    with pytest.raises(ValueError, match="needs a synchronous trainer"):
        run(poisoned(4), trainer=sync(kind=kind))


def test_a_bad_gradient_is_traced_to_the_step_before_the_bad_loss(logdir):
    data = poisoned(8, gradient=[2])
    with pytest.raises(tf.TowerError, match=r"(?s)at step 3.*gradient of step 2\..*nonfinite-2.pt.*replay 2 "):
        run(data, on_nonfinite="raise")
    assert torch.load(logdir / "nonfinite-2.pt", weights_only=True)["towers"][0]["y"][0] == 0


def test_an_own_loop_sees_the_skipped_loss():
    data = poisoned(2, loss=[0])
    with sync(1).start(tf.TrainConfig(model=seeded(Line), on_nonfinite="skip")) as own:
        losses = [own.step(batch)["loss"] for batch in data]
    assert np.isnan(losses[0]) and losses[1] == seeded(Line)(*map(torch.tensor, data[1]))["loss"].item()


def test_in_fp16_only_a_bad_gradient_lowers_the_scale():
    def launch(**faults):
        trainer = run(poisoned(60, **faults), precision="fp16")
        assert all(tensor.isfinite().all() for tensor in trainer.model.state_dict().values())
        return trainer.monitors.get_latest("skipped_steps"), trainer.train_session.pool.worker.store.loss_scale

    overflows, scale = launch()
    assert overflows and scale == 2 ** (16 - overflows)
    assert launch(loss=[59]) == (overflows + 1, scale) and launch(gradient=[59]) == (overflows + 1, scale / 2)


def test_a_write_that_cannot_be_undone_is_named():
    class Codebook(Line):
        def forward(self, x, y):
            self.linear.bias.data.lerp_(x.mean(), 0.1)
            return super().forward(x, y)

    with pytest.raises(tf.TowerError, match=r"Skipping cannot help, as linear.bias is not finite"):
        run(poisoned(4, loss=[1]), model=Codebook(), trainer=sync(1))


@pytest.mark.parametrize("savers", [[], [tf.ModelSaver()]])
def test_a_bad_gradient_in_the_last_step_is_an_error(savers, logdir):
    with pytest.raises(tf.CheckpointError if savers else tf.TowerError, match=r"(?s)weights are not finite.*replay 2 "):
        run(poisoned(4, gradient=[3]), *savers, on_nonfinite="raise")
    assert torch.load(logdir / "nonfinite-2.pt", weights_only=True)["towers"][1]["y"][0] == 0


def test_a_batch_with_texts_and_paths_opens_without_running_code(logdir):
    class Named(Line):
        def forward(self, x, y, names, paths, ids):
            return super().forward(x, y)

    data = [[*batch, np.array([*"abcd"]), [logdir] * 4, [*np.arange(4)]] for batch in poisoned(1, loss=[0])]
    run(data, model=Named(), trainer=sync(1))
    saved = torch.load(logdir / "nonfinite-1.pt", weights_only=True)["towers"][0]
    assert (saved["names"], saved["paths"], saved["ids"]) == ([*"abcd"], [str(logdir)] * 4, [0, 1, 2, 3])
