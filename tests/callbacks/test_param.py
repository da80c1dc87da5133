import types

import pytest
import torch

import towerflow as tf
from tests.support.kit import Fetch, Line, line_flow, on, on_one_and_two_devices, sync, train

Schedule = tf.ScheduledHyperParamSetter
OPTIONS = types.SimpleNamespace(factor=1.0)


def rates_by_step(*setters, model=None, **fields):
    seen = []
    watch = on(before_run=lambda self, _: seen.append([group["lr"] for group in self.trainer.optimizer.param_groups]))
    train(*setters, watch, model=model, **{"steps_per_epoch": 1, "max_epoch": 6, **fields})
    return seen


@pytest.mark.parametrize(
    ("schedule", "keywords", "fields", "expected"),
    [
        ([(4, 0.0), (2, 0.05)], {}, {}, [0.1, 0.1, 0.05, 0.05, 0, 0]),
        ([(0, 0.02)], {}, {}, [0.02] * 6),
        ([(1, 0.01), (4, 0.04)], {"interp": "linear"}, {}, [0.1, 0.01, 0.02, 0.03, 0.04, 0.04]),
        (
            [(1, 0.01), (4, 0.04)],
            {"step_based": True},
            {"steps_per_epoch": 3, "max_epoch": 2},
            [0.1, *[0.01] * 3, 0.04, 0.04],
        ),
        ([(1, 0.01)], {}, {"starting_epoch": 5}, [0.01, 0.01]),
        ([(1, 0.01)], {"set_at_beginning": False}, {"starting_epoch": 5}, [0.1, 0.1]),
    ],
)
def test_schedules(schedule, keywords, fields, expected):
    seen = rates_by_step(Schedule("learning_rate", schedule, **keywords), **fields)
    assert [rates[0] for rates in seen] == pytest.approx(expected)


def test_groups_keep_their_ratio_even_through_zero():
    class TwoGroups(Line):
        def optimizer(self):
            return torch.optim.SGD([{"params": self.linear.weight}, {"params": self.linear.bias, "lr": 0.025}], lr=0.1)

    seen = rates_by_step(Schedule("learning_rate", [(1, 0), (2, 0.04)]), model=TwoGroups(), max_epoch=3)
    assert seen == [[0.1, 0.025], [0, 0], [0.04, 0.01]]


class Knobs(Line):
    def __init__(self):
        super().__init__()
        self.register_buffer("beta", torch.tensor(1.0))
        self.dropout, self.options = torch.nn.Dropout(0.0), types.SimpleNamespace(factor=1.0)

    def forward(self, x, y):
        knobs = [self.gain, self.beta, self.dropout.p, self.options.factor]
        return {**super().forward(x, y), "knobs": torch.tensor([knobs])}


@on_one_and_two_devices
def test_values_reach_every_tower_from_the_next_step_and_survive_resuming(devices, logdir):
    fetch = Fetch("knobs")
    for last in (1, 2):
        model = Knobs()
        params = ["gain", "beta", "dropout.p", tf.ObjAttrParam(model.options, "factor"), "momentum"]
        setters = [Schedule(param, [(step, 0.5)], step_based=True) for step, param in enumerate(params, 1)]
        fields = {"model": model, "max_epoch": last, "kind": tf.AutoResumeTrainConfig}
        trainer = train(tf.ModelSaver(), *setters, fetch, trainer=sync(2, devices), **fields)
    expected = [[[0.5] * step + [1, 1, 0, 1][step:]] * 2 for step in (0, 1, 2, 3, *[4] * 6)]
    assert [knobs.tolist() for (knobs,) in fetch.seen] == expected
    assert trainer.optimizer.param_groups[0]["momentum"] == 0.5


@pytest.mark.slow
def test_an_object_whose_copies_would_not_change_is_refused():
    with pytest.raises(ValueError, match=r"globals of the model's code.*attribute of the model"):
        train(Schedule(tf.ObjAttrParam(OPTIONS, "factor"), [(1, 2)]), model=Knobs(), trainer=sync(2, 2))
    flow = tf.MultiProcessRunner(inner := line_flow(), 2, 1)
    with pytest.raises(ValueError, match="belongs to a dataflow"):
        train(Schedule(tf.ObjAttrParam(inner, "remainder"), [(1, 0)]), dataflow=flow)
