"""Deciding, at a run's first step, whether its model trains in channels_last, and logging which shortcuts are on."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from towerflow.channels_last import audit, layout
from towerflow.channels_last.row_order import AsInRowOrder
from towerflow.cluster.pool import WorkerPool
from towerflow.device.worker import Group, Share
from towerflow.utils import logger


class Shortcuts:
    """`asked` is the config's `channels_last`, and `saved` the choice in the checkpoint that the run resumes from."""

    def __init__(self, group: Group, asked: bool | None, saved: bool | None) -> None:
        self._group, self._model = group, group.replica.model
        self.channels_last = saved if asked is None else asked  # None until the audit
        self.are_settled = False
        self._reason = "the config says so" if asked is False else "it was off when the checkpoint was written"
        self._moved: layout.Strides = []
        self._shapes: set[torch.Size] = set()
        if asked is None and not layout.has_convolutions(self._model):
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
        """Around a user's callback, which was written for weights in row order."""
        return AsInRowOrder(self._shapes) if self.channels_last else contextlib.nullcontext()

    def settle(self, devices: WorkerPool, shares: Sequence[Share]) -> None:
        """Call it with each step's data until `are_settled`, which it is once a tower has something to run."""
        if self.channels_last is not False:
            if (datapoint := _first_datapoint(devices, shares)) is None:
                return
            with devices.watch, self._group.meter.during("compute"):
                self._try_out(datapoint)
            self._group.mirror.stale = True  # the weights may have moved
        self.are_settled = True
        logger.info("%s %s", self._describe_layout(), self._group.updater.describe_kernels())

    def _try_out(self, datapoint: Any) -> None:
        try:
            if self.channels_last:
                audit.check_calls(self._group.replica, datapoint)
            else:
                audit.audit(self._group.updater, datapoint)
                self._turn_on()
        except audit.Doubt as doubt:
            self._turn_off(str(doubt))

    def _describe_layout(self) -> str:
        if not self.channels_last:
            return f"channels_last is off: {self._reason}."
        spared = len(layout.spared_layers(self._model))
        return f"channels_last is on{f', but for {spared} layer(s) that torch gets wrong in it' if spared else ''}."


def _first_datapoint(devices: WorkerPool, shares: Sequence[Share]) -> Any:
    """That of the first tower that will run, whichever device has it."""
    for rank, share in enumerate(shares):
        if rank and isinstance(share, int):
            each = [share if other == rank else None for other in range(devices.count)]
            found = devices.run(_peek, each=each)[rank]
        else:
            with devices.watch:
                found = _peek(devices.group, share)
        if found is not None:
            return found
    return None


def _peek(group: Group, share: Share | None) -> Any:
    for datapoint in () if share is None else group.peek(share):
        if datapoint is not None and group.replica.will_run(datapoint):
            return datapoint
    return None
