"""`trainer.evaluate` and `trainer.predict`, which are launches with one validation and no steps."""

import contextlib
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from towerflow.callbacks.base import Callback
from towerflow.callbacks.inference import DataParallelInferenceRunner
from towerflow.callbacks.inferencers import Inferencer
from towerflow.config import TrainConfig
from towerflow.dataflow.base import length_of, stages
from towerflow.dataflow.combine import RandomMixData
from towerflow.dataflow.passes import LocallyShuffleData
from towerflow.dataflow.rows import has_fields
from towerflow.dataflow.transforms import BatchData
from towerflow.device import outputs
from towerflow.device.evaluator import ROWS
from towerflow.model import ModelDesc
from towerflow.utils import checks, logger, nested
from towerflow.utils.progress import Progress

_PROGRESS_LINES = 20


class _InferenceConfig(TrainConfig):
    """The config of a launch that only runs its one callback."""

    trains = False


def config_to_evaluate(model: torch.nn.Module, data: Any, inferencers: Any, **fields: Any) -> TrainConfig:
    """Return the config whose launch logs the inferencers' stats. `fields` are further fields of it."""
    return _config(model, _Evaluating(data, inferencers), fields)


def config_to_predict(model: torch.nn.Module, data: Any, names: str | Sequence[str], **fields: Any) -> TrainConfig:
    """Return the config whose launch leaves the rows of `names` in its session's `predictions`."""
    return _config(model, _Predicting(data, names), fields)


def _config(model: torch.nn.Module, work: Callback, fields: dict[str, Any]) -> TrainConfig:
    checks.instance("model", model, torch.nn.Module, "a ModelDesc, or any torch.nn.Module")
    return _InferenceConfig(
        model=model if isinstance(model, ModelDesc) else _as_model_desc(model),
        callbacks=[work],
        extra_callbacks=[],
        monitors=[],
        steps_per_epoch=0,
        max_epoch=1,
        seed=0,
        **fields,
    )


@contextlib.contextmanager
def keeping_gradients(model: torch.nn.Module) -> Iterator[None]:
    """Put the parameters' `.grad` back after the block, as a launch clears them and the user may be in mid-step."""
    kept = [(parameter, parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
    try:
        yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient


def _as_model_desc(module: torch.nn.Module) -> ModelDesc:
    """A plain module's result is named "output", unless it is a dict."""

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = module(*args, **kwargs)
        return result if isinstance(result, Mapping) else {"output": result}

    with contextlib.suppress(ValueError, TypeError):  # TorchScript has no signature
        first, own = next(iter(inspect.signature(call).parameters.values())), inspect.signature(module.forward)
        vars(call)["__signature__"] = own.replace(parameters=[first, *own.parameters.values()])
    return ModelDesc.wrap(module, call)


class _Evaluating(DataParallelInferenceRunner):
    """One pass over `data` on all devices, with a progress bar."""

    _title, _name = "Evaluation", "evaluate"

    def __init__(self, data: Any, inferencers: Inferencer | Sequence[Inferencer]) -> None:
        super().__init__(data, inferencers, tower_name=self._name)

    def _run_pass(self, names: list[str], between_rounds: Callable[[], None]) -> Generator[list[Any], None, None]:
        total = length_of(self._flow)
        with (
            contextlib.closing(Progress("batch", 0, total, _PROGRESS_LINES)) as progress,
            contextlib.closing(super()._run_pass(names, between_rounds)) as results,
        ):
            for done, values in enumerate(results, 1):
                yield values
                progress.show(done, total)


class _Predicting(_Evaluating):
    """Such a pass that leaves the rows of `names` in the session's `predictions`."""

    _title, _name = "Prediction", "predict"

    def __init__(self, data: Any, names: str | Sequence[str]) -> None:
        super().__init__(data, _Rows(checks.names("names", names)))

    def _setup_graph(self) -> None:
        super()._setup_graph()
        every = [stage for flow in self._evaluation.flows for stage in stages(flow)]
        if shuffling := next(filter(_shuffles, every), None):
            logger.warning(
                "%s shuffles, so the predictions are not in the order of the samples. Pass shuffle=False, or "
                "predict an id along with each row.",
                type(getattr(shuffling, "source", shuffling)).__name__,
            )
        if any(length_of(stage) is None and _drops_last(stage) for stage in every):
            logger.warning("Prediction drops the last batch unless it is full. Use remainder=True, or drop_last=False.")


def _shuffles(stage: Any) -> bool:
    if isinstance(loader := getattr(stage, "source", None), DataLoader):
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        is_random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
        return is_random or getattr(sampler, "shuffle", None) is True
    is_set = isinstance(flag := getattr(stage, "shuffle", None), (int, np.bool_)) and bool(flag)
    return is_set or isinstance(stage, (LocallyShuffleData, RandomMixData))


def _drops_last(stage: Any) -> bool:
    loader = getattr(stage, "source", None)
    return (isinstance(stage, BatchData) and not stage.remainder) or (
        isinstance(loader, DataLoader) and loader.drop_last
    )


class _Rows(Inferencer):
    """Collects each batch's values of `names`, and joins them."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def _before_inference(self) -> None:
        self._batches: list[list[Any]] = []

    def _get_fetches(self) -> Sequence[str]:
        return [*self._names, ROWS]

    def _on_fetches(self, results: list[Any]) -> None:
        self._batches.append(results)
        if len(self._batches) == 1:
            self._join_all()  # so that a mistake shows now, and not after the whole pass

    def _after_inference(self) -> None:
        if not self._batches:
            raise ValueError("No batch of the data has a row, so there is nothing to predict.")
        self.trainer.train_session.predictions, self._batches = self._join_all(), []

    def _join_all(self) -> dict[str, Any]:
        *columns, rows = zip(*self._batches, strict=True)
        return {name: self._join(name, own, rows) for name, own in zip(self._names, columns, strict=True)}

    def _join(self, name: str, values: Sequence[Any], rows: Sequence[int]) -> Any:
        """Return one value for the batches' `values`. A container keeps its form, unless its items are the rows."""
        first = values[0]
        if nested.is_record(first):  # fetching has left its tensors as they were
            values = [outputs.fetch([name], {name: nested.children(value)})[0] for value in values]
            first = values[0]
        if isinstance(first, Mapping):
            return {key: self._join(f"{name}[{key!r}]", [value[key] for value in values], rows) for key in first}
        if isinstance(first, (list, tuple)) and not _lists_rows(values, rows):
            parts = enumerate(zip(*values, strict=True))
            return nested.rebuild(first, [self._join(f"{name}[{index}]", own, rows) for index, own in parts])
        if all(value is None for value in values):
            return None
        if not all(isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) for value in values):
            raise ValueError(
                f"{name!r} is one value for a whole batch, and predict needs one for each row. Return it from "
                "forward without reducing or squeezing it, or use trainer.evaluate with ScalarStats."
            )
        if list(map(len, values)) != list(rows):
            self.trainer.warn_once(
                f"The first dimension of {name!r} is not the batch's number of rows, so its predictions do not "
                "line up with the samples."
            )
        return _as_array(values)


def _lists_rows(values: Sequence[Any], rows: Sequence[int]) -> bool:
    """Return whether the batches' lists or tuples have an item for each row, and not for each of several outputs."""
    if has_fields(values[0]):
        return False
    if len(set(map(len, values))) > 1:
        return True
    pairs = zip(values, rows, strict=True)
    could_be_outputs = all(getattr(item, "shape", ())[:1] == (count,) for value, count in pairs for item in value)
    return list(map(len, values)) == list(rows) and not (could_be_outputs and isinstance(values[0], tuple))


def _as_array(values: Sequence[Any]) -> np.ndarray:
    """Rows that differ in shape, or that are texts or other objects, become an array of objects."""
    if all(isinstance(value, np.ndarray) and value.shape[1:] == values[0].shape[1:] for value in values):
        return np.concatenate(values)
    items = [row for value in values for row in value]
    are_numbers = all(isinstance(item, (bool, int, float, np.number)) for item in items)
    return np.array(items) if are_numbers else np.fromiter(items, object, len(items))
