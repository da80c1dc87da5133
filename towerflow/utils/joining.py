"""Waiting for threads that have been told to end."""

import sys
import threading
import time
from collections.abc import Iterable

GRACE_SECONDS = 1


def join_briefly(threads: Iterable[threading.Thread]) -> None:
    """Gives up after a moment, as one may be stuck in a user's code or on a live queue. Safe in a finaliser."""
    deadline = time.monotonic() + GRACE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(max(deadline - time.monotonic(), 0))
