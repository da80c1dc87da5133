"""Callbacks that run validation data through the model."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from towerflow.callbacks.base import Callback, RunContext, RunValues, innermost
from towerflow.callbacks.ema import WeightEMA
from towerflow.callbacks.inferencers import Inferencer
from towerflow.chief.evaluation import Evaluation
from towerflow.dataflow.base import length_of, separate_copy, stages
from towerflow.dataflow.combine import Interleaved
from towerflow.dataflow.dataset.classes import check_validation
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.dataflow.stage import as_dataflow, can_rewind, is_builtin
from towerflow.dataflow.transforms import BatchData
from towerflow.placement import count_towers
from towerflow.utils import checks, logger
from towerflow.utils.concurrency import as_list
from towerflow.utils.hook_names import check_hooks

_ON_ALL_TOWERS = "A PerTowerInput is validated on every tower's own device, so leave {} out."


def _count_dropped(stage: object) -> int:
    if isinstance(stage, BatchData) and not stage.remainder:
        return (length_of(stage.ds) or 0) % stage.batch_size
    loader = getattr(stage, "source", None)
    if isinstance(loader, DataLoader) and loader.drop_last and loader.batch_size:
        return (length_of(loader.dataset) or 0) % loader.batch_size
    return 0


class InferenceRunner(Callback):
    """On each trigger, runs one pass of `input` through the model in eval mode, and logs the inferencers' stats.

    `device` counts among the trainer's devices. `tower_name` names this validation in error messages.
    With `weights`, a WeightEMA, it validates the averaged weights.
    """

    _needs_towers = _wants_last_step = True
    _title = "Validation"  # in warnings

    def __init__(
        self,
        input: Any,
        infs: Inferencer | Sequence[Inferencer],
        tower_name: str = "InferenceTower",
        tower_func: None = None,
        device: int = 0,
        *,
        weights: WeightEMA | None = None,
    ) -> None:
        if tower_func is not None:
            raise ValueError("There is no graph for tower_func to build. Branch on self.training in forward instead.")
        self.infs: list[Inferencer] = as_list(infs)
        for inferencer in self.infs:
            if not isinstance(inferencer, Inferencer):
                raise TypeError(
                    f"infs must hold instances of Inferencer, such as ScalarStats('loss'), not {inferencer!r}."
                )
        checks.instance("weights", weights, WeightEMA | None, "WeightEMA(decay)")
        self._weights = weights
        self._flow = as_dataflow(input)
        self._tower_name = tower_name
        self._device = checks.whole_number("device", device, minimum=-1)
        if device and isinstance(input, PerTowerInput):
            raise ValueError(_ON_ALL_TOWERS.format("device"))

    def _ranks(self, devices: int) -> Sequence[int]:
        if self._device == -1 and not self.trainer.placement.on_cpus:
            raise ValueError("device=-1 asks for the CPU, but the model is on a GPU. Leave device out.")
        return [max(self._device, 0) % devices]

    def _setup_graph(self) -> None:
        if self._weights and not any(innermost(callback) is self._weights for callback in self.trainer.callbacks):
            raise ValueError(f"The WeightEMA that {self} validates must be among the callbacks too.")
        if (training := self.trainer.feed.flow) is not None:
            if {*map(id, stages(self._flow))} & {*map(id, stages(training))}:
                self._flow = separate_copy(self._flow)  # or restarting it would move the training data too
            check_validation(training, self._flow)
        ranks = self._ranks(len(self.trainer.placement.devices))
        self._evaluation = Evaluation(self.trainer.train_session.chief, self._flow, ranks, self._tower_name)
        self.trainer.hyperparameters.flows.append(self._flow)
        for stage in (stage for flow in self._evaluation.flows for stage in stages(flow)):
            if isinstance(stage, Interleaved):
                logger.warning(
                    "With independent=True, %s may repeat some samples and miss others.", self._title.lower()
                )
            if dropped := _count_dropped(stage):
                fix = "Use remainder=True, or drop_last=False."
                logger.warning("%s leaves out %d samples, as the last batch is dropped. %s", self._title, dropped, fix)
        for inferencer in self.infs:
            check_hooks(inferencer)
            inferencer.setup_graph(self.trainer)

    def _fetches(self) -> tuple[list[list[str]], list[str]]:
        wanted = [[names] if isinstance(names, str) else list(names) for names in (i._get_fetches() for i in self.infs)]
        return wanted, list(dict.fromkeys(name for names in wanted for name in names))

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        """Try one batch at the first step, so that a mistake shows now and not an epoch later."""
        # A copy of a user's own flow would share its open files, and move them on.
        if self.global_step == 1 and can_rewind(self._flow) and all(map(is_builtin, stages(self._flow))):
            self._evaluation.try_first_batch(self._fetches()[1])

    def _trigger(self) -> None:
        # It gives way to a stop signal, unless a user's hook is waiting for this validation to return.
        between_rounds = self.trainer.check_in if self.trainer.can_repeat(self) else lambda: None
        # The stats are logged inside, so that a MinSaver keeps the weights that earned them.
        with self._weights.applied() if self._weights else contextlib.nullcontext():
            self._validate(between_rounds)

    def _validate(self, between_rounds: Callable[[], None]) -> None:
        for inferencer in self.infs:
            inferencer._before_inference()
        wanted, names = self._fetches()
        with contextlib.closing(self._run_pass(names, between_rounds)) as results:
            for values in results:
                by_name = dict(zip(names, values, strict=True))
                for inferencer, own in zip(self.infs, wanted, strict=True):
                    inferencer._on_fetches([by_name[name] for name in own])
        for inferencer in self.infs:
            for name, value in (inferencer._after_inference() or {}).items():
                self.trainer.monitors.put_scalar(name, value)

    def _run_pass(self, names: list[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        return self._evaluation.run(names, between_rounds)

    def _after_train(self) -> None:
        self._evaluation.close()


class DataParallelInferenceRunner(InferenceRunner):
    """Validates as InferenceRunner does, with the batches spread over all devices, or over at most `gpus`."""

    def __init__(
        self,
        input: Any,
        infs: Inferencer | Sequence[Inferencer],
        gpus: int | Sequence[int] | None = None,
        tower_name: str = "InferenceTower",
        tower_func: None = None,
        *,
        weights: WeightEMA | None = None,
    ) -> None:
        super().__init__(input, infs, tower_name, tower_func, weights=weights)
        if gpus is not None and isinstance(input, PerTowerInput):
            raise ValueError(_ON_ALL_TOWERS.format("gpus"))
        self._most_devices = None if gpus is None else count_towers(gpus)[0]

    def _ranks(self, devices: int) -> Sequence[int]:
        return range(devices)[: self._most_devices]
