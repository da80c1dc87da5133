"""The other trainers' algorithms, written with torch alone and a whole model for each tower."""

import copy
import itertools

import torch

from tests.support.plain_loop import seed_tower


def _batches(datapoints, towers, split):
    source = ([torch.as_tensor(component) for component in datapoint] for datapoint in itertools.cycle(datapoints))
    while True:
        if split:
            yield list(zip(*(component.tensor_split(towers) for component in next(source)), strict=True))
        else:
            yield list(itertools.islice(source, towers))


def _weight(model, batch):
    return float(model.batch_weight(*batch)) if len(batch[0]) else 0.0


def _train(model, optimizer, batch, seed, scale=1, clip=None):
    seed_tower(*seed)
    model.zero_grad()
    (model(*batch)["loss"] * scale).backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


def _flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def _mean(tensors, weights):
    if not tensors[0].is_floating_point():
        return tensors[0].clone()
    return sum(tensor * weight for tensor, weight in zip(tensors, weights, strict=True)) / sum(weights)


def averaging_loop(
    model, data, towers, steps, averages_after, updaters=True, outer=None, split=False, clip=None, rate=None
):
    common = copy.deepcopy(model)
    outer = outer and outer(list(common.parameters()))
    models = [copy.deepcopy(model) for _ in range(towers)]
    optimizers, samples = [own.optimizer() for own in models], [0] * towers
    for step, batches in zip(range(steps), _batches(data, towers, split), strict=False):
        for tower, batch in enumerate(batches):
            if rate:
                optimizers[tower].param_groups[0]["lr"] = rate(step)
            if weight := _weight(model, batch):
                _train(models[tower], optimizers[tower], batch, (7, step, tower), clip=clip)
                samples[tower] += weight
        if step + 1 not in averages_after or not any(samples):
            continue
        active = [tower for tower in range(towers) if samples[tower]]
        weights, samples = [samples[tower] for tower in active], [0] * towers
        mean = {name: _mean([models[t].state_dict()[name] for t in active], weights) for name in common.state_dict()}
        if outer:
            for name, parameter in common.named_parameters():
                parameter.grad = parameter.detach() - mean.pop(name)
            outer.step()
        common.load_state_dict(mean, strict=False)
        saved = [copy.deepcopy(optimizers[tower].state_dict()) for tower in active]
        for number, state in saved[0]["state"].items():
            state.update({k: _mean([s["state"][number][k] for s in saved], weights) for k in state if k != "step"})
        for own, optimizer in zip(models, optimizers, strict=True):
            own.load_state_dict(common.state_dict())
            if updaters:
                optimizer.load_state_dict(copy.deepcopy(saved[0]))
    return common


def sharing_loop(model, data, towers, steps, threshold, adapt=None, clip_residual=None, average=True, split=False):
    common = copy.deepcopy(model)
    models = [copy.deepcopy(model) for _ in range(towers)]
    optimizers = [own.optimizer() for own in models]
    residuals, thresholds = [0] * towers, [threshold] * towers
    for step, batches in zip(range(steps), _batches(data, towers, split), strict=False):
        weights = [_weight(model, batch) for batch in batches]
        start, total = _flat(common), 0
        for tower in (tower for tower in range(towers) if weights[tower]):
            models[tower].load_state_dict(common.state_dict())
            _train(models[tower], optimizers[tower], batches[tower], (7, step, tower))
            update = _flat(models[tower]) - start
            residual = residuals[tower] + update * (weights[tower] * towers / sum(weights) if average else 1)
            sent = residual.sign() * thresholds[tower] * (residual.abs() >= thresholds[tower])
            total, residuals[tower] = total + sent, residual - sent
            if clip_residual and step and step % clip_residual[1] == 0:
                residuals[tower].clamp_(-clip_residual[0] * thresholds[tower], clip_residual[0] * thresholds[tower])
            if adapt:
                thresholds[tower] = adapt(thresholds[tower], (sent != 0).float().mean().item())
        if any(weights):
            common.load_state_dict(models[next(t for t in range(towers) if weights[t])].state_dict())
            moved = (start + total / (towers if average else 1)).split([p.numel() for p in common.parameters()])
            for parameter, values in zip(common.parameters(), moved, strict=True):
                parameter.data.copy_(values.view_as(parameter))
    return common


def sequential_loop(model, data, towers, steps, scale, clip=None):
    """Asynchronous training with no staleness: the towers update in turn."""
    model = copy.deepcopy(model)
    optimizer = model.optimizer()
    for number, (batch,) in zip(range(steps * towers), _batches(data, 1, False), strict=False):
        _train(model, optimizer, batch, (7, number, number % towers), scale, clip)
    return model
