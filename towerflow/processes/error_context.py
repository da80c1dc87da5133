"""Naming the tower at fault when something raises, dies or hangs."""

import traceback
from types import TracebackType

from towerflow.errors import CheckpointError, StopTraining, TowerError
from towerflow.processes import debugger, memory_advice, process
from towerflow.processes.channel import PeerLost

_PASSES_THROUGH = (TowerError, CheckpointError, StopTraining, PeerLost)


class error_context:
    """`with error_context("running tower 3 at step 7"):` turns an exception into a TowerError that says so."""

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        self._outer = process.set_activity(self._activity)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        process.set_activity(self._outer)
        if isinstance(error, Exception) and not isinstance(error, _PASSES_THROUGH):
            original = "".join(traceback.format_exception(error))
            summary = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            advice = memory_advice.advice_on(error, self._activity or self._outer) or advice_on(error)
            raise TowerError(f"Failed while {self._activity}. {summary}{advice}\n\n{original}") from error


def advice_on(error: Exception) -> str:
    """Return a line of advice to append to the message of a well-known `error`, or else an empty string."""
    text = str(error)
    if "more than 1 value per channel" in text:
        return "\nBatchNorm sees only its own tower's rows. Use SyncBatchNorm, fewer towers, or a larger batch."
    if "Default process group has not been initialized" in text:
        return (
            "\nThere is a process group only in training, under a synchronous trainer with several towers. "
            "Ask torch.distributed.is_initialized() first, or use gather_rows."
        )
    if "out of bounds for storage of size 0" in text:
        return "\nA sharded weight was needed while its unit had freed it. Leave that module out of `units`."
    if "view size is not compatible" in text:
        return "\nIf the model is in channels_last format, use reshape() for view(), or set channels_last=False."
    return debugger.advice_on(error)
