"""Hugging Face's folders of weights: reading them, and writing one that `from_pretrained` loads."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from towerflow.checkpoint import file, safetensors_file
from towerflow.checkpoint.pretrained import FILES
from towerflow.checkpoint.tensor_bytes import OpenFile
from towerflow.folders import files, remote
from towerflow.folders.pointer import POINTER, is_sharded, numbered_in

MOST_BYTES_IN_A_FILE = 2 * 10**9
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ENTRIES = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # as from_pretrained prefers them
_WRITTEN = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def holds_checkpoints(folder: Path) -> bool:
    """Return whether `folder` is a sharded checkpoint, or a log folder with checkpoints."""
    return is_sharded(folder) or bool(numbered_in(folder)) or (folder / POINTER).is_file()


def weight_files(folder: Path) -> list[Path]:
    """Return the files with the weights if `folder` is a Hugging Face folder, and none for any other path."""
    entry = next((folder / name for name in _ENTRIES if (folder / name).is_file()), None)
    if entry is None or holds_checkpoints(folder):
        return []
    if entry.suffix != ".json":
        return [entry]
    try:
        names = sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError("it must name files in its own folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{entry} is no index of weights ({error!r}). Download or copy it again.") from error
    return [folder / name for name in names]


def read(folder: Path) -> dict[str, Any]:
    """Return the weights, mostly `Lazy`, and the config files under the keys that a checkpoint has for them."""
    weights: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            remote.download(path)
            is_safetensors = path.suffix == ".safetensors"
            weights |= safetensors_file.load(OpenFile(path)) if is_safetensors else file.read(path, False, lazily=True)
        except (FileNotFoundError, ValueError) as error:
            raise ValueError(f"{path} cannot be read ({error}). Download or copy it again.") from error
    texts = {name: (folder / name).read_text("utf-8") for name in FILES if (folder / name).is_file()}
    return {"model": weights, "pretrained": {"prefix": "", "files": texts}}


def write(weights: Mapping[str, torch.Tensor], texts: Mapping[str, str], folder: Path) -> None:
    """Write `weights`, a tensor at a time, and the config files. Earlier weights go only when all is on the disk."""
    parts: list[dict[str, torch.Tensor]] = []
    room = total = 0
    for name, tensor in weights.items():
        size = tensor.numel() * tensor.itemsize
        if size > room or not parts:
            parts.append({})
            room = MOST_BYTES_IN_A_FILE
        parts[-1][name], room, total = tensor, room - size, total + size
    by_file = {f"model-{number:05d}-of-{len(parts):05d}.safetensors": part for number, part in enumerate(parts, 1)}
    contents: dict[str, Iterable[Any]] = {}  # they appear in reverse order, so the file that is looked for comes last
    if len(parts) > 1:
        weight_map = {name: filename for filename, part in by_file.items() for name in part}
        contents[_INDEX] = [
            json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()
        ]
    contents |= {name if len(parts) > 1 else _SINGLE: safetensors_file.content(part) for name, part in by_file.items()}
    contents |= {name: [texts[name].encode()] for name in FILES if name in texts}
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as appearing:
        for name, chunks in contents.items():
            with open(appearing.enter_context(files.replacing_by_name(folder / name, contended=True)), "wb") as opened:
                opened.writelines(chunks)
                opened.flush()
                os.fsync(opened.fileno())
        for earlier in [path for path in folder.iterdir() if _WRITTEN.fullmatch(path.name)]:
            earlier.unlink()
