"""Turning validation batches into stats."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from towerflow.callbacks.base import InRun
from towerflow.utils import checks
from towerflow.utils.nested import map_leaves

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


class Inferencer(InRun):
    """Turns validation batches, which come in order as NumPy arrays, into stats. Override the underscored methods.

    Besides inputs and outputs, "batch_weight" can be fetched.
    """

    _hook_names = ("_setup_graph", "_before_inference", "_get_fetches", "_on_fetches", "_after_inference")

    def setup_graph(self, trainer: "TowerTrainer") -> None:
        """Attach this inferencer to `trainer`, and call `_setup_graph`."""
        self.trainer = trainer
        self._setup_graph()

    def _setup_graph(self) -> None:
        """Prepare for a launch. `self.trainer` is set by now."""

    def _before_inference(self) -> None:
        """Reset the totals before a pass over the validation data."""

    def _get_fetches(self) -> Sequence[str]:
        raise NotImplementedError(f"{type(self).__name__} must define _get_fetches(), which returns names.")

    def _on_fetches(self, results: list[Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _on_fetches(results).")

    def _after_inference(self) -> Mapping[str, Any] | None:
        """Return the stats to log, by name."""
        return None


class ScalarStats(Inferencer):
    """Logs each named value's mean as `<prefix>_<name>`, weighing batches as training does."""

    def __init__(self, names: str | Sequence[str], prefix: str | None = "validation") -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        self.prefix = prefix

    def _before_inference(self) -> None:
        self._sums, self._weight = np.zeros(len(self.names)), 0.0

    def _get_fetches(self) -> Sequence[str]:
        return [*self.names, "batch_weight"]

    def _on_fetches(self, results: list[Any]) -> None:
        *values, weight = results
        if weight:
            self._sums += [np.mean(value, dtype=np.float64) * float(weight) for value in values]
            self._weight += float(weight)

    def _after_inference(self) -> Mapping[str, Any]:
        names = [f"{self.prefix}_{name}" if self.prefix else name for name in self.names]
        return dict(zip(names, self._sums / (self._weight or np.nan), strict=True))


class ClassificationError(Inferencer):
    """Logs the fraction of samples that are wrong, from a vector with a 0 or 1 for each."""

    def __init__(self, wrong_tensor_name: str = "incorrect_vector", summary_name: str = "validation_error") -> None:
        self.wrong_tensor_name = wrong_tensor_name
        self.summary_name = summary_name

    def _before_inference(self) -> None:
        self._wrong, self._samples = 0.0, 0

    def _get_fetches(self) -> Sequence[str]:
        return [self.wrong_tensor_name]

    def _on_fetches(self, results: list[Any]) -> None:
        wrong = np.asarray(results[0])
        if wrong.ndim != 1:
            raise ValueError(
                f"ClassificationError needs one entry for each sample, but {self.wrong_tensor_name!r} has the "
                f"shape {wrong.shape}. Return logits.argmax(1) != label, or use ScalarStats for a scalar."
            )
        self._wrong += wrong.sum(dtype=np.float64)
        self._samples += len(wrong)

    def _after_inference(self) -> Mapping[str, Any]:
        return {self.summary_name: self._wrong / (self._samples or np.nan)}


class BinaryClassificationStats(Inferencer):
    """Logs `<prefix>_precision` and `<prefix>_recall` from two arrays of 0 and 1. Each is 0 where it is undefined."""

    def __init__(self, pred_tensor_name: str, label_tensor_name: str, prefix: str = "val") -> None:
        self.pred_tensor_name, self.label_tensor_name, self.prefix = pred_tensor_name, label_tensor_name, prefix

    def _before_inference(self) -> None:
        self._hits = self._predicted = self._actual = 0

    def _get_fetches(self) -> Sequence[str]:
        return [self.pred_tensor_name, self.label_tensor_name]

    def _on_fetches(self, results: list[Any]) -> None:
        predicted, actual = (np.squeeze(result) for result in results)
        if predicted.shape != actual.shape or not (np.isin(predicted, (0, 1)).all() and np.isin(actual, (0, 1)).all()):
            raise ValueError(
                f"BinaryClassificationStats needs {self.pred_tensor_name!r} and {self.label_tensor_name!r} to have "
                f"one shape and only 0 and 1. They are {predicted.shape} and {actual.shape}. Return score > 0.5."
            )
        self._hits += int(np.count_nonzero(predicted * actual))
        self._predicted += int(np.count_nonzero(predicted))
        self._actual += int(np.count_nonzero(actual))

    def _after_inference(self) -> Mapping[str, Any]:
        return {
            f"{self.prefix}_precision": self._hits / (self._predicted or 1),
            f"{self.prefix}_recall": self._hits / (self._actual or 1),
        }


class TorchMetric(Inferencer):
    """Gives the named values to a torchmetrics metric's `update`, and logs the result for the whole set.

    A dict of results is logged as `<summary_name>/<key>`, and a vector as `<summary_name>/<index>`.
    """

    def __init__(self, metric: Any, names: str | Sequence[str], summary_name: str | None = None) -> None:
        if isinstance(metric, type) or not is_stateful_metric(metric):
            raise TypeError(f"TorchMetric takes an instance of a torchmetrics metric or collection, not {metric!r}.")
        self.metric, self.names = metric, checks.names("names", names)
        self.summary_name = summary_name or f"validation_{type(metric).__name__}"

    def _before_inference(self) -> None:
        self.metric.reset()

    def _get_fetches(self) -> Sequence[str]:
        return self.names

    def _on_fetches(self, results: list[Any]) -> None:
        def tensor(leaf: Any) -> Any:
            is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
            return torch.as_tensor(leaf, device=getattr(self.metric, "device", None)) if is_numbers else leaf

        self.metric.update(*map_leaves(tensor, results))

    def _after_inference(self) -> Mapping[str, Any]:
        return dict(_scalars_in(self.summary_name, self.metric.compute()))


def is_stateful_metric(metric: object) -> bool:
    """Return whether `metric` has the `reset`, `update` and `compute` of a torchmetrics metric."""
    return all(hasattr(metric, name) for name in ("reset", "update", "compute"))


def _scalars_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Mapping, list, tuple)) or getattr(value, "ndim", 0) > 0:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars_in(f"{name}/{key}", item)
    else:
        yield name, value
