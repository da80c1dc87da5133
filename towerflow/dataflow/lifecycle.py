"""Rewinding a pipeline, reading a sample from a copy of it, and stopping its processes and threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

from towerflow.dataflow.base import DataFlow, restart, separate_copy, set_seed, state_of
from towerflow.dataflow.pools import ReaderPool, pack_flow
from towerflow.dataflow.stage import (
    as_dataflow,
    background_stages,
    can_rewind,
    is_indexed,
    library_stages,
    runs_user_code,
)
from towerflow.utils import linux, seeding


def rewind(flow: DataFlow, seed: int) -> None:
    """Take `flow` back to its first pass under `seed`, keeping its processes and threads. A live flow just goes on."""
    if is_indexed(flow) or not can_rewind(flow):
        return
    with contextlib.ExitStack() as stack:
        for stage in library_stages(flow):
            stack.enter_context(stage.keeping_workers())
        set_seed(flow, seed)


@contextlib.contextmanager
def trial_copy(flow: DataFlow) -> Iterator[DataFlow]:
    """Provide a copy of `flow` whose pass may be abandoned. It uses the same threads, as the two may share files."""
    twin = separate_copy(flow)
    set_seed(twin, state_of(flow).given_seed)
    for own, borrower in zip(library_stages(flow), library_stages(twin), strict=True):
        if own.uses_threads:
            borrower.borrow_threads(own.worker_threads())
    try:
        yield twin
    finally:
        for borrower in library_stages(twin):
            borrower.borrow_threads(None)
        release(twin)


def first_datapoint(stage: DataFlow, flow: DataFlow) -> Any:
    """Return the first datapoint of an indexed `stage` of `flow`, leaving no file open that would stop pickling."""
    twin: Any = separate_copy(stage)  # which calls no `set_epoch`
    set_seed(twin, state_of(stage).given_seed)
    packed = None
    if runs_user_code(stage) and any(stage is other for other in background_stages(flow)) and linux.is_linux():
        with contextlib.suppress(Exception):  # then it is read here in any case
            packed = pack_flow(twin)
    if packed:
        with contextlib.closing(ReaderPool(packed, 1, 1)) as pool:
            return next(pool.answer([(0, 0)]))
    with seeding.preserved_globals():
        return twin.read_at(0, 0)


def release(flow: DataFlow) -> None:
    """Stop every process and thread that works for `flow`."""
    for stage in library_stages(flow):
        stage.release_workers()


@contextlib.contextmanager
def fresh_pass(source: Any) -> Iterator[DataFlow]:
    """Provide `source` as a flow that is ready for its first pass, under its own seed, and release it afterwards."""
    flow = as_dataflow(source)
    restart(flow, state_of(flow).given_seed)
    try:
        yield flow
    finally:
        release(flow)
