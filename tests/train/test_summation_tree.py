"""Gradients that are added to the tree's sums during backward give the bits of the tree written out in plain torch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import towerflow as tf
from tests.support.kit import TWO, assert_same_bits, seeded, sync
from towerflow.comm import shared_memory

# Each step's towers, with 1 for those that run. Their shares of the loss are powers of two, and so are exact.
STEPS = [[1, 1, 1, 1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 0, 0, 1, 0, 1]]
PLAIN = ["plain", "checkpointed", "shared gradient", "sparse", "branches"]
WITH_PYTHON = ["re-entrant", "backward in forward", "backward in a hook", "hook reads"]
AS_RANKS = ["collective", "collective in backward"]


class Net(tf.ModelDesc):
    """Uses its weights in the way that each batch names."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.one, self.other = nn.Parameter(torch.randn(5, 1)), nn.Parameter(torch.randn(5, 1))
        self.table = nn.Parameter(torch.randn(3, 5))

    def watch(self):
        """Runs when backward reaches the first layer. Unlike a hook, it leaves the step as it is."""

    def halve_last(self, _):
        self.last.weight.grad.mul_(0.5)

    def block(self, x, meets=False):
        if meets and dist.is_initialized():
            dist.barrier()
        return self.twice(x).tanh()

    def forward(self, x, way, tower):
        way = [*PLAIN, *WITH_PYTHON, *AS_RANKS][way[0]]
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: self.watch() or saved):
            x = self.first(x)
        if way in ("checkpointed", "re-entrant", "collective in backward"):
            for _ in range(2):
                x = checkpoint(self.block, x, way in AS_RANKS, use_reentrant=way == "re-entrant")
            x = self.block(x)
        elif way == "shared gradient":
            x = x * (self.one.view(5) + self.other.view(5))
        elif way == "sparse":
            x = x + nn.functional.embedding(tower % 3, self.table, sparse=bool(tower[0] % 3))
        elif way == "backward in forward":
            self.last(x.detach()).square().mean().backward()
        elif way == "backward in a hook":
            extra = self.last(x.detach()).square().mean()
            x.register_hook(lambda _: extra.backward())
        elif way == "hook reads":
            x.register_hook(self.halve_last)
        elif way != "branches" or tower[0] % 3 == 1:
            x = self.block(self.block(x, way in AS_RANKS))
        return self.last(x).square().mean()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.125, foreach=False)

    def batch_weight(self, x, way, tower):
        return float(x.any())


def batches(ways):
    generator = torch.Generator().manual_seed(0)
    for way in map([*PLAIN, *WITH_PYTHON, *AS_RANKS].index, ways):
        for runs in STEPS:
            rows = torch.randn(len(runs), 5, generator=generator) * torch.tensor(runs)[:, None]
            yield [rows, torch.full([len(runs)], way), torch.arange(len(runs))]


def tree(leaves):
    if len(leaves) == 1:
        return leaves[0]
    left, right = tree(leaves[: (len(leaves) + 1) // 2]), tree(leaves[(len(leaves) + 1) // 2 :])
    if left is None or right is None:
        return right if left is None else left
    return right + left if left.is_sparse and not right.is_sparse else left + right


def by_hand(model, ways):
    """Return every step's gradients, as the weights would round a difference away."""
    optimizer, steps = model.optimizer(), []
    for batch in batches(ways):
        running, towers = int(batch[0].any(1).sum()), []
        for point in zip(*(part.split(1) for part in batch), strict=True):
            model.zero_grad()
            if point[0].any():
                (model(point[0].clone(), *point[1:]) / running).backward()
            towers.append([parameter.grad for parameter in model.parameters()])
        for parameter, leaves in zip(model.parameters(), zip(*towers, strict=True), strict=True):
            parameter.grad = tree(leaves)
        steps.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
        optimizer.step()
    return steps


def trained(model, ways, devices):
    config = tf.TrainConfig(model=model, extra_callbacks=[], monitors=[])
    with sync(len(STEPS[0]), devices).start(config) as run:
        return [(run.step(batch), run.gradients())[1] for batch in batches(ways)]


class Large(Net):
    """Has the workers that it is sent to treat it as a large model."""

    def __setstate__(self, state):
        super().__setstate__(state)
        shared_memory.LARGE_TENSOR_BYTES = shared_memory.LARGE_MODEL_BYTES = 0


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(shared_memory, "LARGE_TENSOR_BYTES", 0)
    monkeypatch.setattr(shared_memory, "LARGE_MODEL_BYTES", 0)


@pytest.mark.parametrize("devices", [1, TWO, pytest.param(3, marks=pytest.mark.slow)])
def test_the_bits_are_the_trees_whatever_the_model_does(devices):
    ways = [*PLAIN, *WITH_PYTHON, *AS_RANKS]
    assert_same_bits(trained(seeded(Large), ways, devices), by_hand(seeded(Net), ways))


def test_a_hook_on_a_weight_still_finds_the_other_gradients():
    ours, theirs = seeded(Net), seeded(Net)
    for model in (ours, theirs):
        model.first.bias.register_hook(model.halve_last)
    assert_same_bits(trained(ours, ["plain"], devices=1), by_hand(theirs, ["plain"]))


@pytest.mark.parametrize(("way", "is_early"), [("plain", True), ("checkpointed", True), ("re-entrant", False)])
def test_the_last_layers_gradient_is_gone_before_backward_reaches_the_first(way, is_early):
    model, gone = seeded(Net), []
    model.watch = lambda: gone.append(model.last.weight.grad is None)
    trained(model, [way], devices=1)
    assert any(gone) == is_early and not all(gone)  # the first tower's has nothing to be added to
