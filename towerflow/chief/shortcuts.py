"""Deciding, at a run's first step, whether its model trains in channels_last, and logging which shortcuts are on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from towerflow.channels_last import audit, layout
from towerflow.channels_last.layout import AsInRowOrder
from towerflow.cluster.pool import WorkerPool
from towerflow.device.messages import Batches
from towerflow.errors import TowerError
from towerflow.processes.error_context import advice_on
from towerflow.ranks import lockstep
from towerflow.utils import logger


class Shortcuts:
    """Owns the choice. `asked` is the config's `channels_last`, and `saved` that of the checkpoint, if any."""

    def __init__(self, pool: WorkerPool, asked: bool | None, saved: bool | None) -> None:
        self._pool, self._worker, self._model = pool, pool.worker, pool.worker.runner.model
        self.channels_last = saved if asked is None else asked  # None until the audit
        self.are_settled = False
        self._reason = "the config says so" if asked is False else "it was off when the checkpoint was written"
        self._moved: layout.Strides = []
        self._shapes: set[torch.Size] = set()
        if self._worker.runner.settings.is_sharded:
            self._turn_off("the weights are sharded")
        elif asked is None and not layout.has_convolutions(self._model):
            self._turn_off("the model has no 2-D convolution")
        elif asked is None and (hazard := layout.known_hazard(self._model)):
            self._turn_off(hazard)
        elif self.channels_last:  # now, before a callback can take views of the weights
            self._turn_on()

    def _turn_on(self) -> None:
        self.channels_last, (self._moved, _) = True, layout.to_channels_last(self._model)
        self._shapes = layout.moved_shapes(self._model)

    def _turn_off(self, reason: str) -> None:
        self.channels_last, self._reason = False, reason
        layout.restore(self._moved)

    def hidden(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a user's callback, which was written for weights in row order."""
        return AsInRowOrder(self._shapes) if self.channels_last else contextlib.nullcontext()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Log advice if the block raises an error that the format may have caused. The error goes on as it is."""
        try:
            yield
        except RuntimeError as error:
            if self.channels_last and not isinstance(error, TowerError) and (advice := advice_on(error)):
                logger.error("%s", advice.strip())
            raise

    def settle(self, batches: Sequence[Batches]) -> None:
        """Decide by a step's data. Call it until `are_settled`, which is once a tower has something to run."""
        if self.channels_last is not False:
            if (datapoint := self._first_datapoint(batches)) is None:
                return
            with self._pool.supervisor, self._worker.meter.during("compute"), self._as_a_tower():
                self._try_out(datapoint)
            self._worker.changes.mark_all()  # the weights may have moved
        self.are_settled = True
        logger.info("%s %s", self._describe_layout(), self._worker.store.describe_kernels())

    @contextlib.contextmanager
    def _as_a_tower(self) -> Iterator[None]:
        """A trial gets a copy of the first tower's attributes and, where towers are ranks, a process group."""
        settings, state = self._worker.runner.settings, self._worker.runner.tower_state
        state.lend(state.export(0).cells)
        with lockstep.alone() if settings.runs_in_lockstep and settings.towers > 1 else contextlib.nullcontext():
            yield
        state.end_loan()

    def _try_out(self, datapoint: Any) -> None:
        try:
            if self.channels_last:
                audit.check_calls(self._worker.runner, datapoint)
            else:
                audit.audit(self._worker.store, datapoint)
                self._turn_on()
        except audit.Doubt as doubt:
            self._turn_off(str(doubt))

    def _describe_layout(self) -> str:
        if not self.channels_last:
            return f"channels_last is off: {self._reason}."
        spared = len(layout.spared_layers(self._model))
        return f"channels_last is on{f', but for {spared} layer(s) that torch gets wrong in it' if spared else ''}."

    def _first_datapoint(self, batches: Sequence[Batches]) -> Any:
        """Return that of the first tower that will run, whichever device has it."""
        for rank, own in enumerate(batches):
            if rank and not isinstance(own, list):
                each: list[Batches] = [own if other == rank else [] for other in range(self._pool.count)]
                found = self._pool.run(self._worker.first_datapoint, each=each)[rank]
            else:
                with self._pool.supervisor:
                    found = self._worker.first_datapoint(own)
            if found is not None:
                return found
        return None
