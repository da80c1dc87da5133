"""The names of a folder's checkpoints, and the text file that points to the newest. This needs no torch."""

import re
from pathlib import Path

POINTER = "checkpoint"
INDEX = "index.pt"  # in a sharded checkpoint, beside the shares
SHARE_NAME = re.compile(r"share-\d+-[0-9a-f]+\.safetensors")


def shares_in(path: Path) -> list[Path]:
    """Return the devices' files in the sharded checkpoint `path`."""
    return [share for share in path.glob("share-*") if SHARE_NAME.fullmatch(share.name)]


def is_sharded(path: Path) -> bool:
    """Return whether `path` is the directory of a sharded checkpoint, whole or not."""
    return path.is_dir() and (bool(shares_in(path)) or (path.suffix == ".pt" and (path / INDEX).is_file()))


def numbered_in(folder: Path) -> dict[int, Path]:
    """Return the paths of the `model-<step>.pt` checkpoints in `folder`, by step."""
    matches = ((re.fullmatch(r"model-(\d+)\.pt", path.name), path) for path in folder.glob("model-*.pt"))
    return {int(match[1]): path for match, path in matches if match}


def named_by_pointer(folder: Path) -> int | None:
    """Return the step that the folder's pointer file names, in any editor's encoding, or None if it names none."""
    pointer = folder / POINTER
    text = pointer.read_text("utf-8-sig", "replace").replace("\0", "") if pointer.is_file() else ""
    return int(match[1]) if (match := re.search(r"model-(\d{1,20})", text)) else None
