"""Writing a sharded checkpoint without a trainer."""

from towerflow.checkpoint import shards


def write_sharded(state, path, point_to=False, devices=3):
    """Write `state` with its weights cut into pieces, as that many devices would."""
    keys = {}
    for name, tensor in state["model"].items():
        keys.setdefault(id(tensor), name)
    partial, written = shards.start(path.parent), []
    for rank in range(devices):
        pieces = {key: state["model"][key].detach().flatten().tensor_split(devices)[rank] for key in keys.values()}
        written.append(shards.write_share(partial, rank, pieces))
    model = {name: shards.reference(keys[id(t)], t.shape, t.dtype) for name, t in state["model"].items()}
    shards.commit(state | {"model": model}, partial, written, path, point_to)
