"""Steps whose loss or gradient is not finite: ending the run or counting them, and keeping their inputs."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from towerflow.cluster.pool import WorkerPool
from towerflow.device.messages import Fault, Scalars
from towerflow.device.recent_inputs import as_saved, is_all_finite
from towerflow.errors import TowerError
from towerflow.folders import files, locks, remote
from towerflow.torch_utils import lazy
from towerflow.utils import checks, logger
from towerflow.utils.invocation import Invocation

_MOST_IN_A_ROW = 20
_MOST_FILES, _MOST_BYTES = 10, 256 << 20  # for skipped steps in one folder, and in one file
_MOST_FILES_FOR_OVERFLOWS = 3  # in fp16, where most are innocent
_ADVICE = (
    "No checkpoint was replaced. Check the step's data, lower the learning rate, set clip_grad_norm, "
    'or set on_nonfinite="skip" to drop such steps.'
)
TowerInputs = dict[int, dict[str, Any]]


def dump_name(step: int | str) -> str:
    """Return the name of the file that holds a bad step's inputs."""
    return f"nonfinite-{step}.pt"


class BadSteps:
    """Hears of the devices' faults. `count` is the number of steps that the run has skipped.

    Without an `invocation`, as in a replay, it writes no file and names no command. If the data `reuses_arrays`, a
    CPU's inputs are gone once the next step has been read.
    """

    def __init__(self, pool: WorkerPool, invocation: Invocation | None, reuses_arrays: bool) -> None:
        self._pool, self.invocation, self._reuses_arrays = pool, invocation, reuses_arrays
        self.count = self._in_a_row = 0
        self._last_step = -1
        self.finite_at_launch: Collection[str] = ()  # the names of weights, as a few hold an infinity on purpose

    def judge(self, faults: Sequence[Fault], rows: Sequence[Scalars]) -> set[int]:
        """Return the numbers of the requests that were skipped. End the run if any other has a fault."""
        by_number = operator.attrgetter("number")
        for _, each in itertools.groupby(sorted(faults, key=by_number), key=by_number):
            own = list(each)
            if all(fault.tower is not None for fault in own):
                self.end_run(own, rows)
            self._count(own, rows)
        return set(map(by_number, faults))

    def end_run(self, faults: Sequence[Fault], rows: Sequence[Scalars], inputs: TowerInputs | None = None) -> NoReturn:
        """Raise the error for one request's `faults`. `inputs` are its towers', if the devices no longer have them."""
        number, step, _, loss = faults[0]
        message, settings = _describe(faults, rows), self._pool.worker.runner.settings
        # A GPU has gone on for some steps, and other trainers' towers have weights of their own.
        are_weights_known = self._pool.placement.on_cpus and settings.runs_in_lockstep
        ruined = self._ruined_weights() if are_weights_known else []
        message += f" The weights were not finite already, in {checks.abridge(ruined)}." * bool(ruined)
        if ruined and number == step - 1:  # each step has made one request
            number, step, inputs = number - 1, step - 1, {} if self._reuses_arrays else None
            message += f" So the fault probably lies in the gradient of step {step}."
        elif ruined or (number and not are_weights_known):
            message += " An earlier update's gradient may be at fault, which a replay would show."
        file = self._dump(number, step, _losses(number, loss, rows), inputs)
        self._fail(f"{message} {_ADVICE}{self._pointers(step, file)}")

    def check_last_update(self, number: int, step: int) -> None:
        """Raise if the run's last update has spoilt the weights, which no later loss can show."""
        if ruined := self._ruined_weights():
            problem = f"After step {step}, the last, the weights are not finite in {checks.abridge(ruined)}."
            are_gone = self._reuses_arrays or self._pool.worker.runner.settings.is_asynchronous
            file = self._dump(number, step, {}, {} if are_gone else None)
            self._fail(f"{problem} {_ADVICE}{self._pointers(step, file)}")

    def _ruined_weights(self) -> list[str]:
        named = self._pool.worker.runner.model.named_parameters()
        watched = (
            (name, p) for name, p in named if p.requires_grad and name in self.finite_at_launch and not p.is_meta
        )
        return [name for name, parameter in watched if not lazy.is_finite(parameter)]

    def _count(self, faults: Sequence[Fault], rows: Sequence[Scalars]) -> None:
        number, step, _, loss = faults[0]
        if step == self._last_step:  # `run_step` has made several requests
            return
        self._in_a_row = self._in_a_row + 1 if step == self._last_step + 1 else 1
        self.count, self._last_step = self.count + 1, step
        message, path = _describe(faults, rows), self._path(step)
        if self._in_a_row >= _MOST_IN_A_ROW:
            first = step - self._in_a_row + 1
            path = self._path(first)
            file = f"The inputs of step {first} are in {remote.with_urls(str(path))}" if path and path.exists() else ""
            streak = f"In {self._in_a_row} steps in a row, from step {first} on, an update was skipped."
            self._fail(f"{streak} {message} The data or the weights have a lasting fault.{self._pointers(first, file)}")
        may_be_overflow = self._pool.worker.runner.settings.precision == "fp16" and all(f.tower is None for f in faults)
        most_files = _MOST_FILES_FOR_OVERFLOWS if may_be_overflow else _MOST_FILES
        is_full = path and not path.exists() and len([*path.parent.glob(dump_name("*"))]) >= most_files
        pointers = self._pointers(step, "" if is_full else self._dump(number, step, _losses(number, loss, rows)))
        if not may_be_overflow and (ruined := self._ruined_weights()):
            self._fail(
                f"{message} Skipping cannot help, as {checks.abridge(ruined)} is not finite either. If forward "
                f"writes to it, make it a buffer or set requires_grad=False, so that the write is undone.{pointers}"
            )
        message += " In fp16 that happens now and then, and the loss scale is halved." * may_be_overflow
        logger.warning("%s The update is skipped.%s", message, pointers)

    def _fail(self, message: str) -> NoReturn:
        with self._pool.supervisor:
            raise TowerError(message)

    def _pointers(self, step: int, file: str) -> str:
        if self.invocation is None:
            return ""
        return "".join(f"\n{line}" for line in (file, self.invocation.replay_advice(step)) if line)

    def _path(self, step: int) -> Path | None:
        folder = logger.get_logger_dir()
        return locks.renewed(Path(folder)) / dump_name(step) if folder and self.invocation else None

    def _dump(self, number: int, step: int, losses: dict[int, float], inputs: TowerInputs | None = None) -> str:
        """Write a request's inputs, and return the sentence that says where they are."""
        if (path := self._path(step)) is None:
            return "There is no log folder to write the inputs to."
        inputs, left_out = self._gather(number, losses) if inputs is None else (as_saved(inputs), [])
        if not inputs:
            return f"The inputs of step {step} are too large to keep, or are gone. `replay -o FILE` saves them."
        try:
            with files.replacing(path, durable=False) as file:
                torch.save({"step": step, "towers": inputs, "losses": losses}, file)
        except Exception as error:  # a full disk must not hide the fault, or end a run that skips it
            return f"The inputs could not be written to {path}: {error}"
        found = (
            f"{name!r} in tower {tower}"
            for tower, own in inputs.items()
            for name in own
            if not is_all_finite(own[name])
        )
        preface = f"These inputs are not finite: {checks.abridge(bad)}. " if (bad := list(found)) else ""
        more = f", but for those of tower {checks.abridge(map(str, left_out))}, which would make it too large"
        return f"{preface}The inputs of step {step} are in {remote.with_urls(str(path))}{more if left_out else ''}"

    def _gather(self, number: int, losses: dict[int, float]) -> tuple[TowerInputs, list[int]]:
        """Return as many towers' inputs as fit in a file, those with a bad loss first, and the towers that do not."""
        recent = self._pool.worker.runner.recent_inputs
        sizes = {tower: size for own in self._pool.ask(recent.sizes, number) for tower, size in own.items()}
        order = sorted(sizes, key=lambda tower: math.isfinite(losses.get(tower, 0)))
        totals = itertools.accumulate(sizes[tower] for tower in order)
        chosen = [tower for tower, total in zip(order, totals, strict=True) if total <= _MOST_BYTES]
        inputs = {tower: own for device in self._pool.ask(recent.take, number, chosen) for tower, own in device.items()}
        return inputs, sorted(order[len(chosen) :])

    def state_dict(self) -> dict[str, int]:
        """Return the counts of skipped steps."""
        return {"count": self.count, "in_a_row": self._in_a_row, "last_step": self._last_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on from the counts that `state_dict` returned."""
        self.count, self._in_a_row, self._last_step = state["count"], state["in_a_row"], state["last_step"]


def _losses(number: int, name: str, rows: Sequence[Scalars]) -> dict[int, float]:
    return {tower: values[name] for own, tower, _, values in rows if own == number and name in values}


def _describe(faults: Sequence[Fault], rows: Sequence[Scalars]) -> str:
    number, step, _, name = faults[0]
    if not (towers := sorted(fault.tower for fault in faults if fault.tower is not None)):
        return f"At step {step}, the gradient of {name!r} is not finite, or is too large for its norm to be."
    others = f", and not finite in {len(towers) - 1} more" if len(towers) > 1 else ""
    value = _losses(number, name, rows)[towers[0]]
    return f"The loss is not finite: {name!r} is {value} in tower {towers[0]} at step {step}{others}."
