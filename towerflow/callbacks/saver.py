"""Callbacks that write checkpoints."""

import functools
import math
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from towerflow import checkpoint
from towerflow.callbacks.actions import runs_users_code
from towerflow.callbacks.base import (
    Callback,
    SavesAttributes,
    growing_state,
    has_built_in_triggers,
    innermost,
    is_unscheduled,
)
from towerflow.callbacks.monitors import MonitorBase
from towerflow.callbacks.trigger import warn_of_unseen_stat
from towerflow.checkpoint import encoding
from towerflow.checkpoint.file import saved_at
from towerflow.checkpoint.history_file import HistoryFile
from towerflow.checkpoint.snapshot import Snapshot
from towerflow.errors import CheckpointError
from towerflow.folders import files, locks, remote
from towerflow.folders.pointer import numbered_in
from towerflow.utils import checks, logger

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer

Folder = str | os.PathLike[str] | None
_WRITE_ATTEMPTS = 3  # as the folder may be deleted during one
# A save that the run's final one is about to replace waits this long for it, so that the file is written once.
_WAIT_FOR_FINAL_SECONDS = 5


class Saver(Callback):
    """The base class of callbacks that write weights in the background. It never overwrites an earlier run's."""

    _needs_towers = True
    checkpoint_dir: Folder = None
    filename: str | None = None  # for a saver that keeps one file

    def folder(self) -> Path:
        """Return `checkpoint_dir` or else the log folder, or raise if there is neither. A URL gives its mirror."""
        log_dir = logger.get_logger_dir()
        if (folder := self.checkpoint_dir or log_dir) is None:
            raise ValueError(
                f"{self} has nowhere to save. Call logger.set_logger_dir(path), or give it checkpoint_dir."
            )
        return remote.folder_for(folder, Path(log_dir) if log_dir else None)

    def setup_graph(self, trainer: "TowerTrainer") -> None:
        """Create the folder, forget any earlier launch, and attach this callback to `trainer`."""
        if self._writes_files():
            self._folder = self.folder()
            self._folder.mkdir(parents=True, exist_ok=True)
            self._losses = locks.losses(self._folder)
            trainer.train_session.snapshots.check_folder(self._folder)
        self._earlier: list[str] = []  # files of an earlier run, which are never overwritten or deleted
        self._start_afresh(trainer)
        super().setup_graph(trainer)

    def _writes_files(self) -> bool:
        return True

    def _start_afresh(self, trainer: "TowerTrainer") -> None:
        raise NotImplementedError

    def follow_folder(self) -> None:
        """Check which files are still there if the folder was deleted, moved or replaced since the last call."""
        if not self._writes_files():
            return
        self._folder = locks.renewed(self._folder)
        if was_gone := not self._folder.is_dir():  # only the log's and a ModelSaver's are claimed
            logger.warning("%s was deleted or moved during the run, so %s makes it again.", self._folder, self)
            self._folder.mkdir(parents=True, exist_ok=True)
        if was_gone or self._losses != locks.losses(self._folder):
            self._losses = locks.losses(self._folder)
            self.trainer.writer.wait()
            self._take_stock()

    def _take_stock(self) -> None:
        """Note that the files that it wrote may be gone, and that others may have their names."""
        self._earlier = [self.filename] if self.filename else []

    def _make_room_for(self, name: str) -> None:
        self.follow_folder()
        if name in self._earlier:
            for saver in (self, *savers_among(self.trainer.callbacks)):
                if saver._folder == self._folder and name in saver._earlier:
                    saver._earlier.remove(name)
            if (path := self._folder / name).exists():
                remote.download(path)  # it is uploaded again under its new name
                logger.info("An earlier run's %s is now %s.", name, path.rename(files.stamped(path)).name)

    def _take(self, make: Callable[[], dict[str, Any]], is_part: bool = False) -> Snapshot:
        """Return the state that `make` copies, ready for `_write`. If it `is_part`, its names are not the model's."""
        return self.trainer.train_session.snapshots.take(make, self._folder, self._is_trained_only(), is_part)

    def _is_trained_only(self) -> bool:
        return any(saver.trained_only for saver in savers_among(self.trainer.callbacks))

    def _write(
        self,
        state: Snapshot | dict[str, Any],
        name: str,
        is_newest: bool = False,
        outdated: Sequence[str] = (),
        shorten: Callable[[Path], dict[str, Any]] | None = None,
        delay: float = 0,
    ) -> None:
        """Queue `state` for writing. `shorten(folder)` moves the older history to a file, and returns the rest."""
        if not self.trainer.placement.on_cpus:  # an aborted collective leaves nonsense in the weights, and no error
            self.trainer.train_session.pool.supervisor.check()
        folder, losses = self._folder, self._losses
        snapshot = state if isinstance(state, Snapshot) else self._take(lambda: state, is_part=True)

        def write() -> None:
            for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
                if not snapshot.is_ready(folder / name):
                    return
                path = locks.renewed(folder) / name
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    snapshot.write(shorten(path.parent) if shorten else snapshot.state, path, point_to=is_newest)
                    break
                except CheckpointError as error:
                    if not attempts_left or not isinstance(error.__cause__, FileNotFoundError):
                        raise
            for old in outdated if locks.losses(folder) == losses else ():
                checkpoint.shards.remove(path.with_name(old))
                remote.discard(path.with_name(old))
            remote.upload_soon(path)
            logger.info("Saved %s.", path)

        self.trainer.writer.submit(write, key=self._write_key(name), delay=delay)

    def _write_key(self, name: str) -> Hashable:
        return id(self), self._folder, name

    def _exists_or_is_queued(self, name: str) -> bool:
        # In this order, or a write that ends between the two looks would be missed.
        return self.trainer.writer.is_pending(self._write_key(name)) or (self._folder / name).exists()


class ModelSaver(Saver, SavesAttributes):
    """Writes `model-<global_step>.pt` in the background; `trainer.writer.wait()` waits for it.

    It keeps the newest `max_to_keep` (all, for None or 0), and one for every `keep_checkpoint_every_n_hours`.
    With `trained_only`, this and the other savers leave out the parameters that the run has not changed. A resumed
    run takes those from the script's model, and checks them.
    """

    _hook_names = ("_get_weights",)
    _saved = ("kept", "outdated", "earlier", "spared", "last_spared")
    _growing_state = ("kept", "spared")
    _max_to_keep, _spare_every, trained_only = 10, 1800.0, False  # for a subclass that skips `__init__`

    def __init__(
        self,
        max_to_keep: int | None = 10,
        keep_checkpoint_every_n_hours: float | None = 0.5,
        checkpoint_dir: Folder = None,
        var_collections: None = None,
        *,
        trained_only: bool = False,
    ) -> None:
        if var_collections is not None:
            raise ValueError("PyTorch has no var_collections: a checkpoint holds the whole model. Leave it out.")
        self._max_to_keep = checks.whole_number("max_to_keep", max_to_keep or 0, minimum=0)
        hours = keep_checkpoint_every_n_hours
        self._spare_every = 3600 * checks.positive_number("keep_checkpoint_every_n_hours", hours) if hours else math.inf
        checks.one_of("trained_only", trained_only, (False, True))
        if trained_only and self.saves_part:
            raise ValueError(f"{type(self).__name__}._get_weights chooses the weights itself. Leave trained_only out.")
        self.checkpoint_dir, self.trained_only = checkpoint_dir, trained_only

    def _is_trained_only(self) -> bool:
        return self.trained_only

    def _start_afresh(self, trainer: "TowerTrainer") -> None:
        self._earlier = [path.name for path in numbered_in(self._folder).values()]
        self._kept: list[tuple[str, float]] = []  # names and times, oldest first
        self._outdated: list[str] = []
        self._undeleted: list[tuple[str, float]] = []  # those of them that this launch has outdated, with their times
        self._spared: list[str] = []
        self._last_spared = time.time()
        self._history_file = HistoryFile()

    def _take_stock(self) -> None:
        own = {(name, moment) for saver in self._in_same_folder() for name, moment in saver._kept + saver._undeleted}
        present = numbered_in(self._folder).values()
        self._earlier = [path.name for path in present if (path.name, saved_at(path)) not in own]
        self._kept = [entry for entry in self._kept if entry[0] not in self._earlier]
        self._outdated = [old for old in self._outdated if old not in self._earlier]

    def _in_same_folder(self) -> list["ModelSaver"]:
        return [saver for saver in savers_among(self.trainer.callbacks) if saver._folder == self._folder] or [self]

    def _get_weights(self) -> Mapping[str, Any] | None:
        """Override it to save only some weights, such as a sub-module's `state_dict()`. No run resumes from those."""
        return None

    @property
    def saves_part(self) -> bool:
        """Return whether a subclass saves only some weights, through `_get_weights`."""
        return type(self)._get_weights is not ModelSaver._get_weights

    def _before_train(self) -> None:
        if self.saves_part and len(self._in_same_folder()) > 1:
            raise ValueError(
                f"{self} would overwrite the checkpoints in {self._folder}. Give it its own checkpoint_dir."
            )
        if self._earlier and not self.saves_part and not self.trainer.resuming:
            logger.warning(
                "%s holds checkpoints, but this is a new run. AutoResumeTrainConfig would continue from them.",
                self._folder,
            )

    def _trigger(self) -> None:
        self.save()

    def save(self) -> None:
        """Save a checkpoint as soon as the run is at a point from which it can resume."""
        self.trainer.when_resumable(self._save_now)

    def _save_now(self, is_final: bool = False) -> None:
        name, now = checkpoint.name_for(self.global_step), time.time()
        self._make_room_for(name)
        self._kept = [*(entry for entry in self._kept if entry[0] != name), (name, now)]
        # Named in the checkpoint until they are gone, as a kill may come between the write and their deletion.
        self._outdated = [old for old in self._outdated if old != name and self._exists_or_is_queued(old)]
        self._undeleted = [entry for entry in self._undeleted if entry[0] in self._outdated]
        while 0 < self._max_to_keep < len(self._kept):
            old, moment = self._kept.pop(0)
            if moment - self._last_spared >= self._spare_every:
                self._last_spared = moment
                self._spared.append(old)
            elif not any(saver._keeps(self._folder / old) for saver in savers_among(self.trainer.callbacks)):
                self._outdated.append(old)
                self._undeleted.append((old, moment))
        shorten = None
        if (weights := self._get_weights()) is None:
            snapshot = self._take(self.trainer.checkpoint)
            if not is_final:
                listed = self.trainer.train_loop.callbacks.by_key.items()
                fields = {key: growing_state(callback) for key, callback in listed if growing_state(callback)}
                shorten = functools.partial(self._in_same_folder()[0]._history_file.abridge, snapshot.state, fields)
        else:
            checks.instance(f"What {self}._get_weights returns", weights, Mapping, "a module's state_dict()")
            step, where = self.global_step, f"{self}._get_weights()"
            snapshot = self._take(lambda: checkpoint.of_weights(step, encoding.plain(weights, where)), is_part=True)
        delay = _WAIT_FOR_FINAL_SECONDS if not is_final and self._final_save_is_next() else 0
        self._write(snapshot, name, is_newest=True, outdated=list(self._outdated), shorten=shorten, delay=delay)

    def _final_save_is_next(self) -> bool:
        """Return whether the run is ending, with no callback left that could crash it or look for this checkpoint."""
        loop = self.trainer.train_loop
        others = [callback for callback in loop.callbacks.listed if not _only_writes_files(innermost(callback))]
        if loop.position.stage == "trigger_epoch":
            others = [callback for callback in others if loop.is_still_to_trigger(callback)]
        elif any(map(runs_users_code, others)):
            return False
        return loop.is_about_to_end and not any(callback.works_on_trigger() for callback in others)

    def _keeps(self, path: Path) -> bool:
        return path.parent == self._folder and (path.name in self._spared or path.name in dict(self._kept))

    @property
    def has_plain_trigger(self) -> bool:
        """Return whether `_trigger` is ModelSaver's own, and not a subclass's."""
        return type(self)._trigger is ModelSaver._trigger

    def _saves_checkpoints(self) -> bool:
        """Return False for a subclass that writes files of its own instead."""
        return self.has_plain_trigger or bool(self._kept)

    def _after_epoch(self) -> None:
        """Save before the triggers too if a crash in one that comes earlier would cost the epoch."""
        listed = self.trainer.callbacks
        own = next((index for index, callback in enumerate(listed) if innermost(callback) is self), None)
        if own is not None and self._saves_checkpoints() and listed[own].works_on_trigger():
            earlier = (callback for callback in listed[:own] if not isinstance(innermost(callback), Saver))
            if any(callback.works_on_trigger() for callback in earlier):
                self.save()

    def _is_newest(self, global_step: int) -> bool:
        return bool(self._kept) and self._kept[-1][0] == checkpoint.name_for(global_step)

    def has_saved(self, global_step: int) -> bool:
        """Return whether its newest file is the whole checkpoint of this step."""
        return self._is_newest(global_step) and not self.saves_part

    def save_at_end(self, always: bool) -> None:
        """Save as the launch ends if this step was saved before the later triggers ran, or in any case if `always`."""
        if self._is_newest(self.global_step) or (always and self._saves_checkpoints()):
            self._save_now(is_final=True)  # with the whole history, as a launch's last is the one that people copy


class MinSaver(Saver):
    """Keeps `min-<stat>.pt`, the weights with the lowest value of a stat, wherever it stands in the list."""

    filename: str

    def __init__(
        self, monitor_stat: str, reverse: bool = False, filename: str | None = None, checkpoint_dir: Folder = None
    ) -> None:
        self.monitor_stat, self.reverse, self.checkpoint_dir = monitor_stat, reverse, checkpoint_dir
        files.local_path(filename or "")
        name = os.fspath(filename or "") or ("max-" if reverse else "min-") + re.sub(r'[\\/:*?"<>|]', "-", monitor_stat)
        self.filename = name if name.endswith(".pt") else f"{name}.pt"

    def _start_afresh(self, trainer: "TowerTrainer") -> None:
        self.best: float | None = None
        self._earlier = [self.filename]
        self._triggered_at: int | None = None
        self._scored: tuple[int, float] | None = None
        self._candidate: Snapshot | None = None
        self._thread = threading.current_thread()
        trainer.monitors.listeners.append(self._on_stat)

    def _is_best(self, score: float) -> bool:
        if self.best is None:
            return not math.isnan(score)
        return score > self.best if self.reverse else score < self.best

    def _on_stat(self, name: str, score: float) -> None:
        if name != self.monitor_stat or self.trainer.resuming:
            return
        self._scored, self._candidate = (self.global_step, score), None
        if self._is_best(score) and threading.current_thread() is self._thread:
            # Copied now, as another callback may change the weights before this one's turn.
            self._candidate = self._take(self._snapshot)
            if is_unscheduled(self):
                self._triggered_at = self.global_step
            self._judge()

    def _snapshot(self) -> dict[str, Any]:
        state = self.trainer.state_dict()
        return checkpoint.of_weights(self.global_step, state["model"]) | state

    def _take_stock(self) -> None:
        super()._take_stock()
        if self._is_gone() and self._scored and self._candidate is None:
            self._scored = -1, self._scored[1]  # the weights that earned it may have changed, so no step judges it

    def _is_gone(self) -> bool:
        if is_gone := self.best is not None and not (self._folder / self.filename).exists():
            self.trainer.warn_once(f"{self.filename} is gone, so {self} looks for the best from here on.")
            self.best = None
        return is_gone

    def _trigger(self) -> None:
        self.follow_folder()
        self._triggered_at = self.global_step
        if self._scored is None:
            warn_of_unseen_stat(self, self.monitor_stat)
        self._judge()

    def _judge(self) -> None:
        """Save once this step has both a trigger and a best score, in either order."""
        if self._scored is None or self._triggered_at != self.global_step:
            return
        step, score = self._scored
        if step == self.global_step and self._is_best(score):
            self._make_room_for(self.filename)
            self.best = score
            self._write(self._candidate or self._take(self._snapshot), self.filename)
        self._candidate = None

    def _after_train(self) -> None:
        self._candidate = None
        if self._scored is None:
            logger.warning("%s saved nothing: the run had no stat %r.", self, self.monitor_stat)

    def state_dict(self) -> Any:
        """Return the best score, the latest one, and the step of the last trigger."""
        return {"best": self.best, "scored": self._scored, "triggered_at": self._triggered_at}

    def load_state_dict(self, state: Any) -> None:
        """Restore the scores, but forget the best if its file is gone."""
        self.best, self._scored, self._triggered_at = state["best"], state["scored"], state["triggered_at"]
        self._earlier = []
        if self._is_gone():
            self._scored = None


class MaxSaver(MinSaver):
    """Keeps `max-<stat>.pt`, the weights with the highest value of a stat."""

    def __init__(self, monitor_stat: str, filename: str | None = None, checkpoint_dir: Folder = None) -> None:
        super().__init__(monitor_stat, True, filename, checkpoint_dir)


def _only_writes_files(callback: Callback) -> bool:
    return isinstance(callback, (Saver, MonitorBase)) and has_built_in_triggers(callback)


def savers_among(callbacks: Sequence[Callback]) -> list[ModelSaver]:
    """Return the ModelSavers among `callbacks`, without their wrappers."""
    return [inner for inner in map(innermost, callbacks) if isinstance(inner, ModelSaver)]
