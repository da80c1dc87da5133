"""What SharedGradientsTrainer's towers tell each other: thresholds, residuals and messages."""

from towerflow.sharing.accumulator import EncodedGradientsAccumulator, GradientsAccumulator
from towerflow.sharing.thresholds import (
    AdaptiveThresholdAlgorithm,
    FixedThresholdAlgorithm,
    ResidualClippingPostProcessor,
    ResidualPostProcessor,
    TargetSparsityThresholdAlgorithm,
    ThresholdAlgorithm,
)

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
