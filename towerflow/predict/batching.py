"""Answering many callers' single datapoints in batches."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from towerflow.dataflow import datapoints
from towerflow.utils import checks
from towerflow.utils.concurrency import join_briefly
from towerflow.utils.nested import map_values

Task = tuple[list[Any], "Future[list[Any]]"]


class MultiThreadAsyncPredictor:
    """Runs single tasks in batches. Each predictor's thread takes up to `batch_size` of those that are waiting."""

    def __init__(self, predictors: Sequence[Callable[..., Any]], batch_size: int = 5) -> None:
        if not isinstance(predictors, (list, tuple)) or not predictors or not all(map(callable, predictors)):
            raise TypeError("predictors must be a list with a predictor for each thread, such as [predictor] * 4.")
        if any(getattr(predictor, "return_input", False) for predictor in predictors):
            raise ValueError("A task's result holds only outputs. Make the predictors without return_input.")
        self._predictors = list(predictors)
        self._batch_size = checks.whole_number("batch_size", batch_size)
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._stopped = False
        self.threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start a thread for each predictor that has none."""
        with self._lock:
            if self._stopped:
                self._tasks, self._stopped, self.threads = queue.SimpleQueue(), False, []
            for predictor in self._predictors[len(self.threads) :]:
                arguments = (predictor, self._tasks)
                self.threads.append(threading.Thread(None, self._serve, "towerflow-predictor", arguments, daemon=True))
                self.threads[-1].start()

    def stop(self) -> None:
        """End the threads once they have answered the waiting tasks. Later tasks are cancelled until `start`."""
        with self._lock:
            self._stopped = True
            self._tasks.put(None)
        join_briefly(self.threads)

    def put_task(
        self, dp: Sequence[Any], callback: "Callable[[Future[list[Any]]], Any] | None" = None
    ) -> "Future[list[Any]]":
        """Queue `dp`, one row of each input, and return a future of its outputs. `callback` gets that future."""
        if not isinstance(dp, (list, tuple)):
            raise TypeError(f"A task is a list with one row of each input, such as [state], not {dp!r:.40}.")
        future: Future[list[Any]] = Future()
        if callback is not None:
            future.add_done_callback(callback)
        with self._lock:
            if not self._stopped:
                self._tasks.put((datapoints.copy_arrays(list(dp)), future))  # the caller may reuse its arrays
                return future
        future.cancel()
        return future

    def _serve(self, predictor: Callable[..., Any], tasks: "queue.SimpleQueue[Task | None]") -> None:
        while True:
            taken = [tasks.get()]
            with contextlib.suppress(queue.Empty):
                while len(taken) < self._batch_size and taken[-1] is not None:
                    taken.append(tasks.get_nowait())
            if wanted := [task for task in taken if task and task[1].set_running_or_notify_cancel()]:
                _answer(predictor, wanted)
            if taken[-1] is None:
                tasks.put(None)  # for the next thread
                return


def _answer(predictor: Callable[..., Any], tasks: list[Task]) -> None:
    try:
        outputs = predictor(*datapoints.stack([dp for dp, _ in tasks]))
        results = [[_row(output, index, len(tasks)) for output in outputs] for index in range(len(tasks))]
    except Exception as error:
        if len(tasks) == 1:
            tasks[0][1].set_exception(error)
        else:  # so that a bad task fails alone, and tasks of unequal shapes succeed
            for task in tasks:
                _answer(predictor, [task])
        return
    for (_, future), result in zip(tasks, results, strict=True):
        future.set_result(result)


def _row(output: Any, index: int, rows: int) -> Any:
    if isinstance(output, dict):
        return map_values(lambda value: _row(value, index, rows), output)
    if isinstance(output, (list, tuple)) or np.ndim(output):
        if len(output) != rows:
            raise ValueError(f"An output has {len(output)} rows for {rows} task(s). It needs a row for each.")
        return output[index]
    if rows > 1:
        raise ValueError("A scalar output would mix the tasks.")  # so they run one by one
    return output
