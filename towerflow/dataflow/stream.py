"""Reading a streamed flow pass after pass, recording its position, and moving it back to such a position."""

import copy
import time
from collections.abc import Iterator
from typing import Any, cast

from towerflow.dataflow.base import DataFlow, inputs_of, set_seed, stages, state_of
from towerflow.dataflow.datapoints import copy_arrays, fingerprint, first_length
from towerflow.dataflow.position import StagePosition, StreamPosition
from towerflow.dataflow.rows import as_components
from towerflow.dataflow.set_epoch import EpochSetter
from towerflow.dataflow.stage import (
    DataFromIterable,
    Stage,
    can_rewind,
    is_builtin,
    library_stages,
    one_pass,
    passes_to_try,
)
from towerflow.errors import START_ANEW, CheckpointError, StopTraining
from towerflow.processes import process
from towerflow.utils import logger, seeding

# Replaying every pass also rebuilds what a flow carries from pass to pass, so it is done while it is cheap.
REPLAY_ALL_SECONDS = 10.0
REPLAY_LIMIT_SECONDS = 300.0

EMPTY_FLOW = (
    "The dataflow is empty: a whole pass gave no datapoint. Check its source and its filters. "
    "BatchData drops a batch that is not full, so use a smaller batch or remainder=True."
)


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


class Stream:
    """Reads a restarted `flow` without end, from the start or from the `saved` position.

    It resumes by seeking where the flow allows that, and otherwise by reading the datapoints again, which is called a
    replay. `epochs` is what calls `set_epoch` for the flow, if anything does.
    """

    def __init__(self, flow: DataFlow, saved: StreamPosition | None = None, epochs: EpochSetter | None = None) -> None:
        self._flow, self._epochs = flow, EpochSetter(DataFlow(), 0) if epochs is None else epochs
        self._saved = saved  # not acted on until a datapoint is wanted
        self._generator = _loader_generator(flow)
        self._keeps_generator = self._generator is not None and "generator" in (saved or {})
        if saved and self._keeps_generator:
            self._generator.set_state(saved["generator"])
        self._pass: Iterator[Any] | None = None
        self._last: Any = None
        self._state: StreamPosition = {
            "seed": state_of(flow).given_seed,
            "taken": 0,
            "seconds": 0.0,
            "start": None,
            "pass_start": None,
            "taken_in_pass": 0,
            "seconds_in_pass": 0.0,
            "row_counts": [],
        }

    def take(self, count: int) -> list[Any]:
        """Return the next `count` datapoints. If that fails, the saved position stays before all of them."""
        saved, state, last = self._saved, self._state.copy(), self._last
        try:
            if saved is not None:
                self._continue(saved)
            early = [self._kept(self._take_one()) for _ in range(count - 1)]
            return [*early, self._take_one()]
        except BaseException:
            self._saved = saved or self._describe(state, None, last)
            raise

    def _kept(self, datapoint: Any) -> Any:
        is_copy = isinstance(self._flow, Stage) and self._flow.yields_copies
        return datapoint if is_copy else copy_arrays(datapoint)

    def _take_one(self) -> Any:
        state, started = self._state, time.perf_counter()
        self._epochs.before_datapoint(state["taken"])
        self._last = self._next()
        seconds = time.perf_counter() - started
        state.update({"taken": state["taken"] + 1, "taken_in_pass": state["taken_in_pass"] + 1})
        state.update({"seconds": state["seconds"] + seconds, "seconds_in_pass": state["seconds_in_pass"] + seconds})
        counts = state["row_counts"]
        if len(counts) < 3 and self._last is not None and (rows := first_length(self._last)) not in counts:
            state["row_counts"] = [*counts, rows]
        return self._last

    def _next(self) -> Any:
        for datapoint in self._pass or ():
            return datapoint
        if self._pass is not None and not all(stage.repeats_in_training for stage in library_stages(self._flow)):
            logger.warning("The input gives one pass, which ended after %d datapoints.", self._state["taken"])
            raise StopTraining("the input has ended")
        for _ in passes_to_try(self._flow):
            for datapoint in self._begin_pass():
                return datapoint
        if self._state["taken"] and not can_rewind(self._flow):
            raise ValueError(
                f"The dataflow ran out after {self._state['taken']} datapoints, and an iterator cannot start "
                "again. Pass a list, a DataLoader, or DataFromGenerator(function)."
            )
        raise ValueError(EMPTY_FLOW)

    def _begin_pass(self) -> Iterator[Any]:
        self._state.update({"pass_start": position_of(self._flow), "taken_in_pass": 0, "seconds_in_pass": 0.0})
        self._state["start"] = self._state["start"] or self._state["pass_start"]
        self._pass = one_pass(self._flow)
        return self._pass

    def close(self) -> None:
        """Drop the open pass, so that a DataLoader's workers end."""
        self._pass = self._last = None

    def state_dict(self) -> StreamPosition:
        """Return the position from which a new `Stream` continues with the next datapoint."""
        position = self._saved or self._describe(self._state, self._position(), self._last)
        if self._generator is not None and (self._saved is None or self._keeps_generator):
            return {**position, "generator": self._generator.get_state()}
        return position

    def _describe(self, state: StreamPosition, position: StagePosition | None, last: Any) -> StreamPosition:
        return {**state, "position": position, "last": fingerprint(last), "epochs": self._epochs.state_dict()}

    def _position(self) -> StagePosition | None:
        return position_of(self._flow) if can_seek(self._flow) else None

    def _continue(self, saved: StreamPosition) -> None:
        self._saved = None
        passes_begun = saved["pass_start"]["lap"] + 2 if saved["pass_start"] else 0  # it names the pass before
        self._epochs.load_state_dict(saved.get("epochs"), passes_begun)
        if not saved["taken"]:
            return
        if saved["seed"] != self._state["seed"]:
            self._reseed(saved["seed"])
        if not can_rewind(self._flow):
            problem: str | None = "its source cannot be rewound"
        elif self._should_seek(saved):
            problem = self._go_to(saved)
        else:
            present = self._generator.get_state() if self._keeps_generator else None
            with self._epochs.replaying():
                problem = self._replay(saved)
            if present is not None:
                self._keeps_generator = False
                self._generator.set_state(present)
        if problem is None:
            self._state = cast(StreamPosition, {key: value for key, value in saved.items() if key in self._state})
            return
        logger.warning(
            "The dataflow cannot continue exactly where it stopped, because %s. It starts a new pass under a "
            "new seed. To resume exactly, give it state_dict() and load_state_dict(), or make it indexed.",
            problem,
        )
        self._reseed(seeding.derive(saved["seed"], "reseed", saved["taken"]))
        self._epochs.restart_after(passes_begun)

    def _should_seek(self, saved: StreamPosition) -> bool:
        if saved["position"] is None or not can_seek(self._flow):
            return False
        may_keep_state = any(stage.may_keep_state for stage in library_stages(self._flow))
        if may_keep_state and all(_state_holder(stage) is None for stage in stages(self._flow)):
            # Only a replay can rebuild what the user's functions remember.
            if saved["seconds_in_pass"] <= REPLAY_LIMIT_SECONDS:
                return False
            logger.warning("Rereading the dataflow would take too long, so state kept by its map functions is lost.")
        elif may_keep_state:
            logger.info("The dataflow continues from its state_dict. Any state that its map functions keep is lost.")
        return True

    def _reseed(self, seed: int) -> None:
        set_seed(self._flow, seed)
        self._pass = None
        self._state.update({"seed": seed, "taken": 0, "seconds": 0.0, "start": None})

    def _go_to(self, saved: StreamPosition) -> str | None:
        problem = self._seek(saved["position"], mid_pass=True)
        self._pass = one_pass(self._flow)
        return problem

    def _seek(self, position: StagePosition | None, mid_pass: bool) -> str | None:
        if not same_stages(position, position_of(self._flow)):
            return "its stages have changed"
        seek(self._flow, position, mid_pass)
        return None

    def _replay(self, saved: StreamPosition) -> str | None:
        too_slow = f"replaying it takes over {REPLAY_LIMIT_SECONDS:.0f} seconds"
        one_pass_is_enough = all(can_seek(stage) for stage in library_stages(self._flow) if stage.spans_passes)
        is_cheap = isinstance(self._flow, Stage) and self._flow.replays_cheaply
        whole = (saved["seconds"] <= REPLAY_ALL_SECONDS and not is_cheap) or not one_pass_is_enough
        if whole and saved["seconds"] > REPLAY_LIMIT_SECONDS:
            return too_slow
        count = saved["taken" if whole else "taken_in_pass"]
        if problem := self._seek(saved["start" if whole else "pass_start"], mid_pass=False):
            return problem
        if not is_cheap:
            logger.info("Reading %d datapoints again, to find the place in the dataflow.", count)
        self._state["taken"] = saved["taken"] - count
        deadline = time.monotonic() + REPLAY_LIMIT_SECONDS
        for _ in range(count):
            if time.monotonic() > deadline:
                return too_slow
            self._take_one()
            process.note_progress()
        if fingerprint(self._last) == saved["last"]:
            return None
        before, now = saved["row_counts"], self._state["row_counts"]
        if len(before) < 3 and len(now) < 3 and count > 1 and before and now and max(before) != max(now):
            raise CheckpointError(
                f"Cannot resume: the batch size was {max(before)} and is now {max(now)}. Change it back. {START_ANEW}"
            )
        return "replaying it gave other datapoints"


class TowerStream(Stream):
    """Reads one tower's own flow a datapoint ahead, so that the end of each pass is known before the step."""

    _ahead_of: StagePosition | None = None

    def look_ahead(self, new_pass: bool) -> Any:
        """Return the next datapoint, or None at the end of a pass until `new_pass`. Call it once for each step."""
        if (saved := self._saved) is not None:
            self._continue(saved)
            if self._state["taken"]:  # it is again the datapoint that lay ahead
                return self._last
            self._last, new_pass = None, not saved["has_ended"]
        if new_pass or self._last is not None:
            self._ahead_of = super()._position()
            self._take_one()
        return self._last

    def _next(self) -> Any:
        if self._pass is None:
            self._begin_pass()
        for datapoint in self._pass or ():
            return as_components(datapoint)
        self._pass = None
        return None

    def _position(self) -> StagePosition | None:
        return self._ahead_of

    def _go_to(self, saved: StreamPosition) -> str | None:
        if problem := self._seek(saved["position"], mid_pass=saved["taken_in_pass"] > 1):
            return problem
        self._ahead_of, self._pass = saved["position"], one_pass(self._flow)
        self._last = self._next()
        return None

    def state_dict(self) -> StreamPosition:
        return self._saved or {**super().state_dict(), "has_ended": self._last is None}
