"""The chief's list of tower hooks, which the devices follow."""

import contextlib
import itertools
from collections.abc import Iterator

from towerflow.cluster.pool import WorkerPool
from towerflow.device.hooks import TowerHook
from towerflow.processes.serialization import Serialized
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.utils import checks
from towerflow.utils.hook_names import check_hooks


class HookList:
    """A trainer's tower hooks. Any thread may add or remove one, and `send` passes that on before a step."""

    def __init__(self) -> None:
        self._hooks: dict[int, TowerHook] = {}  # each adding has its own key; the dict is replaced, never changed
        self._keys = itertools.count()

    def add(self, hook: TowerHook) -> None:
        """Add a hook, unless it is listed already."""
        checks.instance("A hook", hook, TowerHook, "a TowerHook subclass")
        check_hooks(hook)
        if not any(known is hook for known in self._hooks.values()):
            self._hooks = {**self._hooks, next(self._keys): hook}

    def remove(self, hook: TowerHook) -> None:
        """Remove a hook, which must be listed."""
        rest = {key: known for key, known in self._hooks.items() if known is not hook}
        if len(rest) == len(self._hooks):
            raise ValueError(f"This {type(hook).__name__} is not among the hooks. Pass the object that was added.")
        self._hooks = rest

    @contextlib.contextmanager
    def for_one_launch(self) -> Iterator[None]:
        """Undo afterwards what was changed in the block, as callbacks will add their hooks again in the next launch."""
        before = self._hooks
        try:
            yield
        finally:
            self._hooks = before

    def send(self, pool: WorkerPool) -> None:
        """Bring the devices' hooks up to date. Workers keep the copies that they have, and so their state."""
        own, sent = self._hooks, pool.worker.runner.hooks.listed
        if own.keys() != sent.keys():
            theirs = {key: None if key in sent or pool.count == 1 else _pack(hook) for key, hook in own.items()}
            pool.run(pool.worker.set_hooks, each=[own] + [theirs] * (pool.count - 1))


def _pack(hook: TowerHook) -> Serialized:
    return Serialized.pack_or_explain(
        WithUserGlobals(hook),
        f"{type(hook).__name__} cannot be sent to the workers",
        "Keep the trainer, locks and open files out of a TowerHook; it can report through tower.record(name, value).",
    )
