"""Deciding, at a run's first step, on channels_last and on matrix products, and logging which shortcuts are on."""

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

_AS_SAVED = "it was off when the checkpoint was written"


class Shortcuts:
    """Owns the choices. `asked` is the config's `channels_last`, and `saved` has a checkpoint's `choices`, if any."""

    def __init__(self, pool: WorkerPool, asked: bool | None, saved: dict[str, Any] | None) -> None:
        self._pool, self._worker, self._model = pool, pool.worker, pool.worker.runner.model
        self.channels_last = saved["channels_last"] if saved and asked is None else asked  # None until the audit
        self._products: bool | None = saved.get("matrix_products", False) if saved else None  # likewise
        self.are_settled = False
        self._reason = "the config says so" if asked is False else _AS_SAVED
        self._products_reason = _AS_SAVED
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
        if self.channels_last is False:
            self._forgo_products("it needs channels_last")
        elif reason := self._why_no_products():
            self._forgo_products(reason)

    def _why_no_products(self) -> str | None:
        if not self._pool.placement.on_cpus:
            return "it is for CPUs"
        if self._worker.runner.settings.compile:
            return "torch.compile chooses the kernels"
        return self._worker.products.why_not()

    def choices(self) -> dict[str, bool | None]:
        """Return what a checkpoint keeps. A choice is None until it has been made."""
        return {"channels_last": self.channels_last, "matrix_products": self._products}

    def _turn_on(self) -> None:
        self.channels_last, (self._moved, _) = True, layout.to_channels_last(self._model)
        self._shapes = layout.moved_shapes(self._model)

    def _turn_off(self, reason: str) -> None:
        self.channels_last, self._reason = False, reason
        layout.restore(self._moved)
        self._forgo_products("it needs channels_last")

    def _forgo_products(self, reason: str) -> None:
        self._products, self._products_reason = False, reason

    def _switch_products(self) -> None:
        self._pool.wait_for_devices()
        self._pool.ask(self._worker.products.switch, bool(self._products))

    def keep_format(self) -> None:
        """Move back any weight that a callback has replaced with one in row order, as resuming the run would."""
        if self.channels_last and self.are_settled and self._pool.is_live:
            layout.to_channels_last(self._model)

    def hidden(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a user's callback, which was written for weights in row order."""
        return AsInRowOrder(self._shapes) if self.channels_last else contextlib.nullcontext()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enter it once the devices are connected. It logs advice on an error that the format may have caused."""
        if self._products:  # now, as a resumed run may validate before its first step
            self._switch_products()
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
            were_on = bool(self._products)
            with self._pool.supervisor, self._worker.meter.during("compute"), self._as_a_tower():
                self._try_out(datapoint)
            if self._products != were_on:
                self._switch_products()
            self._worker.changes.mark_all()  # the weights may have moved
        self.are_settled = True
        products = "on" if self._products else f"off: {self._products_reason}"
        kernels = self._worker.store.describe_kernels()
        logger.info("%s %s Convolution by matrix products is %s.", self._describe_layout(), kernels, products)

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
                self._check_given_format(datapoint)
            else:
                self._audit_both(datapoint)
                self._turn_on()
        except audit.Doubt as doubt:
            self._turn_off(str(doubt))
        if self._products is None and self._worker.products.were_used:
            self._products = True
        elif self._products is None:
            self._forgo_products("no convolution of the first tower suits it")

    def _audit_both(self, datapoint: Any) -> None:
        """One audit covers the format and the products. Only after a doubt is the format audited alone."""
        store, products = self._worker.store, self._worker.products
        if self._products is None:
            try:
                return audit.audit(store, datapoint, products.tried)
            except audit.Doubt as doubt:
                if not products.were_used:
                    raise
                self._forgo_products(str(doubt))
        audit.audit(store, datapoint)

    def _check_given_format(self, datapoint: Any) -> None:
        """The config or a checkpoint vouches for the format, but not for products that have yet to be chosen."""
        products = self._worker.products
        with products.tried() if self._products is None else contextlib.nullcontext():
            audit.check_calls(self._worker.runner, datapoint)
        if self._products is None and products.were_used:
            try:
                audit.audit_alone(self._worker.store, datapoint, products.tried)
            except audit.Doubt as doubt:
                self._forgo_products(str(doubt))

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
