"""The chief's view of what all towers keep in attributes: it merges their metrics, and saves and loads the rest."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from towerflow.cluster.pool import WorkerPool
from towerflow.dataflow.datapoints import fingerprint, part_range
from towerflow.device.worker import DeviceWorker
from towerflow.errors import CheckpointError
from towerflow.forward_state import metrics
from towerflow.forward_state.cells import Path, describe
from towerflow.forward_state.towers import Own
from towerflow.forward_state.values import from_stored, to_stored
from towerflow.utils import checks, logger, nested, notices


class _OnDevice:
    """Each device's end. It holds the state of its own `towers`."""

    def __init__(self, worker: DeviceWorker, all_in_chief: bool) -> None:
        self._worker, self._state = worker, worker.runner.tower_state
        self.towers = range(0 if worker.rank else worker.placement.towers) if all_in_chief else worker.towers

    def metric_states(self) -> list[metrics.States]:
        """Return each tower's states of the metrics."""
        return [self._state.metrics.by_tower.get(tower, {}) for tower in self.towers]

    def store(self) -> list[dict[str, Any]]:
        """Return each tower's part of a checkpoint."""
        return [_store(self._state.export(tower)) for tower in self.towers]

    def load(self, towers: dict[int, Own]) -> None:
        """Load those towers' states."""
        self._state.load(towers)

    def lend(self, cells: Any) -> None:
        """Begin a loan of these values."""
        self._state.lend(self._worker.changes.unpack(cells))

    def end_loan(self) -> metrics.States:
        """Return what the metrics have counted during the loan."""
        return self._state.end_loan()


def _store(own: Own) -> dict[str, Any]:
    stored: dict[str, Any] = {"cells": [], "metrics": [], "lost": []}
    for part, values in own._asdict().items():
        for path, value in values.items():
            try:
                stored[part].append((path, to_stored(value)))
            except CheckpointError:
                stored["lost"].append(path)
    return stored


def _for_other_count(state: dict[str, Any], towers: int, batch_sizes: list[int]) -> dict[str, Any]:
    """Return the saved towers' state for another number of `towers`, among which the batch is divided anew.

    They keep a value that all had alike, such as a counter, unless it may have an entry for each of a tower's rows.
    What the metrics have counted joins validation's counts, which belong to no tower either.
    """
    saved = [dict(tower["cells"]) for tower in state["towers"]]
    rows = {len(part_range(size, tower, len(saved))) for size in batch_sizes for tower in range(len(saved))}

    def is_common(path: Path) -> bool:
        if not all(path in own for own in saved) or len({fingerprint(own[path]) for own in saved}) > 1:
            return False
        sizes = {size for leaf in nested.leaves(saved[0][path]) for size in getattr(leaf, "shape", ())}
        return sizes.isdisjoint(rows) if rows else not sizes

    paths = dict.fromkeys(path for own in saved for path in own)
    common = [(path, saved[0][path]) for path in paths if is_common(path)]
    if dropped := paths.keys() - dict(common).keys():
        notices.warn_once(
            f"Each tower had its own {checks.abridge(sorted(map(describe, dropped)))}, which cannot be divided among "
            "another number of towers, and so starts afresh."
        )
    each = {"cells": common, "metrics": [], "lost": [path for tower in state["towers"] for path in tower["lost"]]}
    counted = [{**tower, "cells": []} for tower in state["towers"]]
    return {
        **state,
        "towers": [copy.deepcopy(each) for _ in range(towers)],
        "validation": [*counted, *state["validation"]],
    }


class TowerStates:
    """All towers' attributes and metrics. With `all_in_chief`, the strategy sends a tower's along with each task."""

    def __init__(self, pool: WorkerPool, all_in_chief: bool, describe_data: Callable[[], dict[str, Any]]) -> None:
        self._describe_data = describe_data
        self._pool, self._state, self._all_in_chief = pool, pool.worker.runner.tower_state, all_in_chief
        self._thread, self._patches = threading.current_thread(), contextlib.ExitStack()
        self._is_merge_due = self._hears_uses = False

    def connect(self) -> None:
        """Reach the devices, once they can be called."""
        self._own = self._pool.create(_OnDevice, self._pool.worker, self._all_in_chief)

    def close(self) -> None:
        """Leave the metrics merged, and stop hearing of their uses."""
        with self._patches:
            self.merge_metrics()

    def _from_all(self, method: Any) -> list[Any]:
        is_here = self._all_in_chief or self._pool.count == 1 or not self._pool.is_live
        return method() if is_here else [tower for device in self._pool.run(method) for tower in device]

    def after_step(self) -> None:
        """Have the metrics merged once a callback uses one, as most steps' never do."""
        if self._state.metrics.found:
            self._is_merge_due = True
            if not self._hears_uses:
                self._hears_uses = True
                self._patches.enter_context(metrics.before_use(self._on_use))

    def _on_use(self, metric: Any) -> None:
        # The engine's own look at it is no use.
        is_free = (self._state.is_shown or self._pool.supervisor.failure) and not self._pool.is_calling
        is_due = self._is_merge_due and is_free and threading.current_thread() is self._thread
        if is_due and any(metric is own for own in self._state.metrics.found.values()):
            self.merge_metrics()

    def merge_metrics(self) -> None:
        """Show all towers' counts in the chief's metrics, unless they have them."""
        if not self._is_merge_due:
            return
        self._is_merge_due, has_failed = False, self._pool.supervisor.failure is not None
        if has_failed:
            self._state.interrupt()
            if self._pool.count > 1 and not self._all_in_chief:
                logger.warning("The run was cut short, so the model's metrics lack what the workers had counted.")
        self._pool.worker.changes.follow()
        states = self._own.metric_states
        self._state.metrics.show_merged(states() if has_failed else self._from_all(states))

    @contextlib.contextmanager
    def lent(self, counts: bool) -> Iterator[None]:
        """Give every device a copy of the first tower's attributes for the block. If it `counts`, metrics keep that."""
        pool, state = self._pool, self._state
        self.merge_metrics()
        pool.send_changes()
        cells = state.export(0).cells
        packed = pool.worker.changes.pack(cells) if pool.count > 1 else None
        pool.run(self._own.lend, each=[cells, *[packed] * (pool.count - 1)])
        try:
            yield
            if state.metrics.found and counts:
                state.metrics.from_validation += filter(None, pool.run(self._own.end_loan))
                self.after_step()
        finally:
            state.end_loan(is_trial=not counts)

    def state_dict(self) -> dict[str, Any]:
        """Return each tower's attributes and metrics, and what the metrics have counted in validation."""
        self._pool.worker.changes.follow()
        validation = [_store(Own({}, states)) for states in self._state.metrics.from_validation]
        on_cpus = self._pool.placement.on_cpus
        return {"towers": self._from_all(self._own.store), "validation": validation, "on_cpus": on_cpus}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give the towers their state again, on whichever devices they now are."""
        pool, lost = self._pool, set[Path]()
        if not any(any(tower.values()) for tower in state["towers"]):
            return
        if len(state["towers"]) != pool.placement.towers:
            state = _for_other_count(state, pool.placement.towers, self._describe_data().get("batch size", []))
        self._is_merge_due = False
        pool.worker.changes.mark_all()
        pool.send_changes()  # first, as a change drops the towers' own values
        with self._state.hidden():
            towers = dict(enumerate(self._restore(tower, state, lost) for tower in state["towers"]))
        if self._all_in_chief:
            self._own.load(towers)
        else:
            each = [{tower: towers[tower] for tower in pool.placement.towers_of(rank)} for rank in range(pool.count)]
            pool.run(self._own.load, each=each)
        lost.update(path for own in towers.values() for path in own.cells if not self._state.has_cell(path))
        self._state.metrics.from_validation = [self._restore(part, state, lost).metrics for part in state["validation"]]
        self.after_step()
        if lost:
            logger.warning(
                "A checkpoint cannot hold what forward had put into %s, which starts afresh. If it has to last, "
                "keep it in tensors, numbers and containers.",
                checks.abridge(sorted(map(describe, lost))),
            )

    def _restore(self, stored: dict[str, Any], state: dict[str, Any], lost: set[Path]) -> Own:
        own, device = Own({}, {}), self._pool.placement.devices[0]
        lost.update(stored["lost"])
        for part, values in own._asdict().items():
            for path, value in stored[part]:
                may_move = state["on_cpus"] and not torch.is_tensor(self._state.value_at(path))
                try:
                    values[path] = from_stored(value, device, may_move)
                except CheckpointError:
                    lost.add(path)
        return own
