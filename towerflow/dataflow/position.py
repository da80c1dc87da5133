"""Recording where a streamed pipeline stands, and putting it back there."""

import copy
from typing import Any

from towerflow.dataflow.base import DataFlow, inputs_of, place_of, stages
from towerflow.dataflow.stage import DataFromIterable, is_builtin

Position = dict[str, Any]
_COUNTERS = ("lap", "index", "cursor", "count", "served", "started")


def _keeper(flow: DataFlow) -> Any:
    """The object whose own `state_dict` describes this stage, if there is one."""
    holder = flow.source if isinstance(flow, DataFromIterable) else flow
    return holder if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict") else None


def _loader_generator(flow: DataFlow) -> Any:
    generator = getattr(flow.source, "generator", None) if isinstance(flow, DataFromIterable) else None
    return generator if hasattr(generator, "get_state") else None


def can_seek(flow: Any) -> bool:
    """Whether a position taken in the middle of a pass is enough to continue from."""
    if not is_builtin(flow):  # a user's wrapper cannot be expected to know where a built-in input stands
        return _keeper(flow) is not None and not any(is_builtin(stage) for stage in stages(flow))
    return (flow._seeks or _keeper(flow) is not None) and all(can_seek(source) for source in inputs_of(flow))


def position_of(flow: Any) -> Position:
    place = place_of(flow)
    position: Position = {name: getattr(place, name) for name in _COUNTERS}
    if (keeper := _keeper(flow)) is not None:
        position["state"] = copy.deepcopy(keeper.state_dict())
    if not is_builtin(flow) and hasattr(getattr(flow, "rng", None), "get_state"):
        position["rng"] = flow.rng.get_state()
    if (generator := _loader_generator(flow)) is not None:
        position["generator"] = generator.get_state()
    # The input of a stage that reads ahead has moved on; the stage knows where it was.
    position["inputs"] = place.cache.get("input positions") or [position_of(f) for f in inputs_of(flow)]
    return position


def seek(flow: Any, position: Position, mid_pass: bool) -> None:
    place = place_of(flow)
    for name in _COUNTERS:
        setattr(place, name, position[name])
    place.resuming = mid_pass and place.started
    place.cache.pop("running", None)  # whatever a stage had set going from its old position
    if "state" in position:
        _keeper(flow).load_state_dict(copy.deepcopy(position["state"]))
    if "rng" in position:
        flow.rng.set_state(position["rng"])
    if "generator" in position:
        _loader_generator(flow).set_state(position["generator"])
    if getattr(flow, "_places_input", False):
        place.cache["input positions"] = position["inputs"]
    else:
        for source, inner in zip(inputs_of(flow), position["inputs"], strict=True):
            seek(source, inner, place.resuming or getattr(flow, "_spans_passes", False))


def same_stages(one: Position | None, other: Position | None) -> bool:
    """None stands for the first position of a flow that only its producer has seen."""
    if one is None or other is None:
        return True
    kinds = [("state" in position, "generator" in position, len(position["inputs"])) for position in (one, other)]
    return kinds[0] == kinds[1] and all(map(same_stages, one["inputs"], other["inputs"]))


def starts_passes_afresh(flow: DataFlow) -> bool:
    """Whether a position taken between passes is enough to replay the next one from."""
    return all(can_seek(stage) for stage in stages(flow) if getattr(stage, "_spans_passes", False))


def may_hide_state(flow: DataFlow) -> bool:
    """Whether only replaying can rebuild what a user's function remembers, as no stage has a `state_dict`."""
    listed = list(stages(flow))
    return any(getattr(s, "_may_keep_state", False) for s in listed) and all(_keeper(s) is None for s in listed)
