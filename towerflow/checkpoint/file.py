"""Checkpoints: written whole or not at all, sealed with a digest, and found again."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from towerflow.checkpoint import references, torch_file
from towerflow.checkpoint.tensor_bytes import OpenFile
from towerflow.errors import CheckpointError
from towerflow.folders import files, remote
from towerflow.folders.pointer import INDEX, POINTER, SHARE_NAME, is_sharded, named_by_pointer, numbered_in
from towerflow.utils import logger

FORMAT_VERSION = 1  # a file has the lowest version whose readers understand it
# Version 2 has part of its history in another file. Version 3 is sharded, or leaves out unchanged parameters.
NEWEST_FORMAT_VERSION = SHARDED_VERSION = 3
# The seal is the zip archive's comment, which torch ignores: this prefix and a digest of all before it.
_SEAL_PREFIX = b"towerflow-sha256:"
_SEAL_BYTES = len(_SEAL_PREFIX) + 64


class DamagedCheckpoint(CheckpointError):
    """A file is cut short, was altered, or has no checksum, so an older checkpoint may be loaded instead."""


def name_for(global_step: int) -> str:
    """Return the file name of the checkpoint for `global_step`."""
    return f"model-{global_step}.pt"


def of_weights(global_step: int, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a checkpoint that has only `weights`. Every checkpoint has at least these keys."""
    return {"format_version": FORMAT_VERSION, "global_step": global_step, "model": weights}


def _seal(file: IO[bytes], size: int) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    while size > 0 and (chunk := file.read(min(size, 1 << 22))):
        digest.update(chunk)
        size -= len(chunk)
    return _SEAL_PREFIX + digest.hexdigest().encode()


def write(state: dict[str, Any], path: Path, point_to: bool = False) -> None:
    """Write `state` to `path` atomically, with a checksum. With `point_to`, the pointer file then names it."""
    with explaining_failure(path):
        with files.replacing(path, even_a_folder=is_sharded(path)) as file:
            save_sealed(state, file)
        if point_to:
            point_at(path)


def save_sealed(state: dict[str, Any], file: IO[bytes]) -> None:
    """Write `state` and its checksum to an empty `file`, which is open for reading too."""
    torch.save(state, file)
    size = file.seek(-2, 2) + file.write(_SEAL_BYTES.to_bytes(2, "little"))  # the comment's length
    seal = _seal(file, size)
    file.seek(size)
    file.write(seal)


def point_at(path: Path) -> None:
    """Make the pointer file beside the checkpoint `path` name it."""
    with files.replacing(path.with_name(POINTER)) as file:
        file.write(f"{path.name}\n".encode())


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` within the block into a CheckpointError that names the cause and the fix."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch hides a failed write behind a complaint about its position in the file.
        is_hidden = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)
        cause = error.__context__ if is_hidden else error
        raise CheckpointError(
            f"Could not write {path}: {cause}. Earlier checkpoints are intact. "
            "Free some space or repair the folder, then run again."
        ) from error


def read(path: Path, need_seal: bool = True, lazily: bool = False) -> Any:
    """Return the content of a file or a sharded checkpoint, running no code. With `need_seal`, it needs a checksum.

    Sharded tensors are `Lazy`, and with `lazily` so are the other large tensors of the model and the optimizer.
    """
    remote.download(path.parent if path.name == INDEX else path)
    if not path.is_dir():
        state = _read_file(path, need_seal, lazily)
        is_index = isinstance(state, dict) and state.get("format_version") == SHARDED_VERSION and "shares" in state
        return _with_shares(state, path.parent) if is_index else state
    if not (path / INDEX).is_file():
        raise DamagedCheckpoint(f"{path} lacks its {INDEX}, so it was copied in part or is no checkpoint.")
    return _with_shares(_read_file(path / INDEX, True, lazily), path)


def _with_shares(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    shares = []
    for name, size, sha256 in state.pop("shares", ()):
        if not SHARE_NAME.fullmatch(name):
            raise DamagedCheckpoint(f"The index of {folder} names {name!r}, which is no share in that directory.")
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder / name} is missing, so the checkpoint was copied in part.")
        shares.append(share := OpenFile(folder / name))
        if share.size < size:
            raise DamagedCheckpoint(f"{share.path} is cut short: it has {share.size:,} of its {size:,} bytes.")
        if share.sha256(share.size) != sha256:
            raise DamagedCheckpoint(f"{share.path} was altered after it was written: its checksum does not match.")
    try:
        return references.resolve(state, shares)
    except ValueError as error:
        raise CheckpointError(f"{folder} is whole, but cannot be loaded: {error}") from error


def _read_file(path: Path, need_seal: bool, lazily: bool) -> Any:
    opened = OpenFile(path)
    size = opened.file.seek(max(opened.size - _SEAL_BYTES, 0))
    seal = opened.file.read()
    sealed = seal.startswith(_SEAL_PREFIX)
    if sealed and seal != _seal(opened.file, size):
        raise DamagedCheckpoint(f"{path} was altered after it was written: its checksum does not match.")
    try:
        state = torch_file.load(opened, lazily)
    except Exception as error:
        if sealed:  # whole, so an older one would be the wrong answer
            raise CheckpointError(f"{path} is whole, but torch could not load it: {error}") from error
        raise DamagedCheckpoint(
            f"{path} is cut short, is no torch file, or holds objects that only running its code could load "
            f"({type(error).__name__}). Use a file that holds only tensors and plain values."
        ) from error
    version = state.get("format_version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > NEWEST_FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this towerflow reads up to {NEWEST_FORMAT_VERSION}. "
            "Upgrade towerflow."
        )
    if need_seal and not sealed:
        raise DamagedCheckpoint(f"{path} has no checksum, so it was cut short or saved by another program.")
    return state


def saved_at(path: Path) -> float | None:
    """Return the time that the ModelSaver noted in the file, which survives copying, or None. No weight is read."""
    with contextlib.suppress(Exception):  # it is damaged, or holds only weights
        file = path / INDEX if path.is_dir() else path
        states = torch.load(file, map_location="cpu", weights_only=True, mmap=True)["callbacks"].values()
        kept = (entry for state in states if isinstance(state, dict) for entry in state.get("kept", ()))
        return max(entry[1] for entry in kept if isinstance(entry, (list, tuple)) and entry[0] == path.name)
    return None


def _newest_first(found: dict[int, Path]) -> list[int]:
    """Return the steps by when they were saved, as an earlier run in the same folder may have got further."""
    order, moment = [], -math.inf
    for step in sorted(found):
        remote.download(found[step])
        moment = saved_at(found[step]) or moment
        order.append((moment, step))
    return [step for _, step in sorted(order, reverse=True)]


class Newest(NamedTuple):
    """The newest checkpoint of a folder that could be loaded."""

    path: Path
    state: dict[str, Any]
    skipped_newer: bool  # because it was damaged or missing


def find_newest(folder: Path, lazily: bool = False) -> Newest | None:
    """Load the checkpoint that the pointer names, or else the last whole one. Return None if the folder has none."""
    found, named = numbered_in(folder), named_by_pointer(folder)
    problems: dict[int, str] = {}

    def candidates() -> Iterator[int]:
        yield from () if named is None else (named,)
        yield from (step for step in _newest_first(found) if step != named)

    for step in candidates():
        path = found.get(step, folder / name_for(step))
        try:
            state = read(path, lazily=lazily)
        except (DamagedCheckpoint, FileNotFoundError) as error:
            problems[step] = str(error) if path.exists() else f"{path} is missing."
            continue
        if problems:
            logger.warning("%s %s is loaded instead.", " ".join(problems.values()), path.name)
        if step == named and step < max(found):
            # One that is only in a store is not worth a download.
            here = {later: each for later, each in found.items() if later >= step and remote.is_here(each)}
            newest = found[_newest_first(here)[0]]
            if newest != path:  # only a warning, as editing the pointer is the way to go back to an older checkpoint
                problem = f"{folder / POINTER} names {path.name}, so that is loaded although {newest.name} is newer."
                logger.warning("%s To load the newest, delete that pointer file.", problem)
        return Newest(path, state, any(skipped > step for skipped in problems))
    if not problems:
        return None
    raise CheckpointError(
        f"No checkpoint in {folder} can be loaded. {' '.join(problems.values())} "
        f"Restore one from a backup, or remove them and the file {POINTER!r} to start again."
    )
