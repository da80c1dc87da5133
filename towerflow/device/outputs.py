"""Checking what `forward` returns, and handing its values to callbacks."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from towerflow.dataflow.rows import has_fields
from towerflow.device.messages import Fetched, Pending, StepResult
from towerflow.utils import checks, nested
from towerflow.utils.nested import map_leaves


def by_name(result: Any) -> Mapping[str, Any]:
    """Return the `result` of `forward` as a mapping of named outputs. A lone tensor is the loss."""
    if isinstance(result, torch.Tensor):
        return {"loss": result}
    if isinstance(result, (dict, Mapping)):
        return result
    if result is None:
        return {}
    raise TypeError(f"forward returned a {type(result).__name__}. Return the loss, or a dict with 'loss' in it.")


def find_loss(outputs: Mapping[str, Any], name: str) -> torch.Tensor:
    """Return the output `name`, or raise a ValueError unless it is a scalar that depends on the parameters."""
    loss = outputs.get(name)
    if loss is None:
        raise ValueError(
            f"forward returned {list(outputs) or 'nothing'}, without {name!r}. In training it must return a "
            f"scalar loss, or a dict with {name!r} in it. Check that the datapoint has every input it needs. "
            "For a loss for each optimizer, override the trainer's run_step() to call minimize(loss, optimizer)."
        )
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r:.40}"
        raise ValueError(f"The loss must be a scalar tensor, but {name!r} {found}. Reduce it with .mean().")
    if not loss.requires_grad:
        raise ValueError(
            f"{name!r} does not depend on any trainable parameter. Unfreeze some, or remove a detach() or "
            "no_grad(). To let a tower sit a step out, return 0 from batch_weight."
        )
    return loss


def scalars_of(outputs: Mapping[str, Any], loss: str) -> dict[str, Any]:
    """Return the scalar `outputs` and the one named `loss` as floats. Those on a GPU stay tensors, to avoid a wait."""
    scalars: dict[str, Any] = {}
    for name, value in outputs.items():
        if not isinstance(value, torch.Tensor):
            if isinstance(value, numbers.Real):
                scalars[name] = float(value)
        elif name == loss or (value.ndim == 0 and not value.is_complex()):
            scalars[name] = float(value.item()) if value.is_cpu else value.detach()
    return scalars


def fetch(names: Sequence[str], available: Mapping[str, Any]) -> list[Any]:
    """Return the `available` values with these `names`, with their tensors copied into NumPy arrays."""
    for name in names:
        if name not in available:
            raise LookupError(
                f"{name!r} is asked for, but is neither an input nor an output of forward. "
                f"{checks.suggest(name, available)} Or add it to the dict that forward returns."
            )
    return [map_leaves(_to_numpy, available[name], whole=nested.is_record) for name in names]


def _to_numpy(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf  # an object is handed over as it is
    dtype = torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype
    if leaf.is_nested:
        return [_to_numpy(row) for row in leaf.unbind()]
    return leaf.detach().to_dense().to("cpu", dtype, copy=True).numpy()


def with_norms(fetched: Fetched, norms: Sequence[Any]) -> Fetched:
    """Return the towers' fetched values with each tower's gradient norm in the place that was kept for it."""
    return [
        (weight, [np.asarray(float(norm), np.float32) if value is Pending.NORM else value for value in values])
        for (weight, values), norm in zip(fetched, norms, strict=True)
    ]


def merge_fetches(names: Sequence[str], results: list[StepResult]) -> dict[str, Any]:
    """Return each name's value for the whole step, from the devices' results. It is None if no tower ran."""
    ran = [tower for result in results for tower in result.fetched]
    weights = [weight for weight, _ in ran]
    return {name: merge([own[index] for _, own in ran], weights) if ran else None for index, name in enumerate(names)}


def merge(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Return one value for the step from each tower's: the weighted mean of scalars, or else all the rows."""
    first = values[0]
    if len(values) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: merge([value[key] for value in values], weights) for key in first}
    if isinstance(first, (list, tuple)) and has_fields(first):
        return nested.rebuild(first, [merge(column, weights) for column in zip(*values, strict=True)])
    if isinstance(first, numbers.Real) or (isinstance(first, np.ndarray) and first.ndim == 0):
        return np.average(np.array(values, np.float64), weights=weights)
    if all(isinstance(value, np.ndarray) and value.shape[1:] == first.shape[1:] for value in values):
        return np.concatenate(values)
    if isinstance(first, (list, tuple, np.ndarray)) and not isinstance(first, torch.nn.utils.rnn.PackedSequence):
        return [row for value in values for row in value]
    return list(values)
