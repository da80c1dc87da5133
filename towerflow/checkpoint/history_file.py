"""`history.jsonl`: the parts of a run's state that grow, kept once beside the checkpoints instead of in each.

docs/guarantees.md describes the format. Lines are only ever added, so every checkpoint in the folder keeps its
history, even after a kill, a new run, or a return to an older checkpoint.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from towerflow.checkpoint import encoding
from towerflow.checkpoint.file import explaining_failure
from towerflow.utils import logger
from towerflow.utils.nested import leaves

FILENAME = "history.jsonl"
# A checkpoint holds the whole history while that is no larger than this, or than this share of its tensors.
_LEAST_ROOM, _SHARE_OF_TENSORS = 8192, 1 / 8
_BYTES_OF_AN_ENTRY = 40  # roughly, for a tuple of a name and a few numbers

State = dict[str, Any]
Series = dict[str, Any]  # by name, a list or an array of 8-byte numbers
Fields = Mapping[str, Sequence[str]]  # by callback, the keys of its state that grow


class HistoryFile:
    """Writes one folder's `history.jsonl`, and remembers its content so that each save appends only the changes."""

    def __init__(self) -> None:
        self._series: Series = {}
        self._digest = hashlib.sha256()
        self._stamp: tuple[int, int, int] | None = None  # of the file as it was left

    def abridge(self, state: State, fields: Fields, folder: Path) -> State:
        """Return `state` to save in `folder`. A long history goes into the file, and `state` keeps only its end."""
        series = _series_of(state, fields)
        tensors = (leaf for leaf in leaves([state["model"], state["optimizer"]]) if isinstance(leaf, torch.Tensor))
        room = max(_LEAST_ROOM, _SHARE_OF_TENSORS * sum(t.nbytes for t in tensors if t.layout == torch.strided))
        size = sum(map(_size_of, series.values()))
        if size <= room:
            return state
        with explaining_failure(folder / FILENAME):
            link = {**self._append(series, folder / FILENAME), "fields": dict(fields)}
        ends = {name: items[-max(int(len(items) * room / size), 1) :] for name, items in series.items()}
        version = max(state["format_version"], 2)
        return _with_series(state, fields, ends) | {"format_version": version, "history_file": link}

    def _append(self, series: Series, path: Path) -> dict[str, Any]:
        with open(path, "a+b") as file:
            stamp, self._stamp, start = self._stamp, None, b""
            if stamp != _stamp_of(file):
                file.seek(0)
                content = file.read()
                self._series, self._digest = _replay(content), hashlib.sha256(content)
                start = b"\n" * (content[-1:] not in (b"", b"\n"))  # after a line that a kill cut short
            changes = {}
            for name, items in series.items():
                same = _common_length(old := self._series.get(name, []), items)
                if not same == len(old) == len(items):
                    changes[name] = same, items[same:].tolist() if isinstance(items, np.ndarray) else items[same:]
            line = start + json.dumps(changes, separators=(",", ":")).encode() + b"\n"
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
            self._series.update(series)
            self._digest.update(line)
            self._stamp = _stamp_of(file)
            return {"bytes": file.tell(), "sha256": self._digest.hexdigest()}


def complete(state: State, path: Path) -> State:
    """Return the checkpoint `state` that was read from `path`, with its whole history if the file still has it."""
    if (link := state.get("history_file")) is None:
        return state
    content, source = b"", path.resolve().with_name(FILENAME)
    with contextlib.suppress(FileNotFoundError), open(source, "rb") as file:
        content = file.read(link["bytes"])
    if hashlib.sha256(content).hexdigest() != link["sha256"]:
        logger.warning(
            "%s holds only its newest stats, and the older ones are not in %s. Training is the same, but get_history "
            "begins later. To have them all, copy that file from the run's folder along with the checkpoint.",
            path.name,
            source,
        )
        return state
    return _with_series(state, link["fields"], _replay(content))


def _replay(content: bytes) -> Series:
    series: Series = {}
    for line in content.split(b"\n"):
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # it was cut short
            for name, (start, items) in json.loads(line).items():
                series.setdefault(name, [])[start:] = items
    return series


def _growing(state: State, fields: Fields) -> list[tuple[str, str]]:
    """Return the callback key and the name of each field that `state` has, as a subclass may have left one out."""
    saved = state["callbacks"]
    return [
        (key, field) for key in fields for field in fields[key] if isinstance(saved[key], dict) and field in saved[key]
    ]


def _series_of(state: State, fields: Fields) -> Series:
    series: Series = {}
    for name, (steps, values) in encoding.decode(state["run"]["history"]).items():
        series[f"steps/{name}"], series[f"values/{name}"] = steps, values
    for key, field in _growing(state, fields):
        value = encoding.decode(state["callbacks"][key][field])
        series[f"callbacks/{key}/{field}"] = value.splitlines() if isinstance(value, str) else value
    return series


def _with_series(state: State, fields: Fields, series: Series) -> State:
    history = {
        name: (np.array(series[f"steps/{name}"], np.int64), np.array(series[f"values/{name}"], np.float64))
        for name in encoding.decode(state["run"]["history"])
    }
    callbacks = dict(state["callbacks"])
    for key, field in _growing(state, fields):
        items = series.get(f"callbacks/{key}/{field}", [])
        value = "\n".join(items) if isinstance(callbacks[key][field], str) else encoding.encode(items, key)
        callbacks[key] = {**callbacks[key], field: value}
    return state | {"run": {**state["run"], "history": encoding.encode(history, "The stats")}, "callbacks": callbacks}


def _common_length(old: Any, new: Any) -> int:
    most = min(len(old), len(new))
    if isinstance(new, np.ndarray):  # by their bits, as NaN differs from itself
        differs = np.asarray(old[:most], new.dtype).view(np.int64) != new[:most].view(np.int64)
        return int(differs.argmax()) if differs.any() else most
    return next((index for index in range(most) if old[index] != new[index]), most)


def _size_of(items: Any) -> int:
    if isinstance(items, np.ndarray):
        return items.nbytes
    return sum(len(item) if isinstance(item, str) else _BYTES_OF_AN_ENTRY for item in items)


def _stamp_of(file: IO[bytes]) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns
