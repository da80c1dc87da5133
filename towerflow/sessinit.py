"""Loading weights to start a new run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from towerflow import checkpoint
from towerflow.checkpoint.file import Newest
from towerflow.folders import files
from towerflow.folders.pointer import POINTER, numbered_in
from towerflow.torch_utils.model_tensors import load_state
from towerflow.utils import checks, logger, torchrun_env
from towerflow.utils.hook_names import check_hooks

__all__ = ["ChainInit", "DictRestore", "SaverRestore", "SessionInit", "SmartInit", "get_model_loader", "read_weights"]


class SessionInit:
    """The base class of what loads a new run's weights. Override `_run_init(sess)`, where `sess` is the model."""

    _hook_names = ("_setup_graph", "_run_init")

    def init(self, sess: torch.nn.Module) -> None:
        """Load the weights into the model `sess`."""
        check_hooks(self)
        self._setup_graph()
        self._run_init(sess)

    def _setup_graph(self) -> None:
        """Prepare for `_run_init`, which follows at once."""

    def _run_init(self, sess: torch.nn.Module) -> None:
        """Change the weights of the model `sess` in place."""

    def __bool__(self) -> bool:
        return type(self) is not SessionInit


class ChainInit(SessionInit):
    """Runs several initialisers in turn."""

    def __init__(self, sess_inits: Sequence[SessionInit]) -> None:
        self.inits = list(sess_inits)

    def _run_init(self, sess: torch.nn.Module) -> None:
        for init in self.inits:
            init.init(sess)


class DictRestore(SessionInit):
    """Loads a dict of tensors or arrays by name."""

    def __init__(self, variable_dict: Mapping[str, Any], ignore_mismatch: bool = False) -> None:
        self.weights = variable_dict
        self.ignore_mismatch = ignore_mismatch

    def _run_init(self, sess: torch.nn.Module) -> None:
        _load_by_name(sess, weights_in(self.weights), "the dict", self.ignore_mismatch)


class SaverRestore(SessionInit):
    """Loads the weights in a file, or in a log folder's newest checkpoint.

    A saved `x` goes into `<prefix>.x`. `ignore` lists saved names to leave out.
    """

    ignore_mismatch = False

    def __init__(
        self, model_path: str | os.PathLike[str], prefix: str | None = None, ignore: Sequence[str] = ()
    ) -> None:
        # Only the chief loads it.
        self.path = files.local_path(model_path) if torchrun_env.is_follower() else find_path(model_path)
        self.prefix = f"{prefix.rstrip('./')}." if prefix else ""
        self.ignore = {ignore} if isinstance(ignore, str) else set(ignore)

    def _run_init(self, sess: torch.nn.Module) -> None:
        saved = read_weights(self.path)
        if unknown := sorted(self.ignore - saved.keys()):
            logger.warning("ignore lists names that %s does not have: %s", self.path, checks.abridge(unknown))
        weights = {self.prefix + name: value for name, value in saved.items() if name not in self.ignore}
        _load_by_name(sess, weights, str(self.path), self.ignore_mismatch)


def SmartInit(obj: Any, *, ignore_mismatch: bool = False) -> SessionInit:
    """Return the initialiser for `obj`, which is a path, a dict of weights, a list of these, or nothing.

    With `ignore_mismatch`, weights whose shapes do not fit the model are skipped with a warning.
    """
    if isinstance(obj, SessionInit):
        return obj
    if isinstance(obj, (str, os.PathLike)) and obj:
        init = SaverRestore(obj)
        init.ignore_mismatch = ignore_mismatch
        return init
    if isinstance(obj, Mapping) and obj:
        return DictRestore(obj, ignore_mismatch)
    if isinstance(obj, (list, tuple)) and obj:
        return ChainInit([SmartInit(item, ignore_mismatch=ignore_mismatch) for item in obj])
    if obj is None or obj is False or isinstance(obj, (str, Mapping, list, tuple)):
        return SessionInit()
    raise TypeError(f"SmartInit takes a path, a dict of weights or a list of them, not {type(obj).__name__}.")


get_model_loader = SmartInit


def find_path(name: str | os.PathLike[str]) -> Path:
    """Return the existing path that `name` stands for, which may lack its `.pt`, or raise a FileNotFoundError."""
    path = files.local_path(name)
    for candidate in (path, Path(f"{path}.pt")):
        if candidate.exists():
            return candidate
    if path.name == POINTER and numbered_in(path.parent):
        return path.parent
    raise FileNotFoundError(f"There is no file {path} to load. Give a .pt, .safetensors or .npz file, or a log folder.")


def read_weights(path: str | os.PathLike[str], model: torch.nn.Module | None = None) -> Mapping[str, Any]:
    """Return the weights by name from the file `path`, or from the newest checkpoint if it is a log folder.

    Given a `model`, the names are matched to its own, despite prefixes from DistributedDataParallel or torch.compile.
    """
    saved = weights_in(read_file(find_path(path)))
    return saved if model is None else without_wrappers(saved, model.state_dict())


def newest_checkpoint(path: Path) -> Newest | None:
    """Load the newest checkpoint if `path` is a log folder or its pointer file. For any other file, return None."""
    if not path.is_dir() and path.name != POINTER:
        return None
    if newest := checkpoint.find_newest(folder := path if path.is_dir() else path.parent):
        return newest
    raise FileNotFoundError(f"{folder} holds no checkpoint. Name a run's log folder, or the file of weights itself.")


def read_file(path: Path) -> Any:
    """Return the content of a file of weights or of a log folder's newest checkpoint, running no code from it."""
    if newest := newest_checkpoint(path):
        return newest.state
    try:
        if path.suffix.lower() == ".safetensors":
            return checks.import_extra("safetensors.torch", "safetensors").load_file(path)
        if path.suffix.lower() in (".npz", ".npy"):
            with np.load(path) as arrays:
                return dict(arrays)
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read as named arrays without running code from it ({error}). "
            "Check that it is whole, or save the weights with np.savez(path, **weights)."
        ) from error
    return checkpoint.read(path, need_seal=False)


def weights_in(saved: Any) -> Mapping[str, Any]:
    """Return the weights by name in a file's content. Checkpoints keep them under a key that varies by program."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected a dict of weights by name, not a {type(saved).__name__}. Save a state_dict.")
    keys = ("model", "state_dict", "model_state_dict")
    return next((saved[key] for key in keys if isinstance(saved.get(key), Mapping)), saved)


def without_wrappers(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `saved` with its names matched to `own`, whatever DistributedDataParallel or torch.compile added."""
    own_names = {name.replace("_orig_mod.", ""): name for name in own}
    bare = {name.replace("_orig_mod.", ""): value for name, value in saved.items()}
    if not own_names.keys() & bare.keys():
        bare = {name.removeprefix("module."): value for name, value in bare.items()}
    return {own_names.get(name, name): value for name, value in bare.items()}


def _fits_itself(model: torch.nn.Module, name: str) -> bool:
    """Return whether `name` is a buffer of one of torch's quantisation modules, which resize those on loading."""
    path, _, last = name.rpartition(".")
    module = dict(model.named_modules()).get(path)
    kinds = (kind.__module__ for kind in type(module).__mro__)
    return last in getattr(module, "_buffers", ()) and any(kind.startswith("torch.ao.") for kind in kinds)


def _load_by_name(model: torch.nn.Module, saved: Mapping[str, Any], origin: str, ignore_mismatch: bool) -> None:
    own = model.state_dict()
    saved = without_wrappers(saved, own)
    weights = {
        name: torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
        if isinstance(own[name], torch.Tensor)
        else value
        for name, value in saved.items()
        if name in own
    }
    misfits = {
        name: f"{name} is {tuple(value.shape)} there and {tuple(own[name].shape)} in the model"
        for name, value in weights.items()
        if isinstance(value, torch.Tensor) and value.shape != own[name].shape and not _fits_itself(model, name)
    }
    if misfits and not ignore_mismatch:
        raise ValueError(
            f"Some shapes in {origin} do not fit: {checks.abridge(misfits.values())}. "
            "Use the same architecture, or SmartInit(..., ignore_mismatch=True) to skip these."
        )
    if len(weights) == len(misfits):
        raise ValueError(
            f"No weight in {origin} matches the model. It has {checks.abridge(saved, 3)}; the model has "
            f"{checks.abridge(own, 3)}. Rename them, or add a prefix with SaverRestore(path, prefix=...)."
        )
    load_state(model, {name: value for name, value in weights.items() if name not in misfits}, strict=False)
    logger.info("Loaded %d of the model's %d tensors from %s.", len(weights) - len(misfits), len(own), origin)
    for what, names in (
        ("Skipped for their shapes", list(misfits.values())),
        ("In the model but not loaded", [name for name in own if name not in saved]),
        ("Not in the model", [name for name in saved if name not in own]),
    ):
        if names:
            logger.warning("%s: %s", what, checks.abridge(names))


def files_read_by(init: SessionInit) -> list[Path]:
    """Return the files that `init` will read, which a launch must not delete."""
    if isinstance(init, SaverRestore):
        return [init.path, *numbered_in(init.path).values()] if init.path.is_dir() else [init.path]
    return [path for part in init.inits for path in files_read_by(part)] if isinstance(init, ChainInit) else []
