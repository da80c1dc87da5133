"""The exceptions that end a run."""

START_ANEW = "To start a new run from the saved weights, use another log folder and session_init=SmartInit(path)."


class StopTraining(Exception):
    """Raise it in a callback to end training; the launch then returns normally."""


class TowerError(RuntimeError):
    """A tower, or a process that serves it, failed. The message holds the original traceback."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, cannot be read, or does not belong to this run."""


class ReplayError(RuntimeError):
    """`towerflow replay` cannot get to the step that it was asked for."""


class Interrupted(BaseException):
    """A stop signal was noticed at a point from which the run can be resumed."""


class StoreError(OSError):
    """The storage behind a URL has refused a request, or has stayed away for too long."""
