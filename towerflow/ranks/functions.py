"""Differentiable functions over all towers' rows: `gather_rows`, and SyncBatchNorm on any device."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from towerflow.ranks.calls import Kind
from towerflow.ranks.lockstep import Parts, collective, here
from towerflow.ranks.private_c10d import outside_compiler
from towerflow.utils import checks
from towerflow.utils.patching import patched

NEEDS_SYNCHRONOUS = "needs a synchronous trainer, as under this one the towers cannot see each other"
_torch_forward = torch.nn.SyncBatchNorm.forward


@outside_compiler
def gather_rows(tensor: Tensor) -> Tensor:
    """Return the rows of `tensor` from all towers that run in this step, in tower order, with their gradients.

    The towers may have different numbers of rows. With one tower and in validation, it returns its argument.
    """
    checks.instance("The argument of gather_rows", tensor, Tensor, "torch.as_tensor(...)")
    if tensor.ndim == 0:
        raise ValueError("gather_rows joins along the first axis, which a scalar lacks. Pass tensor[None].")
    if here.is_isolated:
        raise ValueError(f"gather_rows {NEEDS_SYNCHRONOUS}. Use SyncMultiGPUTrainer.")
    return tensor if here.world is None or here.world.size == 1 else _GatherRows.apply(tensor)


def _join(parts: Parts, notes: Any) -> tuple[Tensor, list[int]]:
    return torch.cat([part[0] for part in parts]), [len(part[0]) for part in parts]


def _add_up(parts: Parts, notes: Any) -> Tensor:
    return functools.reduce(Tensor.add_, (part[0] for part in parts))


class _GatherRows(torch.autograd.Function):
    """Joins the towers' rows."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        rows, counts = collective("gather_rows", (Kind(tensor.dtype, ("*", *tensor.shape[1:])),), [tensor], _join)
        context.counts = counts
        return rows.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOwnRows.apply(gradient, context.counts)


class _SumOwnRows(torch.autograd.Function):
    """The gradient of `_GatherRows`, whose own gradient is that function again."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, counts: list[int]) -> Tensor:
        total = collective("the backward of gather_rows", (Kind(gradient.dtype, gradient.shape),), [gradient], _add_up)
        return total.split(counts)[here.rank].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _GatherRows.apply(gradient), None


def _pool_statistics(parts: Parts, counts: list[int]) -> tuple[Tensor, Tensor, int]:
    """Return the mean, the biased variance and the count of all towers' values, from each tower's own."""
    total = sum(counts)
    if total == 1:
        raise ValueError("SyncBatchNorm needs more than one value for each channel, over all towers. Use more rows.")
    each = torch.stack([part[0] for part in parts])

    def mean_of(values: Tensor) -> Tensor:
        if counts.count(counts[0]) == len(counts):
            return values.mean(0)
        return functools.reduce(Tensor.add_, (own * (n / total) for own, n in zip(values, counts, strict=True)))

    mean = mean_of(each[:, 0])
    return mean, mean_of(each[:, 1] + (each[:, 0] - mean).square()), total


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _SyncBatchNorm(torch.autograd.Function):
    """Normalises by statistics that have been pooled already. Backward adds the part that flows through them."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, statistics: Any, eps: float) -> Tensor:
        context.save_for_backward(x, weight)
        context.statistics, context.eps = statistics, eps
        return F.batch_norm(x, statistics[0], statistics[1], weight, bias, False, 0.0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), (mean, variance, total), needs = (
            context.saved_tensors,
            context.statistics,
            context.needs_input_grad,
        )
        wide, inverse = _widened(x), (variance + context.eps).rsqrt()
        if x.numel():
            of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                _widened(gradient),
                wide,
                weight,
                mean,
                variance,
                mean,
                inverse,
                False,
                context.eps,
                [needs[0], True, True],
            )
        else:
            of_x, of_weight, of_bias = torch.zeros_like(wide), torch.zeros_like(mean), torch.zeros_like(mean)
        if needs[0]:
            own, channels = torch.stack([of_weight, of_bias]), (f"{len(mean)} channels",)
            sums = collective("the backward of SyncBatchNorm", channels, [own], _add_up)
            slope, offset = sums * (weight * inverse / -max(total, 1))
            slope, shape = slope * inverse, (-1, *[1] * (x.ndim - 2))
            of_x.addcmul_(wide, slope.view(shape)).add_((offset - slope * mean).view(shape))
        return of_x, of_weight, of_bias if needs[2] else None, None, None


@outside_compiler
def _normalise(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    with torch.no_grad():
        wide, count = _widened(x), x.numel() // max(x.shape[1], 1)
        own = (
            torch.stack(torch.batch_norm_update_stats(wide, None, None, 0)) if count else wide.new_zeros(2, x.shape[1])
        )
        statistics = collective("SyncBatchNorm", (f"{x.shape[1]} channels",), [own], _pool_statistics, count)
        mean, variance, total = statistics
        if layer.track_running_stats and layer.running_mean is not None:
            layer.num_batches_tracked.add_(1)
            factor = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            if total:
                layer.running_mean.mul_(1 - factor).add_(mean, alpha=factor)
                layer.running_var.mul_(1 - factor).add_(variance, alpha=factor * total / (total - 1))
    weight = torch.ones_like(mean) if layer.weight is None else layer.weight.to(mean.dtype)
    bias = None if layer.bias is None else layer.bias.to(mean.dtype)
    return _SyncBatchNorm.apply(x, weight, bias, statistics, layer.eps)


def _forward(layer: torch.nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if layer.training and torch.distributed.is_initialized() and here.world:
        return _normalise(layer, input)
    return _torch_forward(layer, input)


@contextlib.contextmanager
def sync_batch_norm_among_towers() -> Iterator[None]:
    """Within the block, `torch.nn.SyncBatchNorm` pools the towers' statistics. torch's own has no CPU kernels."""
    with patched(torch.nn.SyncBatchNorm, "forward", _forward):
        yield
