"""The position of a run in its training data, which is what a checkpoint stores under "data".

`DataPosition` is the whole value, and the other types are its parts. They are plain dicts, so that torch can load a
checkpoint without towerflow. Their keys are part of the checkpoint format, and must never change.
"""

from typing import Any, TypedDict


class StagePosition(TypedDict, total=False):
    """How far a stage and its inputs have been read. `base.FlowState` explains the counters."""

    lap: int  # the number of the pass
    index: int
    cursor: int
    count: int
    served: int
    started: bool
    state: Any  # the `state_dict` of a user's flow or loader, if it has one
    rng: Any  # the state of a user's `self.rng`, if there is one
    generator: Any  # the state of a DataLoader's generator, if it has one
    inputs: "list[StagePosition | None]"  # None is the start of an input that only a data process has opened


class EpochNumbers(TypedDict):
    """Which numbers `set_epoch` has been given, by towerflow and by the user's code."""

    first: int  # the first pass before which towerflow calls it
    offset: int  # what is added to the number of a pass
    calls: list[tuple[int, list[int | None]]]  # the user's numbers, each with the first datapoint read under them
    latest: list[int | None]  # the user's last number for each object


class StreamPosition(TypedDict, total=False):
    """Everything that is needed to continue a streamed flow, by seeking or by replaying it."""

    seed: int
    taken: int  # the datapoints read in all passes
    seconds: float  # the time that reading them took, and so the cost of a replay
    start: StagePosition | None  # before the first pass
    pass_start: StagePosition | None  # before the current pass
    taken_in_pass: int
    seconds_in_pass: float
    row_counts: list[int]  # the first few different batch sizes
    position: StagePosition | None  # now, if the flow can seek
    last: str  # a hash of the last datapoint, which a replay must reproduce
    epochs: EpochNumbers
    generator: Any  # the present state of a DataLoader's generator, which other loaders may draw from too
    has_ended: bool  # whether a tower's own flow has finished its pass


class DataPosition(TypedDict, total=False):
    """The position of any training input. For an indexed flow, the number of steps says where it is."""

    steps: int
    stream: StreamPosition | None  # for a streamed flow
    epochs: EpochNumbers  # for an indexed flow
    of_indices: bool  # for a DataLoader, whether `stream` is that of its sampler and not of its batches
    sample: tuple[str, str] | None  # for a DataLoader, hashes of some indices and of their batch
    may_begin: bool  # for a PerTowerInput, whether the next step may start a new pass
    shards: list[StreamPosition]  # for a PerTowerInput, one for each tower
