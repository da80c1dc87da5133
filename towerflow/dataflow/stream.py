"""A streamed flow, repeated without end, that can be stopped and continued."""

import time
from collections.abc import Iterator
from typing import Any

from towerflow.dataflow import datapoints
from towerflow.dataflow.base import DataFlow, place_of, set_seed, stages
from towerflow.dataflow.epochs import Epochs
from towerflow.dataflow.position import can_seek, may_hide_state, position_of, same_stages, seek, starts_passes_afresh
from towerflow.dataflow.stage import MOST_EMPTY_PASSES, can_rewind, one_pass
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


class Stream:
    """`flow` must have been restarted. With `saved`, a `state_dict`, it continues where that one stood.

    `epochs` is the flow's, if its passes are announced.
    """

    def __init__(self, flow: DataFlow, saved: dict[str, Any] | None = None, epochs: Epochs | None = None) -> None:
        self._flow, self._epochs = flow, Epochs(DataFlow(), 0) if epochs is None else epochs
        self._saved = saved  # not acted on until a datapoint is wanted
        self._pass: Iterator[Any] | None = None
        self._last: Any = None
        self._state: dict[str, Any] = {
            "seed": place_of(flow).given_seed,
            "taken": 0,
            "seconds": 0.0,
            "start": None,
            "pass_start": None,
            "taken_in_pass": 0,
            "seconds_in_pass": 0.0,
            "row_counts": [],  # the first few different ones
        }

    def take(self, count: int) -> list[Any]:
        """All `count` datapoints or, as far as `state_dict` can tell, none."""
        saved, state, last = self._saved, dict(self._state), self._last
        try:
            if saved is not None:
                self._saved = None
                self._continue(saved)
            early = [self._keep(self._take_one()) for _ in range(count - 1)]
            return [*early, self._take_one()]
        except BaseException:
            self._saved = saved or self._describe(state, None, last)
            raise

    def _keep(self, datapoint: Any) -> Any:
        return datapoint if getattr(self._flow, "_gives_copies", False) else datapoints.copy_arrays(datapoint)

    def _take_one(self) -> Any:
        state, started = self._state, time.perf_counter()
        self._epochs.before_datapoint(state["taken"])
        self._last = self._next()
        seconds = time.perf_counter() - started
        for key, amount in (("taken", 1), ("taken_in_pass", 1), ("seconds", seconds), ("seconds_in_pass", seconds)):
            state[key] += amount
        counts = state["row_counts"]
        if len(counts) < 3 and self._last is not None and (rows := datapoints.first_length(self._last)) not in counts:
            state["row_counts"] = [*counts, rows]
        return self._last

    def _next(self) -> Any:
        for datapoint in self._pass or ():
            return datapoint
        if self._pass is not None and not all(getattr(stage, "_repeats", True) for stage in stages(self._flow)):
            logger.warning("The input gives one pass, which ended after %d datapoints.", self._state["taken"])
            raise StopTraining("the input has ended")
        for _ in range(MOST_EMPTY_PASSES):
            for datapoint in self._begin_pass():
                return datapoint
        if self._state["taken"] and not can_rewind(self._flow):
            raise ValueError(
                f"The dataflow ran out after {self._state['taken']} datapoints, and an iterator cannot start "
                "again. Pass a list, a DataLoader, or DataFromGenerator(function)."
            )
        raise ValueError(EMPTY_FLOW)

    def _begin_pass(self) -> Iterator[Any]:
        self._state.update(pass_start=position_of(self._flow), taken_in_pass=0, seconds_in_pass=0.0)
        self._state["start"] = self._state["start"] or self._state["pass_start"]
        self._pass = one_pass(self._flow)
        return self._pass

    def close(self) -> None:
        self._pass = self._last = None

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        return self._describe(self._state, self._position(), self._last)

    def _describe(self, state: dict[str, Any], position: Any, last: Any) -> dict[str, Any]:
        return {
            **state,
            "position": position,
            "last": datapoints.fingerprint(last),
            "epochs": self._epochs.state_dict(),
        }

    def _position(self) -> dict[str, Any] | None:
        return position_of(self._flow) if can_seek(self._flow) else None

    def _continue(self, saved: dict[str, Any]) -> None:
        passes_begun = saved["pass_start"]["lap"] + 2 if saved["pass_start"] else 0  # `lap` is the one before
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
            with self._epochs.replaying():
                problem = self._replay(saved)
        if problem is None:
            self._state = {key: saved[key] for key in self._state}
            return
        logger.warning(
            "The dataflow cannot continue exactly where it stopped, because %s. It starts a new pass under a "
            "new seed. To resume exactly, give it state_dict() and load_state_dict(), or make it indexed.",
            problem,
        )
        self._reseed(seeding.derive(saved["seed"], "reseed", saved["taken"]))
        self._epochs.count_on(passes_begun)

    def _should_seek(self, saved: dict[str, Any]) -> bool:
        if saved["position"] is None or not can_seek(self._flow):
            return False
        if may_hide_state(self._flow):
            if saved["seconds_in_pass"] <= REPLAY_LIMIT_SECONDS:
                return False
            logger.warning("Replaying the dataflow would take too long, so state kept by its map functions is lost.")
        elif any(getattr(stage, "_may_keep_state", False) for stage in stages(self._flow)):
            logger.info("The dataflow continues from its state_dict. Any state that its map functions keep is lost.")
        return True

    def _reseed(self, seed: int) -> None:
        set_seed(self._flow, seed)
        self._pass = None
        self._state.update(seed=seed, taken=0, seconds=0.0, start=None)

    def _go_to(self, saved: dict[str, Any]) -> str | None:
        problem = self._seek(saved["position"], mid_pass=True)
        self._pass = one_pass(self._flow)
        return problem

    def _seek(self, position: dict[str, Any], mid_pass: bool) -> str | None:
        if not same_stages(position, position_of(self._flow)):
            return "its stages have changed"
        seek(self._flow, position, mid_pass)
        return None

    def _replay(self, saved: dict[str, Any]) -> str | None:
        too_slow = f"replaying it takes over {REPLAY_LIMIT_SECONDS:.0f} seconds"
        whole = saved["seconds"] <= REPLAY_ALL_SECONDS or not starts_passes_afresh(self._flow)
        if whole and saved["seconds"] > REPLAY_LIMIT_SECONDS:
            return too_slow
        count = saved["taken" if whole else "taken_in_pass"]
        if problem := self._seek(saved["start" if whole else "pass_start"], mid_pass=False):
            return problem
        logger.info("Replaying %d datapoints to find the place in the dataflow.", count)
        self._state["taken"] = saved["taken"] - count
        deadline = time.monotonic() + REPLAY_LIMIT_SECONDS
        for _ in range(count):
            if time.monotonic() > deadline:
                return too_slow
            self._take_one()
            process.note_progress()
        if datapoints.fingerprint(self._last) == saved["last"]:
            return None
        before, now = saved["row_counts"], self._state["row_counts"]
        if len(before) < 3 and len(now) < 3 and count > 1 and before and now and max(before) != max(now):
            raise CheckpointError(
                f"Cannot resume: the batch size was {max(before)} and is now {max(now)}. Change it back. {START_ANEW}"
            )
        return "replaying it gave other datapoints"
