"""Predictors on a model that is being trained."""

import functools
import threading

import torch

from towerflow.device.snapshot import snapshot
from towerflow.model import ModelDesc
from towerflow.predict.predictor import Names, Predictor
from towerflow.torch_utils.moving import move
from towerflow.utils import checks


class LivePredictors:
    """Makes predictors on copies of the model, which the training thread publishes whole between steps."""

    def __init__(self, model: ModelDesc, devices: tuple[torch.device, ...], precision: str, cast_inputs: bool) -> None:
        self._model, self._devices, self._precision = model, devices, precision
        self._cast_inputs = cast_inputs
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
        latest = snapshot(self._model)
        if next((parameter.device for parameter in latest.parameters()), None) != device:
            move(latest, device)
        self._copies[device] = latest

    def _get(self, device: torch.device) -> ModelDesc:
        if threading.current_thread() is self._training_thread:  # a callback may just have changed the model
            self._refresh(device)
        return self._copies[device]
