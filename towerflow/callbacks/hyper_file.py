"""Changing a hyper-parameter by editing a file while the run goes on."""

import difflib
import math
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from towerflow.callbacks.base import innermost
from towerflow.callbacks.param import HyperParam, HyperParamSetter
from towerflow.folders import files, remote
from towerflow.utils import checks, text

_LONGEST_SETTING = 300
_MOST_LINES = 10_000
_QUOTES = "\"'`\u201c\u201d\u2018\u2019"
_LINE = re.compile(r"(?P<name>.+?)(?:\s*[:=]\s*|\s*[,;]\s*|\s+)(?P<value>[^:=]*)")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class HumanHyperParamSetter(HyperParamSetter):
    """Reads `name: value` lines from a file in the log folder. The last line for a name holds.

    A missing file or name changes nothing. A line that cannot be read is logged and spoils no other.
    """

    def __init__(self, param: str | HyperParam, file_name: str | os.PathLike[str] = "hyper.txt") -> None:
        super().__init__(param)
        files.local_path(file_name)
        self.file_name = Path(file_name).expanduser()

    def _setup_graph(self) -> None:
        self._path = self.file_name if self.file_name.is_absolute() else self._log_folder() / self.file_name
        remote.watch(self._path)

    def _get_value_to_set(self) -> Any:
        try:
            lines = list(text.numbered_lines(self._path))
        except (OSError, ValueError) as error:
            if not isinstance(error, FileNotFoundError):
                self.trainer.warn_once(f"{self._path} cannot be read: {error}")
            return None
        if len(lines) > _MOST_LINES:
            self.trainer.warn_once(f"{self._path} is skipped: it has {len(lines):,} lines. Keep only the settings.")
            return None
        values = [value for number, line in lines if (value := self._read(number, line)) is not None]
        if not values:
            return None
        is_count = type(self.get_current_value()) is int and values[-1].is_integer()
        return int(values[-1]) if is_count else values[-1]

    def _read(self, number: int, line: str) -> float | None:
        own = self.param.readable_name
        content = re.split(r"#|//", unicodedata.normalize("NFKC", line))[0].replace("\u2212", "-")
        content = "".join(character for character in content if character not in f"{_QUOTES}{{}}\u200b").strip(" \t,;")
        content = re.sub(r"^(export|set)\s+(?=\w+\s*=)", "", content)
        if not content:
            return None
        if len(content) > _LONGEST_SETTING:  # the patterns would take minutes
            self._skip(number, line, f"is too long. Write it as {own}: 0.01")
            return None
        # The own name first, as it may hold a space or a colon.
        match = re.fullmatch(rf"(?P<name>{re.escape(own)})[\s:=,;]+(?P<value>.*)", content, re.IGNORECASE)
        match = match or _LINE.fullmatch(content)
        name, value = (match["name"].strip(), _number(match["value"])) if match else (content, None)
        if _folded(name) == _folded(own) and value is not None:
            return value
        if _folded(name) == _folded(own) or not match:
            problem = f"is not a name and a number. Write it as {own}: 0.01"
        elif name not in self._other_names() and _looks_like(_folded(name), _folded(own)):
            problem = f"sets {name}, which no setter reads. Did you mean {own}?"
        else:
            return None
        self._skip(number, line, problem)
        return None

    def _skip(self, number: int, line: str, problem: str) -> None:
        self.trainer.warn_once(f"Line {number} of {self._path}, {checks.quote(line)}, is skipped: it {problem}")

    def _other_names(self) -> list[str]:
        setters = (innermost(callback) for callback in self.trainer.callbacks)
        return [setter.param.readable_name for setter in setters if isinstance(setter, HumanHyperParamSetter)]


def _folded(name: str) -> str:
    return re.sub(r"[-\s]", "_", name.casefold())


def _looks_like(name: str, own: str) -> bool:
    return bool(difflib.get_close_matches(name, [own], 1, 0.8)) or (name, own) == ("lr", "learning_rate")


def _number(typed: str) -> float | None:
    typed = typed.strip()
    if not _NUMBER.fullmatch(typed) or _THOUSANDS_OR_DECIMALS.fullmatch(typed):
        return None
    value = float(typed.replace(",", ".").replace("_", ""))
    return value if math.isfinite(value) else None
