"""Describing a checkpoint or a file of weights, and exporting its weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from towerflow import checkpoint, sessinit
from towerflow.checkpoint import encoding
from towerflow.errors import CheckpointError
from towerflow.folders import files
from towerflow.folders.pointer import numbered_in
from towerflow.utils import checks

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


class WeightFile:
    """A loaded checkpoint or file of weights. It is sealed if it carries towerflow's checksum."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        """Load any path that SmartInit takes. It raises if the file shows any sign of damage."""
        self.path = path = sessinit.find_path(name)
        self.is_sealed = True
        self.skipped_newer = False  # in a log folder, because it was damaged
        if newest := sessinit.newest_checkpoint(path):
            self.path, self.content, self.skipped_newer = newest
            return
        try:
            self.content = checkpoint.read(path)
        except checkpoint.DamagedCheckpoint:
            self.content, self.is_sealed = sessinit.read_file(path), False
            if not isinstance(self.content, Mapping):
                raise ValueError(f"{path} holds a {type(self.content).__name__}, not weights by name.") from None
            if "format_version" in self.content:  # towerflow wrote it, and so had sealed it
                raise

    def weights(self) -> Mapping[str, Any]:
        """Return the file's weights by name, with arrays turned into tensors."""
        weights = sessinit.weights_in(self.content)
        if any(isinstance(value, np.ndarray) for value in weights.values()):
            weights = encoding.plain(weights, str(self.path))
        if not any(isinstance(value, torch.Tensor) for value in weights.values()):
            raise ValueError(f"{self.path} holds no weights by name, only {checks.abridge(map(str, weights))}.")
        return weights

    def describe(self) -> str:
        """Return the text that `towerflow inspect` prints: facts about the file, and a table of its tensors."""
        tensors = {name: value for name, value in self.weights().items() if isinstance(value, torch.Tensor)}
        facts = {
            "file": f"{self.path} ({self.path.stat().st_size:,} bytes)",
            "whole": "yes, its checksum matches" if self.is_sealed else "it loads, but has no checksum to tell by",
            **(self._run_facts() if self.is_sealed else {}),
            "model": f"{len(tensors):,} tensors with {sum(t.numel() for t in tensors.values()):,} values",
        }
        rows = [(name, str(list(t.shape)), str(t.dtype).removeprefix("torch.")) for name, t in tensors.items()]
        table = tabulate(rows, ("tensor", "shape", "type"), disable_numparse=True)
        return f"{tabulate(facts.items(), tablefmt='plain', disable_numparse=True)}\n\n{table}"

    def _run_facts(self) -> dict[str, Any]:
        facts = {"format": self.content["format_version"], "step": self.content["global_step"]}
        if "run" not in self.content:
            return facts | {"resumable": "no; start a new run from it with SmartInit"}
        run = encoding.decode(self.content["run"])
        return facts | {
            "resumable": "yes",
            "epoch": run["epoch_num"],
            "towers": run["identity"]["tower count"],
            "seed": run["seed"],
            "precision": run["arithmetic"]["precision"],
            "optimizer": ", ".join(run["optimizer_kinds"]),
            "callbacks": ", ".join(self.content["callbacks"]),
            **{f"last {name}": f"{values[-1]:.5g} at step {at[-1]}" for name, (at, values) in run["history"].items()},
        }

    def export(self, name: str | os.PathLike[str]) -> Path:
        """Write the plain `state_dict` atomically, in the format of the suffix of `name`, and return the path."""
        target, weights = files.local_path(name), self.weights()
        if target.suffix.lower() not in _SUFFIXES or target.is_dir():
            raise ValueError(f"Cannot export to {target}. Name a file that ends in one of {', '.join(_SUFFIXES)}.")
        if target.exists() and (target.samefile(self.path) or _is_checkpoint(target)):
            raise ValueError(f"{target} is the input or a checkpoint, and is not overwritten. Choose another name.")
        as_safetensors = _safetensors_bytes(weights) if target.suffix.lower() == ".safetensors" else None
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target, contended=True) as file:
                file.write(as_safetensors) if as_safetensors else torch.save(weights, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            raise OSError(f"Could not write {target}: {error}. Free some space, or choose another folder.") from error
        return target


def _is_checkpoint(path: Path) -> bool:
    try:
        checkpoint.read(path)
    except CheckpointError as error:
        is_damaged = isinstance(error, checkpoint.DamagedCheckpoint)
        return not is_damaged or path in numbered_in(path.parent).values()
    return True


def _safetensors_bytes(weights: Mapping[str, Any]) -> bytes:
    save = checks.import_extra("safetensors.torch", "safetensors").save
    fix = "Export to a .pt file instead."
    if others := [n for n, value in weights.items() if getattr(value, "layout", None) != torch.strided]:
        raise ValueError(f"safetensors holds only dense tensors, and so not {checks.abridge(others)}. {fix}")
    # It refuses shared memory and channels_last. Tied weights keep all their names, so that a strict load works.
    apart = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
    try:
        return save(apart, metadata={"format": "pt"})
    except Exception as error:
        raise ValueError(f"safetensors cannot hold these weights ({error!r}). {fix}") from error
