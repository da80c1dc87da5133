"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from towerflow import checkpoint
from towerflow.callbacks.base import RunContext, RunValues, innermost
from towerflow.callbacks.saver import Folder, Saver
from towerflow.checkpoint import encoding
from towerflow.torch_utils import lazy, private_torch, tensors
from towerflow.utils import checks, logger

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer

Tensors = dict[str, torch.Tensor]


class WeightEMA(Saver):
    """Updates `average = decay * average + (1 - decay) * weights` after every step, for parameters and buffers.

    Each trigger writes the average to `filename`, which SmartInit loads. To validate it, give a runner
    `weights=ema`. With `warmup`, the decay is at most (1 + steps) / (10 + steps).
    """

    def __init__(
        self, decay: float = 0.999, warmup: bool = False, filename: str | None = "ema.pt", checkpoint_dir: Folder = None
    ) -> None:
        self.decay, self._warmup = checks.fraction("decay", decay), warmup
        self.filename, self.checkpoint_dir = filename, checkpoint_dir

    def _writes_files(self) -> bool:
        return bool(self.filename and (self.checkpoint_dir or logger.get_logger_dir()))

    def _start_afresh(self, trainer: "TowerTrainer") -> None:
        self.average: Tensors = {}
        self._updates = 0
        self._copied: set[str] = set()  # counters, and masks with infinities, have no mean
        self._earlier = [self.filename] if self.filename else []

    def _before_train(self) -> None:
        peers = (callback for callback in map(innermost, self.trainer.callbacks) if isinstance(callback, WeightEMA))
        paths = [peer._folder / peer.filename for peer in peers if peer.filename and peer._writes_files()]
        if shared := checks.repeated(paths):
            raise ValueError(f"Two averages would both write {shared[0]}. Give one another filename.")

    def _live(self) -> Tensors:
        state = self.trainer.model.state_dict().items()
        return {name: value for name, value in state if isinstance(value, torch.Tensor)}

    def _after_run(self, ctx: RunContext, values: RunValues) -> None:
        pairs: dict[bool, list[tuple[torch.Tensor, torch.Tensor]]] = {False: [], True: []}
        live = self._live()
        for name, value in live.items():
            average = self.average.get(name)
            if average is None or average.shape != value.shape:
                self._adopt(name, value)
            elif name in self._copied:
                tensors.write(average, value)
            else:
                # The layout changes bits.
                if average.stride() != tensors.dense_strides(value) or average.device != value.device:
                    average = self.average[name] = torch.empty_like(value, dtype=average.dtype).copy_(average)
                is_sharded = isinstance(value, lazy.Lazy)  # and then each device converts its own piece
                pairs[is_sharded].append((average, value if is_sharded else value.to(average.dtype)))
        if len(self.average) != len(live):
            self.average = {name: self.average[name] for name in live}
        decay = min(self.decay, (1 + self._updates) / (10 + self._updates)) if self._warmup else self.decay
        for alike in pairs.values():
            private_torch.lerp_each([average for average, _ in alike], [value for _, value in alike], 1 - decay)
        self._updates += 1

    def _adopt(self, name: str, value: torch.Tensor) -> None:
        is_real_valued = value.is_floating_point() or value.is_complex()
        has_mean = (
            is_real_valued and (tensors.is_strided(value) or isinstance(value, lazy.Lazy)) and lazy.is_finite(value)
        )
        # In half precision, such small steps would round away.
        dtype = torch.promote_types(value.dtype, torch.float32) if has_mean else value.dtype
        self.average[name] = lazy.clone(value, dtype)
        (self._copied.discard if has_mean else self._copied.add)(name)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give every tower the averaged weights within the block. A checkpoint waits until the live ones are back."""
        with self.trainer.putting_off_saves():
            kept = {name: lazy.clone(value) for name, value in self._live().items()}
            try:
                self._load(self.average)
                yield
            finally:
                self._load(kept)

    def _load(self, values: Tensors) -> None:
        live = self.trainer.model.state_dict(keep_vars=True)  # as a detached sparse tensor is no view
        for name, value in values.items():
            if name in live and live[name].shape == value.shape:
                tensors.write(live[name], value)
        self.trainer.broadcast()

    def _trigger(self) -> None:
        if self.filename and self._writes_files() and self.average:
            self._make_room_for(self.filename)
            self._write(self._take(self._snapshot), self.filename)

    def _snapshot(self) -> dict[str, Any]:
        state = self.trainer.model.state_dict()
        for name, value in self._saved_average().items():
            if name in state:
                state[name] = value if value.dtype == state[name].dtype else lazy.clone(value, state[name].dtype)
        return checkpoint.of_weights(self.global_step, encoding.plain(state, "The average"))

    def _saved_average(self) -> Tensors:
        """The average of a weight that has never changed is that weight, and so is left out where the weight is."""
        left_out = self.trainer.train_session.model_state.left_out
        return {name: value for name, value in self.average.items() if name not in left_out}

    def state_dict(self) -> Any:
        """Return the average, its number of updates, and the names of the tensors that are only copied."""
        return {"average": self._saved_average(), "updates": self._updates, "copied": self._copied}

    def load_state_dict(self, state: Any) -> None:
        """Restore the average onto the chief's device, or sharded as the weights are."""
        device, live, self.average = self.trainer.placement.devices[0], self._live(), {}
        for name, value in state["average"].items():
            if isinstance(live.get(name), lazy.Lazy) and live[name].shape == value.shape:
                self.average[name] = lazy.clone(live[name], value.dtype).copy_(value)
            else:
                self.average[name] = lazy.fetched(value).to(device)
        self._updates, self._copied, self._earlier = state["updates"], state["copied"], []
