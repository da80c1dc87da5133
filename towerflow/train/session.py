"""From a config to a running loop: check, lock, resume or initialise, and clean up."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from towerflow import checkpoint
from towerflow.callbacks.saver import ModelSaver, savers_among
from towerflow.checkpoint import history_file
from towerflow.chief.feed import Feed
from towerflow.chief.shard_feed import ShardFeed
from towerflow.cluster import torchrun
from towerflow.cluster.team import Team
from towerflow.config import TrainConfig
from towerflow.dataflow.shards import PerTowerInput
from towerflow.folders.pointer import numbered_in
from towerflow.train.model_state import ModelExtras
from towerflow.train.modes import start_training
from towerflow.train.resume import SavedRun
from towerflow.utils import logger, seeding

_STEPS_WITHOUT_DATA = 1000  # an epoch of a user's own loop


@contextlib.contextmanager
def launched(config: TrainConfig, trainer: Any, own_loop: bool = False) -> Iterator[None]:
    """Inside, the trainer is ready to `advance` for as long as it `has_work`."""
    with logger.launching():
        begin(config, trainer, own_loop)
        with torchrun.joined(trainer._devices, trainer.timeout) as team, leading(config, trainer, team, own_loop):
            yield


def begin(config: TrainConfig, trainer: Any, own_loop: bool = False) -> None:
    config.check()
    if config.source is None and config.steps_per_epoch != 0 and not own_loop:
        raise ValueError("The config has no data. Pass dataflow=..., or steps_per_epoch=0 to only validate.")
    trainer._begin(config.callbacks, config.extra_callbacks, config.monitors, config.starting_epoch)
    trainer._state_from_cluster = None


@contextlib.contextmanager
def leading(
    config: TrainConfig, trainer: Any, team: Team | None, own_loop: bool = False, restarted: bool = False
) -> Iterator[None]:
    """The chief's part. A run that was `restarted` continues from its checkpoint, whatever its config."""
    trainer._team = team
    with trainer.stop_signals.handling(), seeding.owning_globals(), contextlib.ExitStack() as stack:
        resumes = restarted or getattr(config, "resumes", False)
        folders = claim_folders(config, trainer, stack, resumes)
        saved = _find_saved(folders, savers_among(trainer.callbacks)) if resumes else None
        seed = saved.seed if saved else config.seed
        _plan(config, trainer, seed, saved, stack)
        if saved:
            saved.check(trainer, config.model)
            if config.session_init:
                logger.info("The starting weights are not loaded, as the run continues from %s.", saved.path)
            if saved.is_finished(config.max_epoch):
                saved.show_result(trainer, config.model)
                yield
                return
        trainer.placement.describe()
        steps = f"{trainer.steps_per_epoch} steps an epoch" if trainer.fixed_steps is not None else "one pass an epoch"
        logger.info("Seed %d; %s.\n%s", seed, steps, _model_table(config.model))
        stack.enter_context(trainer._running(saved.channels_last if saved else None, own_loop))
        groups = (group for each in trainer.group.updater.optimizers.values() for group in each.param_groups)
        start_training(config.model, (parameter for group in groups for parameter in group["params"]))
        trainer.model_extras = ModelExtras(config.model, resuming=saved is not None)
        trainer.group.replica.seed("set-up")
        for callback in trainer.callbacks:
            callback.setup_graph(trainer)
        for holder in trainer.hyperparameters.holders:
            trainer.hyperparameters.check_reachable(holder)
        if config.session_init and not saved:
            config.session_init.init(config.model)
        with trainer.looping(saved):
            yield
        trainer._wind_down()


def claim_folders(config: TrainConfig, trainer: Any, stack: contextlib.ExitStack, resumes: bool) -> list[Path]:
    """Lock the folders that the run writes to. Returns those that it could continue from."""
    log_dir = logger.get_logger_dir()
    savers = savers_among(trainer.callbacks)
    folders = [saver.folder().resolve() for saver in savers if not saver.saves_part]
    if resumes and not folders and log_dir is None:
        raise ValueError("AutoResumeTrainConfig needs a folder. Call logger.set_logger_dir(path) first.")
    folders = list(dict.fromkeys([*folders, *([Path(log_dir).resolve()] if log_dir else [])]))
    stack.enter_context(trainer._folders.claiming([saver.folder() for saver in savers]))
    needed = config.session_init._files() if config.session_init else []
    if resumes:
        needed += [path for folder in folders for path in numbered_in(folder).values()]
    logger.finish_deleting(needed)
    return folders


def _find_saved(folders: list[Path], savers: list[ModelSaver]) -> SavedRun | None:
    if all(saver.saves_part for saver in savers):
        logger.warning("There is no ModelSaver among the callbacks, so this run could not be resumed.")
    # With several savers, the one that got furthest. A subclass with its own trigger may have written anything.
    plain = [saver.folder() for saver in savers if not saver.saves_part and saver.has_plain_trigger]
    furthest = max(
        plain if any(map(numbered_in, plain)) else folders,
        key=lambda folder: max(numbered_in(folder), default=-1),
    )
    newest = checkpoint.find_newest(furthest)
    return SavedRun(newest.path, history_file.complete(newest.state, newest.path)) if newest else None


def _plan(config: TrainConfig, trainer: Any, seed: int, saved: SavedRun | None, stack: contextlib.ExitStack) -> None:
    trainer.config, trainer.model, trainer.seed = config, config.model, seed
    trainer._place(saved.threads if saved else None)
    _check_model(config.model, trainer._towers_run_together)
    trainer.max_epoch, trainer.feed = config.max_epoch, None
    trainer.steps_per_epoch = _STEPS_WITHOUT_DATA if config.steps_per_epoch is None else config.steps_per_epoch
    trainer.fixed_steps = config.steps_per_epoch
    reads_all = trainer._chief_reads_all  # such a trainer reads ahead, and must know where the epoch ends
    first_epoch = config.starting_epoch - 1  # as `set_epoch` counts
    if isinstance(config.source, PerTowerInput):
        ends_epochs = config.steps_per_epoch is None and not reads_all
        trainer.feed = ShardFeed(config.source, trainer.placement, seed, reads_all, ends_epochs, first_epoch)
        stack.callback(trainer.feed.close)
        return
    if config.source is not None:
        trainer.feed = Feed(config.source, config.split_batch, trainer.placement, seed, reads_all, first_epoch)
        stack.callback(trainer.feed.close)
        if config.steps_per_epoch is None:
            trainer.steps_per_epoch = trainer.feed.steps_in_pass()
        if trainer.feed.is_live and savers_among(trainer.callbacks) and not saved:
            logger.info("The dataflow cannot be rewound, so a resumed run will get other data.")
    trainer.fixed_steps = trainer.steps_per_epoch


def _check_model(model: torch.nn.Module, towers_run_together: bool) -> None:
    if any(torch.nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("The model has lazy parameters. Run it once on a batch before the launch.")
    if not towers_run_together and any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules()):
        raise ValueError(
            "SyncBatchNorm needs a GPU for each tower and a synchronous trainer, as otherwise towers cannot see "
            "each other. Use BatchNorm or GroupNorm."
        )


def _model_table(model: torch.nn.Module) -> str:
    named = list(model.named_parameters())
    rows = [(name, str(list(p.shape)), f"{p.numel():,}", "yes" if p.requires_grad else "no") for name, p in named]
    rows.append(("total", "", f"{sum(p.numel() for _, p in named):,}", ""))
    headers, align = ("parameter", "shape", "size", "trained"), ("left", "left", "right", "left")
    return tabulate(rows, headers, colalign=align, disable_numparse=True)
