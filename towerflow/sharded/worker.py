"""One device under the sharded trainer."""

import contextlib
from collections.abc import Iterator
from typing import Any

from towerflow.device.hooks import Hooks
from towerflow.device.settings import Settings
from towerflow.device.worker import DeviceWorker
from towerflow.forward_state import data_uses
from towerflow.model import ModelDesc
from towerflow.sharded.comm import ShardComm
from towerflow.sharded.runner import ShardedRunner
from towerflow.sharded.saving import ShareWriter
from towerflow.sharded.shards import Shards
from towerflow.sharded.store import ShardedStore
from towerflow.sharded.units import Units
from towerflow.utils import linux

_LARGE_BYTES = 128 << 20  # of weights; from here on, holes in the heap would undo much of what sharding saves
_GONE = (
    "This tensor was sharded, and its run has ended. Read it in a callback, such as in _after_train, or load the "
    "run's checkpoint."
)


class ShardedWorker(DeviceWorker):
    """A device with `shards`. It takes `DeviceWorker`'s arguments after the model's `units`."""

    runner: ShardedRunner
    store: ShardedStore
    comm: ShardComm

    def __init__(self, units: Units, *arguments: Any) -> None:
        self._units = units
        super().__init__(*arguments)
        self.writer = ShareWriter(self.shards)
        self.shards.before_change = self.writer.wait_until_read

    def _build(self, model: ModelDesc, settings: Settings) -> None:
        self.shards = Shards(self.rank, self.control.size, self.placement.devices[self.rank])
        self.runner = ShardedRunner(model, self.shards, settings, Hooks(), self.towers[0], self._units)
        self.store = ShardedStore(self.runner, self.meter)

    def parts(self) -> list[object]:
        return [*super().parts(), self.shards, self.writer]

    def shard(self, offload: bool) -> None:
        """Shard the model and its optimizers, once the devices are connected."""
        self.runner.connect(self.comm, offload)
        self.store.connect(self.comm)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        is_large = sum(parameter.nbytes for parameter in self.runner.parameters) >= _LARGE_BYTES
        try:
            with (
                super().running(),
                data_uses.heard(),
                linux.mapping_large_blocks() if is_large else contextlib.nullcontext(),
            ):
                yield
        finally:
            self.runner.gatherer.withdraw()
            self.writer.wait()  # a checkpoint from before a failure is still good

    def disconnect(self) -> None:
        self.shards.close(_GONE)
        self.runner.disconnect()
        self.store.disconnect()
        super().disconnect()
