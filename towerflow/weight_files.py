"""Describing a checkpoint or a file of weights, and exporting its weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from towerflow import checkpoint, sessinit
from towerflow.checkpoint import encoding, names, pretrained_folder, safetensors_file
from towerflow.errors import CheckpointError
from towerflow.folders import files, transfers
from towerflow.folders.pointer import is_sharded, numbered_in, shares_in
from towerflow.utils import checks, logger

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_OTHER_FORMATS = (".npz", ".npy", ".ckpt", ".pkl", ".h5", ".onnx", ".gguf")  # not to be taken for a folder's name


class WeightFile:
    """A checkpoint, or a file or folder of weights, that is read on demand. It is sealed if it has checksums."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        """Load any path that SmartInit takes. It raises if the file shows any sign of damage."""
        self.path = path = sessinit.find_path(name)
        self.is_sealed = True
        self.skipped_newer = False  # in a log folder, because it was damaged
        if newest := sessinit.newest_checkpoint(path):
            self.path, self.content, self.skipped_newer = newest
            return
        try:
            self.content = checkpoint.read(path, lazily=True)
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
            "file": f"{self.path} ({files.size_of(self.path):,} bytes)",
            "whole": "yes, its checksum matches" if self.is_sealed else "it loads, but has no checksum to tell by",
            **(self._run_facts() if self.is_sealed else {}),
            "model": f"{len(tensors):,} tensors with {sum(t.numel() for t in tensors.values()):,} values",
        }
        if is_sharded(self.path):
            facts["sharded"] = f"in {len(shares_in(self.path))} files"
        if unchanged := sessinit.unchanged_in(self.content):
            facts["left out"] = (
                f"{len(unchanged):,} parameters that the run did not change: {checks.abridge(unchanged, 3)}"
            )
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
        """Write the weights in the format of the suffix of `name`, or else as a folder, and return the path."""
        with transfers.delivering(name) as target:
            self._export(target.absolute())
        return target.absolute()

    def _export(self, target: Path) -> None:
        suffix, is_folder = target.suffix.lower(), target.is_dir()
        is_file = suffix in _SUFFIXES and not is_folder
        if (
            is_sharded(target)
            or is_sharded(target.parent)
            or self._is_input(target)
            or (is_file and _is_checkpoint(target))
        ):
            raise ValueError(f"{target} is the input or a checkpoint, and is not overwritten. Choose another name.")
        is_taken = pretrained_folder.holds_checkpoints(target) or (target / "adapter_config.json").exists()
        if is_taken or not (is_file or is_folder or (suffix not in _OTHER_FORMATS and not target.exists())):
            raise ValueError(
                f"Cannot export to {target}. Name a file that ends in one of {', '.join(_SUFFIXES)}, or a folder "
                "that holds no checkpoints and no adapter."
            )
        try:
            self._export_file(target) if is_file else self._export_folder(target)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            raise OSError(f"Could not write {target}: {error}. Free some space, or choose another folder.") from error

    def _is_input(self, target: Path) -> bool:
        return target.exists() and any(map(target.samefile, [self.path, *pretrained_folder.weight_files(self.path)]))

    def _export_file(self, target: Path) -> None:
        weights = self.weights()
        if as_safetensors := target.suffix.lower() == ".safetensors":
            _check_for_safetensors(weights)
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target, contended=True) as file:
            if as_safetensors:  # tied weights keep all their names, so that a strict load works
                file.writelines(safetensors_file.content(weights))
            else:
                torch.save(sessinit.in_memory(weights), file)
        if unchanged := sessinit.unchanged_in(self.content):
            logger.warning(
                "The %d parameters that the run did not change are not included. Load the file with strict=False "
                "into a model that has them.",
                len(unchanged),
            )

    def _export_folder(self, target: Path) -> None:
        about = self.content.get("pretrained")
        about = about if isinstance(about, Mapping) and "files" in about else {"prefix": "", "files": {}}
        prefix = about["prefix"].replace(names.COMPILED, "")
        saved = {name.replace(names.COMPILED, ""): value for name, value in self.weights().items()}
        if sessinit.unchanged_in(self.content) or any(map(names.ADAPTED.search, saved)):
            raise ValueError(
                f"{self.path} has adapters or only the trained parameters, which from_pretrained cannot load. Export "
                "to a file, or load it into your model with SmartInit and call that model's save_pretrained."
            )
        if not (weights := {n.removeprefix(prefix): value for n, value in saved.items() if n.startswith(prefix)}):
            raise ValueError(f"{self.path} has no weights of its transformers model, {prefix}. Export to a file.")
        _check_for_safetensors(weights)
        pretrained_folder.write(weights, about["files"], target)
        if others := [name for name in saved if not name.startswith(prefix)]:
            logger.warning("Left out, as they are not part of %s: %s", prefix.rstrip("."), checks.abridge(others))
        if "config.json" not in about["files"]:
            logger.warning("%s has no transformers config. Put the model's config.json in %s.", self.path, target)


def _is_checkpoint(path: Path) -> bool:
    try:
        checkpoint.read(path, lazily=True)
    except FileNotFoundError:
        return False
    except CheckpointError as error:
        is_damaged = isinstance(error, checkpoint.DamagedCheckpoint)
        return not is_damaged or path in numbered_in(path.parent).values()
    return True


def _check_for_safetensors(weights: Mapping[str, Any]) -> None:
    if others := [str(name) for name, value in weights.items() if not safetensors_file.can_hold(name, value)]:
        raise ValueError(
            f"safetensors holds only dense tensors of the usual types, and so not {checks.abridge(others)}. "
            "Export to a .pt file instead."
        )
