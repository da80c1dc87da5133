"""The input sources, for a config's `data`. They say how a flow's datapoints get to the towers."""

import functools
import queue as queues
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towerflow.dataflow.base import DataFlow, restart
from towerflow.dataflow.prefetch import Prefetch
from towerflow.dataflow.sources import DataFromGenerator
from towerflow.dataflow.stage import PassThrough, Producer, as_dataflow
from towerflow.utils import checks, seeding


class FeedInput(PassThrough):
    """Has the chief process read `ds` between steps, so that a change to the flow holds from the next step on.

    With `infinite=False`, training stops when the first pass ends.
    """

    _always_streams = True

    def __init__(self, ds: Any, infinite: bool = True) -> None:
        super().__init__(ds)
        self.repeats_in_training = infinite


class QueueInput(Prefetch):
    """Reads `ds` ahead of training: a streamed flow in a thread, an indexed one in a data process.

    `queue` is a `queue.Queue` whose `maxsize` says how far ahead; the default is 50.
    """

    yields_copies = uses_threads = True

    def __init__(self, ds: Any, queue: "queues.Queue[Any] | None" = None) -> None:
        super().__init__(ds)
        if queue is not None:
            self._ahead = checks.whole_number("The queue's maxsize", getattr(queue, "maxsize", None))

    def _new_producer(self) -> Producer:
        return self._in_thread(self._ahead)


class StagingInput(Prefetch):
    """Has a thread keep `nr_stage` steps' datapoints ready as tensors, in pinned memory if they go to a GPU."""

    yields_copies = uses_threads = True

    def __init__(self, input: Any, nr_stage: int = 1, device: str | None = None) -> None:
        super().__init__(input)
        self._ahead = self.nr_stage = checks.whole_number("nr_stage", nr_stage)
        if device is not None and "cpu" not in str(device).lower():
            raise ValueError(f"Data is staged on the host for each tower's own device, not {device!r}. Leave it out.")

    def _new_producer(self) -> Producer:
        staging = self._staging
        return self._in_thread(staging.ahead, staging.prepare) if staging else self._in_thread(self.nr_stage)


class TFDatasetInput(PassThrough):
    """Reads any iterable of batches. Training stops when an iterator or a `tf.data` dataset ends; others repeat."""

    def __init__(self, dataset: Any) -> None:
        from_tensorflow = hasattr(dataset, "as_numpy_iterator")
        super().__init__(DataFromGenerator(dataset.as_numpy_iterator) if from_tensorflow else dataset)
        self.repeats_in_training = not from_tensorflow and not isinstance(dataset, Iterator)


class PerTowerInput(DataFlow):
    """Gives each tower its own data: `fn(tower, towers)` runs on its device, and returns an iterable of batches.

    A tower that has run out skips the remaining steps, and the pass ends when all have run out.
    """

    def __init__(self, fn: Callable[[int, int], Iterable[Any]]) -> None:
        self.fn = checks.function("PerTowerInput's argument", fn)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A PerTowerInput is a config's data or a validation's input, and cannot be wrapped or iterated. "
            "Batch and map each tower's data inside its function."
        )

    def open(self, tower: int, towers: int, seed: int) -> DataFlow:
        """Return the flow of one `tower` out of `towers`, restarted with a seed that is derived from `seed`."""
        seed = seeding.derive(seed, "shard", tower)
        with seeding.preserved_globals():
            seeding.seed_globals(seed)
            source = self.fn(tower, towers)
        if source is None:
            raise TypeError("PerTowerInput's function returned None. Return the batches, or [] for no data.")
        if isinstance(source, Iterator):  # such as a generator, which gives one pass for each call
            source = DataFromGenerator(functools.partial(self.fn, tower, towers))
        restart(flow := as_dataflow(source), seed)
        return flow
