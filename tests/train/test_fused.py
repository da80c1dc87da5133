"""Calling the fused kernels directly gives the bits of torch's own fused step, and skips nothing of a user's."""

import copy
import random

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.kit import assert_same_bits
from towerflow.device import fused


def random_settings(rng, kind):
    settings = {"lr": rng.uniform(0.01, 0.1), "weight_decay": rng.choice([0, 0.1]), "maximize": rng.random() < 0.3}
    if kind is torch.optim.SGD:
        momentum = rng.choice([0, 0.9])
        return settings | {"momentum": momentum, "nesterov": bool(momentum) and rng.random() < 0.5}
    return settings | {"betas": (rng.uniform(0.5, 0.9), 0.99), "eps": 1e-6, "amsgrad": rng.random() < 0.5}


def give_gradients(*parameter_lists, skipping=()):
    for index, alike in enumerate(zip(*parameter_lists, strict=True)):
        gradient = torch.randn_like(alike[0])
        for parameter in alike:
            parameter.grad = None if index in skipping else gradient.clone()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("seed", range(8))
def test_it_has_the_bits_of_torchs_step(kind, seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ours = [torch.nn.Parameter(torch.randn(rng.randint(1, 40), 3)) for _ in range(4)]
    theirs, settings = copy.deepcopy(ours), [random_settings(rng, kind) for _ in range(2)]
    own, plain = (
        kind([{"params": each[:3], **settings[0]}, {"params": each[3:], **settings[1]}], **keywords)
        for each, keywords in ((ours, {}), (theirs, {"fused": True}))
    )
    for step in range(6):
        give_gradients(ours, theirs, skipping=rng.sample(range(4), 2) if step else ())
        own.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = rng.uniform(0.01, 0.1)
        plain.step()
        with monkeypatch.context() as patch:
            if step:  # the state exists, so torch's Python is not needed
                patch.setattr(kind, "step", None)
            fused.step(own, "cpu")
    assert_same_bits([p.data for p in ours], [p.data for p in theirs])
    assert_same_bits(own.state_dict()["state"], plain.state_dict()["state"])
    assert all(group["fused"] is None for group in own.param_groups)


def replace_step(optimizer, hook):
    original = optimizer.step
    optimizer.step = lambda: (original(), hook())


@pytest.mark.parametrize(
    "attach",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
        replace_step,
    ],
)
def test_a_users_code_around_the_step_runs_every_time(attach):
    parameters, calls = [torch.nn.Parameter(torch.ones(3))], []
    handle = attach(optimizer := torch.optim.Adam(parameters), lambda *_: calls.append(1))
    try:
        for _ in range(3):
            give_gradients(parameters)
            fused.step(optimizer, "cpu")
    finally:
        if handle:
            handle.remove()
    assert len(calls) == 3
