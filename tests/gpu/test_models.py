"""A model, an optimizer or a batch that trains on CPUs trains the same on GPUs, wherever its tensors were before."""

import pytest
import torch
from torch import nn

import towerflow as tf
from tests.gpu.kit import on_gpus
from tests.support.kit import (
    Crash,
    Line,
    assert_close,
    crash_at,
    line_data,
    line_flow,
    on,
    on_one_and_two_devices,
    seeded,
    sync,
    train,
)
from tests.support.plain_loop import plain_loop
from tests.train import test_any_tensor as unusual

pytestmark = pytest.mark.gpu
DATA = list(line_flow(shuffle=False))


class BufferInTwoModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(4))
        self.reader = nn.Module()
        self.reader.register_buffer("count", self.count)

    def forward(self, x):
        self.count += 0.1 * self.training
        return x + self.reader.count


class EmptyQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(0, 4))

    def forward(self, x):
        return torch.cat([x, self.queue])


PARTS = [unusual.TiedByMemory, unusual.ViewsOfAWeight, unusual.DifferentiableView, unusual.BuffersOnOneStorage]
PARTS += [BufferInTwoModules, EmptyQueue]


@on_one_and_two_devices
@pytest.mark.parametrize("name", ["sync", "averaging", "asynchronous"])
def test_tensors_that_share_memory_still_do_on_the_card_and_afterwards(name, devices, logdir):
    kind = {"sync": tf.SyncMultiGPUTrainer, **unusual.TRAINERS}[name]
    unusual.check_the_whole_life(PARTS, lambda: on_gpus(2, devices, kind), repeats=1 + (name == "asynchronous"))


def test_an_array_of_a_weight_is_refused():
    with pytest.raises(ValueError, match=r"view of parts\.0\.weight, which cannot follow"):
        train(model=unusual.Model(unusual.ArrayOfAWeight), trainer=on_gpus(1, 1), dataflow=[[unusual.BATCHES[0]]])


@on_one_and_two_devices
@pytest.mark.parametrize("is_kept", [False, True])
def test_the_log_warns_of_a_view_that_stays_on_the_host(is_kept, devices, capsys):
    model = Line()
    views = [model.linear.bias.data] * is_kept
    train(model=model, trainer=on_gpus(2, devices))
    assert ("shares memory with linear.bias, as" in capsys.readouterr().out) == bool(views)


class Halves(Line):
    def forward(self, x, y):
        return {**super().forward(x.mul_(0.5), y), "mean": x.mean()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_batch_that_is_on_the_card_already_is_copied_and_cast(dtype):
    x, y = torch.ones(4, 3, dtype=dtype, device="cuda"), torch.ones(4, dtype=dtype, device="cuda")
    for flow in ([[x, y]], tf.BatchData(tf.DataFromArrays(x, y), 4)):
        trainer = train(model=Halves(), trainer=on_gpus(1, 1), dataflow=flow, steps_per_epoch=4)
        assert trainer.monitors.get_latest("mean") == 0.5 and x.min() == 1


class KeepsOnHost(Line):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, y):
        self.last, self.total = x.mean(0).cpu(), self.total + x.mean(0)
        return super().forward(x, y)


@on_one_and_two_devices
@pytest.mark.parametrize("kind", [tf.SyncMultiGPUTrainer, tf.ParameterAveragingTrainer])
def test_forward_may_put_a_buffer_on_the_host(kind, devices):
    expected = train(model=seeded(KeepsOnHost), trainer=sync(2, 1, kind)).model
    assert_close(train(model=seeded(KeepsOnHost), trainer=on_gpus(2, devices, kind)).model, expected, 1e-4)


class Caches(Line):
    ramp = None

    def forward(self, x, y):
        if self.ramp is None:
            self.ramp = torch.arange(3, device=x.device)
        return super().forward(x * self.ramp / 2, y)


def test_a_tensor_that_forward_has_cached_goes_where_the_model_goes(logdir):
    (x, y), answers, fields = line_data(), [], {"dataflow": DATA, "kind": tf.AutoResumeTrainConfig}
    asker = on(trigger=lambda self: answers.append(self.trainer.get_predictor(["x", "y"], ["loss"], -1)(x, y)[0]))
    with pytest.raises(Crash):
        train(tf.ModelSaver(), crash_at(7), model=seeded(Caches), max_epoch=2, **fields)
    model = train(tf.ModelSaver(), asker, model=Caches(), trainer=on_gpus(2, 1), max_epoch=2, **fields).model
    assert model(torch.tensor(x), torch.tensor(y))["loss"].item() == pytest.approx(answers[-1], 1e-4)
    assert_close(model, plain_loop(seeded(Caches), DATA, 2, 10, 7)[0], 1e-4)
    assert train(model=model, trainer=on_gpus(2, 1)).global_step == 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam, torch.optim.NAdam, torch.optim.Adafactor])
def test_an_optimizer_that_the_model_keeps_follows_it_from_launch_to_launch(kind):
    class Keeps(Line):
        def __init__(self):
            super().__init__()
            self.kept = kind(self.parameters(), lr=0.05)

        def optimizer(self):
            return self.kept

    class Builds(Line):
        def optimizer(self):
            return kind(self.parameters(), lr=0.05)

    model, expected = seeded(Keeps), plain_loop(seeded(Builds), DATA, 2, 20, 7)[0]
    for trainer in (on_gpus(2, 1), sync(), on_gpus(2, 2), sync()):
        train(model=model, trainer=trainer, dataflow=DATA)
    assert_close(model, expected, 1e-4)


class Packs(Line):
    def forward(self, x, y):
        packed = nn.utils.rnn.pack_padded_sequence(x[None] * self.linear.weight, [1] * len(x))
        return super().forward(packed.data + torch.ones(3), y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sync", "asynchronous"])
def test_torchs_default_device_is_each_towers_own_card(name):
    kind = {"sync": tf.SyncMultiGPUTrainer, **unusual.TRAINERS}[name]
    model, expected = seeded(Packs), seeded(Packs)
    model.gain = expected.gain = 0.1
    train(model=expected, trainer=sync(2, 1, kind), dataflow=DATA)
    with torch.device("cuda"):
        train(model=model, trainer=on_gpus(2, 2, kind), dataflow=DATA)
    assert_close(model, expected, 1e-4)
