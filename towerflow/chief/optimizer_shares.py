"""Moving the optimizers' state between the chief and the devices, each of which may hold only a share of it."""

from typing import Any

import torch

from towerflow.checkpoint import encoding
from towerflow.cluster.pool import WorkerPool
from towerflow.device import optimizer_state
from towerflow.utils import nested

_NUMBERS_IN_A_MESSAGE = 1 << 20
_NAME = "The optimizer's state"


def gather(pool: WorkerPool) -> list[dict[str, Any]]:
    """Return a copy of each optimizer's whole `state_dict`."""
    export, comm = pool.worker.store.export_state, pool.worker.comm
    is_spread = pool.is_live and not pool.worker.runner.settings.is_sharded  # a sharded optimizer shows its whole state
    return optimizer_state.join_shares(pool.run(export, comm) if is_spread else [export(comm)])


def scatter(pool: WorkerPool, wholes: list[dict[str, Any]]) -> None:
    """Give every device its share of each optimizer's `state_dict`, a little at a time, so that none holds it twice."""
    store = pool.worker.store
    pool.run(store.receive_state, None)
    entries = [(index, *item) for index, whole in enumerate(wholes) for item in whole.get("state", {}).items()]
    batch, size = [], 0
    for count, (index, key, entry) in enumerate(entries, 1):
        entry = encoding.plain(entry, _NAME)
        batch.append([(index, key, share) for share in store.shares_of(index, key, entry, pool.worker.comm)])
        size += sum(leaf.numel() for leaf in nested.leaves(entry) if isinstance(leaf, torch.Tensor))
        if size > _NUMBERS_IN_A_MESSAGE or count == len(entries):
            pool.run(store.receive_state, each=list(zip(*batch, strict=True)))
            batch, size = [], 0
    outlines = [{**whole, "state": {}} if "state" in whole else whole for whole in wholes]
    pool.run(store.load_received, encoding.plain(outlines, _NAME))
