"""The report's page: what it says of the runs, part by part, and writing it."""

import collections
import datetime
import html
import itertools
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from towerflow.folders import files, remote, transfers
from towerflow.launches import PHASES, Launch
from towerflow.report import charts
from towerflow.report.runs import Run, read_runs
from towerflow.report.style import CSS
from towerflow.utils import checks

_MOST_CHARTS, _MOST_LAUNCHES = 36, 50
_GPU_STATS = ("GPUUtil/", "PeakMemory(MB)/gpu:")
_FIRST_STATS = (r"loss($| \()", "val|test", "learning_rate$", "")  # in this order
_NOT_RECORDED = "Not recorded. RunRecorder, one of the default extra_callbacks, does that."
_META = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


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


def write_report(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None) -> Any:
    """Write one self-contained page for the runs in `folders`, and return its Path or its URL.

    By default that is `report.html`: in the log folder if there is one, or else in the working directory.
    """
    checks.import_extra("matplotlib", "matplotlib")
    runs = read_runs(folders)
    if output is None:
        folder = folders[0] if files.is_url(folders[0]) else runs[0].folder
        output = f"{files.url_or_path(folder if len(runs) == 1 else Path.cwd()).rstrip('/')}/report.html"
    with transfers.delivering(output) as path:
        _write(runs, path)
    return files.redact(files.url_or_path(output)) if files.is_url(output) else path


def _write(runs: list[Run], path: Path) -> None:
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


def _page(runs: list[Run]) -> str:
    parts = {
        "Curves": curves(runs),
        "Where the time went": time_split(runs),
        "GPU use": gpu_use(runs),
        "Checkpoints": checkpoints(runs),
        "Launches": launches(runs),
        "Config": comparison(runs, "config"),
        "Environment": comparison(runs, "environment"),
    }
    title = checks.abridge((run.name for run in runs), 3)
    head = tag("head", Markup(_META), tag("title", f"{title} - towerflow"), tag("style", Markup(CSS)))
    body = tag(
        "body",
        tag("h1", title),
        note(f"A towerflow report, as of {moment(time.time())}"),
        overview(runs),
        *(tag("section", tag("h2", heading), part) for heading, part in parts.items()),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def overview(runs: Sequence[Run]) -> Markup:
    """Return a table of each run's state, progress, duration and restarts."""
    rows = []
    for number, run in enumerate(runs):
        state, epoch, of_steps, duration, resumed = "not recorded", str(run.epoch), "", "", ""
        if run.launches:
            last = run.launches[-1]
            state = last.latest.get("how") or f"running or killed; last heard at {moment(last.latest['time'])}"
            epoch, config = str(max(run.epoch, last.latest["epoch"])), last.start["config"]
            if "max_steps" in config:
                of_steps = f" of {int(config['max_steps']):,}"
            else:
                epoch += f" of {config['max_epoch']}"
            duration = _duration(sum(map(_seconds_of, run.launches)))
            resumed = str(sum(launch.start["resumed"] for launch in run.launches))
        step = max([run.step, *(launch.latest["step"] for launch in run.launches[-1:])])
        rows.append((_label(number, run), state, epoch, f"{step:,}{of_steps}", duration, resumed))
    return table(("Run", "State", "Epoch", "Step", "Time", "Restarts"), rows)


def curves(runs: Sequence[Run]) -> Markup:
    """Return a chart of each stat but the GPUs', with the loss first."""
    names = [name for name in _stat_names(runs) if not name.startswith(_GPU_STATS)]
    names.sort(key=lambda name: next(rank for rank, start in enumerate(_FIRST_STATS) if re.match(start, name, re.I)))
    return _charts(runs, names) if names else note("There are no stats yet.")


def gpu_use(runs: Sequence[Run]) -> Markup:
    """Return a chart of each stat of the GPUs' utilisation and memory."""
    names = [name for name in _stat_names(runs) if name.startswith(_GPU_STATS)]
    missing = "None was logged. On a GPU, GPUUtilizationTracker and GPUMemoryTracker log it."
    return _charts(runs, names) if names else note(missing)


def _stat_names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.curves))


def _charts(runs: Sequence[Run], names: list[str]) -> Markup:
    parts = [tag("div", *(_chart(runs, name) for name in names[:_MOST_CHARTS]), kind="grid")]
    if rest := names[_MOST_CHARTS:]:
        rows = ((name, *(_latest(run, name) for run in runs)) for name in rest)
        parts.append(table(("The other stats' latest values", *itertools.starmap(_label, enumerate(runs))), rows))
    return joined(parts)


def _chart(runs: Sequence[Run], name: str) -> Markup:
    lines, legend = [], []
    for number, run in enumerate(runs):
        if name in run.curves:
            resumed_at = [run.earlier_steps + each.start["step"] for each in run.launches if each.start["resumed"]]
            lines.append(charts.Line(number, *run.curves[name], resumed_at))
            lost = sum(map(math.isnan, run.curves[name].values))
            remark = tag("small", f" ({lost:,} not finite in all)") if lost else ""
            legend.append(tag("span", _label(number, run), " ", tag("b", _latest(run, name)), remark))
    remarks = ["log scale"] * charts.needs_log_scale(lines)
    remarks += ["restarts are dotted"] * any(line.resumed_at for line in lines)
    caption = tag("figcaption", name, " ", tag("small", ", ".join(remarks)))
    return tag("figure", caption, Markup(charts.curves(lines)), tag("div", *legend, kind="legend"), kind="card")


def _latest(run: Run, name: str) -> str:
    if name not in run.curves:
        return ""
    value = run.curves[name].values[-1]
    return "not finite" if math.isnan(value) else f"{value:.5g}"


def time_split(runs: Sequence[Run]) -> Markup:
    """Return a card for each run that shows where each device's and each epoch's time went."""
    timed = [(n, run) for n, run in enumerate(runs) if any(launch.epochs for launch in run.launches)]
    if not timed:
        return note("No epoch has ended yet." if any(run.launches for run in runs) else _NOT_RECORDED)
    keys = (tag("span", tag("i", kind="patch", style=f"background: var(--{phase})"), phase) for phase in PHASES)
    cards = (_time_card(number, run) for number, run in timed)
    return joined([tag("div", *keys, kind="legend"), tag("div", *cards, kind="grid wide")])


def _time_card(number: int, run: Run) -> Markup:
    devices: dict[str, dict[str, float]] = collections.defaultdict(lambda: dict.fromkeys(PHASES, 0.0))
    epochs = {}
    for launch in run.launches:
        for event in launch.epochs:
            epochs[event["epoch"]] = event["seconds"]
            for name, row in zip(launch.start["devices"], event["devices"], strict=False):  # none, without steps
                for phase, seconds in zip(PHASES, row, strict=True):
                    devices[name][phase] += seconds
    chart = Markup(charts.epoch_times(epochs, [phase for phase in PHASES if phase != "waiting"]))
    bars = (_device_bar(name, seconds) for name, seconds in devices.items())
    return tag("div", tag("h3", _label(number, run)), *bars, tag("small", "Seconds an epoch"), chart, kind="card")


def _device_bar(name: str, seconds: dict[str, float]) -> Markup:
    total = sum(seconds.values()) or 1
    shares = {phase: part / total for phase, part in seconds.items()}
    words = tag("small", ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items()))
    pieces = (
        tag("i", style=f"width: {share:.2%}; background: var(--{phase})", title=f"{phase}: {seconds[phase]:,.1f} s")
        for phase, share in shares.items()
    )
    return joined([tag("div", tag("span", name), words, kind="device"), tag("div", *pieces, kind="bar")])


def checkpoints(runs: Sequence[Run]) -> Markup:
    """Return a table of each run's best and newest checkpoints."""
    rows = []
    for number, run in enumerate(runs):
        for file, kept_for, step in run.checkpoints():
            try:
                size = f"{remote.size_of(run.folder / file) / 1e6:,.2f} MB"
            except FileNotFoundError:
                size = "not in the log folder"
            rows.append((_label(number, run), file, kept_for, "" if step is None else f"{step:,}", size))
    missing = "There are none in the log folder. ModelSaver writes them, and MinSaver and MaxSaver keep the best."
    return table(("Run", "File", "Kept for", "Step", "Size"), rows) if rows else note(missing)


def launches(runs: Sequence[Run]) -> Markup:
    """Return a table of each run's launches, with their steps and how they ended."""
    rows: list[Sequence[object]] = []
    for number, run in enumerate(runs):
        label = _label(number, run)
        if len(run.launches) > _MOST_LAUNCHES:
            rows.append((label, f"{len(run.launches) - _MOST_LAUNCHES:,} earlier launches", *[""] * 5))
        for launch in run.launches[-_MOST_LAUNCHES:]:
            start, latest = launch.start, launch.latest
            end = latest.get("how") or ("running or killed" if launch is run.launches[-1] else "killed")
            more = "" if "how" in latest else " or more"
            steps = f"{start['step']:,}", f"{latest['step']:,}{more}"
            duration = _duration(_seconds_of(launch))
            rows.append((label, moment(start["time"]), *steps, len(start["devices"]) or "", duration, end))
    headers = ("Run", "Started", "From step", "To step", "Devices", "Time", "End")
    return table(headers, rows) if rows else note(_NOT_RECORDED)


def comparison(runs: Sequence[Run], part: str) -> Markup:
    """Return a table of the "config" or the "environment" of each run's last launch, with differences marked."""
    known = [(_label(n, run), run.launches[-1].start[part]) for n, run in enumerate(runs) if run.launches]
    rows = []
    for key in dict.fromkeys(key for _, settings in known for key in settings):
        values = [settings.get(key, "") for _, settings in known]
        rows.append((key, *(tag("mark", value) if value and len(set(values)) > 1 else value for value in values)))
    return table(("", *(label for label, _ in known)), rows) if known else note(_NOT_RECORDED)


def _label(number: int, run: Run) -> Markup:
    variable, style = charts.look_of(number)
    return joined([tag("i", kind="line", style=f"color: var(--{variable}); border-top-style: {style}"), run.name])


def _seconds_of(launch: Launch) -> float:
    return max(launch.latest["time"] - launch.start["time"], 0)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def moment(timestamp: float) -> str:
    """Return a Unix `timestamp` as the local date and time."""
    return datetime.datetime.fromtimestamp(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
