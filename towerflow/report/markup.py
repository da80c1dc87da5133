"""Building HTML in which every plain string stays text."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """HTML, and so not to be escaped."""


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: object, kind: str = "", **attributes: str) -> Markup:
    """`kind` is its class."""
    attributes |= {"class": kind} if kind else {}
    listed = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{joined(children)}</{name}>")


def table(headers: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", header) for header in headers))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), kind="card scrolls")


def note(text: str) -> Markup:
    return tag("p", text, kind="note")
