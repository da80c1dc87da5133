"""A run's config in words. Of users' objects it takes only the class names, as anything else may hold a secret."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from towerflow.callbacks.base import Callback, layers
from towerflow.dataflow.base import stages
from towerflow.dataflow.datapoints import fingerprint
from towerflow.torch_utils import tensors

if TYPE_CHECKING:
    from towerflow.train.base import TowerTrainer

_HASHED_VALUES = 16  # of each tensor, which tells one random start from another at no cost


def describe_loop(trainer: "TowerTrainer") -> dict[str, str]:
    """Return the settings that any trainer has, as text by name."""
    return {
        "trainer": type(trainer).__name__,
        "steps_per_epoch": str(trainer.steps_per_epoch),
        "max_epoch": str(trainer.max_epoch),
        **({} if trainer.train_loop.max_steps is None else {"max_steps": str(trainer.train_loop.max_steps)}),
        "callbacks": ", ".join(map(_name, trainer.callbacks)),
    }


def describe_towers(trainer: "TowerTrainer") -> dict[str, str]:
    """Return the settings of a TowerTrainer's loop, model, optimizer and data, as text by name."""
    config, feed, parameters = trainer.config, trainer.feed, list(trainer.model.parameters())
    session = trainer.train_session
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    settings = {
        "model": type(trainer.model).__name__,
        "parameters": f"{sum(parameter.numel() for parameter in parameters):,}, of which {trained:,} are trained",
        "optimizer": _listed(type(optimizer).__name__ for optimizer in session.pool.worker.store.optimizers.values()),
        **_optimizer_settings(trainer),
        "dataflow": None if feed.flow is None else ", ".join(type(stage).__name__ for stage in stages(feed.flow)),
        "batch size": _listed(feed.describe().get("batch size", ())) or None,
        "split_batch": config.split_batch,
        "towers": trainer.towers,
        "algorithm": session.strategy.describe(),
        "threads": trainer.placement.threads,
        "seed": trainer.seed,
        **{name: getattr(config, name) for name in ("precision", "clip_grad_norm", "compile", "channels_last")},
        "cast_inputs": None if config.cast_inputs else False,
        "on_nonfinite": None if config.on_nonfinite == "raise" else config.on_nonfinite,
        "steps_per_epoch": "one pass" if session.fixed_steps is None else session.fixed_steps,
    }
    return describe_loop(trainer) | {name: str(value) for name, value in settings.items() if value is not None}


def describe_start(trainer: "TowerTrainer") -> dict[str, Any]:
    """Return what else a replay compares: how gradients travel, the script, and the starting weights."""
    session, weights = trainer.train_session, None
    if not trainer.resuming and not session.strategy.is_sharded:
        regular = (
            p.detach()
            for p in (*trainer.model.parameters(), *trainer.model.buffers())
            if tensors.is_strided(p) and not p.is_meta
        )
        weights = fingerprint([values.reshape(-1)[:_HASHED_VALUES].cpu() for values in regular])
    checksums = session.invocation.checksums if session.invocation else {}
    return {"transport": session.pool.worker.comm.description, "weights": weights, "checksums": checksums}


def _optimizer_settings(trainer: "TowerTrainer") -> dict[str, str]:
    """Return the numbers that the optimizer's parameter groups started with, but for zeros."""
    return {
        f"optimizer's {name}": _listed(values)
        for name, values in trainer.train_session.description.starting_settings.items()
        if any(value and type(value) in (int, float, tuple) for value in values)
    }


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def _name(callback: Callback) -> str:
    names = [type(layer).__name__ for layer in layers(callback)]
    return "(".join(names) + ")" * (len(names) - 1)
