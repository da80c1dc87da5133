"""The sharded trainer on GPUs, against the plain loop on the CPU. No model has dropout, as a card draws otherwise."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import towerflow as tf
from tests.gpu.kit import needs_two_cards, on_gpus
from tests.gpu.test_ending import assert_ended, kill_worker
from tests.support.kit import (
    Crash,
    assert_close,
    checkpoints_in,
    crash_at,
    line_flow,
    on,
    seeded,
    sync,
    train,
    wait_until,
)
from tests.support.plain_loop import plain_loop
from tests.support.sharded_models import Block, Deep, token_batches, token_flow
from tests.support.simulated_gpu.kernels import CARDS_VARIABLE

pytestmark = pytest.mark.gpu
Sharded = tf.SyncMultiGPUTrainerSharded


@pytest.fixture(autouse=True)
def three_cards_in_full_precision(monkeypatch):
    monkeypatch.setenv(CARDS_VARIABLE, "3")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Steady(Block):
    def __init__(self):
        super().__init__()
        self.drop = nn.Identity()


class Reader(nn.Module):
    """Takes lengths that must stay on the host, lets cuDNN move its weights, and has a complex parameter."""

    def __init__(self):
        super().__init__()
        self.rnn, self.turn = nn.RNN(7, 7, batch_first=True), nn.Parameter(torch.full([7], 1 + 0.5j))

    def forward(self, x, lengths):
        assert lengths.is_cpu
        self.rnn.flatten_parameters()
        packed = self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[0]
        return x + (pad_packed_sequence(packed, batch_first=True)[0] * self.turn).imag


class Awkward(Deep):
    """Each tower runs other blocks. It also recomputes a unit, uses a weight outside its unit, and writes to one."""

    def __init__(self):
        super().__init__(Steady)
        self.reader = Reader()

    def body(self, x, tokens):
        for index in tokens[0, : tokens[0, 0] % 4].tolist():
            x = self.blocks[index % 3](x)
        x, lengths = x + self.blocks[1].linear.bias, torch.arange(4, 4 - len(x), -1)
        if not self.training:
            return self.reader(x, lengths)
        with torch.no_grad():
            self.scale.clamp_(max=0.9)
        return checkpoint(self.reader, x, lengths, use_reentrant=True)


@pytest.mark.parametrize(
    ("cards", "offload"),
    [
        pytest.param([1], False, id="one-card"),
        pytest.param([0, 1], True, id="two-cards-offloaded", marks=pytest.mark.slow),
        pytest.param([0, 1, 2], False, id="three-cards", marks=pytest.mark.slow),
        pytest.param([0, 0], False, id="two-ranks-on-one-card", marks=pytest.mark.slow),
    ],
)
def test_training_and_callbacks_equal_the_plain_loop(cards, offload):
    def look(self):
        shards = self.trainer.train_session.pool.worker.shards
        state = (entry["exp_avg"] for entry in shards.states[0].values())
        seen["pieces"] = {tensor.device.type for tensor in (*shards.weights, *state)}
        with self.trainer.whole_model():
            seen["whole"] = copy.deepcopy(model.state_dict())
            seen["devices"] = {parameter.device for parameter in model.parameters() if parameter.data_ptr()}

    devices = [torch.device("cuda", card % torch.cuda.device_count()) for card in cards]
    model, seen, ema = seeded(Awkward), {}, tf.WeightEMA(0.5)
    first = plain_loop(model, token_batches(), 4, 1, 7, clip=0.5)[0].state_dict()
    wanted, optimizer, _ = plain_loop(model, token_batches(), 4, 2, 7, clip=0.5)
    home = torch.device("cpu" if offload else "cuda:0")
    batches = [
        [tokens[:rows], y[:rows] % 4 + 4] for rows, (tokens, y) in zip([3, 1, 2, 3], token_batches(), strict=False)
    ]
    validation = tf.DataParallelInferenceRunner(batches, tf.ScalarStats("loss"), weights=ema)
    trainer = Sharded(4, devices=devices, units=[Steady, Reader], offload=offload)
    fields = {"dataflow": token_flow(), "steps_per_epoch": 2, "clip_grad_norm": 0.5}
    train(ema, validation, on(trigger_epoch=look), model=model.to(home), trainer=trainer, **fields)

    assert_close(model, wanted, 1e-4)
    assert_close(trainer.state_dict()["optimizer"]["state"], optimizer.state_dict()["state"], 1e-4)
    assert_close(seen["whole"], wanted, 1e-4)
    assert seen["pieces"] == {"cpu" if offload else "cuda"} and seen["devices"] == {devices[0]}
    assert {tensor.device for tensor in model.state_dict().values()} == {home}
    wanted.load_state_dict({name: (first[name] + value) / 2 for name, value in wanted.state_dict().items()})
    assert_close(ema.average, dict(wanted.state_dict()), 1e-4)
    total = sum(wanted.eval()(*map(torch.as_tensor, batch))["loss"].item() * len(batch[1]) for batch in batches)
    assert trainer.monitors.get_latest("validation_loss") == pytest.approx(total / 9, 1e-3)


class Layers(tf.ModelDesc):
    """All its weights are in units, and the first is frozen. Its loss is small enough for fp16's first scale."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        self.layers[0].requires_grad_(False)

    def forward(self, x, y):
        prediction = self.layers(x)[:, 0]
        return {"loss": F.mse_loss(prediction.float(), y) / 100, "bytes": prediction.itemsize}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=3, momentum=0.9)


DATA = list(line_flow(shuffle=False))


@pytest.mark.slow
@needs_two_cards
def test_bf16_equals_the_plain_loop_and_no_step_waits_for_the_card():
    def watch(self):
        torch.cuda.set_sync_debug_mode("error" if self.global_step < 3 else "default")

    fields = {"dataflow": DATA, "steps_per_epoch": 4, "clip_grad_norm": 1, "precision": "bf16"}
    try:
        trainer = train(on(trigger_step=watch), model=seeded(Layers), trainer=on_gpus(4, 2, Sharded), **fields)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.monitors.get_latest("bytes") == 2
    assert_close(trainer.model, plain_loop(seeded(Layers), DATA, 4, 4, 7, clip=1, autocast=torch.bfloat16)[0], 1e-3)
    assert_ended("destroyed")


@pytest.mark.slow
def test_in_fp16_all_devices_skip_a_step_in_which_one_overflows():
    data = [DATA[0], [DATA[1][0], DATA[1][1] * 1e4], *DATA]
    fields = {"dataflow": data, "steps_per_epoch": 4, "precision": "fp16"}
    trainer = train(model=seeded(Layers), trainer=on_gpus(2, 2, Sharded, offload=True), **fields)
    assert trainer.monitors.get_latest("bytes") == 2
    assert_close(trainer.model, plain_loop(seeded(Layers), DATA, 2, 3, 7)[0], 1e-3)


class Overwriting(Layers):
    def before_update(self):
        self.calls = getattr(self, "calls", 0) + 1
        self.layers[0].bias.data.fill_(self.calls / 10)


def test_an_offloaded_weight_is_not_changed_while_the_card_still_reads_it():
    trainer = train(model=seeded(Overwriting), trainer=on_gpus(1, 1, Sharded, offload=True), dataflow=DATA)
    assert_close(trainer.model, plain_loop(seeded(Overwriting), DATA, 1, 10, 7)[0], 1e-4)


@pytest.mark.slow
@needs_two_cards
def test_a_meta_model_survives_a_killed_worker_and_resumes_on_other_devices_and_trainers(logdir):
    def launch(trainer, *callbacks):
        with torch.device("meta"):
            model = Deep(Steady)
        fields = {"dataflow": token_flow(), "steps_per_epoch": 1, "max_epoch": 5, "kind": tf.AutoResumeTrainConfig}
        return train(tf.ModelSaver(), *callbacks, model=model, trainer=trainer, **fields).model

    def kill_once_saved(self):
        wait_until(lambda: checkpoints_in(logdir) == [1], 60)
        kill_worker(self)

    start = Deep(Steady)
    note_start = on(before_train=lambda self: start.load_state_dict(self.trainer.model.state_dict()))
    with pytest.raises(tf.TowerError, match="SIGKILL"):
        launch(on_gpus(2, 2, Sharded), note_start, on(trigger_epoch=kill_once_saved))
    assert_ended("aborted")
    for step, trainer in enumerate([on_gpus(2, 1, Sharded, offload=True), sync(2, 1, Sharded), on_gpus(2, 1)], 2):
        with pytest.raises(Crash):
            launch(trainer, crash_at(step + 1))
        assert checkpoints_in(logdir)[-1] == step
    end = Deep(Steady)
    launch(on_gpus(2, 1, Sharded), on(after_train=lambda self: end.load_state_dict(self.trainer.model.state_dict())))
    assert_close(end, plain_loop(start, token_batches(), 2, 5, 7)[0], 1e-4)
