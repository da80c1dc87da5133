"""The environment variables through which torchrun gives a process its rank."""

import os

# Set for good once rank 0 has led a run, so that neither a later launch nor a subprocess waits for the other ranks.
_SPENT = "TOWERFLOW_TORCHRUN_SPENT"


def torchrun_rank() -> int | None:
    """Return this process's rank, or None if torchrun did not start it or the other ranks have left."""
    started = {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"} <= os.environ.keys()
    return int(os.environ["RANK"]) if started and not ranks_have_left() else None


def is_follower() -> bool:
    """Return whether this is a rank above 0, which runs the script only to become a worker at the launch."""
    return bool(torchrun_rank())


def ranks_have_left() -> bool:
    """Return whether an earlier launch has used torchrun's other ranks, which then exited."""
    return _SPENT in os.environ


def spend_ranks() -> None:
    """Record that a launch has used torchrun's other ranks, which no later launch can use."""
    os.environ[_SPENT] = "1"
