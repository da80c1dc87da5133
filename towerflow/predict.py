"""Running a model on arrays: on saved weights, on those being trained, and in batches for many callers."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from towerflow.dataflow import datapoints
from towerflow.device import outputs
from towerflow.device.inputs import casts_for, tensors_on
from towerflow.device.settings import PRECISIONS, autocast
from towerflow.device.snapshot import snapshot
from towerflow.model import ModelDesc, input_signature
from towerflow.placement import check_devices, place
from towerflow.sesscreate import NewSessionCreator
from towerflow.sessinit import SessionInit
from towerflow.torch_utils.moving import move
from towerflow.utils import checks
from towerflow.utils.concurrency import join_briefly
from towerflow.utils.nested import map_values

__all__ = ["MultiThreadAsyncPredictor", "OfflinePredictor", "PredictConfig", "Predictor"]

Names = str | Sequence[str]
Answer = Future[list[Any]]
Task = tuple[list[Any], Answer]


class Predictor:
    """A function from a batch of each input to a list of output arrays. Any number of threads may call it."""

    def __init__(
        self,
        get_model: Callable[[], ModelDesc],
        input_names: Names | None,
        output_names: Names,
        device: torch.device,
        precision: str,
        cast_inputs: bool = True,
    ) -> None:
        self._get_model, self.device, self._precision = get_model, device, precision
        self._casts = casts_for(get_model(), cast_inputs)
        parameters = input_signature(get_model()).parameters.values()
        known = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._required = [p.name for p in parameters if p.name in known and p.default is p.empty]
        self._names_given = input_names is not None
        self.input_names = known if input_names is None else checks.names("input_names", input_names)
        self.output_names = checks.names("output_names", output_names)
        if not self.output_names:
            raise ValueError("output_names is empty. Name the values that forward returns, such as ['logits'].")
        self._by_position = any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters)
        unknown = [name for name in self.input_names if name not in known]
        if any(p.kind is p.VAR_KEYWORD for p in parameters) or not unknown:
            self._by_position &= self.input_names == known[: len(self.input_names)]
        elif not self._by_position:
            raise ValueError(f"forward has no input {unknown[0]!r}. {checks.suggest(unknown[0], known)}")

    def __call__(self, *arrays: Any) -> Any:
        if len(arrays) > len(self.input_names) or (self._names_given and len(arrays) < len(self.input_names)):
            raise TypeError(f"The predictor takes an argument for each of {self.input_names}, but got {len(arrays)}.")
        inputs = dict(zip(self.input_names, tensors_on(self.device, list(arrays), self._casts), strict=False))
        missing = [name for name in self._required if name not in inputs]
        model, given = self._get_model(), inputs | dict.fromkeys(missing)
        try:
            with torch.no_grad(), autocast(self.device, self._precision):
                named = outputs.by_name(model(*given.values()) if self._by_position else model(**given))
        except Exception as error:
            if missing:
                raise RuntimeError(
                    f"forward failed ({error}) with None for {missing}, which the predictor does not get. Return "
                    f"early `if {missing[0]} is None`, or add it to input_names."
                ) from error
            raise
        return outputs.fetch(self.output_names, {**inputs, **named})


@dataclass(eq=False, repr=False)
class PredictConfig:
    """The model, weights, inputs and outputs of an OfflinePredictor. docs/prediction.md describes the fields."""

    model: ModelDesc = None  # type: ignore[assignment]
    tower_func: None = None
    input_signature: None = None
    input_names: Names | None = None
    output_names: Names = None  # type: ignore[assignment]
    session_creator: NewSessionCreator | None = None
    session_init: SessionInit | None = None
    return_input: bool = False
    create_graph: bool = True
    _: KW_ONLY
    device: str | torch.device | None = None
    precision: str = "fp32"
    cast_inputs: bool = True

    def __post_init__(self) -> None:
        if self.tower_func is not None or self.input_signature is not None or not self.create_graph:
            raise ValueError(
                "There is no graph for tower_func, input_signature or create_graph to describe. "
                "Give a model; the parameters of its forward are the inputs."
            )
        checks.instance("model", self.model, ModelDesc, "a ModelDesc subclass or ModelDesc.wrap(...)")
        checks.instance("session_init", self.session_init, SessionInit | None, "SmartInit(path)")
        checks.instance("session_creator", self.session_creator, NewSessionCreator | None, "NewSessionCreator(...)")
        checks.names("output_names", self.output_names)
        checks.one_of("precision", self.precision, PRECISIONS)
        checks.one_of("cast_inputs", self.cast_inputs, (False, True))


class OfflinePredictor(Predictor):
    """Loads the weights into a copy of the config's model, on the first GPU if there is one."""

    def __init__(self, config: PredictConfig) -> None:
        checks.instance("config", config, PredictConfig, "PredictConfig(model=..., output_names=...)")
        device = place(1, None, check_devices(config.device), None).devices[0]
        if device.type == "cuda" and config.session_creator and (fraction := config.session_creator.mem_fraction):
            torch.cuda.set_per_process_memory_fraction(fraction, device)
        self.model = snapshot(config.model)
        if config.session_init:
            config.session_init.init(self.model.train())  # some layers fold their weights together in eval()
        move(self.model, device)
        self.model.eval()
        self.return_input = config.return_input
        super().__init__(
            lambda: self.model, config.input_names, config.output_names, device, config.precision, config.cast_inputs
        )

    def __call__(self, *arrays: Any) -> Any:
        results = super().__call__(*arrays)
        return (arrays, results) if self.return_input else results


class LivePredictors:
    """Makes predictors on copies of the model, which the training thread publishes whole between steps."""

    def __init__(
        self,
        model: ModelDesc,
        devices: tuple[torch.device, ...],
        precision: str,
        cast_inputs: bool,
        changing: Callable[[], list[Any]],
    ) -> None:
        self._model, self._devices, self._precision = model, devices, precision
        self._cast_inputs, self._changing = cast_inputs, changing  # which returns the attributes that forward writes to
        self._training_thread = threading.current_thread()
        self._copies: dict[torch.device, ModelDesc] = {}

    def make(self, input_names: Names, output_names: Names, device: int) -> Predictor:
        """Return a predictor on the trainer's device number `device`, or on the CPU for -1."""
        index = checks.whole_number("device", device, minimum=-1)
        where = torch.device("cpu") if index == -1 else self._devices[index % len(self._devices)]
        if where not in self._copies and threading.current_thread() is not self._training_thread:
            raise RuntimeError("Call get_predictor in a hook such as _setup_graph. Any thread may then use it.")
        return Predictor(
            functools.partial(self._get, where), input_names, output_names, where, self._precision, self._cast_inputs
        )

    def publish(self) -> None:
        """Copy the current weights for each device that has a predictor. Call it in the training thread."""
        for device in self._copies:
            self._refresh(device)

    def _refresh(self, device: torch.device) -> None:
        latest = snapshot(self._model, changing=self._changing())
        if next((parameter.device for parameter in latest.parameters()), None) != device:
            move(latest, device)
        self._copies[device] = latest

    def _get(self, device: torch.device) -> ModelDesc:
        if threading.current_thread() is self._training_thread:  # a callback may just have changed the model
            self._refresh(device)
        return self._copies[device]


class MultiThreadAsyncPredictor:
    """Runs single tasks in batches. Each predictor's thread takes up to `batch_size` of those that are waiting."""

    def __init__(self, predictors: Sequence[Callable[..., Any]], batch_size: int = 5) -> None:
        if not isinstance(predictors, (list, tuple)) or not predictors or not all(map(callable, predictors)):
            raise TypeError("predictors must be a list with a predictor for each thread, such as [predictor] * 4.")
        if any(getattr(predictor, "return_input", False) for predictor in predictors):
            raise ValueError("A task's result holds only outputs. Make the predictors without return_input.")
        self._predictors = list(predictors)
        self._batch_size = checks.whole_number("batch_size", batch_size)
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._stopped = False
        self.threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start a thread for each predictor that has none."""
        with self._lock:
            if self._stopped:
                self._tasks, self._stopped, self.threads = queue.SimpleQueue(), False, []
            for predictor in self._predictors[len(self.threads) :]:
                arguments = (predictor, self._tasks)
                self.threads.append(threading.Thread(None, self._serve, "towerflow-predictor", arguments, daemon=True))
                self.threads[-1].start()

    def stop(self) -> None:
        """End the threads once they have answered the waiting tasks. Later tasks are cancelled until `start`."""
        with self._lock:
            self._stopped = True
            self._tasks.put(None)
        join_briefly(self.threads)

    def put_task(self, dp: Sequence[Any], callback: Callable[[Answer], Any] | None = None) -> Answer:
        """Queue `dp`, one row of each input, and return a future of its outputs. `callback` gets that future."""
        if not isinstance(dp, (list, tuple)):
            raise TypeError(f"A task is a list with one row of each input, such as [state], not {dp!r:.40}.")
        future: Answer = Future()
        if callback is not None:
            future.add_done_callback(callback)
        with self._lock:
            if not self._stopped:
                self._tasks.put((datapoints.copy_arrays(list(dp)), future))  # the caller may reuse its arrays
                return future
        future.cancel()
        return future

    def _serve(self, predictor: Callable[..., Any], tasks: queue.SimpleQueue[Task | None]) -> None:
        while True:
            taken = [tasks.get()]
            with contextlib.suppress(queue.Empty):
                while len(taken) < self._batch_size and taken[-1] is not None:
                    taken.append(tasks.get_nowait())
            if wanted := [task for task in taken if task and task[1].set_running_or_notify_cancel()]:
                _answer(predictor, wanted)
            if taken[-1] is None:
                tasks.put(None)  # for the next thread
                return


def _answer(predictor: Callable[..., Any], tasks: list[Task]) -> None:
    try:
        batched = predictor(*datapoints.stack([dp for dp, _ in tasks]))
        results = [[_row(output, index, len(tasks)) for output in batched] for index in range(len(tasks))]
    except Exception as error:
        if len(tasks) == 1:
            tasks[0][1].set_exception(error)
        else:  # so that a bad task fails alone, and tasks of unequal shapes succeed
            for task in tasks:
                _answer(predictor, [task])
        return
    for (_, future), result in zip(tasks, results, strict=True):
        future.set_result(result)


def _row(output: Any, index: int, rows: int) -> Any:
    if isinstance(output, dict):
        return map_values(lambda value: _row(value, index, rows), output)
    if isinstance(output, (list, tuple)) or np.ndim(output):
        if len(output) != rows:
            raise ValueError(f"An output has {len(output)} rows for {rows} task(s). It needs a row for each.")
        return output[index]
    if rows > 1:
        raise ValueError("A scalar output would mix the tasks.")  # so they run one by one
    return output
