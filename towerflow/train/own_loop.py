"""Training from a loop that the user writes."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from towerflow.config import TrainConfig
from towerflow.dataflow import datapoints
from towerflow.utils import checks
from towerflow.utils.means import Means

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer


class _Over(BaseException):
    """Leaves the user's loop when the config allows no more steps."""


@contextlib.contextmanager
def start(config: TrainConfig, trainer: "TowerTrainer") -> Iterator["Run"]:
    """Launch, and yield the `Run` that takes the steps."""
    with trainer.launched(config, own_loop=True), contextlib.suppress(_Over):
        with contextlib.closing(Run(trainer)) as run:
            yield run
        if trainer.has_work():
            trainer.stop("Its loop has ended.")


class Run:
    """A launch that takes a step when it is told to. The config's callbacks run around the steps as usual."""

    def __init__(self, trainer: "TowerTrainer") -> None:
        self.trainer, self._is_open = trainer, True
        self._scalars = Means()
        if trainer.has_work():
            trainer.scalar_listeners.append(self._scalars.add)
            trainer.train_session.chief.scalars.listeners_to_skipped.append(self._scalars.add)

    @property
    def global_step(self) -> int:
        """The number of steps so far."""
        return self.trainer.global_step

    def step(self, *given: Any) -> dict[str, float]:
        """Train on one datapoint that the towers split, on one for each tower, or else on the config's dataflow.

        Returns the model's scalars. Once the run is over, or a callback has stopped it, it leaves the block.
        """
        trainer, towers = self.trainer, self.trainer.towers
        if not self._is_open:
            raise RuntimeError("This run has ended. Call step() inside its `with` block.")
        if len(given) not in (0, 1, towers) or (not given and trainer.config.source is None):
            raise TypeError(f"step takes one datapoint, such as [x, y], or one for each of the {towers} towers.")
        if not trainer.has_work():
            raise _Over
        session = trainer.train_session
        with session.feed.giving(datapoints.split(given[0], range(towers), towers) if len(given) == 1 else [*given]):
            trainer.advance()
        trainer.read_scalars()
        session.pool.worker.meter.switch("data")
        return self._scalars.take()

    def gradients(self) -> dict[str, torch.Tensor]:
        """Return, by parameter name, what the last update gave the optimizer: all towers' gradients, clipped."""
        trainer, pool = self.trainer, self.trainer.train_session.pool
        if not trainer.train_session.strategy.has_common_gradient:
            raise RuntimeError(
                f"The towers of a {type(trainer).__name__} have no common gradient. Read each one's in a TowerHook."
            )
        names = pool.worker.runner.parameter_names()
        shares = pool.run(pool.worker.store.kept_gradients, pool.worker.comm)
        kept = {number: gradient for share in shares for number, gradient in share.items()}
        return {names[number]: kept[number] for number in sorted(kept)}

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add the block's duration to the stats."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add_time(name, time.perf_counter() - started)

    def add_time(self, name: str, seconds: float) -> None:
        """Add a timing of your own to the stats."""
        self.trainer.add_time(name, seconds)

    def get_stats(self) -> dict[str, Any]:
        """Return what `trainer.get_stats` does."""
        return self.trainer.get_stats()

    def close(self) -> None:
        """Refuse further steps. Leaving the `with` block does it."""
        self._is_open = False


def distribute_data(batch: Any, n: int) -> list[Any]:
    """Cut an array, or every component of a datapoint, into `n` runs of rows that differ by at most one."""
    n, bare = checks.whole_number("n", n), datapoints.is_array(batch)
    parts = datapoints.split([batch] if bare else batch, range(n), n)
    if any(part is None for part in parts):
        raise ValueError(f"The batch has fewer rows than the {n} parts. Use a larger batch, or fewer parts.")
    return [part[0] for part in parts] if bare else parts


def scale_learning_rate(base: float, n: int, rule: str | float | Callable[..., float] | None = "linear") -> float:
    """Return the rate for `n` times the batch. `rule` is "linear", "sqrt", None, a factor, `f(n)` or `f(base, n)`."""
    n = checks.whole_number("n", n)
    if callable(rule):
        required = [p for p in inspect.signature(rule).parameters.values() if p.default is p.empty]
        return rule(base, n) if len(required) == 2 else base * rule(n)
    if rule is None or isinstance(rule, str):
        factors = {"linear": n, "sqrt": math.sqrt(n), "squareroot": math.sqrt(n), "none": 1}
        name = "".join(filter(str.isalpha, str(rule).lower()))
        if name not in factors:
            raise ValueError(f"rule must be 'linear', 'sqrt', None, a factor or a function, not {rule!r}.")
        return base * factors[name]
    return base * checks.positive_number("rule", rule)
