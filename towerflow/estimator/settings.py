"""An Estimator's config dict, and the optimizer and first weights that it names."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from towerflow.folders import files
from towerflow.sessinit import SmartInit
from towerflow.utils import checks

_OPTIMIZERS: dict[str, Any] = {
    **{
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
    },
    "nag": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}
_TORCH_NAMES = {"learning_rate": "lr", "wd": "weight_decay", "epsilon": "eps"}
_INITIALISERS: dict[str, Callable[..., Any]] = {
    "xavier": torch.nn.init.xavier_uniform_,
    "kaiming": torch.nn.init.kaiming_normal_,
    "normal": functools.partial(torch.nn.init.normal_, std=0.01),
    "uniform": functools.partial(torch.nn.init.uniform_, a=-0.07, b=0.07),
    "orthogonal": torch.nn.init.orthogonal_,
    "zeros": torch.nn.init.zeros_,
}


def create_config(
    optimizer: Any = "sgd",
    optimizer_params: Mapping[str, Any] | None = None,
    log_interval: int = 10,
    seed: int | None = None,
    extra_config: Mapping[str, Any] | None = None,
    *,
    init: Any = None,
) -> dict[str, Any]:
    """Return the dict that an Estimator takes and hands to every creator. `extra_config` adds keys of your own."""
    config = {
        "optimizer": optimizer,
        "optimizer_params": dict(optimizer_params or {}),
        "log_interval": checks.whole_number("log_interval", log_interval),
        **{name: value for name, value in (("seed", seed), ("init", init)) if value is not None},
        **(extra_config or {}),
    }
    if isinstance(optimizer, str) and "lr" not in config["optimizer_params"]:
        config["optimizer_params"] = {"learning_rate": 0.01, **config["optimizer_params"]}
    return config


def optimizer_of(config: Mapping[str, Any]) -> Callable[..., torch.optim.Optimizer]:
    """Return a function that takes parameters and builds the optimizer that `config` names."""
    kind, given = config.get("optimizer", "sgd"), config.get("optimizer_params") or {}
    if isinstance(kind, str):
        if kind.lower() not in _OPTIMIZERS:
            raise ValueError(f"There is no optimizer {kind!r}. {checks.suggest(kind.lower(), _OPTIMIZERS)}")
        kind = _OPTIMIZERS[kind.lower()]
    known = inspect.signature(checks.function("optimizer", kind)).parameters
    keywords = {key if key in known else _TORCH_NAMES.get(key, key): value for key, value in given.items()}
    if len(keywords) < len(given):
        raise ValueError(f"optimizer_params has one setting under two names: {list(given)}. Keep one.")
    if "betas" in known and keywords.keys() & {"beta1", "beta2"}:
        first, second = keywords.get("betas", known["betas"].default)
        keywords["betas"] = keywords.pop("beta1", first), keywords.pop("beta2", second)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for key in keywords.keys() - known.keys():
            raise ValueError(f"The optimizer has no setting {key!r}. {checks.suggest(key, list(known)[1:])}")
    return functools.partial(kind, **keywords)


def initialise(model: torch.nn.Module, init: Any) -> None:
    """Give `model` its first weights from `init`, which is what SmartInit takes, a name, or a function.

    A name or a function of torch.nn.init acts on weight matrices and kernels. Other functions get each module.
    """
    if isinstance(init, str) and not (init and (files.is_url(init) or files.local_path(init).exists())):
        if init.lower() not in _INITIALISERS:
            raise ValueError(f"init={init!r} is neither a file nor a known name. {checks.suggest(init, _INITIALISERS)}")
        init = _INITIALISERS[init.lower()]
    if getattr(getattr(init, "func", init), "__module__", None) == torch.nn.init.__name__:
        for parameter in model.parameters():
            if parameter.ndim > 1:
                init(parameter)
    elif callable(init):
        with torch.no_grad():
            model.apply(init)
    else:
        SmartInit(init).init(model)
