"""`launches.jsonl`: each launch's settings, timings and end. docs/report.md describes the format."""

import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

FILENAME = "launches.jsonl"
FORMAT_VERSION = 1
PHASES = ("data", "compute", "exchange", "waiting", "callbacks")

Event = dict[str, Any]


@dataclasses.dataclass
class Launch:
    """The events that one launch recorded: its start, its latest, each epoch's end, and its best checkpoints."""

    start: Event
    latest: Event
    epochs: list[Event] = dataclasses.field(default_factory=list)
    best: dict[str, Event] = dataclasses.field(default_factory=dict)  # by file name


def append(folder: Path, kind: str, **fields: Any) -> None:
    """Append an event of this `kind` to the folder's file. A kill or a full disk can cut only the last line."""
    version = {"format_version": FORMAT_VERSION} if kind == "start" else {}
    line = json.dumps({"event": kind, **version, "time": round(time.time(), 3), **fields}, separators=(",", ":"))
    with open(folder / FILENAME, "a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        after_cut = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * after_cut + line.encode() + b"\n")


def read(folder: Path) -> list[Launch]:
    """Return the launches of the folder's newest run: the last that began anew, and those that resumed it."""
    path = folder / FILENAME
    launches: list[Launch] = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            event = json.loads(line)
            kind = event["event"]
        except (ValueError, LookupError, TypeError):  # it was cut short
            continue
        if kind == "start":
            if event["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {event['format_version']}, and this towerflow reads up to "
                    f"{FORMAT_VERSION}. Upgrade towerflow."
                )
            launches = [*(launches if event["resumed"] else ()), Launch(event, event)]
        elif launches:
            launches[-1].latest = event
            if kind == "epoch":
                launches[-1].epochs.append(event)
            elif kind == "best":
                launches[-1].best[event["file"]] = event
    return launches
