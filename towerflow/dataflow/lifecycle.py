"""Starting a pipeline again, and stopping its processes and threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

from towerflow.dataflow.base import DataFlow, place_of, restart, set_seed, stages
from towerflow.dataflow.stage import Stage, as_dataflow, can_rewind, in_data_processes, is_indexed


def rewind(flow: DataFlow, seed: int) -> None:
    """Go back to the first pass of a flow that has this seed, keeping its data processes. A live one carries on."""
    if is_indexed(flow) or not can_rewind(flow):
        return
    copied = in_data_processes(flow)
    kept = [(stage, place_of(stage).cache.pop("helper")) for stage in copied if "helper" in place_of(stage).cache]
    set_seed(flow, seed)
    for stage, helper in kept:
        place_of(stage).cache["helper"] = helper


def release(flow: DataFlow) -> None:
    for stage in stages(flow):
        if isinstance(stage, Stage):
            stage._release()


@contextlib.contextmanager
def fresh_pass(source: Any) -> Iterator[DataFlow]:
    """The flow, ready to be read once from the start. One that has a seed keeps it."""
    flow = as_dataflow(source)
    restart(flow, place_of(flow).given_seed)
    try:
        yield flow
    finally:
        release(flow)
