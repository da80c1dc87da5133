"""Writing sharded checkpoints: directories with a sealed `index.pt` and a safetensors file from each device.

The chief calls `start`, each device `write_share`, and then the chief `commit`. `checkpoint.read` loads the result.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from towerflow.checkpoint import file, safetensors_file
from towerflow.checkpoint.references import reference, resolve, stored_type
from towerflow.checkpoint.tensor_bytes import OpenFile
from towerflow.errors import CheckpointError
from towerflow.folders import files
from towerflow.folders.pointer import INDEX, shares_in

__all__ = ["Share", "commit", "discard", "reference", "remove", "start", "write_share"]


class Share(NamedTuple):
    """One device's file in a sharded checkpoint."""

    name: str
    size: int
    sha256: str


def start(folder: Path) -> Path:
    """Make and return a hidden directory in `folder`, in which the devices write their shares."""
    partial = files.partial_for(folder / "shares", f".{secrets.token_hex(4)}")
    with file.explaining_failure(partial):
        partial.mkdir()
    return partial


def write_share(partial: Path, rank: int, pieces: Mapping[str, torch.Tensor]) -> Share:
    """Write a device's flat, contiguous CPU `pieces` into `partial` and sync them, without a copy and the GIL."""
    # The name is new each time, so that the shares of two saves can lie side by side in `commit`.
    name, digest = f"share-{rank:05d}-{secrets.token_hex(4)}.safetensors", hashlib.sha256()
    stored = {key: piece.detach().view(stored_type(piece.dtype)) for key, piece in pieces.items()}
    with open(partial / name, "xb") as share:
        for chunk in safetensors_file.content(stored):
            share.write(chunk)
            digest.update(chunk)
        share.flush()
        os.fsync(share.fileno())
        return Share(name, share.tell(), digest.hexdigest())


def commit(state: dict[str, Any], partial: Path, shares: Sequence[Share], path: Path, point_to: bool = False) -> None:
    """Make `state` and the `shares`, in rank order, the checkpoint `path`, atomically. `partial` is gone afterwards.

    With `point_to`, the pointer file then names it.
    """
    try:
        with file.explaining_failure(path):
            try:  # before it takes the place of one that can be loaded
                resolve(state, [OpenFile(partial / share.name) for share in shares])
            except ValueError as error:
                raise CheckpointError(f"{path} was not written, as {error}. Earlier checkpoints are intact.") from None
            index = state | {"format_version": file.SHARDED_VERSION, "shares": [tuple(share) for share in shares]}
            with files.replacing(partial / INDEX) as opened:
                file.save_sealed(index, opened)
            if path.is_dir() and not path.is_symlink():
                _move_into(path, partial, [share.name for share in shares])
            else:
                files.swap_in(partial, path)
            if point_to:
                file.point_at(path)
    finally:
        discard(partial)


def _move_into(path: Path, partial: Path, names: Sequence[str]) -> None:
    """Replace a sharded checkpoint's content. The one step that changes what it holds is that of the index."""
    for group in (names, [INDEX]):
        for name in group:
            os.replace(partial / name, path / name)
        files.sync_folder(path)
    for stale in shares_in(path):
        if stale.name not in names:
            stale.unlink(missing_ok=True)


def discard(partial: Path) -> None:
    """Delete a directory that `start` made, if it is still there."""
    shutil.rmtree(partial, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete a checkpoint of either kind, if it is there. A kill leaves it whole or hidden."""
    files.remove(path)
