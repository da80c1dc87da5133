"""Debuggers, which can reach only the process that has the terminal."""

import bdb
import os
import sys
import threading
import traceback
from typing import Any, NoReturn

IN_WORKER = (
    "A debugger cannot run in a worker process, which has no terminal. Run on one device, where all towers take turns "
    "in your own process: set the environment variable TOWERFLOW_DEVICES=1, or give the trainer devices=1."
)
IN_CHILD = (
    "A debugger cannot run in a child process, which has no terminal. For a dataflow, take out the stage that starts "
    "processes, or give the DataLoader num_workers=0, and run on one device with TOWERFLOW_DEVICES=1."
)
_advice: str | None = None


def refuse_breakpoints(advice: str) -> None:
    """Make `breakpoint()` in this process raise an error with this `advice`, unless PYTHONBREAKPOINT names a hook."""
    global _advice
    _advice = advice

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"breakpoint() was called. {advice}")

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = refuse


def advice_on(error: BaseException) -> str:
    """Return a line to append to an `error` with which pdb has found that it has no input, or else an empty string."""
    return f"\n{_advice}" if _advice and isinstance(error, bdb.BdbQuit) else ""


def is_stopped(thread: threading.Thread) -> bool:
    """Return whether a debugger such as pdb has stopped `thread`."""
    frame = sys._current_frames().get(thread.ident or 0)
    return bool(frame) and any(each.f_globals is vars(bdb) for each, _ in traceback.walk_stack(frame))
