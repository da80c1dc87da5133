"""Parameters that `forward` writes to."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import towerflow as tf
from tests.support.kit import (
    EVERY_TRANSPORT,
    TWO,
    Crash,
    Line,
    assert_close,
    assert_same_bits,
    crash_at,
    on,
    seeded,
    sync,
    train,
)
from tests.train.test_forward_state import DATA, IN_ORDER, TRAINERS, validation


def move_through_data(teacher, student):
    teacher.data.mul_(0.5).add_(student.data, alpha=0.5)


def move_by_assignment(teacher, student):
    teacher.data = (teacher.data + student.data) / 2


@torch.no_grad()
def move_together(teacher, student):
    torch._foreach_lerp_([teacher], [student], 0.5)


class Distilled(Line):
    """The teacher begins to move at the third step, and a centre follows the tower's own data."""

    def __init__(self, move=move_through_data):
        super().__init__()
        self.teacher, self.move = copy.deepcopy(self.linear).requires_grad_(False), move
        self.centre = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, y):
        if self.training:
            self.steps += 1
            for pair in zip(self.teacher.parameters(), self.linear.parameters(), strict=True) if self.steps > 2 else ():
                self.move(*pair)
            self.move(self.centre, y.mean()[None])
        return super().forward(x, y)["loss"] + F.mse_loss(self.linear(x), self.teacher(x) + self.centre)


def as_buffers(model):
    """Buffers follow the same rule, by other code, which the tests of each trainer compare with a plain loop."""
    for module, name in ((model.teacher, "weight"), (model.teacher, "bias"), (model, "centre")):
        module.register_buffer(name, module._parameters.pop(name).detach())
    model.teacher.parameters = types.MethodType(nn.Module.buffers, model.teacher)
    return model


@pytest.mark.parametrize("move", [move_through_data, move_by_assignment, move_together])
@pytest.mark.parametrize("kind", [*list(TRAINERS.values())[:4], IN_ORDER], ids=TRAINERS)
def test_an_untrained_parameter_that_forward_moves_is_treated_as_a_buffer(kind, move):
    fields = {"dataflow": DATA, "max_epoch": 3}
    expected = train(model=as_buffers(seeded(Distilled, move)), trainer=sync(4, 1, kind), **fields).model
    assert_close(
        dict(train(model=seeded(Distilled, move), trainer=sync(4, 1, kind), **fields).model.state_dict()),
        dict(expected.state_dict()),
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*list(TRAINERS.values())[:4], IN_ORDER], ids=TRAINERS)
def test_it_survives_validation_and_a_resume_on_other_devices(kind, logdir):
    def run(devices, *more):
        callbacks = validation(), tf.PeriodicTrigger(tf.ModelSaver(), 5), *more
        return train(*callbacks, model=seeded(Distilled), trainer=sync(4, devices, kind), **fields).model

    fields = {"dataflow": DATA, "max_epoch": 3}
    expected = train(model=seeded(Distilled), trainer=sync(4, 1, kind), **fields).model
    fields["kind"] = tf.AutoResumeTrainConfig
    with pytest.raises(Crash):
        run(2, crash_at(6))
    (assert_same_bits if kind is tf.SyncMultiGPUTrainer else assert_close)(run(3), expected)


@EVERY_TRANSPORT
def test_a_teacher_that_a_step_hook_moves_reaches_every_device(kind, devices):
    def follow(self):
        move_through_data(self.trainer.model.teacher.weight, self.trainer.model.linear.weight)

    def run(trainer, *more):
        return train(on(trigger_step=follow), *more, model=seeded(Distilled, lambda *_: None), trainer=trainer).model

    assert_close(run(sync(2, devices, kind)), run(sync(2), tf.RunOp(lambda: None, run_step=True)))


@pytest.mark.parametrize("write", [lambda p: p.data.mul_(0.9), lambda p: p.detach().mul_(0.9), lambda p: p.data.sum()])
def test_a_trained_parameter_that_forward_changes_is_reported_at_that_step(write, capsys):
    class Shrinks(Line):
        def forward(self, x, y):
            self.has_written = write(self.linear.bias).ndim > 0
            return super().forward(x, y)

    train(on(trigger_step=lambda self: self.trainer.stop()), model=(model := Shrinks()))
    assert (
        "forward changes linear.bias, of which the towers have one copy" in capsys.readouterr().out
    ) == model.has_written


@pytest.mark.parametrize("devices", [1, TWO])
def test_a_teacher_outside_the_model_moves_once_a_step_and_survives_a_resume(devices, logdir):
    def make(is_outside):
        def loss(net, x, y):
            for pair in zip(teacher.parameters(), net.linear.parameters(), strict=True):
                move_through_data(*pair)
            return net(x, y)["loss"] + F.mse_loss(net.linear(x), teacher(x))

        net, teacher = seeded(Line), nn.Linear(3, 1).requires_grad_(False)
        net.holder = types.SimpleNamespace() if is_outside else teacher
        return tf.ModelDesc.wrap(net, loss, lambda parameters: torch.optim.SGD(parameters, 0.05))

    expected = train(model=make(False), trainer=sync(4), max_epoch=4).model
    for epochs in (2, 4):
        fields = {"trainer": sync(4, devices), "kind": tf.AutoResumeTrainConfig, "max_epoch": epochs}
        model = train(tf.ModelSaver(), model=make(True), **fields).model
    assert_close(model.linear, expected.linear)


def test_a_write_that_leaves_no_trace_is_found_at_the_first_step_or_reported_at_the_epochs_end(capsys):
    def unseen(teacher, student):
        teacher.detach().numpy()[:] = (teacher + student).detach().numpy() / 2

    train(model=seeded(Distilled, unseen), trainer=sync(2))
    warnings = [line for line in capsys.readouterr().out.splitlines() if "leaves no trace" in line]
    assert len(warnings) == 1 and "WARNING teacher.bias, teacher.weight changed during the last steps" in warnings[0]


def test_a_lasting_hook_that_forward_registers_on_a_parameter_is_refused():
    class Hooks(Line):
        def forward(self, x, y):
            self.handle = getattr(self, "handle", None) or self.linear.bias.register_hook(lambda gradient: -gradient)
            return super().forward(x, y)

    with pytest.raises(tf.TowerError, match="lasting hook on a parameter"):
        train(model=Hooks())


@pytest.mark.slow
@pytest.mark.parametrize("broadcasts", [False, True])
def test_an_asynchronous_tower_in_flight_does_not_undo_a_callbacks_write(broadcasts):
    def write(self):
        if self.global_step == 2:
            self.trainer.model.centre.data.fill_(1000)
            if broadcasts:
                self.trainer.broadcast()

    model = Distilled(lambda teacher, student: teacher.data.add_(len(teacher.shape) == 1))
    train(on(trigger_step=write), model=model, trainer=sync(2, 2, tf.AsyncMultiGPUTrainer), clip_grad_norm=1)
    assert model.centre > 1000
