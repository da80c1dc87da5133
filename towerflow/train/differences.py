"""Telling the user how a resumed launch differs from the run that it continues."""

from collections.abc import Mapping
from typing import Any

from towerflow.callbacks.actions import runs_users_code
from towerflow.callbacks.base import Callback, acts_after_epochs, layers
from towerflow.callbacks.trigger import PeriodicCallback
from towerflow.strategies.base import Strategy
from towerflow.train.resume import arithmetic_of
from towerflow.utils import logger

_OTHER_TOWERS = (
    "The tower count was %d and is now %d. The data, the batch size and the schedule go on unchanged. But each tower "
    "gets another part of the batch, so from here on these differ: the order in which gradients are added, the random "
    "numbers that forward draws, as for dropout, and whatever it computes across a tower's rows, such as BatchNorm's "
    "statistics or a contrastive loss."
)


def warn_of_settings(run: dict[str, Any], now: dict[str, Any], seed: int) -> None:
    """Log where `now`, a `RunDescription`'s state, and the config's `seed` differ from a checkpoint's `run`."""
    if (before := run["identity"]["tower count"]) != now["identity"]["tower count"]:
        logger.warning(_OTHER_TOWERS, before, now["identity"]["tower count"])
    before = arithmetic_of(run)
    for what, value in now["arithmetic"].items():
        if value != before[what]:
            logger.warning("%s was %r and is now %r, so the run will differ from here on.", what, before[what], value)
    began, own = run["starting_settings"], now["starting_settings"]
    if edited := [key for key in began if own.get(key, began[key]) != began[key]]:
        logger.warning(
            "The script now starts with other values for %s, but the checkpoint's hold. To change them in a "
            "resumed run, use a ScheduledHyperParamSetter or an epoch-level hook.",
            ", ".join(edited),
        )
    if seed != run["seed"]:
        logger.info("The saved seed, %d, takes the place of the config's.", run["seed"])


def warn_of_callbacks(checkpoint: dict[str, Any], callbacks: Mapping[str, Callback]) -> None:
    """Log which `callbacks`, by key, the checkpoint lacks, and which of its own are gone."""
    saved = checkpoint["callbacks"]
    if gone := [key for key in saved if saved[key] and key not in callbacks]:
        logger.warning("The saved state of %s is dropped, as the config no longer has them.", ", ".join(gone))
    if new := [key for key in callbacks if key not in saved]:
        logger.info("New since the checkpoint, and so starting afresh: %s.", ", ".join(new))


def warn_of_cut_epoch(callbacks: Mapping[str, Callback], strategy: Strategy) -> None:
    """Name whatever may have changed the run at the early end of an epoch that now goes on."""

    def may_have_acted(callback: Callback) -> bool:
        is_users = runs_users_code(callback) and acts_after_epochs(callback)
        return is_users or any(isinstance(layer, PeriodicCallback) for layer in layers(callback))

    names = [key for key, callback in callbacks.items() if may_have_acted(callback)]
    if names := names + ["the trainer"] * (type(strategy).finish is not Strategy.finish):
        logger.warning(
            "max_steps had ended this epoch early, and it now goes on. These have acted at that early end, and will "
            "act again at the real one: %s. If that changes training, the run differs from one that was never cut.",
            ", ".join(names),
        )
