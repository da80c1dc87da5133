"""Tensorpack's input sources, for a config's `data`. They say how a flow's datapoints get to the towers."""

import queue as queues
from collections.abc import Iterator
from typing import Any

from towerflow.dataflow.prefetch import Prefetch
from towerflow.dataflow.sources import DataFromGenerator
from towerflow.dataflow.stage import PassThrough, Producer
from towerflow.utils import checks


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
