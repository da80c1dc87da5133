"""Putting a model in training mode at the launch, but for the frozen parts that its user put in eval mode."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.nn import Module

from towerflow.utils import checks, logger


def start_training(model: Module, optimized: Iterable[Tensor]) -> None:
    """Call `model.train()`. If the whole model is in eval mode, as after loading it, no part stays so.

    A part is frozen if none of its parameters both needs a gradient and is among the `optimized`.
    """
    root = next(model.modules())  # the module itself, if it is wrapped
    trained = {id(parameter) for parameter in optimized if parameter.requires_grad}
    is_mixed = any(module.training for module in root.modules())
    kept = list(_frozen_parts(root, "", trained)) if is_mixed else []
    modes = [(module, module.training) for _, part in kept for module in part.modules()]
    model.train()
    for _, part in kept:
        part.eval()  # some modules do more in it than set the flag
    for module, training in modes:
        module.training = training
    if kept:
        logger.info(
            "These frozen parts stay in eval mode: %s. For their dropout, call model.train() before the launch.",
            checks.abridge(name for name, _ in kept),
        )


def _is_trained(module: Module, trained: set[int]) -> bool:
    return not trained.isdisjoint(map(id, module.parameters()))


def _frozen_parts(parent: Module, prefix: str, trained: set[int]) -> Iterator[tuple[str, Module]]:
    """Where trained parts are in eval mode too, that mode came with a loaded model and was not the user's choice.

    Dropout then starts, as it would without the frozen parts. Only their running statistics are still kept.
    """
    own_modes = [part.training for part in parent.children() if _is_trained(part, trained)]
    was_chosen = all(own_modes) and (parent.training or bool(own_modes))
    for name, part in parent.named_children():
        has_weights = next(part.parameters(), None) is not None
        has_statistics = has_weights and getattr(part, "running_mean", None) is not None
        is_wanted = was_chosen or has_statistics or (parent.training and has_weights)
        if not part.training and not _is_trained(part, trained) and is_wanted:
            yield prefix + name, part
        else:
            yield from _frozen_parts(part, f"{prefix}{name}.", trained)
