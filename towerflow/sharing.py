"""What SharedGradientsTrainer's towers tell each other: thresholds, residuals and messages.

A message is a vector whose entries are 0, t or -t, as int32 words. The header is the count of entries that are not 0,
the vector's length, the bits of t, and the format. A sparse body has a word for each such entry, ±(index + 1).
A bitmap has two bits for every entry.
"""

import functools
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from towerflow.utils import checks
from towerflow.utils.nested import is_simple, map_leaves

__all__ = [
    "AdaptiveThresholdAlgorithm",
    "EncodedGradientsAccumulator",
    "FixedThresholdAlgorithm",
    "GradientsAccumulator",
    "ResidualClippingPostProcessor",
    "ResidualPostProcessor",
    "TargetSparsityThresholdAlgorithm",
    "ThresholdAlgorithm",
]

_HALF_IN_TWENTY_STEPS = 0.5 ** (1 / 20)
_LEAST_THRESHOLD = float(np.finfo(np.float32).tiny)
_SPARSE, _BITMAP = 0, 1
_HEADER_WORDS = 4
_MOST_ENTRIES = 2**31 - 2
_PLUS, _MINUS = 1, 2


class ThresholdAlgorithm:
    """The base class of the rules that choose how large an entry must be for a tower to send it."""

    def calculate_threshold(
        self,
        iteration: int,
        epoch: int,
        last_threshold: float | None,
        last_was_dense: bool | None,
        last_sparsity_ratio: float | None,
        updates_plus_residual: torch.Tensor,
    ) -> float:
        """Return this step's threshold. The sparsity ratio is the fraction sent, and `last_*` start as None."""
        raise NotImplementedError(f"{type(self).__name__} must define calculate_threshold(...).")


class FixedThresholdAlgorithm(ThresholdAlgorithm):
    """Uses the same `threshold` at every step."""

    def __init__(self, threshold: float) -> None:
        self.threshold = checks.positive_number("threshold", threshold)

    def calculate_threshold(self, *_: object) -> float:  # type: ignore[override]
        """Return the fixed threshold, whatever the arguments."""
        return self.threshold


class AdaptiveThresholdAlgorithm(ThresholdAlgorithm):
    """Multiplies the threshold by `decay_rate` after sending too few entries, and divides it after too many."""

    def __init__(
        self,
        initial_threshold: float = 1e-4,
        min_target_sparsity: float = 1e-4,
        max_target_sparsity: float = 1e-2,
        decay_rate: float = _HALF_IN_TWENTY_STEPS,
    ) -> None:
        self.initial_threshold = checks.positive_number("initial_threshold", initial_threshold)
        if not 0 < min_target_sparsity <= max_target_sparsity < 1:
            raise ValueError(
                f"Sparsity targets lie between 0 and 1, the least first, not {min_target_sparsity} "
                f"and {max_target_sparsity}."
            )
        if not 0.5 <= decay_rate < 1:
            raise ValueError(f"decay_rate must be at least 0.5 and below 1, not {decay_rate!r}.")
        self.least, self.most, self.decay_rate = min_target_sparsity, max_target_sparsity, decay_rate

    def calculate_threshold(
        self,
        iteration: int,
        epoch: int,
        last_threshold: float | None,
        last_was_dense: bool | None,
        last_sparsity_ratio: float | None,
        updates_plus_residual: torch.Tensor,
    ) -> float:
        """Return the last threshold, moved by one factor of `decay_rate` if the sparsity missed its targets."""
        if last_threshold is None or last_sparsity_ratio is None:
            return self.initial_threshold
        if last_sparsity_ratio > self.most:
            return last_threshold / self.decay_rate
        # At a rate of 0 nothing is sent for any threshold, which must not sink without end.
        if last_sparsity_ratio < self.least and updates_plus_residual.any():
            return last_threshold * self.decay_rate
        return last_threshold


class TargetSparsityThresholdAlgorithm(AdaptiveThresholdAlgorithm):
    """Steers towards sending `sparsity_target` of the entries."""

    def __init__(
        self, initial_threshold: float = 1e-4, sparsity_target: float = 1e-3, decay_rate: float = _HALF_IN_TWENTY_STEPS
    ) -> None:
        if not 0 < sparsity_target < 1 / 16:
            raise ValueError(f"sparsity_target must lie between 0 and 1/16, a bitmap's size, not {sparsity_target!r}.")
        super().__init__(initial_threshold, sparsity_target, sparsity_target, decay_rate)


class ResidualPostProcessor:
    """The base class of the rules that change the residual, which is the part of the updates not yet sent."""

    def process_residual(self, iteration: int, epoch: int, last_threshold: float, residual: torch.Tensor) -> None:
        """Change `residual` in place, after a message was taken from it."""
        raise NotImplementedError(f"{type(self).__name__} must define process_residual(...).")


class ResidualClippingPostProcessor(ResidualPostProcessor):
    """Every `frequency` steps, clamps the residual to `threshold_multiple` thresholds. The excess is lost."""

    def __init__(self, threshold_multiple: float = 5, frequency: int = 5) -> None:
        if checks.positive_number("threshold_multiple", threshold_multiple) < 1:
            raise ValueError(f"threshold_multiple must be at least 1, not {threshold_multiple!r}.")
        self.threshold_multiple, self.frequency = threshold_multiple, checks.whole_number("frequency", frequency)

    def process_residual(self, iteration: int, epoch: int, last_threshold: float, residual: torch.Tensor) -> None:
        """Clamp `residual` in place if `iteration` is a multiple of the frequency."""
        if iteration > 0 and iteration % self.frequency == 0:
            limit = self.threshold_multiple * last_threshold
            residual.clamp_(-limit, limit)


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
            least = 4 * (_HEADER_WORDS + 1)
            self._most_words = checks.whole_number("max_message_bytes", max_message_bytes, least) // 4
        self.residual: torch.Tensor | None = None
        self._last: tuple[Any, Any, Any] = (None, None, None)  # the threshold, whether it was a bitmap, the sparsity

    def encode(self, update: torch.Tensor, iteration: int, epoch: int) -> torch.Tensor:
        """Add `update` to the residual, and take out and return a message of the entries at the threshold."""
        length = len(update)
        if length > _MOST_ENTRIES:
            raise ValueError(f"A message can describe {_MOST_ENTRIES:,} weights, not {length:,}. Freeze some.")
        residual = self.residual = update.clone() if self.residual is None else self.residual.add_(update)
        threshold = self._algorithm.calculate_threshold(iteration, epoch, *self._last, residual)
        if not 0 < threshold < math.inf:
            raise ValueError(f"{type(self._algorithm).__name__} gave the threshold {threshold}. It must be above 0.")
        threshold = max(float(threshold), _LEAST_THRESHOLD)
        sent = float(np.float32(threshold))  # as the header has it
        sizes = residual.abs()
        indices = (sizes >= sent).nonzero()[:, 0]
        reached = len(indices)
        if _HEADER_WORDS + min(reached, _bitmap_words(length)) > self._most_words:
            indices = indices[sizes[indices].topk(int(self._most_words) - _HEADER_WORDS).indices]
        values = residual[indices]
        residual[indices] = values - sent * values.sign()
        if self._post_processor:
            self._post_processor.process_residual(iteration, epoch, threshold, residual)
        # Entries that did not fit count too, so that the threshold rises to where they do.
        self._last = threshold, _is_bitmap(len(indices), length), reached / length
        return encode(indices, values < 0, length, sent)

    def decode(self, message: torch.Tensor, total: torch.Tensor) -> None:
        """Add the vector that `message` stands for to `total`, in place."""
        _, length, bits, kind = message[:_HEADER_WORDS].tolist()
        (threshold,), body = struct.unpack("f", struct.pack("i", bits)), message[_HEADER_WORDS:]
        if kind == _SPARSE:
            total.index_add_(0, body.abs() - 1, body.sign().to(total.dtype), alpha=threshold)
        else:
            codes = torch.stack([body.view(torch.uint8) >> shift & 3 for shift in (0, 2, 4, 6)], 1).view(-1)[:length]
            total.add_((codes == _PLUS).to(torch.int8) - (codes == _MINUS).to(torch.int8), alpha=threshold)

    def stats(self) -> Mapping[str, float]:
        """Return the last message's threshold, and the fraction of the entries that reached it."""
        return {"sharing/threshold": self._last[0], "sharing/sparsity": self._last[2]}

    def state_dict(self) -> Any:
        """Return the residual, and what the threshold algorithm is told of the last message."""
        return {"residual": self.residual, "_last": self._last}


def _bitmap_words(length: int) -> int:
    return -(-length // 16)


def _is_bitmap(count: int, length: int) -> bool:
    return count > _bitmap_words(length)


def encode(indices: torch.Tensor, negative: torch.Tensor, length: int, threshold: float) -> torch.Tensor:
    """Return the message, in the shorter format, for a vector with `threshold` at `indices`, or its `negative`."""
    dense = _is_bitmap(len(indices), length)
    if dense:
        codes = torch.zeros(_bitmap_words(length) * 16, dtype=torch.uint8, device=indices.device)
        codes[indices] = torch.where(negative, _MINUS, _PLUS).to(torch.uint8)
        first, second, third, fourth = codes.view(-1, 4).unbind(1)
        body = (first | second << 2 | third << 4 | fourth << 6).view(torch.int32)
    else:
        body = torch.where(negative, -indices - 1, indices + 1).to(torch.int32)
    (bits,) = struct.unpack("i", struct.pack("f", threshold))
    return torch.cat([body.new_tensor([len(indices), length, bits, _BITMAP if dense else _SPARSE]), body])
