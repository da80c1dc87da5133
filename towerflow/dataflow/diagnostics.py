"""Stages that show what a flow yields, and how fast."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import state_of
from towerflow.dataflow.lifecycle import fresh_pass
from towerflow.dataflow.stage import Dropped, PassThrough, Stage, one_pass
from towerflow.utils import checks, logger


class PrintData(PassThrough):
    """Logs the types, shapes and ranges in the first `num` datapoints.

    It goes `max_depth` levels into nested components, and shows `max_list` items of each.
    """

    def __init__(self, ds: Any, num: int = 1, name: str | None = None, max_depth: int = 3, max_list: int = 3) -> None:
        super().__init__(ds)
        self.num = checks.whole_number("num", num, minimum=0)
        self.name = name
        self.max_depth = checks.whole_number("max_depth", max_depth)
        self.max_list = checks.whole_number("max_list", max_list)

    def route_at(self, pass_num: int, index: int) -> tuple[Any, int, int]:
        if pass_num == 0 and index < self.num:
            self._show(index, self.ds.read_at(pass_num, index))
        return self.ds, pass_num, index

    def read_batch_at(self, pass_num: int, rows: range) -> Any:
        shows = pass_num == 0 and rows.start < self.num
        return Stage.read_batch_at(self, pass_num, rows) if shows else super().read_batch_at(pass_num, rows)

    def _stream(self) -> Iterator[Any]:
        state = state_of(self)
        for datapoint in one_pass(self.ds):
            if state.pass_num == 0 and state.index < self.num:
                self._show(state.index, datapoint)
            yield datapoint

    def _show(self, index: int, datapoint: Any) -> None:
        if not isinstance(datapoint, Dropped):
            title = f"Datapoint {index} of {self.name or type(self.ds).__name__}"
            logger.info("%s", "\n".join(self._describe(title, datapoint, 0)))

    def _describe(self, title: Any, value: Any, depth: int) -> Iterator[str]:
        indent = "  " * depth
        start = f"{indent}{title}: {type(value).__name__}"
        if datapoints.is_array(value):
            has_range = 0 not in value.shape and any(kind in str(value.dtype) for kind in ("int", "float", "bool"))
            span = f", from {value.min().item():g} to {value.max().item():g}" if has_range else ""
            yield f"{start} of {value.dtype}, shape {tuple(value.shape)}{span}"
        elif isinstance(value, (list, tuple, Mapping)):
            yield f"{start} of {len(value)}"
            shown = 0 if depth >= self.max_depth else self.max_list if depth else len(value)
            for key, item in itertools.islice(value.items() if isinstance(value, Mapping) else enumerate(value), shown):
                yield from self._describe(key, item, depth + 1)
            if len(value) > shown:
                yield f"{indent}  ..."
        else:
            yield f"{start} {value!s:.60}"


class TestDataSpeed(PassThrough):
    """Yields `ds` unchanged, and `start()` times up to `size` datapoints of a pass, after `warmup` more."""

    __test__ = False  # pytest would collect it wherever it is imported

    def __init__(self, ds: Any, size: int = 5000, warmup: int = 0) -> None:
        super().__init__(ds)
        self.test_size = checks.whole_number("size", size)
        self.warmup = checks.whole_number("warmup", warmup, minimum=0)

    def start(self) -> float:
        """Read the flow, and log and return the number of datapoints a second."""
        from tqdm import tqdm  # here, or every data process would pay for it as it starts

        with fresh_pass(self.ds) as flow:
            source = iter(flow)
            warmed = sum(1 for _ in itertools.islice(source, self.warmup))
            started = time.perf_counter()
            timed = tqdm(itertools.islice(source, self.test_size), total=self.test_size, leave=False, disable=None)
            count, seconds = sum(1 for _ in timed), time.perf_counter() - started
        if not count:
            raise ValueError(f"The flow ended after {warmed} datapoints, so none was timed. Lower warmup.")
        logger.info("Read %d datapoints in %.3g s: %.4g a second.", count, seconds, count / seconds)
        return count / seconds
