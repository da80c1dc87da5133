"""Tracking the GPUs' utilisation."""

import contextlib
import statistics
import threading
from collections.abc import Sequence
from typing import Any

import pynvml

from towerflow.callbacks.base import Callback
from towerflow.utils import checks, gpu, logger


class GPUUtilizationTracker(Callback):
    """Logs `GPUUtil/<id>`, the mean in percent of one reading a second during each epoch's steps.

    Ids are those of nvidia-smi. By default it tracks the cards that the run uses.
    """

    _needs_towers = True
    _trigger_is_quick = True

    def __init__(self, devices: Sequence[int] | None = None) -> None:
        self._wanted = None if devices is None else [checks.whole_number("A GPU id", d, minimum=0) for d in devices]

    def _setup_graph(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._sampler: threading.Thread | None = None
        self._readings: dict[int, list[float]] = {}

    def _before_train(self) -> None:
        cards = self._cleanup.enter_context(gpu.nvml_cards())
        in_use = [device.index for device in self.trainer.placement.devices_here if device.type == "cuda"]
        ids = gpu.visible_cards(cards, in_use) if self._wanted is None else self._wanted
        if cards and (missing := [index for index in ids if index not in cards]):
            raise ValueError(f"There is no GPU {missing[0]} to track. nvidia-smi lists {list(cards)}.")
        self._cards = {index: cards[index] for index in ids if index in cards}
        if not self._cards:
            logger.warning("GPUUtilizationTracker found no GPU, so it tracks nothing.")

    def _before_epoch(self) -> None:
        if self._cards and not self._sampler:
            self._epoch_over = threading.Event()
            self._sampler = threading.Thread(target=self._sample, name="towerflow-gpu-tracker", daemon=True)
            self._sampler.start()

    def _sample(self) -> None:
        while not self._epoch_over.wait(1):
            self._read()

    def _read(self) -> None:
        for index, card in self._cards.items():
            try:
                percent = pynvml.nvmlDeviceGetUtilizationRates(card).gpu
            except pynvml.NVMLError as error:  # MIG and WSL have no such reading
                self.trainer.warn_once(f"GPU {index} does not report its utilisation: {error}")
            else:
                self._readings.setdefault(index, []).append(percent)

    def _after_epoch(self) -> None:
        if self._sampler:
            self._epoch_over.set()
            self._sampler.join()
            self._sampler = None
            if not self._readings:  # an epoch shorter than a second
                self._read()

    def _trigger(self) -> None:
        readings, self._readings = self._readings, {}
        for index, values in readings.items():
            self.trainer.monitors.put_scalar(f"GPUUtil/{index}", statistics.fmean(values))

    def _after_train(self) -> None:
        self._after_epoch()
        self._cleanup.close()

    def state_dict(self) -> Any:
        """Return each GPU's readings since the last trigger."""
        return {index: list(values) for index, values in list(self._readings.items())}

    def load_state_dict(self, state: Any) -> None:
        """Restore the readings that were not yet logged."""
        self._readings = state
