"""Checkpoints: what they may hold, and writing, reading and finding them."""

from towerflow.checkpoint import pretrained, shards
from towerflow.checkpoint.file import DamagedCheckpoint, find_newest, name_for, of_weights, read, saved_at, write
from towerflow.checkpoint.tensor_bytes import digest

__all__ = [
    "DamagedCheckpoint",
    "digest",
    "find_newest",
    "name_for",
    "of_weights",
    "pretrained",
    "read",
    "saved_at",
    "shards",
    "write",
]
