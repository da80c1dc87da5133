"""Shared gradients: every tower takes its own optimizer step, and all apply what the towers tell of theirs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from towerflow.device.worker import Group
from towerflow.sharing import (
    EncodedGradientsAccumulator,
    GradientsAccumulator,
    ResidualPostProcessor,
    ThresholdAlgorithm,
)
from towerflow.strategies.compressed_updates import Sharers
from towerflow.strategies.per_tower_optimizer import Turns
from towerflow.train.turn_taking import TurnTakingTrainer
from towerflow.utils import checks
from towerflow.utils.hook_names import check_hooks


class SharedGradientsTrainer(TurnTakingTrainer):
    """The towers' updates travel threshold-encoded, or as `accumulator` encodes them.

    The weights move by their mean, weighted by samples, or with `average=False` by their sum.
    """

    def __init__(
        self,
        gpus: int | Sequence[int],
        threshold_algorithm: ThresholdAlgorithm | None = None,
        residual_post_processor: ResidualPostProcessor | None = None,
        accumulator: GradientsAccumulator | None = None,
        *,
        max_message_bytes: int | None = None,
        average: bool = True,
        **keywords: Any,
    ) -> None:
        super().__init__(gpus, **keywords)
        encoding = (threshold_algorithm, residual_post_processor, max_message_bytes)
        checks.instance("accumulator", accumulator, GradientsAccumulator | None, "a GradientsAccumulator subclass")
        if accumulator is not None and encoding != (None, None, None):
            raise ValueError(
                "An accumulator does its own encoding. Leave out threshold_algorithm, residual_post_processor "
                "and max_message_bytes, or give them to an EncodedGradientsAccumulator."
            )
        self.accumulator, self.average = accumulator or EncodedGradientsAccumulator(*encoding), average
        check_hooks(self.accumulator)

    def _algorithm(self) -> str:
        return f"sharing through {type(self.accumulator).__name__}"

    def _make_turns(self) -> Callable[[Group], Turns]:
        return functools.partial(Sharers, prototype=self.accumulator, average=self.average)
