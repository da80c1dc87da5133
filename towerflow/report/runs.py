"""Reading log folders, whose runs may still be writing to them."""

import collections
import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from towerflow import launches
from towerflow.folders import pointer, remote, transfers
from towerflow.utils import checks


class Curve(NamedTuple):
    """One stat's values, and the steps at which they were logged."""

    steps: list[int]
    values: list[float]  # NaN for whatever was not finite


class Checkpoint(NamedTuple):
    """A checkpoint file, why it is kept, and its step if that is known."""

    file: str
    kept_for: str
    step: int | None


@dataclasses.dataclass
class Run:
    """What a log folder records of a run: its stats, its launches, and how far it has got."""

    name: str
    folder: Path
    curves: dict[str, Curve]
    launches: list[launches.Launch]
    epoch: int
    step: int
    # A new run can continue an earlier one's stats.json, and counts from 0 again. Curves count on.
    earlier_steps: int

    def checkpoints(self) -> list[Checkpoint]:
        """Return the run's best checkpoints and its newest."""
        best = {file: event for launch in self.launches for file, event in launch.best.items()}
        found = [Checkpoint(file, f"{e['stat']} = {float(e['value']):.5g}", e["saved_at"]) for file, e in best.items()]
        for prefix, extreme in (("min-", "lowest"), ("max-", "highest")):
            unrecorded = (path for path in sorted(self.folder.glob(f"{prefix}*.pt")) if path.name not in best)
            found += [Checkpoint(p.name, f"the {extreme} {p.stem.removeprefix(prefix)}", None) for p in unrecorded]
        present, named = pointer.numbered_in(self.folder), pointer.named_by_pointer(self.folder)
        if (step := named if named in present else max(present, default=None)) is not None:
            found.append(Checkpoint(present[step].name, "resuming", step))
        return found


def read_runs(folders: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Return the run in each of the log `folders`, or raise an error that says why one is no log folder."""
    if isinstance(folders, (str, os.PathLike)):
        raise TypeError(f"folders must be a list, such as [{os.fspath(folders)!r}].")
    paths = [Path(os.path.abspath(transfers.fetched(folder))) for folder in folders]
    if not paths:
        raise ValueError("Give at least one log folder.")
    shown = [remote.with_urls(str(path)) for path in paths]
    for twice in checks.repeated(shown):
        raise ValueError(f"{twice} is listed twice. Give each log folder once.")
    names = list(map(Path, shown))
    return [_read(path, _short_name(name, names)) for path, name in zip(paths, names, strict=True)]


def _short_name(path: Path, paths: list[Path]) -> str:
    """Return as few of the last parts of `path` as tell it from the other `paths`."""
    count = 1
    while sum(other.parts[-count:] == path.parts[-count:] for other in paths) > 1:
        count += 1
    return str(Path(*path.parts[-count:]))


def _read(folder: Path, name: str) -> Run:
    _check_is_log_folder(folder)
    path = folder / "stats.json"
    curves: dict[str, Curve] = collections.defaultdict(lambda: Curve([], []))
    epoch = step = earlier_steps = 0
    recorded, last_steps = launches.read(folder), {}
    try:
        for record in json.loads(path.read_text("utf-8-sig")) if path.exists() else ():
            before, step, epoch = step, int(record.pop("global_step")), int(record.pop("epoch_num"))
            earlier_steps += before if step < before else 0
            last_steps[epoch] = earlier_steps + step
            for stat, value in record.items():
                curves[stat].steps.append(earlier_steps + step)
                curves[stat].values.append(value if value is not None and math.isfinite(value) else math.nan)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a list of stats, each with its epoch_num and global_step ({error!r:.80}). "
            "Repair it, or move it away."
        ) from None
    ends = {earlier_steps + event["step"] for launch in recorded for event in launch.epochs}
    ends.update(last for own, last in last_steps.items() if own != epoch or not recorded)
    return Run(name, folder, _with_means_apart(curves, ends, recorded), recorded, epoch, step, earlier_steps)


def _with_means_apart(curves: dict[str, Curve], ends: set[int], recorded: list[launches.Launch]) -> dict[str, Curve]:
    """An epoch's mean lags behind the steps at its end, so a stat that has both kinds of point gets two curves."""
    means = {name for launch in recorded for event in launch.epochs for name in event.get("means", ())} or {"loss"}
    result: dict[str, Curve] = {}
    for name, curve in curves.items():
        parts = {name: Curve([], []), f"{name} (epoch mean)": Curve([], [])}
        for step, value in zip(*curve, strict=True):
            part = parts[f"{name} (epoch mean)" if step in ends else name]
            part.steps.append(step)
            part.values.append(value)
        result |= parts if name in means and all(part.steps for part in parts.values()) else {name: curve}
    return result


def _check_is_log_folder(folder: Path) -> None:
    def has_run(candidate: Path) -> bool:
        return any(os.path.exists(candidate / name) for name in ("stats.json", launches.FILENAME))

    fix = "Give the folder that the run passed to logger.set_logger_dir"
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. {fix}.")
    if not has_run(folder):
        inside = [entry.name for entry in sorted(folder.iterdir()) if has_run(entry)]
        hint = f", such as one of those inside it: {checks.abridge(inside)}" if inside else ", once training has begun"
        raise ValueError(f"{folder} has neither stats.json nor {launches.FILENAME}. {fix}{hint}.")
