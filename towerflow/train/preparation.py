"""What a launch works out from its config before any device starts."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from towerflow.callbacks.actions import runs_users_code
from towerflow.callbacks.base import Callback, innermost, layers, step_hooks
from towerflow.callbacks.param import ObjAttrParam
from towerflow.callbacks.saver import ModelSaver, Saver, savers_among
from towerflow.chief.feed import Feed
from towerflow.chief.flow_feed import FlowFeed
from towerflow.chief.loader_feed import LoaderFeed
from towerflow.chief.shard_feed import ShardFeed
from towerflow.cluster.remote_workers import World
from towerflow.config import TrainConfig
from towerflow.dataflow.input_source import PerTowerInput
from towerflow.device.loader_trial import is_plain_loader
from towerflow.device.settings import COMPILE_MODES, Settings
from towerflow.folders import files, remote
from towerflow.folders.pointer import numbered_in
from towerflow.placement import Hardware, Placement, place
from towerflow.ranks.functions import NEEDS_SYNCHRONOUS
from towerflow.sessinit import files_read_by
from towerflow.strategies.asynchronous import refuse_other_machines
from towerflow.strategies.base import Strategy
from towerflow.train.loop import Loop
from towerflow.train.model_table import model_table
from towerflow.utils import logger

_STEPS_IN_ENDLESS_EPOCH = 1000


def resumable_folders(savers: list[ModelSaver], resumes: bool) -> list[Path]:
    """Return the folders that the run could continue from."""
    log_dir = logger.get_logger_dir()
    folders = [saver.folder().resolve() for saver in savers if not saver.saves_part]
    if resumes and not folders and log_dir is None:
        raise ValueError("AutoResumeTrainConfig needs a folder. Call logger.set_logger_dir(path) first.")
    return list(dict.fromkeys([*folders, *([Path(log_dir).resolve()] if log_dir else [])]))


def files_needed(config: TrainConfig, resuming_from: list[Path]) -> list[Path]:
    """Return the files that the launch may read, which clearing the log folder must spare."""
    starting_weights = files_read_by(config.session_init) if config.session_init else []
    return [*starting_weights, *(path for folder in resuming_from for path in numbered_in(folder).values())]


def mirrored_folders(callbacks: Sequence[Callback]) -> list[Path]:
    """Return the local folders that stand for the URLs of the log folder and of any saver."""
    log_dir = logger.get_logger_dir()
    savers = (s for s in map(innermost, callbacks) if isinstance(s, Saver) and files.is_url(s.checkpoint_dir or ""))
    own = [Path(log_dir)] if log_dir and remote.url_of(Path(log_dir)) else []
    return [*own, *(saver.folder() for saver in savers)]


@contextlib.contextmanager
def claiming_folders(loop: Loop, config: TrainConfig, resumes: bool) -> Iterator[list[Path]]:
    """Lock the folders that the run writes to, and yield those that it could continue from."""
    if not config.trains:
        yield []
        return
    savers = savers_among(loop.callbacks.listed)
    folders = resumable_folders(savers, resumes)
    with loop.folders.claiming([saver.folder() for saver in savers] + mirrored_folders(loop.callbacks.listed)):
        logger.finish_deleting(files_needed(config, folders if resumes else []))
        yield folders


def choose_placement(
    hardware: Hardware, strategy: Strategy, world: World | None, saved_threads: int | None
) -> Placement:
    """Return the devices: those of the processes that a cluster has started, or else this machine's."""
    placement = world.place(hardware.towers, hardware.devices, hardware.threads) if world else place(*hardware)
    if placement.is_networked and strategy.is_asynchronous:
        refuse_other_machines()
    if saved_threads and not hardware.threads and placement.on_cpus:  # where the bits depend on them
        return dataclasses.replace(placement, threads=saved_threads)
    return placement


def check_model(model: torch.nn.Module, strategy: Strategy) -> None:
    """Raise for a model that the towers cannot run."""
    if any(torch.nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("The model has lazy parameters. Run it once on a batch before the launch.")
    if not strategy.runs_in_lockstep and any(isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules()):
        raise ValueError(f"SyncBatchNorm {NEEDS_SYNCHRONOUS}. Use SyncMultiGPUTrainer, or BatchNorm or GroupNorm.")


def _run_together(placement: Placement, strategy: Strategy) -> bool:
    has_own_gpus = placement.has_distinct_gpus and len(placement.devices) == placement.towers
    return strategy.runs_in_lockstep and has_own_gpus and not strategy.is_sharded


def make_feed(
    config: TrainConfig,
    placement: Placement,
    strategy: Strategy,
    seed: int,
    callbacks: Sequence[Callback],
    has_own_steps: bool,
) -> Feed:
    """Return the feed for the config's kind of data. With `has_own_steps`, the user's code runs between all steps."""
    reads_all = strategy.is_asynchronous  # it reads ahead, and so must know where the epoch ends
    first_epoch = config.starting_epoch - 1  # as `set_epoch` counts
    if isinstance(config.source, PerTowerInput):
        ends_epochs = config.steps_per_epoch is None and not reads_all
        return ShardFeed(config.source, placement, seed, reads_all, ends_epochs, first_epoch)
    if config.source is None:
        return Feed(placement)
    if is_plain_loader(config.source):
        watched = has_own_steps or any(map(_may_change_data_in_an_epoch, callbacks))
        return LoaderFeed(config.source, config.split_batch, placement, seed, reads_all, first_epoch, watched)
    return FlowFeed(config.source, config.split_batch, placement, seed, reads_all, first_epoch)


def steps_in_epoch(feed: Feed, config: TrainConfig) -> int:
    """Return the length of an epoch for a config that does not give one."""
    steps = feed.steps_in_pass()
    if steps is None and config.max_steps is None:
        raise ValueError("The dataflow has no length, so the config needs steps_per_epoch or max_steps.")
    return steps or _STEPS_IN_ENDLESS_EPOCH


def _may_change_data_in_an_epoch(callback: Callback) -> bool:
    inner = innermost(callback)
    is_users = any(not type(layer).__module__.startswith("towerflow.") for layer in layers(callback))
    may_change = is_users or runs_users_code(callback) or isinstance(getattr(inner, "param", None), ObjAttrParam)
    return may_change and any(step_hooks([""], [callback]).values())


def device_settings(
    config: TrainConfig, placement: Placement, strategy: Strategy, seed: int, own_loop: bool
) -> Settings:
    """Return the part of the config that every device needs."""
    mode = config.compile
    # A CUDA graph's replay overwrites the gradients of the last, so no other tower's may still be needed.
    if isinstance(mode, str) and COMPILE_MODES[mode] != mode and not _run_together(placement, strategy):
        need = "CUDA graphs need a GPU for each tower and a synchronous trainer without sharding"
        logger.info("%s, so compile=%r runs as %r.", need, mode, COMPILE_MODES[mode])
        mode = COMPILE_MODES[mode]
    fields = config.precision, config.clip_grad_norm, mode, config.gpu_memory_fraction, config.cast_inputs
    kind = strategy.runs_in_lockstep, strategy.is_asynchronous, strategy.is_sharded
    if (skips := config.on_nonfinite == "skip") and not strategy.can_skip_steps:
        raise ValueError(
            'on_nonfinite="skip" needs a synchronous trainer, whose towers make one update together. '
            "Use SyncMultiGPUTrainer, or leave on_nonfinite out."
        )
    return Settings(seed, *fields, own_loop, placement.towers, *kind, skips, config.trains)


def log_plan(config: TrainConfig, placement: Placement, seed: int, fixed_steps: int | None) -> None:
    """Log the devices, the seed, the length of an epoch and the model's parameters."""
    placement.describe()
    if not config.trains:
        return
    steps = "one pass an epoch" if fixed_steps is None else f"{fixed_steps} steps an epoch"
    logger.info("Seed %d; %s.\n%s", seed, steps, model_table(config.model))
