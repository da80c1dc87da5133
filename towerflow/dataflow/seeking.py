"""Recording the position of a streamed pipeline, and moving the pipeline back to such a position."""

import copy
from typing import Any

from towerflow.dataflow.base import DataFlow, inputs_of, stages, state_of
from towerflow.dataflow.position import StagePosition
from towerflow.dataflow.stage import DataFromIterable, Stage, is_builtin, library_stages


def _state_holder(flow: DataFlow) -> Any:
    """Return the object whose own `state_dict` describes the stage `flow`, if there is one."""
    holder = flow.source if isinstance(flow, DataFromIterable) else flow
    return holder if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict") else None


def _loader_generator(flow: DataFlow) -> Any:
    generator = getattr(flow.source, "generator", None) if isinstance(flow, DataFromIterable) else None
    return generator if hasattr(generator, "get_state") else None


def can_seek(flow: Any) -> bool:
    """Return whether `flow` can continue from a position that was taken in the middle of a pass."""
    if not is_builtin(flow):  # a user's wrapper cannot be expected to know where a built-in input stands
        return _state_holder(flow) is not None and not any(is_builtin(stage) for stage in stages(flow))
    return (flow.is_seekable or _state_holder(flow) is not None) and all(can_seek(source) for source in inputs_of(flow))


def position_of(flow: Any) -> StagePosition:
    """Return the current position of `flow` and of all its inputs."""
    position = state_of(flow).counters()
    if (holder := _state_holder(flow)) is not None:
        position["state"] = copy.deepcopy(holder.state_dict())
    if not is_builtin(flow) and hasattr(getattr(flow, "rng", None), "get_state"):
        position["rng"] = flow.rng.get_state()
    if (generator := _loader_generator(flow)) is not None:
        position["generator"] = generator.get_state()
    # The input of a stage that reads ahead has moved on; the stage knows where it was.
    tracked = flow.input_positions if isinstance(flow, Stage) else None
    position["inputs"] = tracked or [position_of(f) for f in inputs_of(flow)]
    return position


def seek(flow: Any, position: StagePosition | None, mid_pass: bool) -> None:
    """Move `flow` to `position`. With `mid_pass`, its next `iter` continues that pass instead of starting one."""
    assert position is not None  # only a stage that tracks its input records None for it
    state = state_of(flow)
    state.restore(position, mid_pass)
    if "state" in position:
        _state_holder(flow).load_state_dict(copy.deepcopy(position["state"]))
    if "rng" in position:
        flow.rng.set_state(position["rng"])
    if "generator" in position:
        _loader_generator(flow).set_state(position["generator"])
    if isinstance(flow, Stage) and flow.tracks_input:
        flow.seek_inputs_later(position["inputs"])
    else:
        for source, inner in zip(inputs_of(flow), position["inputs"], strict=True):
            seek(source, inner, state.resuming or (isinstance(flow, Stage) and flow.spans_passes))


def same_stages(one: StagePosition | None, other: StagePosition | None) -> bool:
    """Return whether two positions can belong to the same pipeline. None, the start of a flow, fits any."""
    if one is None or other is None:
        return True
    kinds = [("state" in position, "generator" in position, len(position["inputs"])) for position in (one, other)]
    return kinds[0] == kinds[1] and all(map(same_stages, one["inputs"], other["inputs"]))


def starts_passes_afresh(flow: DataFlow) -> bool:
    """Return whether a position taken between two passes of `flow` is enough to replay the second."""
    return all(can_seek(stage) for stage in library_stages(flow) if stage.spans_passes)


def may_hide_state(flow: DataFlow) -> bool:
    """Return whether only a replay can rebuild what the user's functions in `flow` remember."""
    return any(s.may_keep_state for s in library_stages(flow)) and all(_state_holder(s) is None for s in stages(flow))
