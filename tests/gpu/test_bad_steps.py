"""On a GPU, a bad step is skipped without the host's knowledge, and is reported later."""

import pytest
import torch

import towerflow as tf
from tests.gpu.kit import needs_two_cards, on_gpus, only_simulated
from tests.support.kit import Line, assert_close, on, seeded, sync
from tests.support.simulated_gpu.stream import queue
from tests.train.test_bad_steps import Remembers, poisoned, run

pytestmark = pytest.mark.gpu


class Teacher(Line):
    """Has BatchNorm, a frozen parameter that forward moves, and a gradient that a target of zero spoils."""

    def __init__(self, make=torch.optim.AdamW):
        super().__init__()
        self.norm, self.centre, self.make = torch.nn.BatchNorm1d(3), torch.nn.Parameter(torch.zeros(3), False), make

    def forward(self, x, y):
        self.centre.data.lerp_(x.mean(0), 0.1)
        outputs = super().forward(self.norm(x) - self.centre, y)
        return outputs["loss"] + (outputs["prediction"] * y).abs().sqrt().mean()

    def optimizer(self):
        return self.make([p for p in self.parameters() if p.requires_grad], lr=0.01)


def with_momentum(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9, fused=True)


@pytest.mark.parametrize(
    ("model", "kind", "devices", "waits"),
    [
        (Teacher, tf.SyncMultiGPUTrainer, 1, False),
        (lambda: Teacher(with_momentum), tf.SyncMultiGPUTrainer, 1, False),
        (Teacher, tf.SyncMultiGPUTrainerSharded, 1, None),
        (lambda: Teacher(torch.optim.RMSprop), tf.SyncMultiGPUTrainer, 1, True),
        (Remembers, tf.SyncMultiGPUTrainer, 1, True),
        pytest.param(
            Teacher, tf.SyncMultiGPUTrainerParameterServer, 2, False, marks=[pytest.mark.slow, needs_two_cards]
        ),
    ],
)
def test_it_equals_the_cpus_run_and_waits_only_where_it_says_so(model, kind, devices, waits, logdir):
    data, counts = poisoned(20, loss=[0, 9], gradient=[13]), []
    counter = on(trigger_step=lambda self: counts.append(queue.waits.total()))
    trainer = run(data, counter, tf.GradientNormTracker(), model=seeded(model), trainer=on_gpus(2, devices, kind))
    assert ("has to wait for the GPU" in (logdir / "log.log").read_text()) == bool(waits)
    assert waits is not False or counts[2] == counts[-1]
    assert (
        torch.load(logdir / "nonfinite-5.pt", weights_only=True)["towers"][1]["x"].numpy().tobytes()
        == data[9][0].tobytes()
    )
    wanted = run(data, tf.GradientNormTracker(), model=seeded(model), trainer=sync())
    assert_close(trainer.model, wanted.model)
    assert_close(trainer.state_dict()["optimizer"]["state"], wanted.state_dict()["optimizer"]["state"])
    for name in ("skipped_steps", "loss", "grad_norm"):
        assert trainer.monitors.get_latest(name) == pytest.approx(wanted.monitors.get_latest(name), rel=1e-4)


@only_simulated
def test_the_inputs_are_still_there_when_the_error_comes_and_few_others_are_held(logdir):
    data, held = poisoned(120, loss=[7]), []
    look = on(
        trigger_step=lambda self: held.append(len(self.trainer.train_session.pool.worker.runner.recent_inputs._kept))
    )
    with pytest.raises(tf.TowerError, match=r"(?s)tower 1 at step 4\b.*nonfinite-4.pt"):
        run(data, look, model=Teacher(), trainer=on_gpus(2, 1), on_nonfinite="raise")
    dump = torch.load(logdir / "nonfinite-4.pt", weights_only=True)
    assert [dump["towers"][t]["x"].numpy().tobytes() for t in (0, 1)] == [data[t][0].tobytes() for t in (6, 7)]
    assert len(held) == 60 and max(held[:3]) <= 2 and max(held) < 15
