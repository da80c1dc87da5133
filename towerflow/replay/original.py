"""What the log folder says of the run that is replayed, and so whether the replay is exact."""

import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from towerflow import checkpoint, launches
from towerflow.callbacks.monitors import JSONWriter, Monitors
from towerflow.callbacks.stats_file import read_records
from towerflow.checkpoint import history_file
from towerflow.checkpoint.file import DamagedCheckpoint, saved_at
from towerflow.chief.bad_steps import dump_name
from towerflow.comm.shared_memory import SharedMemory
from towerflow.dataflow.datapoints import fingerprint
from towerflow.folders import remote
from towerflow.folders.pointer import numbered_in
from towerflow.replay.probe import Update
from towerflow.train.resume import SavedRun
from towerflow.utils import logger

_WITHOUT_EFFECT = ("callbacks", "on_nonfinite")  # on the steps that both runs have taken


class Original:
    """The run in the log `folder`, which is None if the script has none."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._launches = folder, launches.read(folder) if folder else []

    def _is_own(self, moment: float | None) -> bool:
        """The folder may also hold the files of an earlier run."""
        return not self._launches or (moment or 0) >= self._launches[0].start["time"] - 0.001

    def checkpoint_before(self, step: float, folders: list[Path]) -> SavedRun | None:
        """Return the newest checkpoint in the `folders` from which the run can go on to `step`."""
        found = [item for folder in folders for item in numbered_in(folder).items() if item[0] < step]
        for _, path in sorted(found, reverse=True):
            try:
                state = checkpoint.read(path, lazily=True)
            except (DamagedCheckpoint, FileNotFoundError) as error:  # a live run deletes its old ones
                logger.warning("%s An older checkpoint is used instead.", error)
                continue
            if "run" in state and self._is_own(saved_at(path)):
                return SavedRun(path, history_file.complete(state, path))
        return None

    def starts_between(self, first: int, last: int) -> list[launches.Event]:
        """Return the start of each launch that has taken some of the steps after `first`, up to `last`."""
        starts: list[launches.Event] = []
        for start in (launch.start for launch in reversed(self._launches)):
            if first < last and start["step"] < last:
                starts.insert(0, start)
                last = start["step"]
        return starts

    def doubts(self, own: launches.Event | None, first: int, last: int) -> Iterator[str]:
        """Yield each reason why these steps may have had other bits. `own` is the start of the replay's launch."""
        if own is None or not self._launches:
            yield "there is no launches.jsonl that says how the run was made (if its folder is another, use --logdir)"
            return
        end = self._launches[-1].latest
        if "how" in end and end["step"] + end["how"].startswith("failed") < last:
            yield f"the run has ended at step {end['step']}"
        for start in self.starts_between(first, last):
            for part, checksum in start.get("checksums", {}).items():
                if own["checksums"].get(part) != checksum:
                    yield f"the {part} {'has' if part == 'script' else 'have'} changed"
            if not all("(cpu" in device for device in (*start["devices"], *own["devices"])):
                yield "a GPU's kernels need not give the same bits twice, nor those of a CPU"
            elif len(start["devices"]) > 1 and start["config"]["algorithm"].startswith("asynchronous"):
                yield "asynchronous updates on several devices depend on timing"
            elif len(start["devices"]) > 1 and start.get("transport") != SharedMemory.description:
                yield "the run's devices did not add their gradients in the order that one device does"
            then = start["config"] | {key: start["environment"].get(key) for key in ("torch", "CPU")}
            now = own["config"] | {key: own["environment"].get(key) for key in ("torch", "CPU")}
            for key in then | now:
                if key not in _WITHOUT_EFFECT and then.get(key) != now.get(key):
                    yield f"{key} was {then.get(key)} and is now {now.get(key)}"
        if first == 0 and not own["resumed"]:
            if None in (hashes := (self._launches[0].start.get("weights"), own.get("weights"))):
                yield "the run's starting weights are not recorded"
            elif hashes[0] != hashes[1]:
                yield "the model starts from other weights (call torch.manual_seed before the script builds it)"

    def compare_stats(
        self, monitors: Monitors, names: Collection[str], first: int
    ) -> tuple[list[tuple[int, str]], str | None]:
        """Return the step and name of each stat after step `first` that both have, and the first difference."""
        records = map(json.loads, read_records(self.folder / JSONWriter.FILENAME)) if self.folder else ()
        logged = {(record["global_step"], name): record[name] for record in records for name in record.keys() & names}
        own = {(step, name): value for name in names for step, value in monitors.get_history(name) if step > first}
        both = sorted(own.keys() & logged.keys())
        for step, name in both:
            if (value := own[step, name]) != logged[step, name] and (
                math.isfinite(value) or logged[step, name] is not None
            ):
                return both, f"{name} at step {step} is {value!r}, and {logged[step, name]!r} was logged"
        return both, None

    def compare_dump(self, step: int, updates: list[Update]) -> tuple[Path | None, str | None]:
        """Return the file in which the run has kept this step's inputs, if there is one, and what differs from it."""
        if self.folder is None or not (path := self.folder / dump_name(step)).exists():
            return None, None
        if remote.is_here(path) and not self._is_own(path.stat().st_mtime + 1):
            return None, None
        remote.download(path)
        try:
            dump: dict[str, Any] = torch.load(path, weights_only=True)
        except Exception:  # it holds the user's own objects, which only running the file's code could load
            return None, None
        alike = [
            u
            for u in updates
            if all(fingerprint(u.inputs.get(t)) == fingerprint(own) for t, own in dump["towers"].items())
        ]
        if not alike:
            return path, f"the inputs differ from those in {path}"
        if not any(all(repr(u.losses.get(t)) == repr(loss) for t, loss in dump["losses"].items()) for u in alike):
            return path, f"the inputs are those in {path}, but the towers' losses were {dump['losses']}"
        return path, None
