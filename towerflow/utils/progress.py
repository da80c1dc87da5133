"""Showing how far a long piece of work is."""

import datetime
import time
from collections.abc import Mapping

from tqdm import tqdm

from towerflow.utils import console, logger


def as_duration(seconds: float) -> datetime.timedelta:
    """Return `seconds` in the form that the log prints as a time."""
    return datetime.timedelta(seconds=min(round(seconds), 10**12))


class Progress:
    """A bar that counts `unit`s from `done` to `total`, which is None if it is not known.

    Without a terminal it logs at most `lines` lines instead, which are at least `seconds` apart.
    """

    def __init__(self, unit: str, done: int, total: int | None, lines: int, seconds: float = 10) -> None:
        self._unit, self._first, self._lines, self._seconds = unit, done, lines, seconds
        self._started = self._last_line = time.monotonic()
        has_bar = console.can_draw_bar() and (total is None or done < total)
        self._bar = tqdm(total=total, initial=done, unit=unit, dynamic_ncols=True) if has_bar else None

    def show(self, done: int, total: int | None, values: Mapping[str, str] | None = None) -> None:
        """Show that `done` units of `total` are finished, with these `values` beside the count."""
        if self._bar is not None:
            if values:
                self._bar.set_postfix(values, refresh=False)
            self._bar.total = total
            self._bar.update(done - self._bar.n)
            return
        is_due = total is None or (done < total and done % -(-total // self._lines) == 0)
        if is_due and (now := time.monotonic()) - self._last_line >= self._seconds:
            self._last_line, rate = now, (done - self._first) / (now - self._started)
            count = f"{self._unit.capitalize()} {done}" + (f" of {total}" if total else "")
            shown = "".join(f", {name} {value}" for name, value in (values or {}).items())
            left = f" About {as_duration((total - done) / rate)} is left." if total else ""
            plural = self._unit + ("es" if self._unit.endswith("ch") else "s")
            logger.info("%s, %.3g %s a second%s.%s", count, rate, plural, shown, left)

    def close(self) -> None:
        """End the bar's line."""
        if self._bar is not None:
            self._bar.close()
