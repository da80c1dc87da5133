"""The chief's list of tower hooks, which the devices follow."""

import itertools
from typing import Any

from towerflow.cluster.pool import WorkerPool
from towerflow.device.hooks import TowerHook
from towerflow.device.worker import Group
from towerflow.processes.serialization import Serialized
from towerflow.processes.user_globals import WithUserGlobals
from towerflow.utils import checks
from towerflow.utils.hook_names import check_hooks


class HookList:
    def __init__(self) -> None:
        self.hooks: dict[int, TowerHook] = {}  # each adding has its own key; the dict is replaced, never changed
        self._keys = itertools.count()

    def add(self, hook: TowerHook) -> None:
        checks.instance("A hook", hook, TowerHook, "a TowerHook subclass")
        check_hooks(hook)
        if not any(known is hook for known in self.hooks.values()):
            self.hooks = {**self.hooks, next(self._keys): hook}

    def remove(self, hook: TowerHook) -> None:
        rest = {key: known for key, known in self.hooks.items() if known is not hook}
        if len(rest) == len(self.hooks):
            raise ValueError(f"This {type(hook).__name__} is not among the hooks. Pass the object that was added.")
        self.hooks = rest

    def send(self, devices: WorkerPool) -> None:
        """Workers keep the copies that they have, with whatever state these hold."""
        own, sent = self.hooks, devices.group.replica.hooks.listed
        if own.keys() != sent.keys():
            theirs = {key: None if key in sent or devices.count == 1 else _pack(hook) for key, hook in own.items()}
            devices.run(_set_hooks, each=[own] + [theirs] * (devices.count - 1))


def _pack(hook: TowerHook) -> Serialized:
    return Serialized.pack_or_explain(
        WithUserGlobals(hook),
        f"{type(hook).__name__} cannot be sent to the workers",
        "Keep the trainer, locks and open files out of a TowerHook; it can report through tower.record(name, value).",
    )


def _set_hooks(group: Group, wanted: dict[int, Any]) -> None:
    hooks = group.replica.hooks
    opened = {key: hook.open() if isinstance(hook, Serialized) else hook for key, hook in wanted.items()}
    hooks.listed = {key: hooks.listed[key] if hook is None else hook for key, hook in opened.items()}
