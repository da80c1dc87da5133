"""The launch knows what each device will need, and running out of memory names the remedy that fits."""

import os
import signal

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import towerflow as tf
from tests.support.kit import Line, line_flow, on, sync, train
from towerflow.processes import memory_advice
from towerflow.processes.memory_advice import Budget
from towerflow.train.memory_plan import MemoryPlan, Needs, state_sizes

STEPS_TAKEN = []
TOWERS, SHARDED, IN_PLACE = "more towers", "Use SyncMultiGPUTrainerSharded", "SyncMultiGPUTrainerReplicated"


class Sketching(optim.Optimizer):
    """A user's optimizer with a square matrix of state, which draws random numbers and writes to a global."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        STEPS_TAKEN.append(torch.rand(()))
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            self.state[parameter]["sketch"] = [torch.zeros(len(parameter), len(parameter), dtype=torch.float64)]


class Wrapping(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: optim.SGD(parameters, 0.1),
        lambda parameters: optim.SGD([{"params": parameters[:2], "momentum": 0.9}, {"params": parameters[2:]}], 0.1),
        lambda parameters: optim.AdamW(parameters, torch.tensor(0.1), amsgrad=True, fused=True),
        lambda parameters: optim.RMSprop(parameters, centered=True),
        optim.Adafactor,
        lambda parameters: Sketching(parameters, 0.1),
    ],
)
def test_the_estimate_of_the_state_is_what_a_step_allocates(make):
    shapes = [(14, 3), (5,), (4, 3, 2, 2), (1, 6)]
    parameters = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    optimizer = make([*parameters, nn.Parameter(torch.ones(9), requires_grad=False)])
    generator, taken = torch.get_rng_state(), len(STEPS_TAKEN)
    estimates = [size for _, size in state_sizes(optimizer)]
    assert not optimizer.state and len(STEPS_TAKEN) == taken and torch.equal(torch.get_rng_state(), generator)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    held = (torch.utils._pytree.tree_leaves(optimizer.state[parameter]) for parameter in parameters)
    assert estimates == [sum(tensor.nbytes for tensor in each) for each in held]


def test_the_estimate_runs_no_hook():
    optimizer, calls = optim.AdamW(nn.Linear(2, 2).parameters()), []
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        assert list(state_sizes(optimizer)) and not calls


class Pair(Line):
    """Has 1,000 bytes of weights. Of those 800 are trained, in two equal tensors, and momentum takes as much."""

    def __init__(self):
        tf.ModelDesc.__init__(self)
        self.one, self.other = nn.Parameter(torch.ones(100)), nn.Parameter(torch.ones(100))
        self.frozen = nn.Parameter(torch.ones(50), requires_grad=False)

    def forward(self, x, y):
        return (self.one * self.other).mean() * y.mean()


def plan_of(trainer, model=None):
    plans = []

    def make(self):
        session = self.trainer.train_session
        plans.append(MemoryPlan(session.pool.worker, session.strategy))

    train(on(before_train=make), model=model or Pair(), trainer=trainer, dataflow=line_flow(), steps_per_epoch=1)
    return plans[0]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "towers", "needs", "total"),
    [
        (tf.SyncMultiGPUTrainerReplicated, 8, [Needs(1000, 800, 800)], 2600),
        (tf.SyncMultiGPUTrainer, 8, [Needs(1000, 4 * 800, 800)], 5000),
        (tf.ParameterAveragingTrainer, 2, [Needs(1000 + 3 * 800, 800, 1600, 4000)], 9800),
        slow(tf.SyncMultiGPUTrainer, 2, [Needs(1000, 1200, 400)] * 2, 4200),
        slow(tf.SyncMultiGPUTrainerReplicated, 2, [Needs(1000, 1600, 800)] * 2, 6800),
        slow(tf.SyncMultiGPUTrainerSharded, 2, [Needs(500, 400, 400, 3000)] * 2, 8600),
        slow(tf.AsyncMultiGPUTrainer, 2, [Needs(2000, 800, 800), Needs(1000, 1600, 0)], 6200),
    ],
)
def test_the_plan_follows_the_trainer(kind, towers, needs, total):
    plan = plan_of(sync(towers, len(needs), kind))
    assert (plan.needs, plan.total()) == (needs, total)
    assert f"about {total / 1024:.1f} KiB" in plan.describe()


def test_an_optimizer_that_cannot_be_tried_out_has_unknown_state():
    class Wrapped(Pair):
        def optimizer(self):
            return Wrapping(super().optimizer())

    assert "an unknown amount for optimizer state" in plan_of(sync(1), Wrapped()).describe()


def run_out():
    torch.empty(2**60, dtype=torch.uint8)


class FailsInForward(Pair):
    def forward(self, x, y):
        run_out()


class FailsInUpdate(Pair):
    def before_update(self):
        run_out()


class FailsInWorker(Pair):
    """Calls `fail` when any process but `chief` builds its optimizer."""

    def __init__(self, fail):
        super().__init__()
        self.chief, self.fail = os.getpid(), fail

    def optimizer(self):
        if os.getpid() != self.chief:
            self.fail()
        return super().optimizer()


def failure_of(model, trainer):
    with pytest.raises(tf.TowerError) as caught:
        train(model=model, trainer=trainer)
    return str(caught.value).partition("Traceback")[0]


def remedies_in(message):
    return [remedy for remedy in (TOWERS, SHARDED, IN_PLACE) if remedy in message]


@pytest.mark.parametrize(
    ("model", "towers", "remedies"),
    [(FailsInForward, 8, [TOWERS]), (FailsInUpdate, 1, [SHARDED]), (FailsInUpdate, 8, [SHARDED, IN_PLACE])],
)
def test_the_remedy_follows_what_the_device_was_doing(model, towers, remedies):
    assert remedies_in(failure_of(model(), sync(towers))) == remedies


@pytest.mark.slow
@pytest.mark.parametrize("fail", [run_out, lambda: os.kill(os.getpid(), signal.SIGKILL)], ids=["refused", "killed"])
def test_a_worker_that_cannot_build_the_model_names_sharding(fail):
    assert remedies_in(failure_of(FailsInWorker(fail), sync(2, 2))) == [SHARDED]


def test_so_does_the_chief(logdir):
    model = FailsInWorker(run_out)
    model.chief = None
    with pytest.raises(RuntimeError, match="allocate"), memory_advice.for_one_launch():
        train(model=model, trainer=sync(1))
    assert SHARDED in (logdir / "log.log").read_text()


@pytest.mark.parametrize(("is_sharded", "remedy"), [(False, SHARDED), (True, "more devices, smaller units")])
def test_in_a_tower_it_depends_on_what_takes_most_of_the_memory(is_sharded, remedy):
    with memory_advice.for_one_launch():
        memory_advice.note(Budget(2**59, 0, is_sharded))
        for asked, expected in ((2**59, remedy), (2**61, TOWERS)):
            with pytest.raises(RuntimeError) as caught:
                torch.empty(asked, dtype=torch.uint8)
            assert expected in memory_advice.advice_on(caught.value, "running tower 0 at step 0")
