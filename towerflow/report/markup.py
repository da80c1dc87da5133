"""Building HTML in which every plain string stays text."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """A string that is HTML already, and so is not escaped."""


def joined(parts: Iterable[object]) -> Markup:
    """Return `parts` as one piece of HTML, escaping all that are not Markup."""
    return Markup("".join(part if isinstance(part, Markup) else html.escape(str(part)) for part in parts))


def tag(name: str, *children: object, kind: str = "", **attributes: str) -> Markup:
    """Return the element `name` with these children and attributes. `kind` is its CSS class."""
    attributes |= {"class": kind} if kind else {}
    listed = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{joined(children)}</{name}>")


def table(headers: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    """Return a table with these `headers` and `rows`, in a card that scrolls."""
    head = tag("tr", *(tag("th", header) for header in headers))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), kind="card scrolls")


def note(text: str) -> Markup:
    """Return `text` as a faint paragraph."""
    return tag("p", text, kind="note")
