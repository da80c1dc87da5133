"""The meaning of a synchronous step, written with torch alone. Every trainer is compared with it."""

import copy
import hashlib
import itertools
import random

import numpy as np
import torch


def seed_tower(seed, step, tower):
    """The derivation that docs/guarantees.md gives."""
    digest = hashlib.blake2b(repr((seed, "tower", step, tower)).encode(), digest_size=8).digest()
    number = int.from_bytes(digest, "little")
    random.seed(number)
    np.random.seed(number >> 32)
    torch.manual_seed(number)


def plain_loop(model, datapoints, towers, steps, seed, split=False, clip=None, before_step=None, autocast=None):
    """Trains a copy of the model. Returns it, its optimizer, and each step's (weight, loss) pairs."""
    model = copy.deepcopy(model).train()
    optimizer = model.optimizer()
    source = itertools.cycle(datapoints)
    losses = []
    for step in range(steps):
        if before_step:
            before_step(step, model, optimizer)
        if split:
            parts = list(zip(*(torch.as_tensor(c).tensor_split(towers) for c in next(source)), strict=True))
        else:
            parts = [[torch.as_tensor(c) for c in next(source)] for _ in range(towers)]
        weights = [float(model.batch_weight(*part)) if len(part[0]) else 0 for part in parts]
        model.zero_grad()
        start, kept = {name: b.clone() for name, b in model.named_buffers()}, None
        losses.append([])
        for tower, (part, weight) in enumerate(zip(parts, weights, strict=True)):
            if weight:
                _set_buffers(model, start)
                seed_tower(seed, step, tower)
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = model(*part)
                loss = loss["loss"] if isinstance(loss, dict) else loss
                (loss * weight / sum(weights)).backward()
                losses[-1].append((weight, loss.item()))
                kept = kept or {name: b.clone() for name, b in model.named_buffers()}
        if losses[-1]:
            _set_buffers(model, kept)
            model.before_update()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model, optimizer, losses


def _set_buffers(model, values):
    for name, value in values.items():
        path, _, last = name.rpartition(".")
        model.get_submodule(path)._buffers[last] = value.clone()


def mean_loss(losses):
    pairs = [pair for step in losses for pair in step]
    return sum(weight * loss for weight, loss in pairs) / sum(weight for weight, _ in pairs)
