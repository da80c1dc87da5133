"""How the script was started, from which an error can give the command that replays a step."""

import itertools
import re
import shlex
import sys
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

    @classmethod
    def of_new_launch(cls) -> "Invocation":
        """Count a launch that trains, and return its invocation. A notebook has no script to name."""
        main = sys.modules["__main__"]
        script = getattr(getattr(main, "__spec__", None), "name", None) or sys.argv[0]
        words = [script, *sys.argv[1:]] if Path(getattr(main, "__file__", "")).is_file() else ["SCRIPT"]
        return cls(words, next(_launches))

    def replay_command(self, step: int) -> str:
        """Return the shell command that replays `step`. It names the log folder if the script may choose another."""
        options = ["--launch", str(self.launch)] if self.launch > 1 else []
        if (folder := logger.get_logger_dir()) and _TIME_STAMP.search("/".join(Path(folder).parts[-2:])):
            options += ["--logdir", remote.with_urls(folder)]
        return shlex.join(["towerflow", "replay", str(step), *options, *map(files.redact, self.words)])
