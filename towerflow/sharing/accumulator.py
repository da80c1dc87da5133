"""From a tower's update to its message, and from all messages to the common update."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from towerflow.sharing import messages
from towerflow.sharing.thresholds import AdaptiveThresholdAlgorithm, ResidualPostProcessor, ThresholdAlgorithm
from towerflow.utils import checks
from towerflow.utils.nested import is_simple, map_leaves

_LEAST_THRESHOLD = float(np.finfo(np.float32).tiny)


class GradientsAccumulator:
    """Encodes a tower's update, the change that its optimizer made as a flat vector. Each tower has its own copy."""

    _hook_names = ("encode", "decode", "stats", "state_dict", "load_state_dict")

    def encode(self, update: torch.Tensor, iteration: int, epoch: int) -> torch.Tensor:
        """Return the message for `update`: a tensor of any shape and type, which every device gets."""
        raise NotImplementedError(f"{type(self).__name__} must define encode(update, iteration, epoch).")

    def decode(self, message: torch.Tensor, total: torch.Tensor) -> None:
        """Add what any tower's message stands for to `total`. The result must not depend on this copy's state."""
        raise NotImplementedError(f"{type(self).__name__} must define decode(message, total).")

    def stats(self) -> Mapping[str, float]:
        """Return numbers about the last message by name, whose means are logged."""
        return {}

    def state_dict(self) -> Any:
        """Return the state for checkpoints: by default, the attributes that hold only tensors and plain values."""
        without_tensors = functools.partial(map_leaves, lambda leaf: 0 if isinstance(leaf, torch.Tensor) else leaf)
        return {name: value for name, value in vars(self).items() if is_simple(without_tensors(value))}

    def load_state_dict(self, state: Any) -> None:
        """Set the attributes in `state`, which `state_dict` returned."""
        vars(self).update(state)


class EncodedGradientsAccumulator(GradientsAccumulator):
    """Sends ±threshold for each entry of the residual that has reached it, and keeps the rest for later steps.

    If that would take more than `max_message_bytes`, only the largest entries go.
    """

    def __init__(
        self,
        threshold_algorithm: ThresholdAlgorithm | None = None,
        residual_post_processor: ResidualPostProcessor | None = None,
        max_message_bytes: int | None = None,
    ) -> None:
        checks.instance("threshold_algorithm", threshold_algorithm, ThresholdAlgorithm | None, "a ThresholdAlgorithm")
        checks.instance(
            "residual_post_processor", residual_post_processor, ResidualPostProcessor | None, "a ResidualPostProcessor"
        )
        self._algorithm = threshold_algorithm or AdaptiveThresholdAlgorithm()
        self._post_processor = residual_post_processor
        self._most_words = math.inf
        if max_message_bytes is not None:
            least = 4 * (messages.HEADER_WORDS + 1)
            self._most_words = checks.whole_number("max_message_bytes", max_message_bytes, least) // 4
        self.residual: torch.Tensor | None = None
        self._last: tuple[Any, Any, Any] = (None, None, None)  # the threshold, whether it was a bitmap, the sparsity

    def encode(self, update: torch.Tensor, iteration: int, epoch: int) -> torch.Tensor:
        """Add `update` to the residual, and take out and return a message of the entries at the threshold."""
        length = len(update)
        if length > messages.MOST_ENTRIES:
            raise ValueError(f"A message can describe {messages.MOST_ENTRIES:,} weights, not {length:,}. Freeze some.")
        residual = self.residual = update.clone() if self.residual is None else self.residual.add_(update)
        threshold = self._algorithm.calculate_threshold(iteration, epoch, *self._last, residual)
        if not 0 < threshold < math.inf:
            raise ValueError(f"{type(self._algorithm).__name__} gave the threshold {threshold}. It must be above 0.")
        threshold = max(float(threshold), _LEAST_THRESHOLD)
        sent = float(np.float32(threshold))  # as the header has it
        sizes = residual.abs()
        indices = (sizes >= sent).nonzero()[:, 0]
        reached = len(indices)
        if messages.words_for(reached, length) > self._most_words:
            indices = indices[sizes[indices].topk(int(self._most_words) - messages.HEADER_WORDS).indices]
        values = residual[indices]
        residual[indices] = values - sent * values.sign()
        if self._post_processor:
            self._post_processor.process_residual(iteration, epoch, threshold, residual)
        # Entries that did not fit count too, so that the threshold rises to where they do.
        self._last = threshold, messages.is_bitmap(len(indices), length), reached / length
        return messages.encode(indices, values < 0, length, sent)

    def decode(self, message: torch.Tensor, total: torch.Tensor) -> None:
        """Add the entries of `message` to `total`."""
        messages.add_to(total, message)

    def stats(self) -> Mapping[str, float]:
        """Return the last message's threshold, and the fraction of the entries that reached it."""
        return {"sharing/threshold": self._last[0], "sharing/sparsity": self._last[2]}

    def state_dict(self) -> Any:
        """Return the residual, and what the threshold algorithm is told of the last message."""
        return {"residual": self.residual, "_last": self._last}
