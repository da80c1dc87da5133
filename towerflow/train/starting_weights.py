"""The weights that a launch has before any checkpoint: the model's own, its initialisers' and `SmartInit`'s."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

from towerflow import checkpoint
from towerflow.callbacks.saver import ModelSaver
from towerflow.config import TrainConfig
from towerflow.placement import Placement
from towerflow.sessinit import names_loaded_by
from towerflow.sharded.lending import emptied, has_weights
from towerflow.torch_utils import lazy
from towerflow.train.components import load_weights
from towerflow.train.meta_model import MetaModel
from towerflow.train.resume import SavedRun
from towerflow.utils import checks, logger


class Unchanged:
    """The parameters, among `names`, that still have the values that they had when this object was made."""

    def __init__(self, model: torch.nn.Module, names: Collection[str]) -> None:
        self._model = model
        self._known: dict[Any, tuple[int, str]] = {}  # versions and digests, of the tensors that have a version
        self.digests = self._measure(names)

    def _measure(self, names: Collection[str]) -> dict[str, str]:
        state = self._model.state_dict(keep_vars=True)
        found = {name: state[name] for name in names if isinstance(state.get(name), torch.nn.Parameter)}
        by_id = {key: self._digest(tensor) for key, tensor in {id(p): p for p in found.values()}.items()}
        return {name: by_id[id(parameter)] for name, parameter in found.items()}

    def _digest(self, parameter: torch.Tensor) -> str:
        """Only the values can tell, as a write through `.data` leaves no trace, unless a lazy tensor has counted it."""
        if not isinstance(parameter, lazy.Lazy) or (version := parameter.source.version) is None:
            return checkpoint.digest(parameter)
        if self._known.get(parameter.source, (None,))[0] != version:
            self._known[parameter.source] = version, checkpoint.digest(parameter)
        return self._known[parameter.source][1]

    def now(self) -> dict[str, str]:
        """Return the digests, by name, of those that have not changed."""
        self.digests = {name: own for name, own in self._measure(self.digests).items() if own == self.digests[name]}
        return self.digests


class StartingWeights:
    """Fills the model, by `filling` and then `load`. If a saver is `trained_only`, `unchanged` then follows it."""

    def __init__(
        self,
        config: TrainConfig,
        saved: SavedRun | None,
        seed: int,
        savers: list[ModelSaver],
        is_sharded: bool,
        placement: Placement,
    ) -> None:
        self._model, self._saved, self._seed, self._is_sharded = config.model, saved, seed, is_sharded
        trained_only = self._trained_only = any(saver.trained_only for saver in savers)
        is_dry_run = placement.devices[0].type == "meta"  # on which there is nothing to fill
        self.meta = MetaModel(torch.nn.Module() if is_dry_run else config.model)
        self.unchanged: Unchanged | None = None
        self._needs_own = not saved or trained_only or bool(saved.left_out)
        self._init = config.session_init if self._needs_own else None
        if config.session_init and saved and not self._needs_own:
            logger.info("The starting weights are not loaded, as the run continues from %s.", saved.path)
        if self.meta and config.model in emptied and not saved and not self._init:
            raise ValueError(
                "This model was trained by the sharded trainer, and its weights are now only in that run's "
                "checkpoints. Pass session_init=SmartInit(log_folder) to go on from them, or build the model anew."
            )
        if not config.trains and not self._init and not has_weights(config.model):
            raise ValueError(
                "The model is on the meta device, and so has no weights. Pass session_init=SmartInit(path)."
            )
        if is_sharded and config.channels_last:
            raise ValueError("Sharded weights are flat, so they cannot be in channels_last. Leave channels_last out.")
        self.stays_on_meta = is_sharded and not has_weights(config.model)
        if self.stays_on_meta and config.trains and not savers and not logger.get_logger_dir():
            logger.warning("There is no log folder, and a model from the meta device keeps no weights after the run.")

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Run the initialisers of a meta model: before the block starts the devices, or after it if they hold it."""
        self.meta.allocate(parameters=not self._is_sharded)
        if not self._is_sharded:
            self._initialise()
        yield
        if self._is_sharded:
            self._initialise()

    def load_finished(self, saved: SavedRun) -> None:
        """Leave the model as the finished run did."""
        if self.stays_on_meta:
            emptied.add(self._model)
            return
        self.meta.allocate(parameters=True)
        self._initialise()
        self.load()
        load_weights(self._model, saved.state["model"])

    def _initialise(self) -> None:
        if self.meta:
            provided = names_loaded_by(self._init, self._model) if self._init else set()
            self.meta.initialise(self._seed, provided.union(self._saved.state["model"] if self._saved else ()))

    def load(self) -> None:
        """Run the config's `session_init` if the run needs it, and check the weights that a checkpoint leaves out."""
        model, saved = self._model, self._saved
        if self._init:
            self._init.init(model)
        self.meta.check()
        if saved and saved.left_out:
            self.unchanged = Unchanged(model, saved.left_out)
            if differing := [name for name, own in saved.left_out.items() if self.unchanged.digests.get(name) != own]:
                raise saved.refusal(
                    f"it holds only the trained weights, and the script's model has other values in "
                    f"{checks.abridge(differing)} than that run began with",
                    "Give the model the same starting weights, and the same seed if they are random.",
                )
        elif self._trained_only:
            parameters = model.named_parameters(remove_duplicate=False)
            self.unchanged = Unchanged(model, [name for name, p in parameters if not (saved and p.requires_grad)])
