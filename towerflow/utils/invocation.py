"""How the script was started, from which an error can give the command that replays a step."""

import itertools
import re
import shlex
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from towerflow.folders import files, remote
from towerflow.utils import logger

_launches = itertools.count(1)
_TIME_STAMP = re.compile(r"\d{4}.?\d\d.?\d\d|\d{6}")


class Invocation(NamedTuple):
    """The script with its arguments, and which of its launches this is, counted from 1."""

    words: list[str]
    launch: int
    checksums: dict[str, str]  # of the script and of its arguments, which a replay compares with its own

    @classmethod
    def of_new_launch(cls) -> "Invocation":
        """Count a launch that trains, and return its invocation. A notebook has no script to name."""
        main = sys.modules["__main__"]
        script = getattr(getattr(main, "__spec__", None), "name", None) or sys.argv[0]
        if not (path := Path(getattr(main, "__file__", None) or "")).is_file():
            return cls(["SCRIPT"], next(_launches), {})
        parts = {"script": path.read_bytes(), "arguments": repr(sys.argv[1:]).encode(errors="replace")}
        return cls(
            [script, *sys.argv[1:]], next(_launches), {key: f"{zlib.crc32(own):08x}" for key, own in parts.items()}
        )

    def replay_advice(self, step: int) -> str:
        """Return a line with the command that replays `step`. It names the log folder if the script may choose anew."""
        options = ["--launch", str(self.launch)] if self.launch > 1 else []
        if (folder := logger.get_logger_dir()) and _TIME_STAMP.search("/".join(Path(folder).parts[-2:])):
            options += ["--logdir", remote.with_urls(folder)]
        command = shlex.join(["towerflow", "replay", str(step), *options, *map(files.redact, self.words)])
        return f"To run step {step} again and see where it goes wrong: {command}"
