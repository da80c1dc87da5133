"""Rules for the threshold, and for what is left below it. Each tower has its own copy of them."""

import torch

from towerflow.utils import checks

_HALF_IN_TWENTY_STEPS = 0.5 ** (1 / 20)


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
