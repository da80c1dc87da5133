"""What torchrun has told this process."""

import os

# Set for good once rank 0 has led a run, so that neither a later launch nor a subprocess waits for the other ranks.
_SPENT = "TOWERFLOW_TORCHRUN_SPENT"


def torchrun_rank() -> int | None:
    started = {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"} <= os.environ.keys()
    return int(os.environ["RANK"]) if started and not ranks_have_left() else None


def is_follower() -> bool:
    """Whether this process runs the script only to get to the launch, where it becomes a worker."""
    return bool(torchrun_rank())


def ranks_have_left() -> bool:
    return _SPENT in os.environ


def spend_ranks() -> None:
    os.environ[_SPENT] = "1"
