"""Turning validation batches into stats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class Inferencer:
    """Override the underscored methods. Batches come in the dataflow's order, as NumPy arrays.

    Besides inputs and outputs, "batch_weight" can be fetched.
    """

    trainer: Any

    def _before_inference(self) -> None:
        pass

    def _get_fetches(self) -> Sequence[str]:
        raise NotImplementedError(f"{type(self).__name__} must define _get_fetches(), which returns names.")

    def _on_fetches(self, results: list[Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _on_fetches(results).")

    def _after_inference(self) -> Mapping[str, Any] | None:
        """The stats to log."""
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
