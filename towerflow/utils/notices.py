"""Warnings that a run gives once, whichever of its processes and steps have cause for them."""

import contextlib
import logging
from collections.abc import Iterator

from towerflow.utils import logger

_ENDING = " This warning is not repeated."
_sent: set[str] = set()


def warn_once(message: str) -> None:
    """Log `message` as a warning, unless this run has already done so."""
    if message not in _sent:
        _sent.add(message)
        logger.warning("%s", message + _ENDING)


@contextlib.contextmanager
def for_one_run() -> Iterator[None]:
    """Drop repeats of these warnings within the block. Use it in the chief, which logs for the other processes."""
    shown: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING or not (text := record.getMessage()).endswith(_ENDING):
            return True
        was_shown = text in shown
        shown.add(text)
        return not was_shown

    _sent.clear()
    logging.getLogger("towerflow").addFilter(is_new)
    try:
        yield
    finally:
        logging.getLogger("towerflow").removeFilter(is_new)
