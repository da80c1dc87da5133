"""Loading weights to start a new run."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from towerflow import checkpoint
from towerflow.checkpoint import names, pretrained_folder, safetensors_file
from towerflow.checkpoint.file import Newest
from towerflow.checkpoint.tensor_bytes import OpenFile, Saved
from towerflow.checkpoint.torch_file import WEIGHT_KEYS
from towerflow.folders import files, remote, transfers
from towerflow.folders.pointer import POINTER, is_sharded, numbered_in
from towerflow.torch_utils.lazy import Lazy, become
from towerflow.torch_utils.model_tensors import load_state
from towerflow.utils import checks, logger, torchrun_env
from towerflow.utils.hook_names import check_hooks
from towerflow.utils.nested import leaves, map_leaves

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
        _load(sess, self._plan(sess))

    def _plan(self, model: torch.nn.Module) -> "_Plan":
        saved = weights_in(self.weights)
        return _plan_for(model, saved, unchanged_in(self.weights), "the dict", self.ignore_mismatch)


class SaverRestore(SessionInit):
    """Loads the weights in a file, a sharded checkpoint, a Hugging Face folder, or a log folder's newest checkpoint.

    `model_path` may be a URL. A saved `x` goes into `<prefix>.x`. `ignore` lists saved names to leave out.
    """

    ignore_mismatch = False
    url: str | None = None

    def __init__(
        self, model_path: str | os.PathLike[str], prefix: str | None = None, ignore: Sequence[str] = ()
    ) -> None:
        self.url = files.url_or_path(model_path) if files.is_url(model_path) else None
        # Only the chief loads it.
        self.path = remote.folder_for(model_path) if torchrun_env.is_follower() else find_path(model_path)
        self.prefix = f"{prefix.rstrip('./')}." if prefix else ""
        self.ignore = {ignore} if isinstance(ignore, str) else set(ignore)

    def _run_init(self, sess: torch.nn.Module) -> None:
        _load(sess, self._plan(sess))

    def _plan(self, model: torch.nn.Module) -> "_Plan":
        if self.url and (view := remote.mirror_of(self.path)):
            view.pull()  # as a live run may have saved again
        elif self.url:  # it was made in another process
            self.path = find_path(self.url)
        content, origin = read_file(path := find_path(self.path)), remote.with_urls(str(self.path))
        parts = weights_in(content), unchanged_in(content)
        if unknown := sorted(self.ignore.difference(*parts)):
            logger.warning("ignore lists names that %s does not have: %s", origin, checks.abridge(unknown))
        saved, unchanged = ({name: part[name] for name in part if name not in self.ignore} for part in parts)
        is_pretrained = bool(pretrained_folder.weight_files(path))
        plan = _plan_for(model, saved, unchanged, origin, self.ignore_mismatch, self.prefix, is_pretrained)
        config = content["pretrained"]["files"].get("config.json", "") if is_pretrained else ""
        if plan.unused and re.search(r'"quantization_config":\s*{', config):
            raise ValueError(
                f"{origin} is quantised, and this model has no place for {checks.abridge(plan.unused, 3)}. "
                "Use the unquantised weights, or build the model with from_pretrained."
            )
        return plan


def SmartInit(obj: Any, *, ignore_mismatch: bool = False) -> SessionInit:
    """Return the initialiser for `obj`, which is a path or a URL, a dict of weights, a list of these, or nothing.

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
    path = transfers.fetched(name).absolute()
    for candidate in (path, Path(f"{path}.pt")):
        if candidate.exists():
            return candidate
    if path.name == POINTER and numbered_in(path.parent):
        return path.parent
    raise FileNotFoundError(
        f"There is no file {remote.with_urls(str(path))} to load. Give a .pt, .safetensors or .npz file, a log folder, "
        "or the folder of a Hugging Face model."
    )


def read_weights(path: str | os.PathLike[str], model: torch.nn.Module | None = None) -> Mapping[str, Any]:
    """Return the weights by name from any `path` that SmartInit takes, all in memory.

    Given a `model`, the names are matched to its own, despite prefixes from DistributedDataParallel or torch.compile.
    """
    saved = in_memory(weights_in(read_file(find_path(path))))
    return saved if model is None else without_wrappers(saved, model.state_dict())


def in_memory(weights: Any) -> Any:
    """Return `weights` with the values of each `Lazy` in its place. Tied ones stay one tensor."""
    lazy = {id(leaf): leaf for leaf in leaves(weights) if isinstance(leaf, Lazy)}
    values = {key: leaf.fetch() for key, leaf in lazy.items()}
    return map_leaves(lambda leaf: values.get(id(leaf), leaf), weights) if values else weights


def newest_checkpoint(path: Path) -> Newest | None:
    """Load the newest checkpoint if `path` is a log folder or its pointer file. For any other path, return None."""
    if is_sharded(path) or pretrained_folder.weight_files(path) or (not path.is_dir() and path.name != POINTER):
        return None
    if newest := checkpoint.find_newest(folder := path if path.is_dir() else path.parent, lazily=True):
        return newest
    raise FileNotFoundError(
        f"{folder} holds no checkpoint and no model.safetensors. Name a log folder, or the file of weights itself."
    )


def read_file(path: Path) -> Any:
    """Return the content of any path that SmartInit takes, running no code from it. Its tensors may be `Lazy`."""
    if newest := newest_checkpoint(path):
        return newest.state
    if path.is_dir():
        return checkpoint.read(path, lazily=True) if is_sharded(path) else pretrained_folder.read(path)
    remote.download(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors_file.load(OpenFile(path))
        if path.suffix.lower() in (".npz", ".npy"):
            with np.load(path) as arrays:
                return dict(arrays)
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read as named arrays without running code from it ({error}). "
            "Check that it is whole, or save the weights with np.savez(path, **weights)."
        ) from error
    return checkpoint.read(path, need_seal=False, lazily=True)


def weights_in(saved: Any) -> Mapping[str, Any]:
    """Return the weights by name in a file's content. Checkpoints keep them under a key that varies by program."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected a dict of weights by name, not a {type(saved).__name__}. Save a state_dict.")
    return next((saved[key] for key in WEIGHT_KEYS if isinstance(saved.get(key), Mapping)), saved)


def unchanged_in(saved: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the digests, by name, of the parameters that `ModelSaver(trained_only=True)` left out of a checkpoint."""
    return saved.get("unchanged", {}) if "format_version" in saved else {}


def without_wrappers(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `saved` with its names matched to `own`, whatever DistributedDataParallel or torch.compile added."""
    return {name: saved[source] for name, source in names.without_wrappers(saved, own).items()}


def _fits_itself(model: torch.nn.Module, name: str) -> bool:
    """Return whether `name` is a buffer of one of torch's quantisation modules, which resize those on loading."""
    path, _, last = name.rpartition(".")
    module = dict(model.named_modules()).get(path)
    kinds = (kind.__module__ for kind in type(module).__mro__)
    return last in getattr(module, "_buffers", ()) and any(kind.startswith("torch.ao.") for kind in kinds)


class _Plan(NamedTuple):
    """What an initialiser will do to a model. The dicts go by the model's names."""

    origin: str
    found_prefix: str
    weights: dict[str, Any]
    misfits: dict[str, str]
    digests: dict[str, str]  # of the parameters that were left out as unchanged
    unused: list[str]


def _plan_for(
    model: torch.nn.Module,
    saved: Mapping[str, Any],
    unchanged: Mapping[str, str],
    origin: str,
    ignore_mismatch: bool,
    prefix: str = "",
    is_pretrained: bool = False,
) -> _Plan:
    own = model.state_dict()
    sources, found_prefix = names.match([*unchanged, *saved], model, own, prefix, thorough=is_pretrained)
    weights = {name: saved[source] for name, source in sources.items() if source in saved}
    for name, value in weights.items():
        if isinstance(own[name], torch.Tensor):
            weights[name] = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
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
    used = set(sources.values())
    if len(weights) == len(misfits):
        raise ValueError(
            f"No weight in {origin} matches the model. It has {checks.abridge([prefix + n for n in saved], 3)}; the "
            f"model has {checks.abridge(own, 3)}. Rename them, or add a prefix with SaverRestore(path, prefix=...)."
        )
    return _Plan(
        origin,
        found_prefix,
        {name: value for name, value in weights.items() if name not in misfits},
        misfits,
        {name: unchanged[source] for name, source in sources.items() if source not in saved},
        [prefix + name for name in saved if name not in used],
    )


def _load(model: torch.nn.Module, plan: _Plan) -> None:
    _copy_into(model, plan.weights)
    own = model.state_dict()
    loaded = names.with_ties(plan.weights, model) & own.keys()
    if plan.found_prefix:
        logger.info("The names in %s are matched to the model's %s.", plan.origin, plan.found_prefix.rstrip("."))
    logger.info("Loaded %d of the model's %d tensors from %s.", len(loaded), len(own), plan.origin)
    if other := [n for n, digest in plan.digests.items() if own[n].is_meta or checkpoint.digest(own[n]) != digest]:
        logger.warning(
            "%s holds only what its run trained, and this model has other values than that run had for the rest: %s. "
            "Load the weights that the run started from first, as in SmartInit([base, checkpoint]).",
            plan.origin,
            checks.abridge(other),
        )
    accounted_for = names.with_ties({*loaded, *plan.misfits, *plan.digests}, model)
    for what, listed in (
        ("Skipped for their shapes", list(plan.misfits.values())),
        ("In the model but not loaded", [name for name in own if name not in accounted_for]),
        ("Not in the model", plan.unused),
    ):
        if listed:
            logger.warning("%s: %s", what, checks.abridge(listed))


def _copy_into(model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    """Load `weights`, of which only one parameter's values are in memory at a time if they are `Lazy`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if any(tensor.is_meta for tensor in (*parameters.values(), *model.buffers())):  # torch would copy nothing there
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in weights and getattr(tensor, "is_meta", False) and not weights[name].is_meta:
                become(tensor, torch.empty_like(tensor, device="cpu"))
    load_state(model, {n: value if n in parameters else in_memory(value) for n, value in weights.items()}, strict=False)
    for module in model.modules():  # one that does its own loading may have kept what it was given
        for name, kept in list(module.named_parameters(recurse=False)):
            if isinstance(kept, Lazy) and isinstance(kept.source, Saved):
                setattr(module, name, torch.nn.Parameter(kept.fetch(), kept.requires_grad))


def names_loaded_by(init: SessionInit, model: torch.nn.Module) -> set[str]:
    """Return the names in the model's `state_dict` that `init` will load, or raise what it would. Nothing is logged.

    An initialiser with code of its own is taken to load none.
    """

    def runs_as(kind: type) -> bool:
        return all(getattr(type(init), hook) is getattr(kind, hook) for hook in ("init", *SessionInit._hook_names))

    if isinstance(init, ChainInit) and runs_as(ChainInit):
        return {name for part in init.inits for name in names_loaded_by(part, model)}
    if isinstance(init, DictRestore | SaverRestore) and (runs_as(DictRestore) or runs_as(SaverRestore)):
        with logger.redirected(lambda level, text: None):
            return names.with_ties(init._plan(model).weights, model) & model.state_dict().keys()
    return set()


def files_read_by(init: SessionInit) -> list[Path]:
    """Return the files that `init` will read, which a launch must not delete."""
    if isinstance(init, SaverRestore):
        log_dir, path = logger.get_logger_dir(), init.path
        if init.url and log_dir and (mirrored := remote.place_in(Path(log_dir), init.url)):
            path = mirrored.with_name(path.name)  # which may have gained its .pt
        return [path, *numbered_in(path).values(), *pretrained_folder.weight_files(path)]
    return [path for part in init.inits for path in files_read_by(part)] if isinstance(init, ChainInit) else []
