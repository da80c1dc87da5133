"""Putting the page together, and writing it."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from towerflow.folders import files
from towerflow.report import sections
from towerflow.report.markup import Markup, note, tag
from towerflow.report.runs import Run, read_runs
from towerflow.report.style import CSS
from towerflow.utils import checks

_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_report(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None) -> Path:
    """Write one self-contained page for the runs in `folders`, and return its path.

    By default that is `report.html`: in the log folder if there is one, or else in the working directory.
    """
    checks.import_extra("matplotlib", "matplotlib")
    runs = read_runs(folders)
    default = (runs[0].folder if len(runs) == 1 else Path.cwd()) / "report.html"
    path = default if output is None else Path(output).expanduser()
    files.local_path(output or path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file for the report, such as {path / 'report.html'}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for the report. Create it, or name another file.")
    content = _page(runs).encode(errors="replace")
    try:
        with files.replacing(path, durable=False, contended=True) as file:
            file.write(content)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}. Name another file for the report.") from error
    return path


def _page(runs: list[Run]) -> str:
    parts = {
        "Curves": sections.curves(runs),
        "Where the time went": sections.time_split(runs),
        "GPU use": sections.gpu_use(runs),
        "Checkpoints": sections.checkpoints(runs),
        "Launches": sections.launches(runs),
        "Config": sections.comparison(runs, "config"),
        "Environment": sections.comparison(runs, "environment"),
    }
    title = checks.abridge((run.name for run in runs), 3)
    head = tag("head", _META, tag("title", f"{title} - towerflow"), tag("style", Markup(CSS)))
    body = tag(
        "body",
        tag("h1", title),
        note(f"A towerflow report, as of {sections.moment(time.time())}"),
        sections.overview(runs),
        *(tag("section", tag("h2", heading), part) for heading, part in parts.items()),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
