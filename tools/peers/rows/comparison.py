"""One table of the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    row: str
    work: str
    title: str
    run: Callable[[Sequence[str], int, bool], str]  # from the engines, the rounds and `quick` to Markdown
    rounds: int
    engines: Sequence[str]  # the first is the one that the others are compared with
    on_request: Sequence[str] = ()  # further engines
    listening: Sequence[str] = ()  # engines that may open a port to the network
    obstacle: Callable[[], str | None] = lambda: None  # what to install first
