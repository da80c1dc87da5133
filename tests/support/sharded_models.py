"""Models with repeated blocks, each of which does something that `fully_shard` alone gets wrong or refuses."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import towerflow as tf


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.norm, self.linear, self.drop = nn.LayerNorm(width), nn.Linear(width, width), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.linear(self.norm(x)).tanh())


class Deep(tf.ModelDesc):
    """Has tied, frozen, unused and scalar parameters, sizes that no device count divides, and a buffer."""

    def __init__(self, block=Block):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.blocks[0].norm.requires_grad_(False)
        self.unused, self.scale = nn.Linear(2, 2), nn.Parameter(torch.empty(()))
        self.register_buffer("mean", torch.empty(7))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.scale)
        nn.init.zeros_(self.mean)

    def body(self, x, tokens):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens, y):
        x = self.body(self.embed(tokens) - self.mean, tokens)
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
        logits = self.head(x).mean(1) * self.scale
        return {"loss": F.cross_entropy(logits, y), "logits": logits, "scale": self.scale}

    def batch_weight(self, tokens, y):
        return int((y > 3).sum())  # often 0, so that towers sit out

    def optimizer(self):
        matrices, others = ([p for p in self.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
        return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=0.01, eps=1e-4)


class Branching(Deep):
    """Each tower runs other blocks, in another order, and some twice."""

    def body(self, x, tokens):
        for index in tokens[0, : tokens[0, 0] % 4].tolist():
            x = self.blocks[index % 3](x)
        return x


class Checkpointed(Deep):
    def body(self, x, tokens):
        first, second, third = self.blocks
        x = checkpoint(lambda x: second(first(x)).sin(), x, use_reentrant=False)
        x = checkpoint(lambda x: third(first(third(x))), x, use_reentrant=True)
        return checkpoint(second, x, use_reentrant=False)


class _Leaky(Block):
    """Changes its input in place, keeps a loss and a view of a weight, and returns views."""

    def forward(self, x):
        x = self.linear(self.norm(x.relu_()))
        self.extra, self.row = self.linear(x + 1).square().mean(), self.linear.weight[0]
        return x, self.linear.bias


class Leaky(Deep):
    def __init__(self):
        super().__init__(_Leaky)

    def body(self, x, tokens):
        for block in self.blocks[:2]:
            x, bias = block(x)
            x += bias * block.row
        self.blocks[2](x * 1)  # only its stored loss counts
        x = x + sum(block.extra for block in self.blocks)
        for block in self.blocks:
            del block.extra, block.row
        return x


class Reaching(Deep):
    """Uses its blocks' weights outside their calls, and takes gradients through them in forward."""

    def body(self, x, tokens):
        penalty = sum(p.square().mean() for p in self.blocks[1].parameters())
        y = self.blocks[2].forward(self.blocks[1](self.blocks[0](x)))
        if self.training:
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            y = y + slope.square().mean()
        return self.blocks[1](y) * penalty + torch.func.vmap(self.blocks[2].linear)(x)


class _Clamped(Block):
    def forward(self, x):
        self.linear.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class Writing(Deep):
    """Writes to weights in forward and in before_update, and has hooks on gradients."""

    def __init__(self):
        super().__init__(_Clamped)
        self.blocks[1].linear.bias.register_hook(lambda gradient: gradient * torch.arange(7, device=gradient.device))

    def body(self, x, tokens):
        with torch.no_grad():
            self.scale.clamp_(max=0.9)
            self.blocks[2].linear.bias[:3] = 0
        return super().body(x, tokens)

    def before_update(self):
        first, second = self.blocks[0].linear, self.blocks[1].linear
        first.weight.grad[:, 2] = 0
        second.weight.grad = second.weight.grad.t() / first.weight.grad.norm()
        first.bias.grad = None
        self.blocks[0].norm.weight.data.lerp_(self.blocks[1].norm.weight.data.flip(0), 0.5)


class _Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.lstm, self.gain = nn.LSTM(7, 7, batch_first=True), nn.Parameter(torch.ones(7, dtype=torch.float64))
        nn.utils.parametrizations.weight_norm(self.linear)

    def forward(self, x):
        return super().forward(self.lstm(x)[0] * self.gain.float())


class Recurrent(Deep):
    def __init__(self):
        super().__init__(_Recurrent)


class _ByHand(torch.optim.Optimizer):
    """Knows parameters by identity and by attributes, and gives them new data."""

    def __init__(self, parameters, undecayed):
        super().__init__(parameters, {"lr": 0.1})
        self.undecayed = set(undecayed)

    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            before, self.state[p]["before"] = self.state[p].get("before", p.data), p.data
            decay = 0 if p in self.undecayed else 0.1
            p.data = p.data - 0.1 * getattr(p, "gain", 1) * (p.grad + decay * p.data) + 0.5 * (p.data - before)


class HandTuned(Deep):
    def __init__(self):
        super().__init__()
        self.blocks[2].linear.weight.gain, self.counts = 3, nn.Parameter(torch.arange(3), requires_grad=False)
        self.earlier = [None]

    def before_update(self):
        gradient, (earlier,) = self.blocks[1].linear.bias.grad, self.earlier
        self.earlier[0] = gradient.detach()
        self.blocks[1].linear.bias.grad = gradient + (0 if earlier is None else earlier)

    def optimizer(self):
        return _ByHand(self.parameters(), self.blocks[1].parameters())


class Adversarial(Deep):
    """Calls backward in forward and drops the result, and differentiates by a block's weight."""

    def body(self, x, tokens):
        probe = x.detach().requires_grad_()
        super().body(probe, tokens).square().sum().backward()
        self.zero_grad()
        y = super().body(x + 0.1 * probe.grad.tanh(), tokens)
        (slope,) = torch.autograd.grad(y.sum(), self.blocks[2].linear.weight, retain_graph=True)
        return y / (1 + slope.norm())


def token_batches(batches=12, rows=3, seed=0):
    rng = np.random.default_rng(seed)
    return [[rng.integers(0, 11, (rows, 4)), rng.integers(0, 8, rows)] for _ in range(batches)]


def token_flow(*arguments, **keywords):
    return tf.DataFromList(token_batches(*arguments, **keywords), shuffle=False)
