"""Checkpoint files: what they may hold, and writing, reading and finding them."""

from towerflow.checkpoint.file import DamagedCheckpoint, find_newest, name_for, of_weights, read, write

__all__ = ["DamagedCheckpoint", "find_newest", "name_for", "of_weights", "read", "write"]
